"""Compares the default model, run as one CUDA graph, with the CPU backend. The fakes run the kernels as host code."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
import pytest

import edgepose
from edgepose import PoseEstimator
from edgepose.backends.tensorrt import shared_engine
from edgepose.backends.tensorrt.cuda_kernels import read_compiled_kernels
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.core.spec import ModelSpec
from edgepose.core.yuv import YuvFrame
from edgepose.graph import editing
from edgepose.graph.models import read_graphs
from edgepose.model_files.engine_file import save_engines
from edgepose.model_files.paths import SAMPLES_DIRECTORY, resolve_model_path
from edgepose.runtime import worker_pool
from tests.support import cuda_driver
from tests.support.models import make_mixing_model

YUV_TO_BGR = {"nv12": cv2.COLOR_YUV2BGR_NV12, "i420": cv2.COLOR_YUV2BGR_I420}


def build_engine(directory, graphs=None):
    graphs = graphs or read_graphs(resolve_model_path(None).read_bytes(), "the default model")
    save_engines([EngineBuilder().build(graph) for graph in graphs], directory / "pose.engine")
    return directory / "pose.engine"


def create_crowd(count, size=(720, 1280)):
    """Return a frame with `count` people in a grid. Their sizes differ, so that their scores do."""
    person = edgepose.read_image(SAMPLES_DIRECTORY / "astronaut.jpg")[:, 20:380]
    frame = np.full((*size, 3), 128, np.uint8)
    row_count, column_count = (2, 5) if count <= 10 else (4, 10)
    cell_height = size[0] // row_count
    cell_width = size[1] // column_count
    for index in range(count):
        scale = 0.95 - 0.2 * index / count
        image = cv2.resize(person, (int(cell_width * scale), int(cell_height * scale)), interpolation=cv2.INTER_AREA)
        cell = frame[index // column_count * cell_height :, index % column_count * cell_width :]
        cell[: image.shape[0], : image.shape[1]] = image
    return frame


def encode_frame(frame, color):
    if color not in YUV_TO_BGR:
        return frame if color == "bgr" else frame[..., ::-1].copy()
    planar = cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420)
    if color == "nv12":
        planar[len(frame) :] = planar[len(frame) :].reshape(2, -1).T.reshape(-1, frame.shape[1])
    return planar


def assert_same_poses(actual, expected, tolerance=0.5):
    assert len(actual) == len(expected)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=0.01)
    if len(actual):  # people with nearly equal scores may be in either order
        actual = actual[np.abs(expected.boxes[:, None] - actual.boxes).sum(2).argmin(1)]
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=tolerance)
    np.testing.assert_allclose(actual.keypoint_scores, expected.keypoint_scores, atol=0.02)
    np.testing.assert_allclose(actual.keypoints, expected.keypoints, atol=tolerance)


def reset_counters(cuda):
    cuda.launches = cuda.synchronizations = cuda.downloaded_bytes = cuda.kernel_launches = 0


@pytest.fixture
def install_fake(install_fake, monkeypatch, session_cache):
    """Keep each machine's cache for the session, so that an engine is validated once for each build of the kernels."""

    def install_with_session_cache(machine, *kernels):
        monkeypatch.setenv("EDGEPOSE_CACHE", str(session_cache / machine))
        return install_fake(machine, *kernels)

    return install_with_session_cache


@pytest.fixture
def engine(gpu, tmp_path):
    if not read_compiled_kernels():
        pytest.skip("needs the kernels: nvcc for a GPU, or g++ for a fake")
    with PoseEstimator(build_engine(tmp_path)) as estimator:
        assert estimator.model.is_fused
        yield estimator


@pytest.fixture
def desktop(install_fake):
    return install_fake("fake-desktop")


