"""Tests of fast-path validation for mapped memory, CUDA graphs and the kernels, through the real pycuda."""

import ctypes
import itertools
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest

import edgepose
from edgepose import ModelSpec, PoseEstimator
from edgepose.backends.tensorrt import fast_paths
from edgepose.backends.tensorrt.cuda_device import get_cuda_device
from edgepose.backends.tensorrt.cuda_graph import CudaGraph
from edgepose.backends.tensorrt.fast_paths import open_engine, validate_fast_paths
from edgepose.backends.tensorrt.library import load_tensorrt
from edgepose.backends.tensorrt.runner import FastPath
from edgepose.calibration.images import create_cpu_runners
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.conversion.source import ShapeOptions, load_source
from edgepose.core.crops import Crops
from edgepose.model_files.engine_file import save_engines
from edgepose.model_files.recipes import read_recipes
from edgepose.pipeline.single_network import Pipeline
from edgepose.pipeline.top_down import build_pipeline
from tests.support import cuda_driver
from tests.support.models import make_mixing_model

CENTROID = ModelSpec(input_size=(128, 128), size_multiple=32)
YOLO = replace(CENTROID, decoder="yolo")
TOP_DOWN = ModelSpec(
    decoder="heatmap", multi_person=False, input_size=(64, 48), fit_to_frame=False, size_multiple=4, max_batch=32
)
BOXES = np.array([(200, 64, 600, 500), (300, 100, 500, 300), (0, 0, 900, 570)])


def open_validated_pipeline(model, **options):
    return closing(Pipeline(open_engine(EngineBuilder(**options).build(model), "the engine")))


def assert_matches_cpu(pipeline, model, person_frame):
    boxes = None if pipeline.spec.multi_person else BOXES
    for frame in (person_frame, person_frame[:, ::-1], person_frame[::-1], person_frame):
        actual = pipeline(frame, boxes, 0.3)
        expected = build_pipeline(create_cpu_runners([model]))(frame, boxes, 0.3)
        assert len(expected)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=0.01)
        if boxes is None:  # the crops' rounding moves the maximum of a flat map
            np.testing.assert_allclose(actual.keypoints, expected.keypoints, atol=0.01)


@pytest.mark.parametrize("spec", [CENTROID, YOLO, TOP_DOWN], ids=lambda spec: spec.decoder)
def test_valid_fast_paths_are_enabled_and_validated_once(fake, spec):
    engine = EngineBuilder().build(make_mixing_model(spec))
    with closing(open_engine(engine, "it")) as runner:
        assert set(runner.fast_paths) == set(FastPath) - (
            {FastPath.MAPPED_MEMORY} if not fake.cuda.integrated else set()
        )
    fake.state.enqueues = 0
    open_engine(engine, "it").close()
    assert fake.state.enqueues == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "mutation"),
    [
        (CENTROID, ("offsets[(2 * map + 1) * cells + cell]", "offsets[2 * map * cells + cell]")),
        (CENTROID, ("packed[frame.is_rgb ? 2 : 0]", "packed[0]")),
        (CENTROID, ("x / 2 * frame.chroma_step", "x / 2")),
        (YOLO, ("output[4 * anchors + anchor] >=", "output[3 * anchors + anchor] >=")),
        (TOP_DOWN, ("v = pixel / width % height;", "v = 1 + pixel / width % height;")),
        (TOP_DOWN, ("turn == 2 ? flipped_v : flipped_u", "turn == 2 ? flipped_v : u")),
        (TOP_DOWN, ("turn == 2 ? flipped_u : v", "turn == 2 ? u : v")),
        (TOP_DOWN, ("corners[2 * number] = left,", "corners[2 * number] = left + 1,")),
    ],
)
def test_faulty_kernel_is_disabled_at_load_and_poses_stay_correct(install_fake, caplog, person_frame, spec, mutation):
    install_fake("fake-jetpack-5", cuda_driver.compile_host_kernels(mutation))
    model = make_mixing_model(spec)
    for _ in range(2):  # the second iteration uses the cached validation result
        caplog.clear()
        with caplog.at_level(logging.WARNING, "edgepose"), open_validated_pipeline(model) as pipeline:
            assert pipeline.runner.fast_paths == [FastPath.MAPPED_MEMORY, FastPath.GRAPHS]
            assert_matches_cpu(pipeline, model, person_frame)
        assert "without CUDA kernels" in caplog.text


