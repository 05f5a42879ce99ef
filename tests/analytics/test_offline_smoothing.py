from dataclasses import replace

import numpy as np
import pytest

from edgepose import InputError, Poses, smooth_tracks
from tests.support.people import create_standing_poses


def create_track(times):
    return [replace(create_standing_poses((100 * time, 50)), ids=[7], classes=[2], time=time) for time in times]


def test_noise_falls_and_motion_has_no_lag_at_irregular_times():
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.uniform(0.02, 0.05, 150))
    expected = np.array([create_standing_poses((40 * np.sin(2 * np.pi * time), 0)).keypoints for time in times])
    noisy = expected + rng.normal(0, 2, expected.shape)
    frames = [replace(poses, keypoints=points) for poses, points in zip(create_track(times), noisy)]
    smoothed = np.array([poses.keypoints for poses in smooth_tracks(frames)])
    assert np.std(smoothed - expected) < 1.1  # a lag of one frame would add 4 px
    assert np.allclose([poses.keypoints for poses in frames], noisy, atol=1e-3)


def test_short_gaps_are_filled_and_long_ones_are_not():
    expected = create_track(np.arange(40) / 10)
    frames = create_track(np.arange(40) / 10)
    for index in (5, 6, 7, *range(20, 30)):
        frames[index] = frames[index][:0]
    for index in (0, 12, *range(32, 38)):
        frames[index].keypoints[0, 9] = 999
        frames[index].keypoint_scores[0, 9] = 0
    smoothed = smooth_tracks(frames)
    assert [index for index, poses in enumerate(smoothed) if not len(poses)] == list(range(20, 30))
    for index in (1, 5, 6, 7, 12, 19, 30, 31, 38):
        for name in ("keypoints", "keypoint_scores", "boxes", "scores", "ids", "classes", "time"):
            assert getattr(smoothed[index], name) == pytest.approx(getattr(expected[index], name), abs=1e-3)
    assert [smoothed[index][0]["left_wrist"] for index in (0, 34)] == [(999, 999, 0)] * 2


def test_tracks_are_independent_and_tentative_ones_are_unchanged():
    positions = np.random.default_rng(0).uniform(0, 500, (10, 2))
    frames = [replace(create_standing_poses((0, 0), (300, 0), position), ids=[1, 2, -1]) for position in positions]
    frames[4] = frames[4][::-1]
    for poses, smoothed in zip(frames, smooth_tracks(frames, np.arange(10) / 30)):
        assert smoothed.keypoints == pytest.approx(poses.keypoints, abs=1e-3)
    assert smooth_tracks([]) == [] and len(smooth_tracks([Poses.empty()], [0])) == 1


def test_invalid_input_is_refused():
    for arguments, options, message in (
        ((create_track([1, 0]),), {}, "increasing"),
        (([create_standing_poses((0, 0))],), {}, "timestamps"),
        (([create_standing_poses((0, 0))], [0]), {}, "no track ids"),
        (([],), {"window_seconds": -1}, "window_seconds"),
    ):
        with pytest.raises(InputError, match=message):
            smooth_tracks(*arguments, **options)


@pytest.mark.parametrize("score", [0, 1])
def test_nan_keypoint_is_unseen_and_does_not_spread(score):
    expected = create_track(np.arange(12) / 30)
    frames = create_track(np.arange(12) / 30)
    for index in (3, 10, 11):
        frames[index].keypoints[0, 9] = np.nan
        frames[index].keypoint_scores[0, 9] = score
    smoothed = smooth_tracks(frames)
    for index in range(10):
        assert smoothed[index].keypoints == pytest.approx(expected[index].keypoints, abs=1e-3)
