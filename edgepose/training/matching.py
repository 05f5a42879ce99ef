"""Matching predicted poses to labelled people, for precision and recall."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from edgepose.core.arrays import Array
from edgepose.core.oks import compute_keypoint_similarities, compute_weighted_mean
from edgepose.core.poses import Poses
from edgepose.datasets.labels import ImageAnnotation, PersonAnnotation

MIN_OKS = 0.5


@dataclass(frozen=True)
class Matches:
    """The true and false positives of some images. Each array has one value for each pose."""

    scores: Array
    box_scores: Array  # the detector's scores, or 1 without a detector
    is_true: Array
    person_count: int  # annotated people, matched or not

    @classmethod
    def concatenate(cls, parts: list[Matches]) -> Matches:
        return cls(
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.box_scores for part in parts]),
            np.concatenate([part.is_true for part in parts]),
            sum(part.person_count for part in parts),
        )


def match_poses(image: ImageAnnotation, poses: Poses, box_scores: Array, is_exhaustively_annotated: bool) -> Matches:
    """Match each of `poses`, best score first, to the most similar unmatched person with an OKS of `MIN_OKS` or more.

    An unmatched pose whose centre is in a crowd, or in a person labelled without keypoints, is ignored. Unless
    `is_exhaustively_annotated`, so is one outside every labelled person's box, since it may be an unlabelled person.
    """
    similarities = _compute_similarities(image, poses)
    is_true = np.zeros(len(poses), bool)
    for pose_index in np.argsort(-poses.scores, kind="stable"):
        if similarities[:, pose_index].max(initial=0) >= MIN_OKS:
            is_true[pose_index] = True
            similarities[similarities[:, pose_index].argmax()] = 0
    is_ignored = _is_centred_in(poses, [person for person in image.people if not person.scored])
    if not is_exhaustively_annotated:
        is_ignored |= ~_is_centred_in(poses, image.scored_people)
    is_counted = is_true | ~is_ignored
    return Matches(poses.scores[is_counted], box_scores[is_counted], is_true[is_counted], len(image.scored_people))


def _is_centred_in(poses: Poses, people: list[PersonAnnotation]) -> Array:
    """Return, for each pose, whether the centre of its box lies in the box of any of `people`."""
    boxes = np.array([person.box for person in people]).reshape(-1, 1, 4)
    centers = (poses.boxes[:, :2] + poses.boxes[:, 2:]) / 2
    return np.asarray(((centers >= boxes[..., :2]) & (centers <= boxes[..., 2:])).all(2).any(0))


def _compute_similarities(image: ImageAnnotation, poses: Poses) -> Array:
    """Return the (people, poses) OKS over each person's labelled keypoints."""
    people = image.scored_people
    keypoints = np.array([person.joints for person in people]).reshape(len(people), len(poses.skeleton), 3)
    boxes = np.array([person.box for person in people]).reshape(-1, 4)
    areas = np.array([person.area for person in people]).clip(min=1)
    weights = (keypoints[..., 2] > 0).astype(float)
    labelled = Poses(keypoints[..., :2], weights, np.ones(len(people)), boxes, None, poses.skeleton)
    return compute_weighted_mean(compute_keypoint_similarities(labelled, poses, areas), weights[:, None])
