"""`make test-wheels`: what each JetPack would install, from wheels alone. It needs the package index."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

tomllib = __import__("tomllib" if sys.version_info >= (3, 11) else "tomli")

pytestmark = pytest.mark.network

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
JETPACKS = {  # Python, glibc, kernel
    5: ("3.8.10", "2_31", "5.10.120-tegra"),
    6: ("3.10.12", "2_35", "5.15.148-tegra"),
    7: ("3.12.3", "2_39", "6.8.12-tegra"),
}


def select_requirements(lines, machine):
    """Yield the requirements in `lines` that apply to `machine`. uv cannot, as its `platform_release` is empty."""
    for requirement in map(Requirement, lines):
        if requirement.marker and not requirement.marker.evaluate(machine):
            continue
        if requirement.name == PROJECT["name"]:
            for extra in requirement.extras:
                yield from select_requirements(PROJECT["optional-dependencies"][extra], machine)
        elif requirement.name != "pycuda":  # it has no wheels, and is built on the device
            requirement.marker = None
            yield str(requirement)


def resolve_versions(jetpack, extras):
    python, glibc, kernel = JETPACKS[jetpack]
    machine = {
        "python_version": python.rpartition(".")[0],
        "python_full_version": python,
        "platform_machine": "aarch64",
        "platform_release": kernel,
    }
    requirements = "\n".join(select_requirements([*PROJECT["dependencies"], f"edgepose[{extras}]"], machine))
    target = f"--python-version {python} --python-platform aarch64-manylinux_{glibc}"
    command = f"-m uv pip compile - --quiet --no-header --no-annotate --only-binary :all: {target}"
    result = subprocess.run([sys.executable, *command.split()], input=requirements, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {name: Version(version) for name, version in (line.split("==") for line in result.stdout.split())}


@pytest.mark.parametrize("extras", ["tensorrt", "tensorrt,eval,bags,serve"])
@pytest.mark.parametrize("jetpack", JETPACKS)
def test_a_jetson_gets_compatible_wheels(jetpack, extras):
    versions = resolve_versions(jetpack, extras)
    print({name: str(versions.get(name)) for name in ("onnxruntime", "numpy", "numba", "onnx")})
    assert not Version("1.19") <= versions["onnxruntime"] < Version("1.32"), "it may abort with cores offline"
    assert versions["numpy"].major == 1, "JetPack's OpenCV would not import"
    assert "onnx" in versions, "no engine could be built"
    assert not [name for name in versions if name.startswith(("opencv", "tensorrt"))], "it would hide JetPack's"


@pytest.fixture
def run_uv(tmp_path):
    """Run uv in a copy of the project, so that the checkout gets no lock file."""
    for name in ("pyproject.toml", "README.md", "edgepose/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")

    def run(arguments):
        command = [sys.executable, "-m", "uv", *arguments.split()]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    return run


def test_uv_locks_every_extra_for_every_python(run_uv):
    run_uv(f"lock --python {sys.executable}")
    assert "+ numba==" in run_uv(f"sync --dry-run --python {sys.executable}")


@pytest.mark.parametrize("jetpack", JETPACKS)
def test_the_constraints_select_jetson_packages_on_another_machine(run_uv, jetpack):
    python, glibc, _ = JETPACKS[jetpack]
    output = run_uv(
        "pip compile pyproject.toml --extra convert --only-binary :all: "
        "--constraints deploy/jetson-constraints.txt --excludes deploy/jetson-excludes.txt "
        f"--quiet --no-header --no-annotate --python-version {python} --python-platform aarch64-manylinux_{glibc}"
    )
    versions = {name: Version(version) for name, version in (line.split("==") for line in output.split())}
    assert versions == resolve_versions(jetpack, "convert")
