"""Ideal heatmaps and part affinity fields of known people, for any number of them."""

from __future__ import annotations

import numpy as np

from edgepose.core.arrays import Array, Floats, Size
from edgepose.core.skeletons import Skeleton

# x and y, in cells, of the left half of a standing person. The right half is its mirror image.
_POSITIONS = {
    "nose": (0.0, 2.4), "eye": (0.7, 1.3), "ear": (1.5, 2.2), "neck": (0.0, 4.6), "shoulder": (1.3, 4.7),
    "elbow": (1.7, 7.8), "wrist": (1.8, 10.6), "hip": (0.9, 11.2), "mid_hip": (0.0, 11.2), "knee": (1.0, 15.1),
    "ankle": (1.1, 18.6), "big_toe": (0.8, 20.4), "small_toe": (1.8, 20.3), "heel": (0.6, 19.6),
}  # fmt: skip
_PEOPLE_PER_ROW = 10
_SIGMA = 0.8  # cells
_LIMB_RADIUS = 0.9  # cells


def arrange_people(skeleton: Skeleton, count: int) -> Array:
    """Return the (`count`, K, 2) keypoints, in cells, of people side by side. Twenty fit in 46x54 cells."""
    person = np.array([_POSITIONS[name.replace("left_", "").replace("right_", "")] for name in skeleton.joints])
    person[[name.startswith("right_") for name in skeleton.joints], 0] *= -1
    rows, columns = np.divmod(np.arange(count), _PEOPLE_PER_ROW)
    return person + np.column_stack([3.3 + 5.2 * columns, 0.6 + 23.0 * rows])[:, None]


def render_maps(people: Array, skeleton: Skeleton, size: Size) -> Floats:
    """Return OpenPose's (K + 1 + 2L, H, W) maps of `people` (N, K, 2): heatmaps, background, then x and y fields."""
    cells = np.indices(size)[::-1].transpose(1, 2, 0)
    heatmaps = np.exp(-np.square(cells - people[:, :, None, None]).sum(-1) / (2 * _SIGMA**2)).max(0)
    fields = np.zeros((len(skeleton.limbs), *size, 2))
    for person in people:
        for field, (start, end) in zip(fields, person[np.array(skeleton.limbs)]):
            length = np.linalg.norm(end - start)
            direction = (end - start) / length
            nearest = start + ((cells - start) @ direction).clip(0, length)[..., None] * direction
            field[np.linalg.norm(cells - nearest, axis=-1) <= _LIMB_RADIUS] = direction
    background = 1 - heatmaps.max(0, keepdims=True)
    return np.concatenate([heatmaps, background, *fields.transpose(0, 3, 1, 2)]).astype(np.float32, order="C")
