"""The graph form of `TopDownPipeline`'s second stage, with a fixed number of crops."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import ModelProto

from edgepose.core.poses import MAX_PEOPLE
from edgepose.decoders.pose_network import PoseNetworkFamily
from edgepose.graph import editing
from edgepose.graph.end_to_end.candidates import Candidates, concatenate_candidates, rank_scores
from edgepose.graph.end_to_end.embedding import embed_network
from edgepose.graph.end_to_end.keypoints import decode_crop_poses
from edgepose.graph.end_to_end.rotation import select_rotations
from edgepose.graph.end_to_end.sampling import CropWindows
from edgepose.graph.end_to_end.tensor import Tensor


def get_crop_count(max_people: int) -> int:
    """Return the number of boxes that get a crop, for `max_people` output rows.

    The detector ranks people differently from the final score, and some boxes are rejected or are duplicates.
    benchmarks/end_to_end.py measures how many of the best people these spare crops recover.
    """
    return min(max_people + max_people // 2 + 4, MAX_PEOPLE)


def get_rotated_crop_count(max_people: int) -> int:
    """Return the number of crops in the second pass, for `max_people` output rows."""
    return 2 + max_people // 4


def estimate_poses(
    frame: Tensor, detections: Candidates, network: ModelProto, max_people: int, box_score_power: float
) -> Candidates:
    """Return the poses that `network` finds in the best `detections`, with their final scores and in no order."""
    spec = editing.read_spec(network)
    detections = detections.filter(_has_pixels(detections, frame)).select_best(get_crop_count(max_people))
    # The floor avoids 0 ** 0.
    box_factors = detections.scores.maximum(np.finfo(np.float32).tiny) ** box_score_power
    detections = replace(detections, scores=box_factors * detections.scores.is_positive())
    poses = _run_crops(frame, detections, network, "pose")
    if spec.decoder != "refiner":
        return poses
    family = PoseNetworkFamily(spec)
    if not (family.is_shoulder.any() and family.is_hip.any()):
        return poses

    needs_rotation, directions = select_rotations(poses, family)
    priorities, indices = rank_scores(detections.scores * needs_rotation, get_rotated_crop_count(max_people))
    retried = detections.take(indices).filter(priorities.is_positive())
    rotated_poses = _run_crops(frame, retried, network, "rotated_pose", directions.take(indices))
    is_improved = rotated_poses.scores.is_above(poses.scores.take(indices))
    is_replaced = (indices.look_up(np.eye(len(poses))) * is_improved).sum(0).reshape(-1, 1)
    return concatenate_candidates([poses.filter(1 - is_replaced), rotated_poses.filter(is_improved)])


def _has_pixels(detections: Candidates, frame: Tensor) -> Tensor:
    """Return the (N, 1) mask of the boxes that are not empty, and that intersect `frame`."""
    boxes = detections.boxes
    is_in_frame = boxes[:, 2:].is_at_least(0) * boxes[:, :2].is_below(frame.shape[:1:-1])
    return (detections.box_sizes.is_positive() * is_in_frame).reduce("ReduceMin", 1)


def _run_crops(
    frame: Tensor, detections: Candidates, network: ModelProto, prefix: str, directions: Tensor | None = None
) -> Candidates:
    """Return `detections` with the keypoints of their crops, and with their scores multiplied by the poses'."""
    spec = editing.read_spec(network)
    windows = CropWindows(detections.boxes, spec, directions)
    poses = decode_crop_poses(embed_network(network, windows.sample(frame), prefix), spec)
    return replace(
        detections,
        scores=detections.scores * poses.scores,
        keypoints=windows.map_to_frame(poses.keypoints),
        keypoint_scores=poses.keypoint_scores,
    )
