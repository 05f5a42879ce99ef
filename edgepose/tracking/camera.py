"""Camera motion between frames, from sparse optical flow on the background, as in BoT-SORT (Aharon et al., 2022)."""

from __future__ import annotations

import cv2
import numpy as np

from edgepose._system.jit import compile_kernel
from edgepose.core.arrays import Array, Pixels
from edgepose.core.yuv import YuvFrame

_THUMBNAIL_SIDE = 160  # pixels, approximately, on the long side
_WINDOW_SIDE = 9  # thumbnail pixels
_PYRAMID_DEPTH = 3
_FLOW_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.03)
_GRID = np.stack(np.meshgrid(np.linspace(0.07, 0.93, 8), np.linspace(0.1, 0.9, 6)), -1).reshape(-1, 2)
_MIN_INLIER_COUNT = 6
_MAX_INLIER_ERROR = 0.7  # thumbnail pixels
_MIN_DISPLACEMENT = 0.1  # thumbnail pixels; less is noise, which would accumulate in lost tracks
_MAX_ZOOM = 1.25  # per frame


class CameraMotionEstimator:
    """Estimate the image motion that the camera causes between consecutive frames."""

    def __init__(self) -> None:
        self._previous: tuple[Pixels, Array] | None = None  # a thumbnail and its background points

    def estimate_transform(self, frame: Pixels | YuvFrame | None, boxes: Array) -> Array | None:
        """Return the (2, 3) similarity transform from the previous frame's pixels to those of `frame`.

        `boxes` (N, 4) are the people in `frame`. The result is None if the camera is still, or its motion is unknown.
        """
        previous = self._previous
        self._previous = None
        if frame is None:
            return None
        # Green approximates luma, and has the same index in BGR and RGB.
        plane = frame.planes[0] if isinstance(frame, YuvFrame) else frame[..., 1]
        stride = max(round(max(plane.shape) / (2 * _THUMBNAIL_SIDE)), 1)
        scale = 2 * stride
        height = plane.shape[0] // scale
        width = plane.shape[1] // scale
        if min(height, width) < 2 * _WINDOW_SIDE:
            return None
        thumbnail = _create_thumbnail(plane, height, width, stride)
        points = (_GRID * (width, height)).astype(np.float32)
        frame_points = points[:, None] * scale
        is_on_person = ((frame_points >= boxes[:, :2]) & (frame_points <= boxes[:, 2:])).all(2).any(1)
        self._previous = (thumbnail, points[~is_on_person])
        if previous is None or previous[0].shape != thumbnail.shape:
            return None
        transform = _fit_transform(*previous, thumbnail)
        if transform is not None:
            transform[:, 2] *= scale
        return transform


@compile_kernel
def _create_thumbnail(plane: Pixels, height: int, width: int, stride: int) -> Pixels:
    """Return a (height, width) image, whose pixels each average four of `plane`'s that are `stride` apart."""
    thumbnail = np.empty((height, width), np.uint8)
    for row in range(height):
        upper = plane[2 * row * stride]
        lower = plane[(2 * row + 1) * stride]
        for column in range(width):
            left = 2 * column * stride
            right = left + stride
            thumbnail[row, column] = (np.int64(upper[left]) + upper[right] + lower[left] + lower[right] + 2) >> 2
    return thumbnail


def _fit_transform(previous: Pixels, points: Array, current: Pixels) -> Array | None:
    """Return the transform that most of the (N, 2) `points` follow from `previous` to `current`, or None."""
    if len(points) < _MIN_INLIER_COUNT:
        return None
    moved, status, _ = cv2.calcOpticalFlowPyrLK(
        previous,
        current,
        points,
        points.copy(),
        winSize=(_WINDOW_SIDE, _WINDOW_SIDE),
        maxLevel=_PYRAMID_DEPTH,
        criteria=_FLOW_CRITERIA,
    )
    is_found = status[:, 0] > 0
    points = points[is_found]
    moved = moved[is_found]
    still_count = np.count_nonzero(np.hypot(*(moved - points).T) < _MIN_DISPLACEMENT)
    if len(points) < _MIN_INLIER_COUNT or 2 * still_count > len(points):
        return None
    transform, inliers = cv2.estimateAffinePartial2D(
        points, moved, ransacReprojThreshold=_MAX_INLIER_ERROR, maxIters=100, refineIters=2
    )
    if transform is None or np.count_nonzero(inliers) < max(_MIN_INLIER_COUNT, len(points) / 3):
        return None
    return transform if 1 / _MAX_ZOOM < np.hypot(*transform[:, 0]) < _MAX_ZOOM else None
