"""Keypoint smoothing that removes noise and preserves motion.

Velocity cannot separate the two: a jogger's vertical motion is slower than a network's jitter. A keypoint is therefore
averaged only while it stays within a negligible range. Distances are fractions of the person's height.
"""

from __future__ import annotations

import math

import numpy as np

from edgepose._system.jit import allow_in_kernels, compile_kernel
from edgepose.core.arrays import Array

DEFAULT_MIN_CUTOFF = 0.2
DEFAULT_BETA = 0.8
# Bounds on a keypoint's recent range of motion. All motion above 0.02 must be preserved.
_STATIONARY_RANGE = 0.009
_MOVING_RANGE = 0.016
_RANGE_SECONDS = 1.5  # most of a period of the slowest such motion, at 0.5 Hz
_REFERENCE_FPS = 10  # above it, a possibly moving keypoint is averaged less, or it would lag by several frames
_MAX_RANGE = 0.02  # caps the stored range, so that a keypoint that stops soon counts as stationary
# These fractions of the last step and of its change are subtracted from a moving keypoint. The gain is within 7% of 1
# up to a quarter of the frame rate, the lag is a tenth of a frame, and white noise in the steps falls by 28%.
_STEP_WEIGHT = 0.09
_ACCELERATION_WEIGHT = 0.17
_MAX_FULL_CORRECTION = 0.015  # a larger correction fades out, and reaches zero at twice this
_FADE_IN_FPS = (6.0, 10.0)  # frame rates between which that filter fades in; below them, motion resembles noise
_SLOW_MOTION_STEP = 0.012  # a keypoint that moves less per frame may lag, by under one frame
_SLOW_MOTION_INERTIA = 0.4
# A stationary, low-confidence keypoint that moves this far alone has probably switched to another heatmap peak.
_OUTLIER_DISTANCE = 0.05
_LOW_CONFIDENCE_SCORE = 0.5
# The rows of a keypoint's state, which hold x and y, and the columns of the last row.
_PREVIOUS, _VELOCITY, _RANGE_MIN, _RANGE_MAX, _SMOOTHED, _HISTORY = range(6)
_WAS_DETECTED, _STATIONARY_FRAMES = range(2)


class KeypointSmoother:
    """Smooth one person's keypoints. `min_cutoff` (Hz) applies to stationary ones, and `beta` weights motion."""

    def __init__(self, keypoint_count: int, min_cutoff: float, beta: float) -> None:
        self._min_cutoff = float(min_cutoff)
        self._sensitivity = beta / DEFAULT_BETA
        self._state = np.zeros((keypoint_count, 6, 2))
        self._time = -math.inf

    def __call__(self, positions: Array, scores: Array, time: float) -> Array:
        """Return smoothed (K, 2) `positions` at `time`, in seconds.

        A keypoint whose entry in `scores` (K,) is 0 passes through, and its filter restarts when it is detected.
        """
        elapsed = min(max(time - self._time, 1e-3), _RANGE_SECONDS)
        self._time = time
        _smooth_keypoints(self._state, positions, scores, elapsed, self._min_cutoff, self._sensitivity)
        return self._state[:, _SMOOTHED]


@allow_in_kernels
def _clip(value: float, maximum: float) -> float:
    return min(max(value, 0.0), maximum)


@allow_in_kernels
def _measure_height(positions: Array, scores: Array) -> float:
    """Return the longer side of the box around the detected `positions`, and at least 1."""
    height = 1.0
    for axis in range(2):
        low = math.inf
        high = -math.inf
        for index in range(len(scores)):
            if scores[index] > 0:
                low = min(low, positions[index, axis])
                high = max(high, positions[index, axis])
        height = max(height, high - low)
    return height


@allow_in_kernels
def _measure_step(state: Array, positions: Array, index: int) -> float:
    return math.hypot(
        positions[index, 0] - state[index, _PREVIOUS, 0], positions[index, 1] - state[index, _PREVIOUS, 1]
    )


