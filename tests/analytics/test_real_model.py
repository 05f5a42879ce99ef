"""Events through the default model: on animated images of real people, and on videos that contain none."""

import numpy as np
import pytest

from edgepose import EventMonitor, read_image
from edgepose.analytics.angles import DEFAULT_TRIPLETS
from tests.support.animation import move_left_arm, warp_left_arm

pytestmark = pytest.mark.slow
FPS = 10


def detect_events(estimator, source, repetitions):
    monitor = EventMonitor("fall,raised-hand,wave", repetitions)
    results = [(result.poses, result.time, result.events) for result in estimator.stream(source, track=True)]
    assert sum(len(poses) for poses, _, _ in results) > len(results) / 2
    return [event for result in results for event in monitor.update(*result)]


@pytest.fixture(params=["0268", "0642"])
def animate_arm(request, data, estimator):
    """Return a function that yields timed frames of an LSP athlete, given the left arm's two angles per frame."""
    image = np.pad(read_image(data / f"data/lsp/images/im{request.param}.jpg"), ((40, 10), (40, 60), (0, 0)), "edge")
    poses = estimator(image)
    keypoints = poses.keypoints[poses.scores.argmax()]
    hanging_keypoints = keypoints.copy()
    lengths = np.linalg.norm(np.diff(keypoints[[5, 7, 9]], axis=0), axis=1)
    hanging_keypoints[[7, 9]] = keypoints[5] + np.outer(lengths.cumsum(), (0, 1))

    def generate_frames(shoulder_angles, elbow_angles):
        for index, angles in enumerate(np.broadcast(shoulder_angles, elbow_angles)):
            yield warp_left_arm(image, keypoints, move_left_arm(hanging_keypoints, *angles)), index / FPS

    return generate_frames


def test_a_raised_hand(estimator, animate_arm):
    frames = animate_arm(np.interp(range(20), [2, 8], [40, 135]), np.interp(range(20), [2, 8], [0, 35]))
    assert [(event.kind, event.side) for event in detect_events(estimator, frames, ())] == [("raised-hand", "left")]


def test_a_wave(estimator, animate_arm):
    frames = animate_arm(60, 100 + 30 * np.sin(2 * np.pi * np.arange(30) / FPS))
    assert [(event.kind, event.side) for event in detect_events(estimator, frames, ())] == [("wave", "left")]


def test_repetitions(estimator, animate_arm):
    frames = animate_arm(25 + 85 * np.sin(np.pi * np.arange(50) / 16) ** 2, 0)
    events = detect_events(estimator, frames, "left_shoulder,left_knee")
    assert [(event.angle, event.count) for event in events] == [("left_shoulder", count) for count in (1, 2, 3)]


@pytest.mark.parametrize("name", ["room", "campus"])
def test_people_who_walk_and_stand_raise_no_event(estimator, data, name):
    assert detect_events(estimator, data / f"data/videos/{name}.mp4", list(DEFAULT_TRIPLETS)) == []
