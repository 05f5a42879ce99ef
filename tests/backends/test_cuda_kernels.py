"""Compares the CUDA kernels with the host implementations. The fakes run the kernels compiled for the CPU."""

import types
from contextlib import closing, contextmanager
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import edgepose
from edgepose import ModelSpec, PoseEstimator
from edgepose.backends.tensorrt.cuda_buffer import CudaBuffer
from edgepose.backends.tensorrt.cuda_device import get_cuda_device
from edgepose.backends.tensorrt.cuda_kernels import read_compiled_kernels
from edgepose.backends.tensorrt.fast_paths import list_available_paths, open_engine
from edgepose.backends.tensorrt.runner import TensorRTRunner
from edgepose.calibration.images import create_cpu_runners
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.core.crops import Crops
from edgepose.core.letterbox import Letterbox
from edgepose.decoders.extracts import PeakList, PeakWindows
from edgepose.graph import editing
from edgepose.model_files.engine_file import save_engines
from edgepose.pipeline.single_network import Pipeline
from edgepose.pipeline.top_down import build_pipeline
from tests.support.files import HOURGLASS_ONNX
from tests.support.models import make_mixing_model

TOP_DOWN = ModelSpec(
    decoder="heatmap",
    multi_person=False,
    input_size=(64, 48),
    fit_to_frame=False,
    size_multiple=4,
    pad_value=30,
    max_batch=3,
)
FUSION = replace(TOP_DOWN, small_inputs=(2, 4), guide_limits=(128.0, 64.0), interpolation="cubic")
WHOLE_FRAME = ModelSpec(input_size=(128, 128))


@pytest.fixture
def gpu(gpu):
    if not read_compiled_kernels():
        pytest.skip("needs the kernels: nvcc for a GPU, or g++ for a fake")
    return gpu


def open_engine_pipeline(model):
    """Open `model` with every available fast path and no validation, so that no fallback hides a bug."""
    engine = EngineBuilder().build(model)
    return closing(Pipeline(TensorRTRunner(engine, "the engine", list_available_paths(engine))))


@contextmanager
def upload_frame(frame):
    """Yield `frame` in GPU memory, with row padding as in a camera's buffers."""
    device = get_cuda_device()
    with device.activate_context():
        stream = device.driver.Stream()
        buffer = CudaBuffer(device, (len(frame), frame.shape[1] + 5, 3), np.uint8)
        buffer.array[:, :-5] = frame
        buffer.upload(stream)
        stream.synchronize()
        layout = {"shape": frame.shape, "typestr": "|u1", "strides": buffer.array.strides}
        yield types.SimpleNamespace(__cuda_array_interface__={**layout, "data": (buffer.address, False)})
        del stream, buffer


def download_inputs(runner):
    return [batch.astype(int) for batch in runner.download_inputs()]


def assert_same_poses(actual, expected):
    for field in ("keypoints", "keypoint_scores", "scores"):
        np.testing.assert_allclose(getattr(actual, field), getattr(expected, field), atol=1e-3)


@pytest.mark.parametrize("color", ["bgr", "rgb"])
def test_letterbox_matches_opencv(gpu, person_frame, color):
    with open_engine_pipeline(make_mixing_model(WHOLE_FRAME)) as pipeline:
        for frame in (person_frame, person_frame[:, 101:742], person_frame[200:251, 300:337]):
            pipeline(frame, color=color)
            (expected,) = download_inputs(pipeline.runner)
            pipeline(frame * 0)
            with upload_frame(frame) as on_device:
                pipeline(on_device, color=color)
            assert np.abs(download_inputs(pipeline.runner)[0] - expected).max() <= 1


