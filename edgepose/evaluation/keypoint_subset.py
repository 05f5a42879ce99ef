"""Scoring a model on labels that have only some of its keypoints, such as OpenPose's 18 on COCO's 17."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from edgepose.core.keypoint_names import are_placeholders, respell_names
from edgepose.core.poses import Poses
from edgepose.core.skeletons import Skeleton


def find_keypoint_subset(subset: Skeleton, skeleton: Skeleton) -> list[int] | None:
    """Return the index in `skeleton` of each keypoint of `subset`, or None unless its names are a proper subset."""
    names = respell_names(subset.joints, skeleton.joints)
    if are_placeholders(names) or not set(names) < set(skeleton.joints):
        return None
    return [skeleton.joints.index(name) for name in names]


def select_keypoints(poses: Poses, indices: Sequence[int], skeleton: Skeleton) -> Poses:
    """Return `poses` with only the keypoints at `indices`, which `skeleton` names."""
    return replace(
        poses,
        keypoints=poses.keypoints[:, indices],
        keypoint_scores=poses.keypoint_scores[:, indices],
        skeleton=skeleton,
    )
