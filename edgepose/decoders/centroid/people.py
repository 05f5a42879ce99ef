"""Scoring, ranking and duplicate suppression of grouped instances."""

from __future__ import annotations

import numpy as np

from edgepose._system.jit import allow_in_kernels, compile_kernel
from edgepose.core.arrays import Floats, Ints
from edgepose.decoders.centroid.peaks import SCORE, X, Y
from edgepose.decoders.ranking import insert_by_score
from edgepose.decoders.suppression import suppress_greedily

allow_in_kernels(suppress_greedily)

_OVERLAP_RADIUS_RATIO = 0.1  # relative to the long side of the higher-scoring instance's box
_BASE_MAX_OVERLAP = 0.2
_OVERLAP_PER_CENTROID_SCORE = 0.7
_BASE_MAX_IOU = 0.35
_IOU_PER_CENTROID_SCORE = 1.0


@compile_kernel
def rank_instances(instances: Floats, min_keypoints: int, threshold: float, scores: Floats, ranking: Ints) -> int:
    """Fill `scores` with the mean keypoint scores and `ranking` with indices by descending score. Return the count.

    Only instances with at least `min_keypoints` detected keypoints and a score of at least `threshold` are ranked.
    """
    keypoint_count = instances.shape[1] - 1
    kept_count = 0
    for instance in range(len(instances)):
        score_sum = 0.0
        detected_count = 0
        for keypoint in range(keypoint_count):
            instances[instance, keypoint, SCORE] = min(instances[instance, keypoint, SCORE], 1.0)
            score_sum += instances[instance, keypoint, SCORE]
            detected_count += int(instances[instance, keypoint, SCORE] > 0.0)
        scores[instance] = score_sum / keypoint_count
        if detected_count >= max(min_keypoints, 1) and scores[instance] >= threshold:
            kept_count = insert_by_score(ranking, kept_count, instance, scores)
    return kept_count


@compile_kernel
def _compute_bounds(instance: Floats) -> tuple[float, float, float, float]:
    left = np.inf
    top = np.inf
    right = -np.inf
    bottom = -np.inf
    for keypoint in range(len(instance) - 1):
        if instance[keypoint, SCORE] > 0.0:
            left = min(left, instance[keypoint, X])
            right = max(right, instance[keypoint, X])
            top = min(top, instance[keypoint, Y])
            bottom = max(bottom, instance[keypoint, Y])
    return left, top, right, bottom


@compile_kernel
def _compute_overlap_ratio(candidate: Floats, reference: Floats, flip_indices: Ints) -> float:
    """Return the score-weighted fraction of `candidate`'s keypoints near the same or flipped one of `reference`."""
    left, top, right, bottom = _compute_bounds(reference)
    radius = _OVERLAP_RADIUS_RATIO * max(right - left, bottom - top)
    overlap_score = 0.0
    score_sum = 0.0
    for keypoint in range(len(flip_indices)):
        score_sum += candidate[keypoint, SCORE]
        for match in (keypoint, flip_indices[keypoint]):
            dx = candidate[keypoint, X] - reference[match, X]
            dy = candidate[keypoint, Y] - reference[match, Y]
            if reference[match, SCORE] > 0.0 and dx * dx + dy * dy <= radius * radius:
                overlap_score += candidate[keypoint, SCORE]
                break
    return overlap_score / score_sum


@compile_kernel
def _compute_iou(first: Floats, second: Floats) -> float:
    """Return the intersection over union of two instances' keypoint boxes."""
    a = _compute_bounds(first)
    b = _compute_bounds(second)
    intersection = max(min(a[2], b[2]) - max(a[0], b[0]), 0.0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0.0)
    return intersection / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection + 1e-6)


@compile_kernel
def _is_duplicate(candidate: Floats, reference: Floats, flip_indices: Ints) -> bool:
    """Return whether `candidate` duplicates `reference`.

    One of two duplicates has a low centroid score, so the overlap limits grow with the lower of the two scores.
    """
    centroid_score = min(candidate[-1, SCORE], reference[-1, SCORE])
    if _compute_iou(candidate, reference) > _BASE_MAX_IOU + _IOU_PER_CENTROID_SCORE * centroid_score:
        return True
    return bool(
        _compute_overlap_ratio(candidate, reference, flip_indices)
        > _BASE_MAX_OVERLAP + _OVERLAP_PER_CENTROID_SCORE * centroid_score
    )


@allow_in_kernels
def _duplicates_any(candidate: int, kept: Ints, instances: Floats, flip_indices: Ints) -> bool:
    """Return whether the row `candidate` of `instances` duplicates any of the rows in `kept`."""
    for reference in kept:  # noqa: SIM110 (Numba does not compile `any` of a generator)
        if _is_duplicate(instances[candidate], instances[reference], flip_indices):
            return True
    return False


@compile_kernel
def suppress_duplicates(instances: Floats, ranking: Ints, flip_indices: Ints) -> int:
    """Remove from `ranking` each duplicate, flipped copy or fragment of a higher-ranked instance. Return the count."""
    return suppress_greedily(ranking, _duplicates_any, (instances, flip_indices))


@compile_kernel
def compute_keypoint_boxes(instances: Floats, corners: Floats) -> None:
    """Fill `corners` (instances, 2, 2) with the bounding box of each instance's detected keypoints."""
    for row in range(len(instances)):
        corners[row, 0, 0], corners[row, 0, 1], corners[row, 1, 0], corners[row, 1, 1] = _compute_bounds(instances[row])