@pytest.mark.slow
def test_single_launch_synchronizes_once_per_frame(fake, tmp_path):
    with PoseEstimator(build_engine(tmp_path)) as estimator:
        for count, color in ((0, "bgr"), (1, "nv12"), (3, "i420"), (8, "bgr")):
            frame = encode_frame(create_crowd(count, (1080, 1920)), color)
            for _ in range(3):
                estimator(frame, color=color)
            reset_counters(fake.cuda)
            allocations = fake.cuda.allocations
            enqueues = fake.state.enqueues
            assert len(estimator(frame, color=color)) == count
            assert (fake.cuda.launches, fake.cuda.synchronizations, fake.cuda.kernel_launches) == (1, 1, 0)
            assert (fake.state.enqueues, fake.cuda.allocations) == (enqueues, allocations)
            assert 0 < fake.cuda.downloaded_bytes < 16_000
    assert (fake.cuda.allocations, fake.cuda.graphs, fake.cuda.pushed) == (0, 0, 0)


@pytest.mark.parametrize("decoder", ["centroid", "yolo"])
@pytest.mark.parametrize("color", ["bgr", "nv12"])
def test_single_launch_serves_a_one_network_model(desktop, tmp_path, decoder, color):
    spec = ModelSpec(input_size=(128, 128), size_multiple=32, decoder=decoder, threshold=0.3)
    frame = np.zeros((128, 128, 3), np.uint8)
    frame[:30, :40] = edgepose.read_image(SAMPLES_DIRECTORY / "astronaut.jpg")[90:120, 200:240]
    encoded = encode_frame(frame, color)
    with PoseEstimator(build_engine(tmp_path, [make_mixing_model(spec)])) as estimator:
        expected = estimator(cv2.cvtColor(encoded, YUV_TO_BGR[color]) if color in YUV_TO_BGR else frame)
        for _ in range(3):
            reset_counters(desktop.cuda)
            poses = estimator(encoded, color=color)
    assert len(expected)
    assert_same_poses(poses, expected, 1e-3)
    assert (desktop.cuda.launches, desktop.cuda.synchronizations, desktop.cuda.kernel_launches) == (1, 1, 0)


@pytest.mark.integration
def test_varying_person_count_matches_cpu(engine, estimator):
    frames = {count: create_crowd(count) for count in (0, 1, 3, 9, 39)}
    expected = {count: estimator(frame) for count, frame in frames.items()}
    assert [len(poses) for poses in expected.values()] == list(frames)
    for count in (0, 1, 9, 0, 3, 39, 1):
        assert_same_poses(engine(frames[count]), expected[count])


@pytest.mark.integration
def test_the_result_does_not_depend_on_the_predicted_batch_size(desktop, tmp_path):
    with PoseEstimator(build_engine(tmp_path)) as estimator:
        for _ in range(8):
            estimator(create_crowd(0))
        enqueues = desktop.state.enqueues
        reset_counters(desktop.cuda)
        estimator(create_crowd(0)[:, :700])
        assert desktop.state.enqueues == enqueues + 1  # an empty frame skips the pose network
        overflowing = estimator(create_crowd(5))
        assert desktop.cuda.synchronizations == 1 + 2
        assert len(overflowing) == 5
        assert_same_poses(overflowing, estimator(create_crowd(5)), 0.01)


@pytest.mark.integration
def test_horizontal_people_get_a_rotated_pass(engine, estimator, monkeypatch):
    frames = [np.rot90(create_crowd(3)[:400, :800], turns).copy() for turns in (1, 3)]
    results = [engine(frame) for frame in frames]
    for poses, frame in zip(results, frames):
        assert len(poses) >= 2
        assert_same_poses(poses, estimator(frame))
    monkeypatch.setattr(engine.model.stages[1].family, "select_quarter_turns", lambda poses: np.zeros(len(poses), int))
    assert engine(frames[0]).scores.sum() < results[0].scores.sum()