@pytest.mark.parametrize("spec", [TOP_DOWN, FUSION])
def test_crops_match_opencv_for_host_and_device_frames(gpu, person_frame, spec):
    frame = cv2.GaussianBlur(person_frame, (0, 0), 2)
    box = st.tuples(st.floats(-200, 1100), st.floats(-200, 600), st.floats(2, 900), st.floats(2, 900))

    @settings(max_examples=15)
    @given(st.lists(box, min_size=1, max_size=3), st.booleans())
    def check_crops(rectangles, rgb):
        boxes = np.array([(x, y, x + width, y + height) for x, y, width, height in rectangles])
        expected = [np.empty(shape, np.uint8) for shape in spec.input_shapes(len(boxes))]
        Crops(boxes, spec).fill(expected, frame, rgb)
        for source in (frame, on_device):
            pipeline(source, boxes, color="rgb" if rgb else "bgr")
            for actual_input, expected_input in zip(download_inputs(pipeline.runner), expected):
                # OpenCV rounds positions to 1/32 of a pixel, which causes errors at sharp edges.
                assert (
                    np.abs(actual_input - expected_input).max() <= 6
                    and np.abs(actual_input - expected_input).mean() < 0.5
                )

    with open_engine_pipeline(make_mixing_model(spec)) as pipeline, upload_frame(frame) as on_device:
        check_crops()


@pytest.mark.parametrize("spec", [TOP_DOWN, FUSION])
def test_rotated_crops_match_opencv(gpu, person_frame, spec):
    frame = cv2.GaussianBlur(person_frame, (0, 0), 2)
    boxes = np.array([[300.0, 100, 700, 260], [-20, 300, 90, 340], [0, 0, 50, 90]])
    crops = Crops(boxes, spec, turns=np.array([1, -1, 2]))
    expected = [np.empty(shape, np.uint8) for shape in spec.input_shapes(3)]
    crops.fill(expected, frame)
    with open_engine_pipeline(make_mixing_model(spec)) as pipeline:
        pipeline.runner.set_input_crops(frame, crops, False)
        pipeline.runner.run()
        for actual_input, expected_input in zip(download_inputs(pipeline.runner), expected):
            assert (
                np.abs(actual_input - expected_input).max() <= 6 and np.abs(actual_input - expected_input).mean() < 0.5
            )


@pytest.mark.parametrize("refinement", ["parabola", "plain", "dark", "udp"])
def test_peak_windows_decode_like_raw_heatmaps(gpu, person_frame, refinement):
    spec = replace(TOP_DOWN, refinement=refinement)
    rng = np.random.default_rng(0)
    with open_engine_pipeline(make_mixing_model(spec)) as pipeline:
        for count in (3, 1, 1, 1, 2):
            corners = rng.uniform(0, 450, (count, 2))
            crops = Crops(np.hstack([corners, corners + 150]), spec)
            pipeline(person_frame, crops.boxes)
            windows = pipeline.runner.run_for_decoding(0.0)
            assert isinstance(windows, PeakWindows)
            expected = pipeline.family.decode(pipeline.runner.get_raw_outputs(), crops, 0)
            assert_same_poses(pipeline.family.decode(windows, crops, 0), expected)


@pytest.mark.parametrize(("decoder", "threshold"), [("centroid", 0.0), ("yolo", 0.3)])
def test_gpu_peaks_decode_like_raw_outputs_and_overflow_falls_back(gpu, person_frame, decoder, threshold):
    model = make_mixing_model(replace(WHOLE_FRAME, decoder=decoder))
    sparse_frame = np.zeros((128, 128, 3), np.uint8)
    sparse_frame[:30, :40] = person_frame[150:180, 400:440]
    sparse_frame[-20:, -30:] = person_frame[300:320, 380:410]
    noise = np.random.default_rng(0).integers(0, 256, sparse_frame.shape, np.uint8)
    with open_engine_pipeline(model) as pipeline:
        letterbox = Letterbox.fit(sparse_frame.shape[:2], pipeline.spec)
        for frame, is_postprocessed in (
            (sparse_frame, True),
            (noise, False),
            (sparse_frame, True),
            (sparse_frame[::-1], True),
        ):
            poses = pipeline(frame, None, threshold)
            raw_outputs = pipeline.runner.get_raw_outputs()
            assert len(poses) > 0
            assert_same_poses(poses, pipeline.family.decode(raw_outputs, letterbox, threshold))
            postprocessed = pipeline.runner.run_for_decoding(threshold)
            assert (
                isinstance(postprocessed, PeakList) or postprocessed[0].size < raw_outputs[0].size
            ) == is_postprocessed


