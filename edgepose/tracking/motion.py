"""A Kalman filter for a person's box, which trusts a detection less when it shows only part of the person.

A state is a (4, 5) array. Its rows are the box's centre x, centre y, width and height, in pixels. Its columns are the
value, its rate per second, and their covariance. Constants are in body heights, taken as the box's longer side.
"""

from __future__ import annotations

import math

import numpy as np

from edgepose._system.jit import allow_in_kernels, compile_kernel
from edgepose.core.arrays import Array

VALUE, RATE, VARIANCE, COVARIANCE, RATE_VARIANCE = range(5)
X, Y, WIDTH, HEIGHT = range(4)
# People walk at 0.8 heights a second, mostly across the image, and keep their course for a few seconds.
_RATE_SIGMAS = (0.6, 0.25, 0.1, 0.1)
_RATE_SECONDS = 5.0
_INITIAL_RATE_SIGMAS = (1.0, 0.5, 0.1, 0.15)
_DRIFT_SIGMAS = (0.03, 0.03, 0.1, 0.04)  # per square root of a second: gait moves a box without changing its course
_DETECTION_SIGMAS = (0.025, 0.025, 0.05, 0.04)
_OCCLUSION_SIGMAS = (0.15, 0.15, 0.3, 0.5)  # added in proportion to the share of keypoints that vanish or appear
_MANOEUVRE_SIGMAS = 3.0  # a residual beyond this many standard deviations is a jump or a sudden turn
_SCENE_AREA = 8.0  # square heights, in which a stranger could equally appear
_STRANGER_HEIGHT_SIGMA = 0.4  # of the log of two people's ratio of heights in the image


def create_state(box: Array) -> Array:
    """Return the state of a person first seen in `box`, which is centre x, centre y, width and height."""
    size = box[WIDTH:].max()
    state = np.zeros((4, 5))
    state[:, VALUE] = box
    state[:, VARIANCE] = np.square(np.multiply(_DETECTION_SIGMAS, 2 * size))
    state[:, RATE_VARIANCE] = np.square(np.multiply(_INITIAL_RATE_SIGMAS, size))
    return state


@allow_in_kernels
def get_size(state: Array) -> float:
    return float(max(state[WIDTH, VALUE], state[HEIGHT, VALUE], 1.0))


@compile_kernel
def predict_state(state: Array, elapsed: float) -> None:
    """Advance `state` by `elapsed` seconds. Rates decay, as in an Ornstein-Uhlenbeck process."""
    size = get_size(state)
    decay = math.exp(-elapsed / _RATE_SECONDS)
    travel = _RATE_SECONDS * (1 - decay)
    for axis in range(4):
        rate_variance = (_RATE_SIGMAS[axis] * size) ** 2
        row = state[axis]
        if axis < WIDTH:
            row[VALUE] += travel * row[RATE]
        else:
            row[VALUE] = max(row[VALUE] + travel * row[RATE], row[VALUE] / 2, 1.0)
        row[RATE] *= decay
        row[VARIANCE] += travel * (2 * row[COVARIANCE] + travel * row[RATE_VARIANCE])
        row[VARIANCE] += rate_variance * max(2 * _RATE_SECONDS * (elapsed - travel) - travel**2, 0.0)
        row[VARIANCE] += (_DRIFT_SIGMAS[axis] * size) ** 2 * elapsed
        row[COVARIANCE] = decay * (row[COVARIANCE] + travel * row[RATE_VARIANCE]) + rate_variance * travel * (1 - decay)
        row[RATE_VARIANCE] = decay**2 * row[RATE_VARIANCE] + rate_variance * (1 - decay**2)


@compile_kernel
def transform_state(state: Array, transform: Array) -> None:
    """Move `state` with the image, by the (2, 3) similarity `transform`."""
    zoom = math.hypot(transform[0, 0], transform[1, 0])
    for column in (VALUE, RATE):
        x = state[X, column]
        y = state[Y, column]
        for axis in (X, Y):
            state[axis, column] = transform[axis, 0] * x + transform[axis, 1] * y
            state[WIDTH + axis, column] *= zoom
    for axis in (X, Y):
        state[axis, VALUE] += transform[axis, 2]


@allow_in_kernels
def _compute_detection_variance(state: Array, box: Array, axis: int, occlusion: float) -> float:
    size = get_size(state)
    variance = (_DETECTION_SIGMAS[axis] * size) ** 2 + (_OCCLUSION_SIGMAS[axis] * occlusion * size) ** 2
    if axis < WIDTH:
        # If one side of a box is cut off, its centre moves by half of the change in its extent.
        variance += ((box[WIDTH + axis] - state[WIDTH + axis, VALUE]) / 2) ** 2
    return float(variance)


@compile_kernel
def correct_state(state: Array, box: Array, occlusion: float) -> None:
    """Update `state` with a detected `box`. `occlusion`, from 0 to 1, is the change in which keypoints are visible."""
    for axis in range(4):
        row = state[axis]
        noise = _compute_detection_variance(state, box, axis, occlusion)
        residual = box[axis] - row[VALUE]
        if axis < WIDTH:
            row[VARIANCE] = max(row[VARIANCE], (residual / _MANOEUVRE_SIGMAS) ** 2 - noise)
        elif residual < 0:
            noise += residual**2  # occlusion only shrinks a box
        total = row[VARIANCE] + noise
        row[VALUE] += row[VARIANCE] / total * residual
        row[RATE] += row[COVARIANCE] / total * residual
        row[RATE_VARIANCE] -= row[COVARIANCE] ** 2 / total
        row[COVARIANCE] *= noise / total
        row[VARIANCE] *= noise / total


@compile_kernel
def score_motion(state: Array, box: Array, occlusion: float, max_sigma: float) -> float:
    """Return the log likelihood ratio that `box` is the person of `state` rather than a stranger.

    `occlusion` is as in `correct_state`, and `max_sigma`, in heights, caps the uncertainty of the predicted position.
    """
    size = get_size(state)
    distance = 0.0
    area = 2 * math.pi / size**2
    for axis in (X, Y):
        variance = min(state[axis, VARIANCE], (max_sigma * size) ** 2)
        variance += (_DETECTION_SIGMAS[axis] * size) ** 2
        # A partial box can lie anywhere inside the whole one, but no further outside it than any other box.
        slack = abs(box[WIDTH + axis] - state[WIDTH + axis, VALUE]) / 2
        distance += max(abs(box[axis] - state[axis, VALUE]) - slack, 0.0) ** 2 / variance
        area *= math.sqrt(variance) + 2 * slack / math.sqrt(2 * math.pi)
    # Student's t distributions, since detections and people's courses both have outliers.
    position_score = math.log(1 + _SCENE_AREA / area) - 4 * math.log(1 + distance / 6)
    height_variance = (state[HEIGHT, VARIANCE] + _compute_detection_variance(state, box, HEIGHT, occlusion)) / size**2
    height_variance = min(height_variance, _STRANGER_HEIGHT_SIGMA**2)
    height_distance = (math.log(box[HEIGHT] / state[HEIGHT, VALUE]) * state[HEIGHT, VALUE] / size) ** 2
    height_score = math.log(_STRANGER_HEIGHT_SIGMA**2 / height_variance) / 2
    return position_score + height_score - 2 * math.log(1 + height_distance / height_variance / 3)
