import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from edgepose import BackendError
from edgepose._system import jetpack
from edgepose._system.dependencies import get_install_hint
from edgepose.backends.tensorrt.cuda_device import CudaDevice
from edgepose.backends.tensorrt.library import TensorRTLibrary

ROOT = Path(__file__).parents[2]


def hide_modules(directory, *modules):
    """Return `directory`, with stubs that make `modules` unimportable when it is first on the module path."""
    for module in modules:
        (directory / f"{module}.py").write_text(f"raise ModuleNotFoundError('No module {module}', name='{module}')")
    return directory


@pytest.mark.parametrize(("release", "has_opencv"), [("5.10.120-tegra", False), ("6.8.0-41-generic", True)])
def test_the_base_install_is_minimal_and_excludes_opencv_on_jetson(release, has_opencv):
    machine = {"platform_release": release, "extra": ""}
    requirements = map(Requirement, importlib.metadata.requires("edgepose"))
    names = {entry.name for entry in requirements if entry.marker is None or entry.marker.evaluate(machine)}
    assert "numba" in names and not names & {"torch", "tensorrt", "pycuda", "onnx"}
    assert ("opencv-python" in names) == has_opencv


@pytest.mark.integration
@pytest.mark.parametrize(
    ("release", "version"),
    [("R35", 5), *(pytest.param(*case, marks=pytest.mark.slow) for case in [("R32", 4), ("R36", 6), ("R39", 7)])],
)
def test_doctor_gives_install_hints_for_the_installed_jetpack(cli, tmp_path, monkeypatch, release, version):
    (tmp_path / "release").write_text(f"# {release} (release), REVISION: 4.1, BOARD: t186ref\n")
    monkeypatch.setattr(jetpack, "RELEASE_FILE", tmp_path / "release")
    monkeypatch.syspath_prepend(hide_modules(tmp_path, "pycuda"))
    result = cli("doctor", "--json", "-")
    findings = {finding["name"]: finding for finding in json.loads(result.out)["findings"]}
    assert f"JetPack {version}" in findings["machine"]["detail"] and result.status == (version == 4)
    assert "nvidia-cuda-dev" in findings["pycuda"]["install_hint"] and "cuda.h" in findings["pycuda"]["install_hint"]
    assert "pip uninstall opencv-python" in findings["GStreamer"]["install_hint"]
    assert findings["NumPy 1"]["ok"] == np.__version__.startswith("1.")
    hints = [finding["install_hint"] for finding in findings.values() if "pip install" in finding["install_hint"]] + [
        get_install_hint("scipy")
    ]
    assert all("'numpy<2'" in hint for hint in hints)


@pytest.mark.parametrize(
    ("kernel", "expected_version"),
    [("4.9.337-tegra", 4), ("5.10.120-tegra", 5), ("5.15.148-rt-tegra", 6), ("6.8.12-1029-tegra", 7), ("5.15.0", None)],
)
def test_a_container_without_the_release_file_is_recognised(tmp_path, monkeypatch, kernel, expected_version):
    monkeypatch.setattr(jetpack, "RELEASE_FILE", tmp_path / "absent")
    monkeypatch.setattr(platform, "release", lambda: kernel)
    assert jetpack.get_jetpack_version() == expected_version


def test_a_cuda_failure_on_a_jetson_names_the_render_group(tmp_path, monkeypatch):
    def fail_init():
        raise RuntimeError("cuInit failed: operation not supported")

    driver = types.SimpleNamespace(init=fail_init, Error=RuntimeError)
    monkeypatch.setitem(sys.modules, "pycuda", types.SimpleNamespace(driver=driver))
    monkeypatch.setitem(sys.modules, "pycuda.driver", driver)
    (tmp_path / "release").write_text("# R36 (release)")
    monkeypatch.setattr(jetpack, "RELEASE_FILE", tmp_path / "release")
    with pytest.raises(BackendError, match=r"`render`.*--group-add"):
        CudaDevice()


