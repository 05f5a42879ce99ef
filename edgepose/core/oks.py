"""Object keypoint similarity (OKS) and greedy matching."""

from __future__ import annotations

from typing import Any

import numpy as np

from edgepose.core.arrays import Array
from edgepose.core.poses import Poses

_MIN_EXTENT = 8.0  # pixels
_MIN_ASPECT_RATIO = 0.35  # width / height of a person in profile
_BODY_AREA_RATIO = 0.75  # body area / area of the keypoints' bounding box


def estimate_body_areas(poses: Poses) -> Array:
    """Estimate each person's segmentation area in square pixels, the scale of OKS."""
    extents = np.ptp(poses.keypoints, axis=1).clip(min=_MIN_EXTENT)
    long_sides = extents.max(1)
    return np.asarray(_BODY_AREA_RATIO * long_sides * np.maximum(extents.min(1), _MIN_ASPECT_RATIO * long_sides))


def compute_similarity(squared_distance: Any, area: Any, sigma: Any) -> Any:
    """Return COCO's keypoint similarity, from 0 to 1, for scalars or arrays that broadcast.

    `squared_distance` and `area` are in square pixels. Numba also compiles this function, for pose NMS.
    """
    return np.exp(-squared_distance / (8 * area * np.square(sigma)))


def compute_keypoint_similarities(first: Poses, second: Poses, areas: Array | None = None) -> Array:
    """Return (len(first), len(second), K) similarities from 0 to 1. `areas` defaults to the body areas of `first`."""
    areas = estimate_body_areas(first) if areas is None else areas
    squared_distances = np.square(first.keypoints[:, None] - second.keypoints[None]).sum(3)
    return np.asarray(compute_similarity(squared_distances, areas[:, None, None], first.skeleton.sigmas))


def compute_weighted_mean(similarities: Array, weights: Array) -> Array:
    return np.asarray((similarities * weights).sum(-1) / weights.sum(-1).clip(min=1e-9))


def match_greedily(affinity: Array, threshold: float) -> list[tuple[int, int]]:
    """Return (row, column) pairs with `affinity` above `threshold`, best first, using each row and column once."""
    rows, columns = np.nonzero(affinity > threshold)
    pairs: dict[int, int] = {}
    matched_columns = set()
    for index in np.argsort(-affinity[rows, columns], kind="stable"):
        row = int(rows[index])
        column = int(columns[index])
        if row not in pairs and column not in matched_columns:
            pairs[row] = column
            matched_columns.add(column)
    return list(pairs.items())
