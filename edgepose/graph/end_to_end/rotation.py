"""The graph form of `select_quarter_turns`: which lying and head-down people get a second, rotated crop."""

from __future__ import annotations

from edgepose.decoders.pose_network import PoseNetworkFamily
from edgepose.graph.end_to_end.candidates import Candidates
from edgepose.graph.end_to_end.tensor import Tensor, concatenate


def select_rotations(poses: Candidates, family: PoseNetworkFamily) -> tuple[Tensor, Tensor]:
    """Return the (N, 1) mask of the `poses` that need a rotated crop, and the (N, 2) `directions` of `CropWindows`."""
    assert poses.keypoints is not None and poses.keypoint_scores is not None
    torsos = (poses.keypoints * family.torso_weights[:, None]).sum(1).reshape(-1, 2)
    dx = torsos[:, :1]
    dy = torsos[:, 1:]
    is_horizontal = abs(dx).is_above(abs(dy))
    box_sizes = poses.box_sizes
    is_lying = is_horizontal * box_sizes[:, :1].is_above(box_sizes[:, 1:])
    has_shoulder, has_hip = (
        (poses.keypoint_scores * mask).sum(1).is_positive() for mask in (family.is_shoulder, family.is_hip)
    )
    directions = concatenate([is_horizontal - 1, dx.apply("Sign") * is_horizontal], 1)
    return dy.is_positive().maximum(is_lying) * has_shoulder * has_hip, directions