@pytest.mark.parametrize("spec", [WHOLE_FRAME, replace(WHOLE_FRAME, decoder="yolo"), TOP_DOWN])
def test_non_finite_output_raises(gpu, person_frame, spec):
    boxes = None if spec.multi_person else [[200, 64, 600, 500]]
    with open_engine_pipeline(make_mixing_model(spec, 1e41)) as pipeline, pytest.raises(edgepose.NonFiniteOutputError):
        pipeline(person_frame, boxes)


def test_device_frame_works_with_detector_and_tiling(gpu, tmp_path, person_frame):
    detector = editing.read_onnx(HOURGLASS_ONNX)
    editing.set_spec(detector, editing.read_spec(detector).resized(192))
    for name, model in (("detector", detector), ("pose", make_mixing_model(TOP_DOWN))):
        save_engines([EngineBuilder().build(model)], tmp_path / f"{name}.engine")
    with PoseEstimator(
        tmp_path / "pose.engine", detector=tmp_path / "detector.engine", tile=576, threshold=0
    ) as estimator:
        with upload_frame(person_frame) as on_device:
            actual = estimator(on_device)
        expected = estimator(person_frame)
    assert len(expected) > 0
    np.testing.assert_allclose(actual.boxes[0], expected.boxes[0], atol=8)


def test_gpu_postprocessing_reduces_downloaded_bytes(install_fake, host_kernels, person_frame):
    model = editing.read_onnx(HOURGLASS_ONNX)
    copied_bytes = []
    poses = []
    for kernels in (host_kernels, None):
        cuda = install_fake("fake-desktop", kernels).cuda
        with open_engine_pipeline(model) as pipeline:
            cuda.copied_bytes = 0
            poses.append(pipeline(person_frame))
            copied_bytes.append(cuda.copied_bytes - pipeline.runner._inputs[0].nbytes)
    assert copied_bytes[0] < copied_bytes[1] / 10
    assert_same_poses(*poses)


@pytest.mark.parametrize("has_kernel_file", [False, True])
def test_host_and_device_frames_run_without_loadable_kernels(install_fake, tmp_path, person_frame, has_kernel_file):
    (tmp_path / "other.fatbin").write_bytes(b"for another GPU")
    install_fake("fake-desktop", tmp_path / "other.fatbin" if has_kernel_file else None)
    model = make_mixing_model(TOP_DOWN)
    boxes = [[200, 64, 600, 500]]
    expected = build_pipeline(create_cpu_runners([model]))(person_frame, boxes)
    with closing(Pipeline(open_engine(EngineBuilder().build(model), "it"))) as pipeline, upload_frame(
        person_frame
    ) as frame:
        assert_same_poses(pipeline(person_frame, boxes), expected)
        assert_same_poses(pipeline(frame, boxes), expected)


def test_several_frames_share_a_batch_of_crops(gpu, person_frame):
    frames = [person_frame, person_frame[::-1], person_frame[100:, 150:]]
    boxes = [[[200, 64, 600, 500]], [[9, 9, 400, 300]], [[0, 0, 99, 200]]]
    with open_engine_pipeline(make_mixing_model(FUSION)) as pipeline:
        pipeline.batch(frames, boxes)
        batched_inputs = download_inputs(pipeline.runner)
        for row, (frame, box) in enumerate(zip(frames, boxes)):
            pipeline(frame, box)
            for batch, single_input in zip(batched_inputs, download_inputs(pipeline.runner)):
                np.testing.assert_array_equal(batch[row], single_input[0])