@pytest.mark.parametrize(
    ("failure_flag", "path"), [("mapping_is_broken", FastPath.MAPPED_MEMORY), ("graphs_do_nothing", FastPath.GRAPHS)]
)
def test_driver_failure_disables_only_the_affected_path(install_fake, person_frame, failure_flag, path):
    setattr(install_fake("fake-jetpack-5").cuda, failure_flag, 1)
    model = make_mixing_model(CENTROID)
    with open_validated_pipeline(model) as pipeline:
        assert set(pipeline.runner.fast_paths) == set(FastPath) - {path}
        assert_matches_cpu(pipeline, model, person_frame)


def test_changed_kernels_are_revalidated(install_fake):
    install_fake("fake-desktop")
    engine = EngineBuilder().build(make_mixing_model(CENTROID))
    assert not validate_fast_paths(engine, "it")[FastPath.KERNELS]
    install_fake("fake-desktop", cuda_driver.compile_host_kernels(("packed[frame.is_rgb ? 2 : 0]", "packed[0]")))
    assert validate_fast_paths(engine, "it")[FastPath.KERNELS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe"), [("yolo11n-pose.onnx", None), ("tinypose-256x192.onnx", "conversion/tinypose.toml")]
)
def test_real_models_agree_with_the_cpu_from_several_threads_and_leak_nothing(fake, data, person_frame, name, recipe):
    shape_options = ShapeOptions(
        size=None if recipe else 320, batch=2 if recipe else None, description=read_recipes(recipe).model
    )
    model = load_source(data / "models" / name, shape_options).graphs[0]
    frames = [np.roll(person_frame, 20 * index, 1) for index in range(3)]
    boxes = BOXES[:1] if recipe else None
    expected = [build_pipeline(create_cpu_runners([model]))(frame, boxes, 0.3) for frame in frames]
    with open_validated_pipeline(model) as pipeline, ThreadPoolExecutor(3) as pool:
        assert FastPath.KERNELS in pipeline.runner.fast_paths
        for actual, expected_poses in zip(
            pool.map(lambda frame: pipeline(frame, boxes, 0.3), frames * 3), expected * 3
        ):
            is_confident = expected_poses.keypoint_scores > 0.3
            assert (
                is_confident.sum() > 5 and np.abs(actual.keypoints - expected_poses.keypoints)[is_confident].max() < 0.5
            )
    assert (fake.cuda.allocations, fake.cuda.graphs, fake.cuda.pushed) == (0, 0, 0)


@pytest.mark.slow
def test_varying_person_count_replays_graphs(fake, data, tmp_path):
    save_engines([EngineBuilder().build(make_mixing_model(TOP_DOWN))], tmp_path / "pose.engine")
    counts = []
    detector = PoseEstimator(data / "models/yolox-nano.onnx", backend="onnxruntime")
    with detector, PoseEstimator(tmp_path / "pose.engine") as engine:
        fake.cuda.launches = 0
        for frame, detections in itertools.islice(detector.stream(data / "data/videos/campus.mp4"), 150):
            counts.append(len(engine(frame, detections.boxes)))
    assert len(set(counts)) > 2
    assert fake.cuda.launches >= 0.95 * np.count_nonzero(counts)


def test_tiled_frames_replay_graphs(fake, tmp_path, person_frame):
    save_engines([EngineBuilder().build(make_mixing_model(replace(YOLO, threshold=0.99)))], tmp_path / "pose.engine")
    with PoseEstimator(tmp_path / "pose.engine", tile=512) as engine:
        fake.cuda.launches = 0
        for _ in range(10):
            engine(cv2.resize(person_frame, (1280, 720)))
    assert fake.cuda.launches >= 0.95 * 10 * (1 + 6)


