import gc
import importlib.util
import os
import signal
import types
from pathlib import Path

# The command sets these too, but in this process OpenCV loads before it does.
os.environ.update(OPENCV_LOG_LEVEL="SILENT", OPENCV_FFMPEG_LOGLEVEL="-8")

# Inference libraries spin on every core that they see, so each parallel worker sees one.
if "PYTEST_XDIST_WORKER" in os.environ:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[int(os.environ["PYTEST_XDIST_WORKER"][2:]) % len(cores)]})

import cv2
import numpy as np
import pytest
from hypothesis import settings

import edgepose
from edgepose._system import cache
from edgepose.backends.tensorrt.cuda_device import get_cuda_device
from edgepose.backends.tensorrt.library import load_tensorrt
from edgepose.cli import main
from edgepose.graph.models import serialise_graphs
from edgepose.model_files.paths import SAMPLES_DIRECTORY
from edgepose.runtime import backend_selection, loading
from tests.support import cuda_driver, fake_gpu
from tests.support.downloads import DownloadServer
from tests.support.shared_files import SharedFiles
from tests.support.tiny_cascade import make_tiny_cascade, measure_tiny_scales

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
# A shell starts background jobs with Ctrl-C ignored, and the children that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Keep the fake desktop's `integration` tests off Python 3.8. The fake JetPack 5 runs the same tests there."""
    for item in items:
        fixture_parameters = item.callspec.params if hasattr(item, "callspec") else {}
        machine = fixture_parameters.get("fake") or fixture_parameters.get("gpu")
        if machine == "fake-desktop" and item.get_closest_marker("integration"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, which every fake GPU's installation triggers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared_files(tmp_path_factory):
    base_directory = tmp_path_factory.getbasetemp()
    return SharedFiles((base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory) / "shared")


@pytest.fixture(scope="session", autouse=True)
def session_cache(shared_files):
    """Give all workers one new cache, so that each model is imported, rewritten and benchmarked once."""

    # Without the lock, a second worker could replace the selected backend between two loads of one test.
    def get_or_create_locked_entry(create, data, *settings):
        with shared_files.hold_lock(cache.get_cache_path("", "", data, os.getenv("EDGEPOSE_CACHE"), *settings).name):
            return cache.get_or_create_entry(create, data, *settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEPOSE_CACHE", str(shared_files.directory / "cache"))
        for module in (backend_selection, loading):
            patch.setattr(module, "get_or_create_entry", get_or_create_locked_entry)
        yield shared_files.directory / "cache"


@pytest.fixture(autouse=True)
def six_mosaics(request, monkeypatch):
    """Verifying on all the sample mosaics would take most of the suite's time."""
    if not request.node.get_closest_marker("all_mosaics") and importlib.util.find_spec("onnx"):
        monkeypatch.setattr("edgepose.conversion.verification.samples._MOSAIC_COUNT", 6)


@pytest.fixture(scope="session")
def data():
    directory = os.environ.get("EDGEPOSE_TEST_DATA")
    if not directory or not (Path(directory) / "data").is_dir():
        pytest.skip("EDGEPOSE_TEST_DATA does not name the directory of real images and models")
    return Path(directory)


@pytest.fixture(scope="session")
def upright_people(data):
    """Return the tall images among LSP's first 20, each in the middle of a square of 256 pixels."""
    images = [edgepose.read_image(path) for path in sorted((data / "data/lsp/images").glob("*.jpg"))[:20]]
    tall_images = [image for image in images if image.shape[0] >= 1.5 * image.shape[1]]
    margins = [[((256 - size) // 2, (257 - size) // 2) for size in image.shape[:2]] for image in tall_images]
    return [np.pad(image, [*margin, (0, 0)], "edge") for image, margin in zip(tall_images, margins)]


@pytest.fixture(scope="session")
def sample_path():
    return SAMPLES_DIRECTORY / "astronaut.jpg"


@pytest.fixture(scope="session")
def person_frame(sample_path):
    """One person, in a 16:9 frame."""
    return cv2.copyMakeBorder(edgepose.read_image(sample_path), 64, 0, 200, 344, cv2.BORDER_CONSTANT, value=(128,) * 3)


@pytest.fixture(scope="session")
def estimator():
    with edgepose.PoseEstimator(backend="onnxruntime") as shared:
        yield shared


@pytest.fixture(scope="session")
def tiny_cascade(shared_files):
    """The path of a two-network ONNX file that converts quickly. Its poses are no measure of accuracy."""
    return shared_files.get_or_create("tiny.onnx", lambda path: path.write_bytes(serialise_graphs(make_tiny_cascade())))


@pytest.fixture(scope="session")
def tiny_scales(shared_files):
    """The path of the INT8 scale table of `tiny_cascade`."""
    return shared_files.get_or_create(
        "tiny.scales.json", lambda path: path.write_text(measure_tiny_scales(make_tiny_cascade()).to_json())
    )


@pytest.fixture
def cli(capfd):
    """Runs the command in this process. `.refused(...)` also asserts a one-line error, and returns it."""

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return types.SimpleNamespace(status=exit_info.value.code, out=out, err=err)

    def refused(*arguments):
        result = run(*arguments)
        assert result.status == 2, result
        assert result.err.startswith("edgepose: ") and result.err.count("\n") == 1, result.err
        return result.err

    def succeeds(*arguments):
        result = run(*arguments)
        assert result.status == 0, result.err
        return result.out

    run.refused, run.succeeds = refused, succeeds
    return run


@pytest.fixture(scope="session")
def host_kernels():
    if not cuda_driver.BUILD_DIRECTORY.is_dir():
        pytest.skip("needs pycuda on the driver for the CPU, which `make test` builds")
    return cuda_driver.compile_host_kernels()


@pytest.fixture
def install_fake(monkeypatch, tmp_path, host_kernels):
    monkeypatch.setenv("EDGEPOSE_CACHE", str(tmp_path / "cache"))
    yield lambda machine, kernels=host_kernels: fake_gpu.install(monkeypatch, machine, kernels)
    fake_gpu.clear_library_caches()


@pytest.fixture(params=fake_gpu.DEFAULT_MACHINES)
def fake(request, install_fake):
    return install_fake(request.param)


@pytest.fixture(params=list(fake_gpu.MACHINES))
def fake_all_versions(request, install_fake):
    """TensorRT 8.5, 10.3 and 11, for tests of what differs between them."""
    return install_fake(request.param)


@pytest.fixture
def dla_board(install_fake):
    """A fake JetPack 5, whose DLA takes every layer but a global pool."""
    return install_fake("fake-jetpack-5")


@pytest.fixture
def real_gpu():
    try:
        return get_cuda_device()
    except edgepose.BackendError as error:
        (pytest.fail if os.environ.get("EDGEPOSE_REQUIRE_GPU") else pytest.skip)(f"needs a GPU: {error}")


@pytest.fixture
def real_builder():
    """NVIDIA's own builder. TensorRT-RTX needs no GPU."""
    try:
        return load_tensorrt()
    except edgepose.BackendError as error:
        pytest.skip(f"needs TensorRT: {error}")


@pytest.fixture(params=[*fake_gpu.DEFAULT_MACHINES, pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """The same test on both fakes and, where there is one, on a real GPU."""
    if request.param != "real":
        return request.getfixturevalue("install_fake")(request.param)
    request.getfixturevalue("real_gpu")
    request.getfixturevalue("real_builder")
    return types.SimpleNamespace(name="real")


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    monkeypatch.setenv("EDGEPOSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with DownloadServer() as server:
        yield server
