"""Locating faces from poses. A face region is a circle: x, y and radius, in pixels."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from edgepose.core.arrays import Array
from edgepose.core.keypoint_names import respell_names
from edgepose.core.poses import Poses
from edgepose.core.skeletons import Skeleton
from edgepose.errors import InputError

_FACE_NAMES = ("nose", "left_eye", "right_eye", "left_ear", "right_ear")
_HEAD_TOP_NAMES = ("head_top", "top_head", "head")
_NECK_NAMES = ("upper_neck", "neck")
_SHOULDER_NAMES = ("left_shoulder", "right_shoulder")
_HIP_NAMES = ("left_hip", "right_hip")

# Lengths in head widths, from ear to ear. The first three are medians of the COCO train2017 labels.
_SHOULDER_WIDTH = 1.8
_TORSO_LENGTH = 2.7
_SHOULDERS_TO_FACE = 1.0
_FACE_SPAN = 0.9  # from ear to ear in front view, and from ear to nose in profile
_HEAD_TOP_TO_NECK = 1.4
_BODY_HEIGHT = 11.0
_RADIUS = 1.1  # the chin and the hairline are 0.8 from the centre; the rest allows for keypoint error

_BOX_MARGIN = 0.04  # of the box's long side, with which the error of keypoints from a fixed-size crop grows
_MIN_RADIUS_PIXELS = 4.0
_MIN_KEYPOINT_SCORE = 0.1
_CONFIDENT_HEAD_SCORE = 0.5  # below it, the position that the body implies is covered too
_MAX_UNCERTAINTY_FACTOR = 1.5  # of the radius, for a head that scores 0
_SCORED_KEYPOINT_COUNT = 3  # a face in profile shows three of its five keypoints


class _Layout(NamedTuple):
    """The keypoint indices of a skeleton's body parts."""

    head: list[int]
    head_span: float  # the largest distance within `head`, in head widths
    shoulders: list[int]
    hips: list[int]


@functools.lru_cache(maxsize=16)
def _get_layout(skeleton: Skeleton) -> _Layout:
    names = respell_names(
        skeleton.joints, (*_FACE_NAMES, *_HEAD_TOP_NAMES, *_NECK_NAMES, *_SHOULDER_NAMES, *_HIP_NAMES)
    )

    def find_indices(part_names: tuple[str, ...]) -> list[int]:
        return [names.index(name) for name in part_names if name in names]

    head = find_indices(_FACE_NAMES)
    head_span = _FACE_SPAN
    if not head and find_indices(_HEAD_TOP_NAMES):
        head = find_indices(_HEAD_TOP_NAMES)[:1] + find_indices(_NECK_NAMES)[:1]
        head_span = _HEAD_TOP_TO_NECK
    return _Layout(head, head_span, find_indices(_SHOULDER_NAMES), find_indices(_HIP_NAMES))


def check_faces_can_be_located(skeleton: Skeleton) -> None:
    """Raise `InputError` unless `skeleton` names a keypoint of the head, or both shoulders."""
    layout = _get_layout(skeleton)
    if not layout.head and len(layout.shoulders) < len(_SHOULDER_NAMES):
        raise InputError(
            f"`blur_faces` needs keypoints named nose, eye, ear, head or shoulder, and skeleton {skeleton.name!r} "
            "has none; use a model of the human body"
        )


def locate_faces(poses: Poses) -> Array:
    """Return (M, 3) face regions: one for each person in `poses`, or two if the head's keypoints are uncertain."""
    check_faces_can_be_located(poses.skeleton)
    layout = _get_layout(poses.skeleton)
    # Complex numbers make distances and directions scalar operations, which are faster than NumPy's for so few points.
    positions = (poses.keypoints[..., 0] + 1j * poses.keypoints[..., 1]).tolist()
    scores = np.where(np.isfinite(poses.keypoints).all(2), poses.keypoint_scores, 0).tolist()
    # A NaN box would make the radius NaN, although the keypoints alone can locate the face.
    boxes = np.where(np.isfinite(poses.boxes).all(1, keepdims=True), poses.boxes, 0).tolist()
    regions = [
        (center.real, center.imag, max(radius, _MIN_RADIUS_PIXELS))
        for person in zip(positions, scores, boxes)
        for center, radius in _locate_face(layout, *person)
    ]
    array = np.array(regions, np.float64).reshape(-1, 3)
    return array[np.isfinite(array).all(1)]


def _locate_face(
    layout: _Layout, positions: list[complex], scores: list[float], box: list[float]
) -> list[tuple[complex, float]]:
    """Return the centre and radius of each circle that covers one person's face."""
    head, shoulders, hips = (
        [positions[index] for index in indices if scores[index] >= _MIN_KEYPOINT_SCORE]
        for indices in (layout.head, layout.shoulders, layout.hips)
    )
    box_size = complex(box[2] - box[0], box[3] - box[1])
    long_side = max(box_size.real, box_size.imag)
    torso = _get_center(shoulders) - _get_center(hips) if shoulders and hips else 0j
    # Foreshortening only shortens a length, so the largest estimate is the safe one.
    head_width = max(
        0.0,
        _get_span(head) / layout.head_span,
        _get_span(shoulders) / _SHOULDER_WIDTH,
        abs(torso) / _TORSO_LENGTH,
        abs(_get_center(head) - _get_center(shoulders)) / _SHOULDERS_TO_FACE if head and shoulders else 0.0,
        long_side / _BODY_HEIGHT,
    )
    best_scores = sorted((scores[index] for index in layout.head), reverse=True)[:_SCORED_KEYPOINT_COUNT]
    head_score = min(1.0, sum(best_scores) / len(best_scores)) if head else 0.0
    uncertainty_factor = 1 + (_MAX_UNCERTAINTY_FACTOR - 1) * (1 - head_score)
    radius = _RADIUS * head_width * uncertainty_factor + _BOX_MARGIN * long_side
    circles = [(_get_center(head), radius)] if head else []
    if head_score >= _CONFIDENT_HEAD_SCORE:
        return circles
    if shoulders:
        upward = torso / abs(torso) if torso else -1j
        return [*circles, (_get_center(shoulders) + upward * _SHOULDERS_TO_FACE * head_width, radius)]
    # The head is in the top square of an upright box, and anywhere in a wide one.
    top_size = complex(box_size.real, min(box_size.real, box_size.imag))
    return circles or [(complex(box[0], box[1]) + top_size / 2, max(radius, abs(top_size) / 2))]


def _get_center(points: list[complex]) -> complex:
    """Return the centre of the bounding box of `points`. Their mean would lean towards the nose and eyes."""
    x_values = [point.real for point in points]
    y_values = [point.imag for point in points]
    return complex(min(x_values) + max(x_values), min(y_values) + max(y_values)) / 2


def _get_span(points: list[complex]) -> float:
    return max((abs(first - second) for first in points for second in points), default=0.0)
