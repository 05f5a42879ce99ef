"""Decoded frames stay YUV until something reads their BGR image."""

import copy
import gc
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import cv2
import numpy as np
import pytest

from edgepose import PoseEstimator, Poses, convert
from edgepose.core.yuv import YuvFrame
from edgepose.media.sources.opening import open_source
from edgepose.pipeline.top_down import TopDownPipeline
from edgepose.runtime import worker_pool
from edgepose.runtime.streaming import stream_poses
from edgepose.serve.cameras import open_cameras
from edgepose.serve.server import Server
from tests.support.files import HOURGLASS_ONNX
from tests.support.media import H264, record_conversions, run_ffmpeg
from tests.support.people import write_video
from tests.support.rtsp import RtspCamera
from tests.support.service import wait_until

FRAME_COUNT = 40
PATTERN = f"-f lavfi -i testsrc2=size=160x96:rate=100:duration={FRAME_COUNT / 100}"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return run_ffmpeg(f"{PATTERN} {H264}", tmp_path_factory.mktemp("clip") / "clip.mp4")


@pytest.fixture
def conversions(monkeypatch):
    return record_conversions(monkeypatch)


@pytest.fixture
def yuv_threads(monkeypatch):
    """Replace the pipeline with one that reads no BGR, as on a GPU. Return the thread that got each `YuvFrame`."""
    threads = []

    def batch(self, frames, *arguments):
        threads.extend(threading.current_thread() for frame in frames if isinstance(frame, YuvFrame))
        return [Poses.empty() for _ in frames]

    monkeypatch.setattr(TopDownPipeline, "batch", batch)
    return threads


def estimate_empty_poses(frame):
    return Poses.empty()


@pytest.mark.parametrize(
    ("options", "plane_count", "matrix", "full_range"),
    [
        (f"{H264} -vf scale=162:98,setsar=1", 3, "bt601", False),
        (f"{H264} -colorspace bt709", 3, "bt709", False),
        (f"{H264} -colorspace bt709 -color_range pc", 3, "bt709", True),
        ("-c:v mjpeg -pix_fmt yuvj420p", 3, "bt601", True),
        ("-c:v rawvideo -pix_fmt nv12", 2, "bt601", False),
    ],
)
def test_planes_are_ffmpegs_samples_and_outlive_the_decoder(
    tmp_path, conversions, options, plane_count, matrix, full_range
):
    path = run_ffmpeg(f"{PATTERN} {options}", tmp_path / "a.mkv")
    frames = [frame.pixels for frame in open_source(path).iterate_frames()]
    gc.collect()
    assert {(len(frame.planes), frame.matrix, frame.full_range) for frame in frames} == {
        (plane_count, matrix, full_range)
    }
    planes = [plane for frame in frames for plane in frame.planes]
    assert not any(plane.flags.owndata or plane.flags.writeable for plane in planes)
    expected = np.fromfile(run_ffmpeg(f"-i {path} -f rawvideo", tmp_path / "a.yuv"), np.uint8)
    samples = np.concatenate([plane.ravel() for plane in planes])
    assert np.abs(samples.astype(int) - expected).max() <= ("mjpeg" in options)  # JPEG's IDCT is not bit-exact
    assert not conversions


@pytest.mark.parametrize(
    ("options", "size"),
    [
        (f"{H264} -aspect 10:3", (96, 320)),
        ("-c:v ffv1 -s 161x97 -vf setsar=1 -aspect 161:97", (97, 161)),
        ("-c:v ffv1 -pix_fmt yuv444p", (96, 160)),
    ],
)
def test_other_layouts_are_converted_when_decoded(tmp_path, options, size):
    frames = list(open_source(run_ffmpeg(f"{PATTERN} {options}", tmp_path / "a.mkv")).iterate_frames())
    assert all(frame.pixels.shape == (*size, 3) and frame.pixels.flags.c_contiguous for frame in frames)


def test_concurrent_conversions_equal_sequential_ones(clip):
    expected = [frame.image for frame in open_source(clip).iterate_frames()]
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(lambda frame: frame.image, list(open_source(clip).iterate_frames())))
    np.testing.assert_array_equal(images, expected)


@pytest.mark.parametrize("core_count", [1, 2])
def test_stream_converts_nothing_unless_the_image_is_read(
    estimator, clip, conversions, yuv_threads, monkeypatch, core_count
):
    monkeypatch.setattr(worker_pool, "get_usable_core_count", lambda: core_count)
    results = list(estimator.stream(clip, track=True))
    assert {(result.size, result.to_dict()["width"]) for result in results} == {((96, 160), 160)}
    assert len(yuv_threads) == FRAME_COUNT and not conversions

    frame, poses = results[3]
    assert frame is results[3].frame and poses is results[3].poses
    assert frame.shape == (96, 160, 3) and len(conversions) == 1


