"""Compile or load the tracker's kernels ahead of time, so that a stream does not stall when a person appears."""

from __future__ import annotations

import functools
import math

import numpy as np

from edgepose.core.poses import Poses
from edgepose.core.skeletons import COCO17
from edgepose.core.yuv import YuvFrame
from edgepose.tracking.appearance import compare_galleries, compare_with_gallery, measure_mismatch
from edgepose.tracking.assignment import solve_assignment
from edgepose.tracking.association import score_pairs
from edgepose.tracking.camera import CameraMotionEstimator
from edgepose.tracking.detections import Detections
from edgepose.tracking.motion import predict_state, score_motion, transform_state
from edgepose.tracking.smoothing import DEFAULT_BETA, DEFAULT_MIN_CUTOFF, KeypointSmoother
from edgepose.tracking.track import Track

_FRAME_SIDE = 64  # pixels; enough for camera motion estimation to run


@functools.lru_cache(maxsize=None)
def warm_up_kernels() -> None:
    """Call each kernel, once per process, with the argument types that `Tracker.update` passes."""
    keypoint_count = len(COCO17)
    poses = Poses(np.ones((1, keypoint_count, 2)), np.ones((1, keypoint_count)), np.ones(1), np.array([[0, 0, 8, 8]]))
    # Numba specialises on whether a plane is contiguous and writable. A BGR channel has the type of a padded plane.
    for row_bytes in (_FRAME_SIDE, 2 * _FRAME_SIDE):
        for is_writable in (False, True):
            plane = np.zeros((_FRAME_SIDE, row_bytes), np.uint8)[:, :_FRAME_SIDE]
            plane.flags.writeable = is_writable
            chroma = np.zeros((_FRAME_SIDE // 2, _FRAME_SIDE // 2), np.uint8)
            frame = YuvFrame((plane, chroma, chroma))
            detections = Detections(poses, frame, False, 0.0)
            CameraMotionEstimator().estimate_transform(frame, detections.corners)

    smoother = KeypointSmoother(keypoint_count, DEFAULT_MIN_CUTOFF, DEFAULT_BETA)
    smoother(detections.keypoints[0], detections.keypoint_scores[0], 0.0)
    track = Track(detections, 0, 0.0, smoother)
    track.add_detection(detections, 0, 0.0)
    predict_state(track.state, 0.1)
    transform_state(track.state, np.eye(2, 3))
    score_motion(track.state, detections.boxes[0], 0.0, math.inf)
    part_weights = detections.layout.part_weights
    compare_with_gallery(track.gallery[0], track.gallery, part_weights)
    compare_galleries(track.gallery, track.gallery, part_weights)
    measure_mismatch(track.gallery, track.gallery, part_weights, 0.0)
    scores = score_pairs(
        np.array([track.state]),
        np.array([track.pose]),
        np.array([track.gallery]),
        np.zeros(1),
        np.zeros(1),
        np.zeros(1, bool),
        detections.boxes,
        detections.body_poses,
        detections.views,
        detections.is_confident,
        detections.layout.flip_indices,
        part_weights,
        detections.has_frame,
    )
    solve_assignment(scores)
