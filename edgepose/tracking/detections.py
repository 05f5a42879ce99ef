"""One frame's poses, in the arrays that the tracker's kernels take."""

from __future__ import annotations

import numpy as np

from edgepose.core.arrays import Array, Pixels
from edgepose.core.poses import Poses
from edgepose.core.yuv import YuvFrame
from edgepose.tracking.appearance import sample_views
from edgepose.tracking.body_parts import PART_COUNT, build_body_layout

_MIN_BOX_SIDE = 4.0  # pixels
_STRONG_SCORE_RATIO = 1.5  # of the threshold; BoT-SORT too needs a higher score to start a track than to continue one


class Detections:
    """The N people of `poses`, with their appearance in `frame`. Those under `threshold` are not confident."""

    def __init__(self, poses: Poses, frame: Pixels | YuvFrame | None, is_rgb: bool, threshold: float) -> None:
        self.layout = build_body_layout(poses.skeleton)
        self.has_frame = frame is not None
        self.frame_size = None if frame is None else frame.shape[:2]
        self.is_confident = ~(poses.scores < threshold)
        self.is_strong = poses.scores >= min(_STRONG_SCORE_RATIO * threshold, (1 + threshold) / 2)
        self.keypoints = poses.keypoints.astype(float, order="C")
        self.keypoint_scores = poses.keypoint_scores.astype(float, order="C")
        is_invalid = ~np.isfinite(self.keypoints[..., 0] + self.keypoints[..., 1] + self.keypoint_scores)
        self.keypoint_scores[is_invalid] = 0
        all_points = np.concatenate([self.keypoints, self.keypoint_scores[..., None]], 2)
        all_points[is_invalid] = 0
        self.body_poses = np.ascontiguousarray(all_points[:, self.layout.keypoint_indices])  # (N, B, 3)
        self.corners = _repair_boxes(poses.boxes.astype(float, order="C"), self.body_poses)
        extents = np.maximum(self.corners[:, 2:] - self.corners[:, :2], _MIN_BOX_SIDE)
        self.boxes = np.concatenate([(self.corners[:, :2] + self.corners[:, 2:]) / 2, extents], 1)  # centre and size
        if frame is None:
            self.views = np.zeros((len(poses), PART_COUNT, 4))
            self.is_clear = np.zeros((len(poses), PART_COUNT), bool)
        else:
            self.views, self.is_clear = sample_views(
                frame, is_rgb, self.layout, self.keypoints, self.keypoint_scores, self.corners, self.is_confident
            )


def _repair_boxes(corners: Array, body_poses: Array) -> Array:
    """Replace each empty or non-finite box in `corners` (N, 4) with the box around its detected `body_poses`."""
    is_valid = np.isfinite(corners).all(1) & (corners[:, 2:] > corners[:, :2]).all(1)
    for index in np.flatnonzero(~is_valid):
        points = body_poses[index, body_poses[index, :, 2] > 0, :2]
        corners[index] = [*points.min(0), *points.max(0)] if len(points) else 0
    return corners
