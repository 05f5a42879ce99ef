"""Scores for matching detections to tracks. Each is the log odds that the two are one person, so 0 is the threshold."""

from __future__ import annotations

import math

import numpy as np

from edgepose._system.jit import allow_in_kernels, compile_kernel
from edgepose.core.arrays import Array
from edgepose.tracking.appearance import compare_with_gallery, has_parts, measure_coverage
from edgepose.tracking.motion import VALUE, X, Y, correct_state, get_size, score_motion

LOST_SECONDS = 0.5  # a track that is undetected for this long is lost
_MAX_MATCH_ABSENCE = 2.0  # seconds; after that, one frame is too little to recognise a person by
_MIN_STRICT_EVIDENCE = -3.0  # the lowest appearance score with which a locked or obscured track continues
_CONTINUATION_SCORE = 2.0  # the prior for a track seen in the previous frame
_ABSENCE_SECONDS = 0.2  # the prior odds halve after this absence, and keep falling in proportion
_RECOVERY_MARGIN = 2.0  # a lost track can wait for more frames, so that one frame must be more convincing
_LOW_CONFIDENCE_PENALTY = 4.0  # most low-confidence detections are duplicates or background
_FRAGMENT_PENALTY = 4.0
_MIN_MOTION_SCORE = -8.0  # no appearance outweighs less
_MAX_SIGMA_WITHOUT_APPEARANCE = 0.2  # heights; on motion alone, a person must return near their predicted position
_POSE_WEIGHT = 2.0
_POSE_SIGMA = 0.1  # heights
_VISIBILITY_SECONDS = 0.5
_OCCLUSION_NOISE = 0.1  # keypoint scores vary by this share between frames


@allow_in_kernels
def score_absence(absence: float) -> float:
    """Return the prior log odds that a track, undetected for `absence` seconds, is among the detections."""
    return _CONTINUATION_SCORE - math.log(1 + absence / _ABSENCE_SECONDS)


@allow_in_kernels
def _measure_occlusion(track_pose: Array, pose: Array) -> float:
    """Return the share of keypoint visibility that differs between two (B, 3) poses, from 0 to 1."""
    common = 0.0
    total = 1e-9
    for index in range(len(pose)):
        common += min(track_pose[index, 2], pose[index, 2])
        total += max(track_pose[index, 2], pose[index, 2])
    return max(1 - common / total - _OCCLUSION_NOISE, 0.0)


@allow_in_kernels
def _compare_poses(state: Array, track_pose: Array, pose: Array, flip_indices: Array) -> float:
    """Return the similarity, from 0 to 1, of `pose` to `track_pose` at the position that `state` predicts."""
    variance = (_POSE_SIGMA * get_size(state)) ** 2
    best = 0.0
    # Networks swap left and right between frames, especially for people seen from behind.
    for is_flipped in (False, True):
        similarity = 0.0
        total = 1e-9
        for index in range(len(pose)):
            other = flip_indices[index] if is_flipped else index
            distance = (state[X, VALUE] + track_pose[index, X] - pose[other, X]) ** 2
            distance += (state[Y, VALUE] + track_pose[index, Y] - pose[other, Y]) ** 2
            weight = track_pose[index, 2] * pose[other, 2]
            similarity += weight / (1 + distance / variance)
            total += weight
        best = max(best, similarity / total)
    return best


@compile_kernel
def score_pairs(
    states: Array,
    track_poses: Array,
    galleries: Array,
    absences: Array,
    obscured_durations: Array,
    is_locked: Array,
    boxes: Array,
    poses: Array,
    views: Array,
    is_confident: Array,
    flip_indices: Array,
    part_weights: Array,
    has_frame: bool,
) -> Array:
    """Return the (N, T) scores of N detections against T tracks.

    The first six arguments describe the tracks, with the seconds since each was detected and since it was in clear
    view. The next four describe the detections. Poses are (B, 3) x, y and score, and a track's is relative to
    the centre of its box.
    """
    scores = np.zeros((len(boxes), len(states)))
    for track in range(len(states)):
        absence = absences[track]
        is_lost = absence >= LOST_SECONDS
        has_appearance = has_frame and has_parts(galleries[track, 0])
        if (is_locked[track] and is_lost) or (has_appearance and absence > _MAX_MATCH_ABSENCE):
            continue  # left to re-identification
        # Clothes that change in clear view mean a change of light. After an overlap they mean another person.
        is_strict = is_locked[track] or obscured_durations[track] >= LOST_SECONDS
        max_sigma = np.inf if has_appearance else _MAX_SIGMA_WITHOUT_APPEARANCE
        prior = score_absence(absence) - (_RECOVERY_MARGIN if is_lost and has_appearance else 0.0)
        for person in range(len(boxes)):
            if is_lost and not is_confident[person]:
                continue
            occlusion = _measure_occlusion(track_poses[track], poses[person])
            score = score_motion(states[track], boxes[person], occlusion, max_sigma)
            if score < _MIN_MOTION_SCORE:
                continue
            evidence = compare_with_gallery(views[person], galleries[track], part_weights)
            if is_strict and evidence < _MIN_STRICT_EVIDENCE:
                continue
            similarity = _compare_poses(states[track], track_poses[track], poses[person], flip_indices)
            score += prior + evidence + _POSE_WEIGHT * (similarity - 0.5) * math.exp(-absence / LOST_SECONDS)
            # A fragment of a body fits many positions, so it cannot show that an absent person is back.
            hidden_share = 1 - measure_coverage(views[person], galleries[track, 0]) if has_appearance else 0.0
            score -= _FRAGMENT_PENALTY * max(occlusion, hidden_share) * min(absence / _ABSENCE_SECONDS, 1.0)
            scores[person, track] = score if is_confident[person] else score - _LOW_CONFIDENCE_PENALTY
    return scores


@compile_kernel
def correct_track(state: Array, track_pose: Array, box: Array, pose: Array, elapsed: float) -> None:
    """Update a track's `state` and `track_pose` with a detected `box` and `pose`, `elapsed` seconds after the last."""
    correct_state(state, box, _measure_occlusion(track_pose, pose))
    rate = 1 - math.exp(-elapsed / _VISIBILITY_SECONDS)
    for index in range(len(pose)):
        for axis in (X, Y):
            track_pose[index, axis] = pose[index, axis] - state[axis, VALUE]
        track_pose[index, 2] += rate * (pose[index, 2] - track_pose[index, 2])
