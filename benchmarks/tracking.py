"""The smoothing's gain, lag and jitter: `python -m benchmarks.tracking [MODEL]`. The tests use the same metrics."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Callable, Sequence

import cv2
import numpy as np

from benchmarks.data import get_data_path
from edgepose import PoseEstimator, Poses, Tracker, read_image
from edgepose.core.arrays import Array

TORSO = [5, 6, 11, 12]
FRAME_RATES = (15, 30, 60)
FREQUENCIES = (0.5, 1, 2, 2.7, 4)
VIDEO_RATE = 10
STILL_FRAMES = 15


def track_frames(frames: Sequence[Poses], rate: float, threshold: float = 0.0) -> list[Poses]:
    tracker = Tracker()
    return [tracker.update(poses, index / rate, threshold=threshold) for index, poses in enumerate(frames)]


def measure_gain_and_lag(
    get_poses: Callable[[float], Poses], frequency: float, rate: float, keypoint_indices: Sequence[int] = (11, 12)
) -> tuple[float, float]:
    """Return the smoothing filter's gain, and its lag in frames, for a sine of `frequency` Hz at `rate` fps.

    `get_poses` maps the sine's value to poses.
    """
    phases = 2 * np.pi * frequency * np.arange(round(rate * max(2 / frequency, 1.5))) / rate
    raw = [get_poses(value) for value in np.sin(phases)]
    basis = np.column_stack([np.sin(phases), np.cos(phases), np.ones(len(phases))])
    before, after = (
        complex(
            *np.linalg.lstsq(
                basis, [poses.keypoints[0, list(keypoint_indices), 1].mean() for poses in sequence], rcond=None
            )[0][:2]
        )
        for sequence in (raw, track_frames(raw, rate))
    )
    return abs(after / before), float(-np.angle(after / before) / phases[1])


def create_oscillating_poses(
    estimator: PoseEstimator, amplitude: float, position_count: int = 21
) -> Callable[[float], Poses]:
    """Return a function from a value in [-1, 1] to the poses of a vertically shifted image of a standing person.

    `amplitude` is the peak-to-peak shift, as a fraction of the person's height.
    """
    image = cv2.copyMakeBorder(read_image(get_data_path("data/lsp/images/im0005.jpg")), *[20] * 2, *[150] * 2, 1)
    image = cv2.resize(image, None, fx=2, fy=2)
    max_shift = amplitude / 2 * np.ptp(estimator(image).keypoints[0, :, 1])
    matrices = (np.array([[1, 0, 0], [0, 1, y]]) for y in np.linspace(-max_shift, max_shift, position_count))
    detections = [estimator(cv2.warpAffine(image, matrix, image.shape[1::-1], borderMode=1))[:1] for matrix in matrices]
    return lambda value: detections[round((value + 1) / 2 * (position_count - 1))]


def measure_stationary_jitter(raw: Sequence[Poses], smoothed: Sequence[Poses]) -> Array:
    """Return the (2, N) per-frame keypoint displacements in pixels, `raw` and `smoothed`, of a stationary person."""
    steps = []
    for start_index in range(0, len(raw) - STILL_FRAMES, STILL_FRAMES):
        span = slice(start_index, start_index + STILL_FRAMES)
        if all(len(poses) == 1 for poses in raw[span]):
            is_visible = np.min([poses.keypoint_scores[0] for poses in raw[span]], 0) > 0.1
            before, after = (np.stack([poses.keypoints[0] for poses in sequence[span]]) for sequence in (raw, smoothed))
            if np.ptp(before[:, TORSO].mean(1), axis=0).max() < 0.02 * np.ptp(before[0, :, 1]):
                steps.append(
                    [
                        np.linalg.norm(np.diff(keypoints[:, is_visible], axis=0), axis=2).ravel()
                        for keypoints in (before, after)
                    ]
                )
    return np.concatenate(steps, 1)


def measure_torso_lag(raw: Sequence[Poses], smoothed: Sequence[Poses]) -> float:
    """Return the mean distance in pixels by which `smoothed` torsos lag `raw` ones, along their motion."""
    previous_torsos: dict[int | None, Array] = {}
    lags = []
    for detections, tracks in zip(raw, smoothed):
        for person, track in zip(detections, tracks):
            torso = person.keypoints[TORSO].mean(0)
            step = torso - previous_torsos.get(track.id, torso)
            previous_torsos[track.id] = torso
            if track.id != -1 and np.linalg.norm(step) > 2:
                lags.append((torso - track.keypoints[TORSO].mean(0)) @ step / np.linalg.norm(step))
    return float(np.mean(lags))


def count_frames_by_id(frames: Sequence[Poses]) -> Counter[int | None]:
    return Counter(person.id for poses in frames for person in poses if person.id != -1)


def estimate_and_track(
    estimator: PoseEstimator, name: str, part: slice = slice(None)
) -> tuple[list[Poses], list[Poses]]:
    from edgepose.media.sources.video_file import VideoFile

    frames = VideoFile(get_data_path(f"data/videos/{name}.mp4")).iterate_frames(range(10**6)[part])
    tracker = Tracker()
    raw = []
    tracked = []
    for frame in frames:
        poses = estimator.candidates(frame.image)
        raw.append(poses[poses.scores >= estimator.threshold])
        tracked.append(tracker.update(poses, frame.time, frame=frame.pixels, threshold=estimator.threshold))
    return raw, tracked


def main(model: str | None = None) -> None:
    estimator = PoseEstimator(model)
    for amplitude in (0.02, 0.06):
        get_poses = create_oscillating_poses(estimator, amplitude)
        gains, lags = np.transpose(
            [measure_gain_and_lag(get_poses, hertz, rate) for hertz in FREQUENCIES for rate in FRAME_RATES]
        )
        print(f"a bounce of {amplitude:.0%}: {gains.min():.0%} to {gains.max():.0%} kept, lag {lags.max():.2f} frames")
    raw, smoothed = estimate_and_track(estimator, "room")
    steps = measure_stationary_jitter(raw, smoothed)
    print(f"standing, raw and smoothed: mean step {steps.mean(1).round(2)} px, median {np.median(steps, 1).round(2)}")
    print(f"room, six visits: frames by id {list(count_frames_by_id(smoothed).values())}")
    raw, smoothed = estimate_and_track(estimator, "campus")
    id_count = len(count_frames_by_id(smoothed))
    print(f"campus: {id_count} ids, and torsos trail by {measure_torso_lag(raw, smoothed):.2f} px")


if __name__ == "__main__":
    main(*sys.argv[1:])
