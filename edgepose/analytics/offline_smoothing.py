"""Smoothing and gap filling for a whole recording, where later frames are known."""

from __future__ import annotations

import collections
from dataclasses import replace
from typing import Iterable, Sequence

import numpy as np

from edgepose.analytics.body import get_track_ids
from edgepose.core.arrays import Array
from edgepose.core.poses import Person, Poses
from edgepose.errors import InputError

_RIDGE = 1e-9  # makes the fit solvable where a window has fewer than three samples


def smooth_tracks(
    frames: Iterable[Poses],
    timestamps: Sequence[float] | None = None,
    *,
    window_seconds: float = 0.5,
    max_gap_seconds: float = 0.5,
    min_score: float = 0.1,
) -> list[Poses]:
    """Return `frames` with each track's short gaps filled, and its keypoints and boxes smoothed without lag.

    A filled keypoint or person is interpolated linearly, and gets the lower of the scores on both sides of the gap.
    Filled people follow a frame's other rows. People with id -1, and keypoints that stay unseen, are unchanged.

    Args:
        frames: One camera's tracked poses, in order. Track with `smooth=False`, so that they are smoothed only once.
        timestamps: Each frame's time in seconds. The default is `Poses.time`, which `Poses.from_json` sets.
        window_seconds: The width of the window to which a parabola is fitted around each frame. 0 only fills gaps.
        max_gap_seconds: The longest time between two observations that is filled. 0 only smooths.
        min_score: A keypoint that scores less, or is NaN, is unseen.

    Raises:
        InputError: The poses have no ids or differ in skeleton, the times do not increase, or a duration is negative.
    """
    frames = list(frames)
    for name, value in {"window_seconds": window_seconds, "max_gap_seconds": max_gap_seconds}.items():
        if not 0 <= value < np.inf:
            raise InputError(f"{name} must be a finite number of at least 0, got {value!r}")
    times = np.array([poses.time for poses in frames] if timestamps is None else timestamps, float)
    if times.shape != (len(frames),) or not np.isfinite(times).all() or (np.diff(times) <= 0).any():
        raise InputError(f"timestamps must be {len(frames)} increasing times in seconds, one for each of frames")
    if len({poses.skeleton.joints for poses in frames if len(poses)}) > 1:
        raise InputError("frames have different skeletons; expected the poses of one model")

    rows = [list(poses) for poses in frames]
    tracks: dict[int, dict[int, int]] = collections.defaultdict(dict)  # track id -> frame index -> row index
    for frame_index, poses in enumerate(frames):
        for row_index, track_id in enumerate(get_track_ids(poses)):
            if track_id >= 0:
                tracks[track_id][frame_index] = row_index
    for row_indices in tracks.values():
        frame_indices = np.array(list(row_indices))
        is_long_gap = (np.diff(frame_indices) > 1) & (np.diff(times[frame_indices]) > max_gap_seconds)
        for segment in np.split(frame_indices, np.flatnonzero(is_long_gap) + 1):
            people = [rows[index][row_indices[index]] for index in segment]
            values, scores = _pack_people(people, segment - segment[0])
            segment_times = times[segment[0] : segment[-1] + 1]
            is_seen = (scores > 0) & (scores >= min_score)
            is_seen[segment - segment[0], -2:] = True
            is_seen &= np.isfinite(values).all(2)
            _fill_gaps(values, scores, is_seen, segment_times, max_gap_seconds)
            if window_seconds:
                values = _fit_parabolas(values, is_seen, segment_times, window_seconds / 2)
            for index, points, point_scores in zip(range(segment[0], segment[-1] + 1), values, scores):
                person = replace(
                    people[0],
                    keypoints=points[:-2],
                    keypoint_scores=point_scores[:-2],
                    score=point_scores[-1],
                    box=points[-2:].ravel(),
                )
                if index in row_indices:
                    rows[index][row_indices[index]] = person
                else:
                    rows[index].append(person)
    return [_stack_people(people, poses.time) if people else poses for people, poses in zip(rows, frames)]


def _pack_people(people: Sequence[Person], frame_indices: Array) -> tuple[Array, Array]:
    """Return positions (T, K + 2, 2) and scores (T, K + 2). The last two points are the box's corners."""
    points = np.array([np.concatenate([person.keypoints, person.box.reshape(2, 2)]) for person in people], float)
    all_indices = np.arange(frame_indices[-1] + 1)
    scores = np.zeros((len(all_indices), points.shape[1]))
    scores[frame_indices] = [[*person.keypoint_scores, person.score, person.score] for person in people]
    return points[np.searchsorted(frame_indices, all_indices)], scores


def _fill_gaps(values: Array, scores: Array, is_seen: Array, times: Array, max_gap_seconds: float) -> None:
    """Interpolate `values` (T, P, 2) across short gaps, and update `scores` and `is_seen` (T, P), all in place."""
    frame_count = len(times)
    indices = np.arange(frame_count)[:, None]
    previous_indices = np.maximum.accumulate(np.where(is_seen, indices, -1))
    next_indices = np.minimum.accumulate(np.where(is_seen, indices, frame_count)[::-1])[::-1]
    padded_times = np.append(times, np.nan)  # at the indices -1 and frame_count, which mean no observation
    is_filled = ~is_seen & (padded_times[next_indices] - padded_times[previous_indices] <= max_gap_seconds)
    frame_indices, columns = np.nonzero(is_filled)
    before = previous_indices[is_filled]
    after = next_indices[is_filled]
    fractions = ((times[frame_indices] - times[before]) / (times[after] - times[before]))[:, None]
    values[is_filled] = (1 - fractions) * values[before, columns] + fractions * values[after, columns]
    scores[is_filled] = np.minimum(scores[before, columns], scores[after, columns])
    is_seen |= is_filled


def _fit_parabolas(values: Array, is_seen: Array, times: Array, radius: float) -> Array:
    """Return `values` (T, P, 2) after local quadratic regression over `radius` seconds, never across a gap."""
    indices = np.arange(len(times))
    max_offset = int((np.searchsorted(times, times + radius) - indices).max()) - 1
    run_labels = np.cumsum(~is_seen, axis=0)
    seen_values = np.where(is_seen[..., None], values, 0)  # a weight of 0 does not cancel a NaN
    moments = np.zeros((*is_seen.shape, 5))
    targets = np.zeros((*is_seen.shape, 3, 2))
    for offset in range(-max_offset, max_offset + 1):
        neighbours = (indices + offset).clip(0, len(times) - 1)
        distances = (times[neighbours] - times) / radius
        weights = (1 - distances**2).clip(0) ** 2 * (neighbours == indices + offset)
        is_usable = is_seen & is_seen[neighbours] & (run_labels[neighbours] == run_labels)
        terms = (weights[:, None] * is_usable)[..., None] * (distances[:, None] ** np.arange(5))[:, None]
        moments += terms
        targets += terms[..., :3, None] * (seen_values[neighbours] - seen_values)[..., None, :]
    matrices = moments[..., np.add.outer(np.arange(3), np.arange(3))] + _RIDGE * np.eye(3)
    return np.asarray(values + np.linalg.solve(matrices, targets)[..., 0, :])


def _stack_people(people: Sequence[Person], time: float | None) -> Poses:
    keypoints, keypoint_scores, scores, boxes, ids, classes = (
        np.array([getattr(person, name) for person in people])
        for name in ("keypoints", "keypoint_scores", "score", "box", "id", "class_id")
    )
    has_classes = people[0].class_id is not None
    return Poses(
        keypoints, keypoint_scores, scores, boxes, ids, people[0].skeleton, classes if has_classes else None, time
    )
