"""The keypoints that association uses, and the segments between them where appearance is sampled."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgepose.core.arrays import Array
from edgepose.core.keypoint_names import respell_names
from edgepose.core.skeletons import COCO17, Skeleton


class _Part(NamedTuple):
    start: str
    end: str
    span: tuple[float, float]  # the sampled range, as fractions of the way from start to end
    half_width: float  # in body heights
    weight: float
    kind: str  # "axial" joins the midpoints of left and right, "paired" is one segment a side, "across" joins the sides


# The weights sum to about the number of independent colours on a person: top, sleeves, trousers and hair.
_PARTS = (
    _Part("shoulder", "hip", (0.15, 0.5), 0.045, 0.6, "axial"),
    _Part("shoulder", "hip", (0.5, 0.85), 0.045, 0.5, "axial"),
    _Part("shoulder", "shoulder", (0.05, 0.95), 0.015, 0.3, "across"),
    _Part("shoulder", "elbow", (0.1, 0.7), 0.012, 0.4, "paired"),
    _Part("elbow", "wrist", (0.1, 0.7), 0.008, 0.3, "paired"),
    _Part("hip", "knee", (0.3, 0.9), 0.018, 0.6, "paired"),
    _Part("knee", "ankle", (0.1, 0.7), 0.012, 0.4, "paired"),
    _Part("shoulder", "ear", (1.2, 1.45), 0.015, 0.2, "axial"),  # the hair, which shows from every side
)
PART_COUNT = len(_PARTS)
_BODY_NAMES = COCO17.joints[5:]
_GENERIC_SHAPE = (0.1, 0.9, 0.03)  # a segment's span and half width
_GENERIC_WEIGHT = 0.4


@dataclass(frozen=True, eq=False)
class BodyLayout:
    """The B keypoints and S segments that the tracker uses in one skeleton."""

    keypoint_indices: Array  # (B,)
    flip_indices: Array  # (B,) into `keypoint_indices`
    segments: Array  # (S, 5): the part, two keypoints whose midpoint is the start, and two for the end
    segment_shapes: Array  # (S, 3): the span and the half width
    part_weights: Array  # (PART_COUNT,)


@functools.lru_cache(maxsize=16)
def build_body_layout(skeleton: Skeleton) -> BodyLayout:
    """Return the layout of `skeleton`. One without human shoulders and hips uses all its keypoints, and its limbs."""
    indices = {name: index for index, name in enumerate(respell_names(skeleton.joints, COCO17.joints))}
    segments = []
    shapes = []
    if all(f"{side}_{name}" in indices for side in ("left", "right") for name in ("shoulder", "hip")):
        keypoints = [indices[name] for name in _BODY_NAMES if name in indices]
        weights = [part.weight for part in _PARTS]
        for part_index, part in enumerate(_PARTS):
            for names in _list_segment_names(part):
                if all(name in indices for name in names):
                    segments.append([part_index, *(indices[name] for name in names)])
                    shapes.append((*part.span, part.half_width))
    else:
        keypoints = list(range(len(skeleton)))
        weights = [_GENERIC_WEIGHT] * PART_COUNT
        edges = skeleton.limbs or [(index, index) for index in keypoints]
        for part_index, edge_index in enumerate(np.linspace(0, len(edges) - 1, min(len(edges), PART_COUNT))):
            start, end = edges[round(edge_index)]
            segments.append([part_index, start, start, end, end])
            shapes.append(_GENERIC_SHAPE)
    mirrored = skeleton.mirrored()
    flips = [keypoints.index(mirrored[index] if mirrored[index] in keypoints else index) for index in keypoints]
    return BodyLayout(np.array(keypoints), np.array(flips), np.array(segments), np.array(shapes), np.array(weights))


def _list_segment_names(part: _Part) -> list[list[str]]:
    """Return the four keypoint names of each segment of `part`. Both sides share a part, as networks swap them."""
    sides = {
        "axial": [("left", "right", "left", "right")],
        "across": [("left", "left", "right", "right")],
        "paired": [("left",) * 4, ("right",) * 4],
    }[part.kind]
    names = (part.start, part.start, part.end, part.end)
    return [[f"{side}_{name}" for side, name in zip(segment_sides, names)] for segment_sides in sides]
