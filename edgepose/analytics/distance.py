"""Each person's distance from the camera, from a depth image or from the size of their body."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from edgepose.analytics.depth import compute_rays, joints_3d
from edgepose.core.arrays import Array, Size
from edgepose.core.keypoint_names import respell_names
from edgepose.core.poses import Poses
from edgepose.core.skeletons import COCO17
from edgepose.errors import InputError

# Lengths as fractions of the body's height, seen face on. They are those of standing people in COCO train2017.
_SIDE_SEGMENTS = {
    ("shoulder", "hip"): 0.30, ("hip", "knee"): 0.23, ("knee", "ankle"): 0.225, ("shoulder", "elbow"): 0.17,
    ("elbow", "wrist"): 0.14, ("ear", "shoulder"): 0.125,
}  # fmt: skip
_SIDES = ("left", "right")
_SEGMENT_LENGTHS = {
    **{(f"{side}_{a}", f"{side}_{b}"): length for side in _SIDES for (a, b), length in _SIDE_SEGMENTS.items()},
    **{(f"{side}_ear", "nose"): 0.075 for side in _SIDES},
    ("left_shoulder", "right_shoulder"): 0.20,
    ("left_hip", "right_hip"): 0.13,
    ("left_ear", "right_ear"): 0.095,
}
_TORSO = ("left_shoulder", "right_shoulder", "left_hip", "right_hip")
# Sitting and turning only shorten a segment in the image, so the scale is the mean between two upper quantiles.
# The top is left out, as a misplaced keypoint can lengthen a segment.
_SCALE_QUANTILES = (0.5, 0.85)
_MIN_SEGMENT_COUNT = 2


def estimate_distances(
    poses: Poses,
    camera_matrix: Any,
    depth: Array | None = None,
    *,
    frame_size: Size | None = None,
    depth_scale: float | None = None,
    body_height: float = 1.7,
    min_score: float = 0.3,
) -> Array:
    """Return the (N,) straight-line distances in metres from the camera to each person's torso.

    A person with depth gets the median depth of their torso's keypoints, or else of the others. Anyone else's is
    estimated from the lengths of their visible body segments, and is NaN if fewer than two are visible.

    Args:
        poses: The people in the frame.
        camera_matrix: The frame's 3x3 intrinsic matrix, as OpenCV and ROS give it.
        depth: A depth image, as for `joints_3d`.
        frame_size: The frame's height and width, if the depth image's differ.
        depth_scale: Metres per unit of `depth`. By default integers are millimetres, and floats are metres.
        body_height: The assumed standing height in metres. An estimate without depth is proportional to it.
        min_score: Keypoints that score less are taken to be hidden.

    Raises:
        InputError: The depth image or the matrix is malformed, or `body_height` is not positive.
    """
    if not 0 < body_height < math.inf:
        raise InputError(f"body_height must be greater than 0 metres, got {body_height!r}")
    rays = compute_rays(poses, camera_matrix)
    is_visible = (poses.keypoint_scores > 0) & (poses.keypoint_scores >= min_score)
    keypoint_depths = np.full(is_visible.shape, np.nan)
    if depth is not None:
        keypoint_depths = joints_3d(poses, depth, camera_matrix, frame_size=frame_size, depth_scale=depth_scale)[..., 2]
    segments, lengths, is_torso = _index_segments(poses.skeleton.joints)
    distances = np.full(len(poses), np.nan)
    for index in np.flatnonzero(is_visible.any(1)):
        has_depth = is_visible[index] & np.isfinite(keypoint_depths[index])
        if has_depth.any():
            torso_depth = float(np.median(keypoint_depths[index, _prefer_torso(has_depth, is_torso)]))
        else:
            is_used = is_visible[index, segments].all(1)
            torso_depth = _estimate_depth(rays[index, segments[is_used]], body_height * lengths[is_used])
        torso_ray = rays[index, _prefer_torso(is_visible[index], is_torso)].mean(0)
        distances[index] = torso_depth * np.linalg.norm(torso_ray)
    return distances


@functools.lru_cache(maxsize=8)
def _index_segments(keypoint_names: tuple[str, ...]) -> tuple[Array, Array, Array]:
    """Return the (S, 2) keypoint indices and (S,) lengths of a skeleton's segments, and its (K,) torso mask."""
    names = respell_names(keypoint_names, COCO17.joints)
    lengths = {pair: length for pair, length in _SEGMENT_LENGTHS.items() if set(pair) <= set(names)}
    indices = np.array([names.index(name) for pair in lengths for name in pair], int).reshape(-1, 2)
    return indices, np.array(list(lengths.values())), np.isin(names, _TORSO)


def _prefer_torso(mask: Array, is_torso: Array) -> Array:
    return mask & is_torso if (mask & is_torso).any() else mask


def _estimate_depth(endpoints: Array, lengths: Array) -> float:
    """Return the depth at which segments of (S,) `lengths` project to (S, 2, 3) `endpoints`, which are at depth 1."""
    if len(lengths) < _MIN_SEGMENT_COUNT:
        return math.nan
    scales = np.linalg.norm(endpoints[:, 0] - endpoints[:, 1], axis=1) / lengths
    order = np.argsort(scales)
    # A long segment weighs more, as keypoint noise changes its scale less.
    quantiles = np.cumsum([0, *lengths[order]]) / lengths.sum()
    scale = np.average(scales[order], weights=np.diff(quantiles.clip(*_SCALE_QUANTILES)))
    return float(1 / scale) if scale > 0 else math.nan
