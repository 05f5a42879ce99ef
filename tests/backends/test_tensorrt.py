"""The TensorRT runtime. Tests that take `gpu` run on fakes everywhere, and on a real GPU where there is one."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import edgepose
from edgepose import PoseEstimator
from edgepose.backends.tensorrt import cuda_kernels
from edgepose.backends.tensorrt.cuda_buffer import CudaBuffer
from edgepose.backends.tensorrt.cuda_graph import CudaGraph
from edgepose.backends.tensorrt.cuda_inputs import CudaInputs
from edgepose.backends.tensorrt.cuda_kernels import CudaKernels
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.core.frames import DeviceFrame
from edgepose.core.letterbox import Letterbox
from edgepose.core.spec import ModelSpec
from edgepose.graph import editing
from edgepose.model_files.engine_file import save_engines
from tests.support.files import HOURGLASS_ONNX

ROOT = Path(__file__).parents[2]


def load_small_graph():
    model = editing.read_onnx(HOURGLASS_ONNX)
    editing.set_spec(model, editing.read_spec(model).resized(192))
    return model


def build_engine(directory):
    save_engines([EngineBuilder().build(load_small_graph())], directory / "pose.engine")
    return directory / "pose.engine"


def open_cpu_estimator(directory):
    (directory / "pose.onnx").write_bytes(load_small_graph().SerializeToString())
    return PoseEstimator(directory / "pose.onnx", backend="onnxruntime")


def test_engine_matches_onnx_across_frame_shapes(gpu, tmp_path, person_frame):
    frames = [
        person_frame,
        person_frame[:, ::-1],
        np.roll(person_frame, 90, 1),
        person_frame[:, 100:800],
        person_frame[:, 150:750],
        person_frame,
        person_frame,
    ]
    with PoseEstimator(build_engine(tmp_path)) as engine, open_cpu_estimator(tmp_path) as reference:
        assert engine.backend == "tensorrt"
        for frame in frames:
            expected = reference(frame)
            assert len(expected) > 0
            np.testing.assert_allclose(engine(frame).keypoints, expected.keypoints, atol=0.5)


def test_concurrent_calls_return_correct_results(gpu, tmp_path, person_frame):
    frames = [np.roll(person_frame, 60 * index, 1) for index in range(4)]
    call_count = 100 if gpu.name == "real" else 15
    with PoseEstimator(build_engine(tmp_path)) as engine, ThreadPoolExecutor(4) as pool:
        expected = [engine(frame).keypoints for frame in frames]
        results = list(pool.map(lambda frame: [engine(frame).keypoints for _ in range(call_count)], frames))
    assert not np.array_equal(expected[0], expected[1])
    for expected_keypoints, repeats in zip(expected, results):
        assert all(np.array_equal(expected_keypoints, repeat) for repeat in repeats)


EXIT_SCRIPT = """
import atexit, os, signal, sys
def abort_if_unclean():
    if machine != "real" and (fake.cuda.allocations or fake.cuda.graphs or fake.cuda.pushed):
        os.abort()
atexit.register(abort_if_unclean)  # first, so that it runs last
import numpy, pytest
machine, engine, ending, closing, kernels = sys.argv[1:]
if machine != "real":
    from tests.support import fake_gpu
    fake = fake_gpu.install(pytest.MonkeyPatch(), machine, kernels)
from edgepose import PoseEstimator
estimator = PoseEstimator(engine)
estimator(numpy.zeros((90, 160, 3), numpy.uint8))
if closing == "close":
    estimator.close()
    estimator.close()
if ending == "exception":
    raise ValueError("the application failed")
if ending == "sigint":
    os.kill(os.getpid(), signal.SIGINT)
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("ending", "status", "closing"), [("return", 0, "close"), ("exception", 1, "forget"), ("sigint", -2, "forget")]
)
def test_process_exits_cleanly(gpu, tmp_path, ending, status, closing):
    command = [
        sys.executable,
        "-c",
        EXIT_SCRIPT,
        gpu.name,
        build_engine(tmp_path),
        ending,
        closing,
        cuda_kernels.CUDA_KERNELS,
    ]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert child.returncode == status, child.stderr
    assert "PyCUDA" not in child.stderr
    assert ("the application failed" in child.stderr) == (ending == "exception")  # a failed load has status 1 too


