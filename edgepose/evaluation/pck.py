"""Percentage of correct keypoints: MPII's PCKh and LSP's PCK."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from edgepose.core.arrays import Array
from edgepose.core.poses import Poses
from edgepose.core.skeletons import Skeleton
from edgepose.datasets.labels import Labels, PersonAnnotation
from edgepose.errors import InputError

_UNSCORED_KEYPOINTS = ("pelvis", "thorax")  # MPII derives these from other keypoints


def get_scored_keypoint_indices(skeleton: Skeleton) -> list[int]:
    return [index for index, name in enumerate(skeleton.joints) if name not in _UNSCORED_KEYPOINTS]


def get_head_size(person: PersonAnnotation) -> float:
    if not person.head_size:
        raise InputError("this metric needs head boxes, and the labels have none; use MPII's .mat, or `metric='pck'`")
    return person.head_size


def _compute_errors(
    labels: Labels, predictions: Sequence[Poses], get_scale: Callable[[PersonAnnotation], float]
) -> Array:
    """Return (people, K) distances to each person's nearest prediction, divided by `get_scale(person)`.

    Unlabelled keypoints are NaN.
    """
    rows = []
    for image, poses in zip(labels.images, predictions):
        people = image.scored_people
        for index, person in enumerate(people):
            distances = np.linalg.norm(poses.keypoints - person.joints[:, :2], axis=2)
            if len(poses) == len(people) and np.array_equal(poses.boxes[index], person.crop_box.astype(np.float32)):
                best = distances[index]  # predicted for this box, so no other prediction may match
            else:
                best = min(distances, key=lambda row: row[person.labelled].mean(), default=np.inf)
            rows.append(np.where(person.labelled, best / get_scale(person), np.nan))
    return np.array(rows)


def _compute_scores(name: str, errors: Array, threshold: float, skeleton: Skeleton) -> dict[str, Any]:
    keypoint_indices = get_scored_keypoint_indices(skeleton)
    labelled_counts = (~np.isnan(errors[:, keypoint_indices])).sum(0)
    errors = errors[:, keypoint_indices]
    correct_counts = (errors <= threshold).sum(0)
    by_keypoint = {
        skeleton.joints[index]: 100 * float(correct_count / total)
        for index, correct_count, total in zip(keypoint_indices, correct_counts, labelled_counts)
        if total
    }
    if not by_keypoint:
        raise InputError(f"no labelled person has the keypoints that {name} requires")
    parts: dict[str, list[float]] = {}
    for keypoint_name, score in by_keypoint.items():
        parts.setdefault(keypoint_name.replace("left_", "").replace("right_", ""), []).append(score)
    return {
        f"{name}@{threshold}": 100 * float(correct_counts.sum() / labelled_counts.sum()),
        f"{name}@0.1": 100 * float((errors <= 0.1).sum() / labelled_counts.sum()),
        "mean_of_joints": float(np.mean(list(by_keypoint.values()))),
        "by_part": {part: float(np.mean(scores)) for part, scores in parts.items()},
        "by_joint": by_keypoint,
    }


def compute_pckh_scores(labels: Labels, predictions: Sequence[Poses]) -> dict[str, Any]:
    """Return PCKh in percent, at a threshold of 0.5 head sizes. The main score pools all labelled keypoints."""
    return _compute_scores("PCKh", _compute_errors(labels, predictions, get_head_size), 0.5, labels.skeleton)


def compute_pck_scores(labels: Labels, predictions: Sequence[Poses]) -> dict[str, Any]:
    """Return PCK in percent, at a threshold of 0.2 times the distance from left shoulder to right hip."""
    names = labels.skeleton.joints
    if not {"left_shoulder", "right_hip"} <= set(names):
        raise InputError("PCK needs keypoints named left_shoulder and right_hip; use `metric='coco'`")
    torso_indices = [names.index("left_shoulder"), names.index("right_hip")]

    def get_torso_length(person: PersonAnnotation) -> float:
        length = float(np.linalg.norm(np.diff(person.joints[torso_indices, :2], axis=0)))
        return length if person.labelled[torso_indices].all() and length else np.nan

    return _compute_scores("PCK", _compute_errors(labels, predictions, get_torso_length), 0.2, labels.skeleton)