def test_graph_capture_keeps_legacy_stream_usable(install_fake):
    install_fake("fake-desktop")
    device = get_cuda_device()
    statuses = []

    def use_legacy_stream():
        statuses.append(cuda_driver.load_driver().cuStreamSynchronize(ctypes.c_void_p()))

    with device.activate_context():
        for stream in (device.driver.Stream(), device.create_stream()):
            graph = CudaGraph.capture(stream.handle, use_legacy_stream)
            graph and graph.destroy()
        del stream
    assert statuses[0] != 0 and statuses[1] == 0


def test_a_dla_engine_is_never_captured(install_fake, person_frame):
    fake = install_fake("fake-jetpack-5")
    with open_validated_pipeline(make_mixing_model(replace(CENTROID, fit_to_frame=False)), dla_core=0) as pipeline:
        for _ in range(4):
            pipeline(person_frame)
    assert fake.cuda.launches == 0


def test_crops_read_device_memory_on_tegra(install_fake, person_frame):
    fake = install_fake("fake-jetpack-5")
    with open_validated_pipeline(make_mixing_model(TOP_DOWN)) as pipeline:
        fake.cuda.mapped_reads = fake.cuda.copied_bytes = 0
        pipeline.runner.set_input_crops(person_frame, Crops(BOXES, TOP_DOWN), False)
        assert pipeline.runner.download_inputs()[0].any()
    assert fake.cuda.mapped_reads == 0 and 0 < fake.cuda.copied_bytes < 1.01 * person_frame.nbytes


def test_gpu_unsupported_by_tensorrt_rtx_suggests_tensorrt(fake):
    engine = EngineBuilder().build(make_mixing_model(CENTROID))
    fake.state.load_error = (  # the message of TensorRT-RTX 1.7.1 on an H200
        "IRuntime::deserializeCudaEngine: Error Code 6: API Usage Error (The engine cannot run on this GPU, which has "
        "compute capability 9.0. Supported compute capabilities: None. TensorRT-RTX does not support this compute "
        "capability, so the engine cannot be rebuilt for it. In throwUnlessComputeCapSupported )"
    )
    with pytest.raises(edgepose.BackendError, match="does not support this GPU; run `pip install tensorrt`"):
        open_engine(engine, "it")


def test_runtime_initialization_failure_raises_backend_error(fake):
    engine = EngineBuilder().build(make_mixing_model(CENTROID))
    fake.state.fail_runtime = True
    with pytest.raises(edgepose.BackendError, match="initialization failure"):
        open_engine(engine, "it")


def allocate_too_much_memory(*arguments):
    with get_cuda_device().activate_context():
        get_cuda_device().driver.mem_alloc(1 << 60)


def log_failed_allocation(*arguments):
    library = load_tensorrt()
    library.logger.log(library.trt.ILogger.Severity.ERROR, "Cuda Runtime (out of memory)")
    raise library.pop_error("TensorRT could not run the engine")


def raise_other_error(*arguments):
    raise edgepose.BackendError("not out of memory")


@pytest.mark.parametrize(
    ("fail", "is_cached"),
    [(allocate_too_much_memory, False), (log_failed_allocation, False), (raise_other_error, True)],
)
def test_validation_error_is_cached_unless_it_is_a_memory_error(install_fake, monkeypatch, fail, is_cached):
    install_fake("fake-desktop")
    engine = EngineBuilder().build(make_mixing_model(CENTROID))
    with monkeypatch.context() as patch:
        patch.setattr(fast_paths, "_find_mismatches", fail)
        assert "out of memory" in validate_fast_paths(engine, "it")[FastPath.GRAPHS]
    assert bool(validate_fast_paths(engine, "it")[FastPath.GRAPHS]) == is_cached