@pytest.mark.integration
def test_run_converts_only_for_drawing(cli, clip, tmp_path, conversions, yuv_threads):
    cli.succeeds("run", clip, "--track", "--json", tmp_path / "out.jsonl")
    assert len(yuv_threads) == FRAME_COUNT and not conversions
    cli.succeeds("run", clip, "--save", tmp_path / "out.mp4")
    assert len(conversions) == FRAME_COUNT


def test_serve_converts_nothing_and_estimates_cameras_in_parallel(cli, clip, conversions, yuv_threads, monkeypatch):
    publish = Server.publish
    publish_count = itertools.count()

    def publish_then_stop(server, result):
        publish(server, result)
        if next(publish_count) == 6:
            server._source.stop.set()
        wait_until(lambda: all(reader.latest_item for reader in server._source._readers.values()))  # a saturated model

    monkeypatch.setattr(worker_pool, "get_usable_core_count", lambda: 2)
    monkeypatch.setattr(Server, "publish", publish_then_stop)
    cli.succeeds("serve", clip, clip, "--port", 0)
    assert len(set(yuv_threads) - {threading.current_thread()}) == 2 and not conversions


def test_one_camera_is_estimated_on_the_callers_thread(estimator, clip, conversions, yuv_threads):
    with closing(estimator.stream(open_cameras([str(clip)], []))) as results:
        next(results)
        yuv_threads.clear()
        next(results)
    assert yuv_threads == [threading.current_thread()] and not conversions


@pytest.mark.slow
def test_a_network_camera_converts_nothing(tmp_path, person_frame, conversions):
    camera = RtspCamera(tmp_path, person_frame, width=256)
    camera.start()
    try:
        with closing(stream_poses(camera.url, estimate_empty_poses)) as results:
            assert {result.size for result in itertools.islice(results, 5)} == {(144, 256)}
    finally:
        camera.kill()
    assert not conversions


def test_the_decoding_thread_converts_only_while_images_are_read(clip, conversions):
    in_flight_limit = 6  # two queues of one frame, and one frame in each thread
    for result in stream_poses(clip, estimate_empty_poses):
        if result.index < 20:
            assert result.frame.shape == (96, 160, 3)
    assert conversions.count(threading.current_thread()) <= in_flight_limit
    assert 20 <= len(conversions) <= 20 + in_flight_limit


def test_a_cameras_thread_converts_while_images_are_read(clip, conversions):
    with closing(stream_poses(open_cameras([str(clip)], []), estimate_empty_poses)) as results:
        assert next(results).frame.shape == (96, 160, 3)
        next(results)
        wait_until(lambda: set(conversions) - {threading.current_thread()})


@pytest.mark.parametrize("options", [H264, "-c:v qtrle", "-c:v rawvideo -pix_fmt bgr24"])
def test_drawing_on_a_frame_changes_no_later_frame(tmp_path, options):
    path = run_ffmpeg(f"{PATTERN} {options}", tmp_path / "a.mov")
    expected = [frame.image for frame in open_source(path).iterate_frames()]
    for frame, image in zip(open_source(path).iterate_frames(), expected):
        np.testing.assert_array_equal(frame.image, image)
        frame.image[:] = 0


def test_drawing_on_a_frame_changes_no_poses(estimator, person_frame, tmp_path):
    path = write_video(tmp_path / "a.mp4", [np.roll(person_frame, 4 * index, 1) for index in range(6)])
    expected = [result.poses.to_dict() for result in estimator.stream(path, find_every=2)]
    assert all(record["people"] for record in expected)
    for (frame, poses), record in zip(estimator.stream(path, find_every=2), expected):
        cv2.rectangle(frame, (0, 0), frame.shape[1::-1], (0, 0, 0), cv2.FILLED)
        assert poses.to_dict() == record


def test_a_result_can_be_pickled_and_copied(clip):
    result = list(stream_poses(clip, estimate_empty_poses))[5]
    for duplicate in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert duplicate.to_dict() == result.to_dict()
        np.testing.assert_array_equal(duplicate.frame, result.frame)


@pytest.mark.slow
def test_tensorrt_reads_a_video_without_conversion(install_fake, tmp_path, person_frame, conversions):
    install_fake("fake-desktop")
    path = write_video(tmp_path / "a.mp4", [person_frame] * 3)
    convert(HOURGLASS_ONNX, tmp_path / "pose.engine", precision="fp32", size=192, verify=False)
    with PoseEstimator(tmp_path / "pose.engine") as estimator:
        results = list(estimator.stream(path))
    assert all(len(result.poses) for result in results) and not conversions