def test_a_missing_dla_compiler_names_its_package(tmp_path, monkeypatch):
    failure = "libnvdla_compiler.so: cannot open shared object file: No such file or directory"
    (tmp_path / "tensorrt.py").write_text(f"raise ImportError({failure!r}, name='tensorrt')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    with pytest.raises(BackendError, match="apt install nvidia-l4t-dla-compiler"):
        TensorRTLibrary()


@pytest.mark.integration
def test_doctor_reports_missing_media_and_server_packages(cli, tmp_path, monkeypatch):
    distributions = {"av": "av", "PIL": "pillow", "pi_heif": "pi-heif", "aiohttp": "aiohttp"}
    monkeypatch.syspath_prepend(hide_modules(tmp_path, *distributions))
    result = cli("doctor", "--json", "-")
    failures = {finding["name"]: finding for finding in json.loads(result.out)["findings"] if not finding["ok"]}
    assert distributions.keys() <= failures.keys() and result.status == 1
    for module, distribution in distributions.items():
        assert f"pip install {distribution}" in failures[module]["install_hint"]
        assert failures[module]["essential"] == (module in ("av", "PIL"))


@pytest.mark.parametrize(
    ("coverage_source", "is_preloaded"), [("", False), ("class types: pass", True)], ids=["6.2", "7.4, loaded"]
)
def test_an_old_coverage_package_breaks_neither_run_nor_doctor(tmp_path, sample_path, coverage_source, is_preloaded):
    (tmp_path / "coverage.py").write_text(coverage_source)
    script = f"""
{"import coverage as preloaded" if is_preloaded else "preloaded = None"}
import edgepose
from edgepose.cli.probes import probe_in_subprocess
with edgepose.PoseEstimator(backend="onnxruntime") as estimator:
    assert len(estimator(edgepose.read_image({str(sample_path)!r}))) == 1
assert probe_in_subprocess("numba")[0]
import coverage
assert preloaded in (None, coverage)
"""
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


ABORT_SCRIPT = "os.write(2, b'Assertion failed\\n'); os.abort()"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "status", "name", "cause"),
    [
        (ABORT_SCRIPT, 1, "onnxruntime", "(Aborted): Assertion failed"),
        (f"def InferenceSession(*_, **__): {ABORT_SCRIPT}", 1, "onnxruntime", "(Aborted): Assertion failed"),
        ("def InferenceSession(*_, **__): os.write(1, b'chatter')", 0, "power modes", "1.20.1"),
    ],
    ids=["on import", "in a session", "only once cores go offline"],
)
def test_doctor_reports_an_onnxruntime_that_aborts(cli, tmp_path, monkeypatch, source, status, name, cause):
    (tmp_path / "release").write_text("# R36 (release)")
    (tmp_path / "onnxruntime.py").write_text(f"import os\n__version__ = '1.20.1'\n{source}")
    monkeypatch.setattr(jetpack, "RELEASE_FILE", tmp_path / "release")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)  # for any core dump
    result = cli("doctor", "--json", "-")
    (finding,) = (entry for entry in json.loads(result.out)["findings"] if entry["name"] == name)
    assert result.status == status and not finding["ok"] and cause in finding["detail"]
    assert "pip install 'onnxruntime" in finding["install_hint"] and "cores offline" in finding["install_hint"]


@pytest.mark.integration
def test_help_and_doctor_work_without_dependencies_and_run_gives_an_install_hint(tmp_path, sample_path):
    hidden_modules = "cv2 numba onnxruntime torch tensorrt tensorrt_rtx pycuda"
    environment = {**os.environ, "PYTHONPATH": f"{hide_modules(tmp_path, *hidden_modules.split())}:{ROOT}"}

    def run_edgepose(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "edgepose", *arguments], env=environment, capture_output=True, text=True
        )

    help_result = run_edgepose("--help")
    doctor_result = run_edgepose("doctor")
    run_result = run_edgepose("run", sample_path)
    assert (help_result.returncode, doctor_result.returncode, run_result.returncode) == (0, 1, 2)
    assert "pip install opencv-python" in doctor_result.stdout and "pip install opencv-python" in run_result.stderr


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_it_runs_outside_the_checkout_from_a_wheel_and_from_git_without_torch(tmp_path, monkeypatch, sample_path):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # pip could mistake the checkout for an installation

    def run_command(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    run_command(sys.executable, "-m", "venv", "env")
    run_command("git", "clone", "-q", ROOT, "clone")
    run_command(sys.executable, "-m", "build", "-o", ".", "clone")  # through an sdist, which must also be complete
    shutil.rmtree(tmp_path / "clone")
    shutil.copy(sample_path, tmp_path / "image.jpg")
    for source in ([next(tmp_path.glob("*.whl"))], ["--force-reinstall", "--no-deps", f"git+file://{ROOT}"]):
        run_command("env/bin/pip", "install", "-q", "--no-compile", *source)
        assert run_command("env/bin/edgepose", "run", "image.jpg") == "image.jpg: 1 person\n"
        assert json.loads(next(tmp_path.glob("env/lib/*/site-packages/edgepose/models/*.json")).read_text())["scales"]
    assert "torch" not in run_command("env/bin/pip", "list")