@compile_kernel
def _smooth_keypoints(
    state: Array, positions: Array, scores: Array, elapsed: float, min_cutoff: float, sensitivity: float
) -> None:
    """Advance the (K, 6, 2) filter `state` by `elapsed` seconds, to the detected `positions` and `scores`."""
    height = _measure_height(positions, scores)
    is_tracked = np.full(len(scores), False)
    is_stationary = np.full(len(scores), False)
    stationary_majority = 0
    for index in range(len(scores)):
        if scores[index] > 0 and state[index, _HISTORY, _WAS_DETECTED] and elapsed < 1:
            is_tracked[index] = True
            is_stationary[index] = _measure_step(state, positions, index) < _OUTLIER_DISTANCE / 4 * height
            stationary_majority += 1 if is_stationary[index] else -1

    for index in range(len(scores)):
        keypoint = state[index]
        if is_tracked[index]:
            # An outlier is replaced with its previous position. It is accepted if the next frame repeats it.
            is_rejected = (
                scores[index] < _LOW_CONFIDENCE_SCORE
                and _measure_step(state, positions, index) > _OUTLIER_DISTANCE * height
                and keypoint[_HISTORY, _STATIONARY_FRAMES] >= 2
                and stationary_majority > 0
            )
            position = keypoint[_PREVIOUS] if is_rejected else positions[index]
            _filter_keypoint(keypoint, position, height, elapsed, min_cutoff, sensitivity)
        else:
            _reset_keypoint(keypoint, positions[index], height)
        keypoint[_HISTORY, _WAS_DETECTED] = scores[index] > 0
        keypoint[_HISTORY, _STATIONARY_FRAMES] = (keypoint[_HISTORY, _STATIONARY_FRAMES] + 1) * is_stationary[index]


@allow_in_kernels
def _reset_keypoint(keypoint: Array, position: Array, height: float) -> None:
    initial_range = _MOVING_RANGE * height / 8**0.5  # a new keypoint starts as moving
    for axis in range(2):
        keypoint[_PREVIOUS, axis] = position[axis]
        keypoint[_SMOOTHED, axis] = position[axis]
        keypoint[_VELOCITY, axis] = 0
        keypoint[_RANGE_MIN, axis] = position[axis] - initial_range
        keypoint[_RANGE_MAX, axis] = position[axis] + initial_range


@allow_in_kernels
def _filter_keypoint(
    keypoint: Array, position: Array, height: float, elapsed: float, min_cutoff: float, sensitivity: float
) -> None:
    decay = math.exp(-elapsed / _RANGE_SECONDS)
    step_x = position[0] - keypoint[_PREVIOUS, 0]
    step_y = position[1] - keypoint[_PREVIOUS, 1]
    correction_x = _STEP_WEIGHT * step_x + _ACCELERATION_WEIGHT * (step_x - keypoint[_VELOCITY, 0] * elapsed)
    correction_y = _STEP_WEIGHT * step_y + _ACCELERATION_WEIGHT * (step_y - keypoint[_VELOCITY, 1] * elapsed)
    gain = _clip(2 - math.hypot(correction_x, correction_y) / (_MAX_FULL_CORRECTION * height), 1.0)
    gain *= _clip((1 / elapsed - _FADE_IN_FPS[0]) / (_FADE_IN_FPS[1] - _FADE_IN_FPS[0]), 1.0)
    target = (position[0] - gain * correction_x, position[1] - gain * correction_y)

    extent = 0.0
    for axis in range(2):
        below = _clip(decay * (position[axis] - keypoint[_RANGE_MIN, axis]), _MAX_RANGE * height)
        above = _clip(decay * (keypoint[_RANGE_MAX, axis] - position[axis]), _MAX_RANGE * height)
        keypoint[_RANGE_MIN, axis] = position[axis] - below
        keypoint[_RANGE_MAX, axis] = position[axis] + above
        extent += (below + above) ** 2
    extent = math.sqrt(extent) * sensitivity / height
    stationary_weight = _clip((_MOVING_RANGE - extent) / (_MOVING_RANGE - _STATIONARY_RANGE), 1.0)
    stationary_weight **= max(1.0, 1 / (elapsed * _REFERENCE_FPS))
    distance = math.hypot(target[0] - keypoint[_SMOOTHED, 0], target[1] - keypoint[_SMOOTHED, 1])
    slow_motion_weight = _clip(1 - distance / (_SLOW_MOTION_STEP * height), 1.0)
    inertia = max(
        stationary_weight * math.exp(-2 * math.pi * min_cutoff * elapsed), slow_motion_weight * _SLOW_MOTION_INERTIA
    )

    for axis in range(2):
        keypoint[_SMOOTHED, axis] = target[axis] + inertia * (keypoint[_SMOOTHED, axis] - target[axis])
        keypoint[_VELOCITY, axis] = (position[axis] - keypoint[_PREVIOUS, axis]) / elapsed
        keypoint[_PREVIOUS, axis] = position[axis]