TORCH_INTEROP_SCRIPT = """
import sys
if sys.argv[3] == "torch-first":
    import torch
    torch.ones(1, device="cuda")
import edgepose
estimator = edgepose.PoseEstimator(sys.argv[1])
image = edgepose.read_image(sys.argv[2])
expected = estimator(image).keypoints
import torch
for size in range(2, 12):
    ones = torch.ones(size, size, device="cuda")
    assert len(expected) and (estimator(image).keypoints == expected).all()
    assert (ones @ ones).sum().item() == size**3
assert abs(estimator(torch.from_numpy(image).cuda()).keypoints[0] - expected[0]).mean() < 3
"""


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["torch-first", "edgepose-first"])
def test_engine_shares_a_process_with_torch(real_gpu, real_builder, tmp_path, sample_path, order):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    subprocess.run([sys.executable, "-c", TORCH_INTEROP_SCRIPT, build_engine(tmp_path), sample_path, order], check=True)


@pytest.mark.gpu
def test_pycuda_buffers_graphs_and_the_kernel_work_without_tensorrt(real_gpu, person_frame):
    letterbox = Letterbox.fit(person_frame.shape[:2], ModelSpec())
    expected = np.empty((*letterbox.input_size, 3), np.uint8)
    letterbox.fill(expected, person_frame)
    with real_gpu.activate_context():
        stream = real_gpu.driver.Stream()
        frame, canvas = (CudaBuffer(real_gpu, array.shape, np.uint8) for array in (person_frame, expected[None]))
        frame.array[:] = person_frame
        frame.upload(stream)
        on_device = DeviceFrame(frame.address, person_frame.shape, person_frame.strides[0], None)
        cuda_inputs = CudaInputs(CudaKernels(real_gpu, stream), ModelSpec(), [canvas])
        cuda_inputs.frame.stage(on_device, False, letterbox)
        cuda_inputs.frame.upload()
        cuda_inputs.enqueue_letterbox()
        graph = CudaGraph.capture(stream.handle, lambda: canvas.download(stream))
        graph.launch()
        stream.synchronize()
        max_error = np.abs(canvas.array.astype(int) - expected).max()
        graph.destroy()
        frame = canvas = cuda_inputs = stream = None  # freed while the context is current
    assert max_error <= 1


def test_fixed_frame_size_replays_one_graph_and_tegra_copies_nothing(fake, tmp_path, person_frame):
    with PoseEstimator(build_engine(tmp_path)) as engine:
        engine(person_frame)
        allocations = fake.cuda.allocations
        fake.cuda.launches = 0
        fake.cuda.copied_bytes = 0
        for _ in range(5):
            engine(person_frame)
        assert fake.cuda.launches == 5
        assert fake.cuda.allocations == allocations
        assert (fake.cuda.copied_bytes == 0) == bool(fake.cuda.integrated)
    assert (fake.cuda.allocations, fake.cuda.graphs, fake.cuda.pushed) == (0, 0, 0)


def test_a_failed_capture_never_replays_stale_outputs(fake, tmp_path, person_frame):
    fake.state.fail_capture = True
    with PoseEstimator(build_engine(tmp_path)) as engine:
        assert [len(engine(frame)) > 0 for frame in (person_frame, person_frame * 0, person_frame)] == [
            True,
            False,
            True,
        ]
    assert fake.cuda.launches == 0 and not fake.cuda.graphs


def test_an_onnx_file_is_built_once_and_then_cached(fake, tiny_cascade, person_frame):
    for _ in range(2):
        with PoseEstimator(tiny_cascade) as estimator:
            assert estimator.backend == "tensorrt" and len(estimator(person_frame)) > 0
    assert len(fake.state.builds) == 2  # one for each network


@pytest.mark.parametrize(("field", "value"), [("tensorrt", "TensorRT 8.6.1"), ("gpu", "RTX 3090 (SM 8.6)")])
def test_engine_mismatch_error_names_both_values_and_the_fix(fake, tmp_path, field, value):
    path = build_engine(tmp_path)
    metadata = json.loads(Path(f"{path}.json").read_text())
    Path(f"{path}.json").write_text(json.dumps({**metadata, field: value}))
    with pytest.raises(edgepose.EngineMismatchError) as error:
        PoseEstimator(path)
    assert all(part in str(error.value) for part in (value, metadata[field], "edgepose convert"))


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"), "damaged"),
        (lambda path: shutil.copy(HOURGLASS_ONNX, path), "is an ONNX file"),
        (lambda path: Path(f"{path}.json").unlink(), "no pose.engine.json"),
        (lambda path: Path(f"{path}.json").write_text("[]"), "does not describe"),
    ],
)
def test_corrupt_engine_error_is_specific(install_fake, tmp_path, corrupt_file, message):
    install_fake("fake-desktop")
    path = build_engine(tmp_path)
    corrupt_file(path)
    with pytest.raises(edgepose.ModelError, match=message):
        PoseEstimator(path)


def test_explicit_tensorrt_backend_never_falls_back(install_fake, monkeypatch):
    install_fake("fake-desktop")
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    with pytest.raises(edgepose.BackendError, match="pip install pycuda"):
        PoseEstimator(backend="tensorrt")