@pytest.mark.integration
def test_pixel_formats_match_cpu(engine, estimator):
    frame = create_crowd(3)
    for color in ("rgb", "nv12", "i420"):
        encoded = encode_frame(frame, color)
        expected = estimator(cv2.cvtColor(encoded, YUV_TO_BGR[color]) if color in YUV_TO_BGR else frame)
        assert len(expected) == 3
        assert_same_poses(estimator(encoded, color=color), expected, 0)
        assert_same_poses(engine(encoded, color=color), expected)
        boxes = expected.boxes[1:] + 2
        assert_same_poses(engine(encoded, boxes, color=color), estimator(encoded, boxes, color=color))


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "red", "blue"), [("bt601", 0.299, 0.114), ("bt709", 0.2126, 0.0722)])
def test_color_matrices_and_ranges_match_their_standards(desktop, tmp_path, matrix, red, blue, full_range):
    rng = np.random.default_rng(0)
    luma = rng.integers(16, 236, (64, 80), np.uint8)[:, :64]  # with padded rows
    u, v = rng.integers(16, 241, (2, 32, 40), np.uint8)[..., :32]
    y = luma / 1.0 if full_range else (luma - 16.0) * 255 / 219
    cb, cr = ((np.kron(plane, np.ones((2, 2))) - 128) * (1 if full_range else 255 / 224) for plane in (u, v))
    r = y + 2 * (1 - red) * cr
    b = y + 2 * (1 - blue) * cb
    expected = np.dstack([b, (y - red * r - blue * b) / (1 - red - blue), r]).clip(0, 255)
    frame = YuvFrame((luma, u, v), matrix, full_range, lambda: pytest.fail("the CPU converted the frame"))
    with PoseEstimator(build_engine(tmp_path, [make_mixing_model(ModelSpec(input_size=(64, 64)))])) as estimator:
        estimator(frame)
        assert np.abs(estimator.model.runner.download_inputs()[0][0] - expected).max() < 0.75


@pytest.mark.integration
def test_concurrent_calls_return_correct_poses(engine, estimator):
    frames = [create_crowd(count) for count in (0, 1, 2, 4)]
    expected = [estimator(frame) for frame in frames]
    with ThreadPoolExecutor(4) as pool:
        for poses, expected_poses in zip(pool.map(engine, frames * 4), expected * 4):
            assert_same_poses(poses, expected_poses)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"refine": 0}, {"refine": 2}, {"threshold": 0.0}, {"tile": 720}], ids=str)
def test_estimator_options_match_cpu(desktop, tmp_path, options):
    frame = create_crowd(4)
    with PoseEstimator(backend="onnxruntime", **options) as reference:
        expected = reference(frame)
    assert len(expected) >= 4
    with PoseEstimator(build_engine(tmp_path), **options) as estimator:
        for _ in range(2):
            assert_same_poses(estimator(frame), expected)


@pytest.mark.slow
@pytest.mark.parametrize("channel_count", [18, 34, 4, 86])
def test_nan_in_any_output_is_an_error(desktop, tmp_path, channel_count):
    def corrupt_output(output):
        if output.shape[1] == channel_count:
            output[0, -1, -1, -1] = np.nan
        return output

    with PoseEstimator(build_engine(tmp_path)) as estimator:
        desktop.state.spoil = corrupt_output
        with pytest.raises(edgepose.NonFiniteOutputError):
            estimator(create_crowd(1))
        desktop.state.spoil = None
        assert len(estimator(create_crowd(1))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mutation", "message"),
    [
        (("other_score > score ||", "other_score < score ||"), "the boxes differ"),
        (("intersection > max_iou *", "intersection > 2 * max_iou *"), "the boxes differ"),
        (("(left + right - step * width) / 2", "(left + right - step * height) / 2"), "the crops differ"),
    ],
)
def test_faulty_kernel_disables_only_the_single_launch(
    install_fake, tmp_path, caplog, estimator, person_frame, mutation, message
):
    install_fake("fake-desktop", cuda_driver.compile_host_kernels(mutation))
    with caplog.at_level(logging.WARNING, "edgepose"), PoseEstimator(build_engine(tmp_path)) as engine:
        assert not engine.model.is_fused and engine.model.stages[1].runner.has_gpu_postprocessing
        assert_same_poses(engine(person_frame), estimator(person_frame))
    assert "without the single launch" in caplog.text and message in caplog.text


