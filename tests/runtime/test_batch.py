import collections
import itertools
import threading
import time
from contextlib import closing

import cv2
import numpy as np
import pytest

from edgepose import InputError, ModelSpec, PoseEstimator, Poses
from edgepose.media.sources import live
from edgepose.media.sources.cameras import Camera
from edgepose.pipeline.single_network import Pipeline
from edgepose.runtime.streaming import stream_model
from tests.support.models import RedSpotRunner, make_red_spot_image
from tests.support.service import ScriptedCapture, wait_until

TOP_DOWN = ModelSpec(decoder="heatmap", multi_person=False, fit_to_frame=False, pad_value=0, max_batch=4)


@pytest.fixture(scope="module")
def frames(person_frame):
    small = cv2.resize(person_frame[:, 180:720], None, fx=0.5, fy=0.5)
    return [person_frame, np.zeros((90, 70, 3), np.uint8), np.hstack([small, small[:, ::-1]]), small]


def assert_batches_close(batch, singles):
    assert [len(poses) for poses in batch] == [len(poses) for poses in singles]
    for poses, expected in zip(batch, singles):
        np.testing.assert_allclose(poses.keypoints, expected.keypoints, atol=0.1, rtol=0)
        np.testing.assert_allclose(poses.scores, expected.scores, atol=1e-3)


def test_batch_matches_single_calls(estimator, frames):
    batch = estimator.batch(frame for frame in frames)
    assert len(batch[0]) == 1 and len(batch[1]) == 0
    assert_batches_close(batch, [estimator(frame) for frame in frames])
    assert_batches_close(estimator.batch(frames[3][None, ..., ::-1], color="rgb"), batch[3:])
    assert estimator.batch([]) == []


@pytest.mark.slow
def test_crops_of_all_frames_run_in_one_batch(data, frames):
    options = {"recipe": "tinypose", "detector": "ds-hourglass", "backend": "onnxruntime", "precision": "fp32"}
    with PoseEstimator(data / "models/tinypose-256x192.onnx", **options) as top_down_estimator:
        steps = []
        top_down_estimator.model.stages[1].on_step = steps.append
        batch = top_down_estimator.batch(frames)
        assert steps.count("network") == 1 and sum(map(len, batch)) >= 4
        assert_batches_close(batch, [top_down_estimator(frame) for frame in frames])


def test_crops_across_batch_boundaries_map_to_their_frames():
    spots = [(60, 50), (30, 90), (100, 40), (45, 45)]
    counts = [3, 0, 6, 1]
    images = [make_red_spot_image((120 + 10 * n, 140), x, y, 3) for n, (x, y) in enumerate(spots)]
    boxes = [[[x - 20 - n, y - 25, x + 20, y + 25] for n in range(count)] for (x, y), count in zip(spots, counts)]
    boxes[2][5] = [500, 500, 600, 600]
    runner = RedSpotRunner(TOP_DOWN.resized("64x64"))
    batch = Pipeline(runner).batch(images, boxes)
    assert [len(inputs[0]) for inputs in runner.batches] == [4, 4, 2] and list(map(len, batch)) == counts
    for poses, spot in zip(batch, spots):
        assert np.abs(poses.keypoints[:5] - spot).max(initial=0) < 2
    assert batch[2].scores[5] == 0 < batch[2].scores[4]


def test_invalid_batch_arguments_raise_specific_errors(estimator, person_frame):
    for invalid_frames in (person_frame, None, "photo.jpg"):
        with pytest.raises(InputError, match="list of frames"):
            estimator.batch(invalid_frames)
    with pytest.raises(InputError, match="is None"):
        estimator.batch([person_frame, None])
    with pytest.raises(InputError, match="2 frames"):
        estimator.batch([person_frame, person_frame], [[[0, 0, 9, 9]]])


@pytest.mark.parametrize(("seconds", "max_batch_size"), [(1e6, 3), (0, 1)], ids=["quick model", "slow model"])
def test_cameras_are_batched_fairly_and_stalled_camera_blocks_none(monkeypatch, estimator, seconds, max_batch_size):
    monkeypatch.setattr("edgepose.runtime.worker_pool.get_usable_core_count", lambda: 1)
    monkeypatch.setattr(live, "_BATCH_SECONDS", seconds)
    unblocked = threading.Event()
    sizes = []
    cameras = [Camera(name, ScriptedCapture) for name in "abc"]
    source = live.LiveSource([*cameras, Camera("stalled", lambda: ScriptedCapture(wait=unblocked.wait))])

    def batch(frames):
        sizes.append(len(frames))
        wait_until(lambda: all(source._readers[name].latest_item for name in "abc"))  # it is slower than the cameras
        return [Poses.empty()] * len(frames)

    with closing(stream_model(source, estimator.model, False, 0.5, lambda _: batch)) as results:
        frame_counts = collections.Counter(result.source for result in itertools.islice(results, 3, 33))
        unblocked.set()
    assert (
        frame_counts.keys() == set("abc")
        and max(frame_counts.values()) - min(frame_counts.values()) <= 2
        and max(sizes) == max_batch_size
    )


def test_frame_timeout_marks_camera_lost_and_hung_driver_stops_heartbeat(monkeypatch):
    is_streaming = threading.Event()
    heartbeats = []
    blocking_camera = Camera("a", lambda: ScriptedCapture(wait=lambda: time.sleep(0.01) or is_streaming.wait()))
    source = live.LiveSource([blocking_camera, Camera("b", ScriptedCapture)])
    source.heartbeat = lambda: heartbeats.append(1)
    is_streaming.set()
    with closing(source.iterate_frames()) as frames:
        wait_until(lambda: next(frames).source == "a")
        is_streaming.clear()
        monkeypatch.setattr(live, "_FRAME_TIMEOUT_SECONDS", 0.2)
        monkeypatch.setattr(live, "_STALL_TIMEOUT_SECONDS", 0.1)
        wait_until(lambda: source.get_camera_states()["a"] is live.CameraState.LOST)
        heartbeat_count = len(heartbeats)
        _ = next(frames)
        is_streaming.set()
    assert len(heartbeats) == heartbeat_count > 0


def test_stream_accepts_any_iterable_without_prefetching(estimator, frames):
    def generate_in_one_buffer():
        buffer = frames[3].copy()
        yield buffer
        buffer[:] = 0
        yield buffer, 7.5

    observed = [
        (bool(result.poses), result.index, result.time) for result in estimator.stream(generate_in_one_buffer())
    ]
    assert observed == [(True, 0, 0), (False, 1, 7.5)]
    assert [poses.ids is None for _, poses in estimator.stream(frames[1:2], track=True)] == [False]
    assert list(estimator.stream([])) == []
    with pytest.raises(InputError, match="many frames"):
        estimator.stream(frames[0])