@pytest.mark.integration
def test_a_cubic_pose_network_runs_in_stages(desktop, tmp_path, person_frame):
    graphs = read_graphs(resolve_model_path(None).read_bytes(), "the default model")
    editing.store_spec(graphs[1], replace(editing.read_spec(graphs[1]), interpolation="cubic"))
    with PoseEstimator(build_engine(tmp_path, graphs)) as estimator:
        assert not estimator.model.is_fused and len(estimator(person_frame)) == 1


@pytest.mark.integration
def test_frames_in_flight_share_the_engines_and_keep_their_order(fake, tmp_path, monkeypatch):
    monkeypatch.setattr(worker_pool, "get_usable_core_count", lambda: 3)
    monkeypatch.setattr(worker_pool, "_MIN_FRAME_COUNT", 4)
    frames = [create_crowd(index % 4) for index in range(9)]
    (tmp_path / "frames").mkdir()
    for index, frame in enumerate(frames):
        cv2.imwrite(str(tmp_path / f"frames/{index}.bmp"), frame)
    with PoseEstimator(build_engine(tmp_path)) as estimator:
        expected = [estimator(frame) for frame in frames]
        deserializations = fake.state.deserializations
        allocations = fake.cuda.allocations
        for result, expected_poses in zip(estimator.stream(tmp_path / "frames"), expected):
            assert_same_poses(result.poses, expected_poses, 0.01)
            if result.index == 3:
                assert fake.cuda.allocations > 3 * allocations  # each worker has buffers of its own
        assert (fake.state.deserializations == deserializations) == (fake.name != "fake-jetpack-5")
    assert (fake.cuda.allocations, fake.cuda.graphs, fake.cuda.pushed) == (0, 0, 0)


@pytest.mark.integration
def test_tensorrt_8_never_duplicates_a_large_engine(install_fake, tmp_path, monkeypatch, estimator):
    fake = install_fake("fake-jetpack-5")
    monkeypatch.setattr(shared_engine, "_MAX_DUPLICATED_PLAN_BYTES", 1000)
    with PoseEstimator(build_engine(tmp_path)) as engine:
        deserializations = fake.state.deserializations
        for count in (1, 1, 1, 3, 3, 3):
            assert_same_poses(engine(create_crowd(count)), estimator(create_crowd(count)))
        assert engine.model.is_fused and not engine.model.stages[0].runner.has_copies
    assert fake.state.deserializations == deserializations


@pytest.mark.slow
def test_single_launch_runs_the_main_job_from_convert_to_tracking(install_fake, cli, data, tmp_path, monkeypatch):
    fake = install_fake("fake-jetpack-6")
    cli.succeeds("convert", "-o", tmp_path / "pose.engine")
    monkeypatch.setattr(
        YuvFrame, "to_bgr", lambda self, convert=YuvFrame.to_bgr: conversions.append(1) or convert(self)
    )
    conversions = []
    PoseEstimator(tmp_path / "pose.engine").close()  # validation on the first load converts its sample frames
    conversions.clear()
    reset_counters(fake.cuda)
    video = data / "data/videos/campus.mp4"
    output = cli.succeeds("run", video, "--model", tmp_path / "pose.engine", "--track", "--frames", 50, "--json", "-")
    records = [json.loads(line) for line in output.splitlines()]
    assert len(records) == 50 and sum(person["id"] >= 0 for person in records[-1]["people"]) >= 3
    assert fake.cuda.launches >= 40 and not conversions
