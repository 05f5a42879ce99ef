"""Add hands to bodies: each arm gives a box, in which a top-down hand model finds 21 keypoints."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

import numpy as np

from edgepose.core.arrays import Array
from edgepose.core.frames import check_frames
from edgepose.core.keypoint_names import respell_names
from edgepose.core.networks import Networks
from edgepose.core.poses import Poses
from edgepose.core.skeletons import COCO17, HAND21, Skeleton, add_hand_keypoints
from edgepose.errors import InputError, ModelError
from edgepose.pipeline.base import PosePipeline
from edgepose.pipeline.single_network import Pipeline

_SIDES = ("left", "right")
# Segment lengths as fractions of stature, after Drillis and Contini (1966).
_HAND_LENGTH = 0.108
_FOREARM_LENGTH = 0.146
_SEGMENT_LENGTHS = {
    ("left_shoulder", "right_shoulder"): 0.259,
    **{(f"{side}_elbow", f"{side}_wrist"): _FOREARM_LENGTH for side in _SIDES},
    **{(f"{side}_shoulder", f"{side}_elbow"): 0.186 for side in _SIDES},
    **{(f"{side}_shoulder", f"{side}_hip"): 0.288 for side in _SIDES},
}
# Box sides, in hand lengths. The first covers a wrist bent by 45 degrees, and the second a hand in any direction.
_BOX_SIDE = 2**0.5
_BOX_SIDE_WITHOUT_ELBOW = 2.0
_MIN_KEYPOINT_SCORE = 0.2
_MIN_HAND_PIXELS = 10  # below this length, a finger is narrower than one pixel
_DUPLICATE_DISTANCE = 0.1  # mean keypoint distance in hand lengths: about a finger's width


class HandLocator:
    """Derive hand boxes from poses that have the `body` skeleton. Hands are ordered left, right."""

    def __init__(self, body: Skeleton) -> None:
        indices = {name: index for index, name in enumerate(respell_names(body.joints, COCO17.joints))}
        if not all(f"{side}_{part}" in indices for side in _SIDES for part in ("wrist", "elbow")):
            raise InputError(
                f"`hands` requires a model with left and right wrists and elbows, got the skeleton {body.name!r}"
            )
        self.wrist_indices = [indices[f"{side}_wrist"] for side in _SIDES]
        self._elbow_indices = [indices[f"{side}_elbow"] for side in _SIDES]
        segments = [segment for segment in _SEGMENT_LENGTHS if set(segment) <= indices.keys()]
        self._segment_indices = np.array([[indices[name] for name in segment] for segment in segments]).T
        self._segment_lengths = np.array([_SEGMENT_LENGTHS[segment] for segment in segments])

    def compute_boxes(self, bodies: Poses) -> tuple[Array, Array]:
        """Return (N, 2, 4) square boxes, and (N, 2) hand lengths in pixels, which are 0 for a hand with no box."""
        points = bodies.keypoints.astype(float)
        is_visible = bodies.keypoint_scores >= _MIN_KEYPOINT_SCORE
        starts, ends = self._segment_indices
        distances = np.linalg.norm(points[:, starts] - points[:, ends], axis=2)
        # Foreshortening only shortens a segment, so the largest estimate of stature is the best.
        statures = (distances / self._segment_lengths * is_visible[:, starts] * is_visible[:, ends]).max(1)
        lengths = _HAND_LENGTH * statures[:, None] * is_visible[:, self.wrist_indices]
        lengths[lengths < _MIN_HAND_PIXELS] = 0
        wrists = points[:, self.wrist_indices]
        has_elbow = is_visible[:, self._elbow_indices, None]
        forearms = (wrists - points[:, self._elbow_indices]) * has_elbow
        centres = wrists + forearms * (_HAND_LENGTH / _FOREARM_LENGTH / 2)
        half_sides = lengths[..., None] * np.where(has_elbow, _BOX_SIDE, _BOX_SIDE_WITHOUT_ELBOW) / 2
        return np.concatenate([centres - half_sides, centres + half_sides], 2), lengths


def _select_hands(hands: Poses, wrists: Array, lengths: Array, threshold: float) -> list[int]:
    """Return the indices of the `hands` that reach `threshold` and belong to their `wrists` (M, 2).

    The crop of an occluded hand often shows another hand, which is assigned to the wrist nearest to its root.
    """
    root_distances = np.linalg.norm(hands.keypoints[:, 0] - wrists, axis=1)
    is_valid = (hands.scores >= threshold) & (root_distances <= lengths)
    selected: list[int] = []
    for index in sorted(np.flatnonzero(is_valid).tolist(), key=root_distances.__getitem__):
        distances = np.linalg.norm(hands.keypoints[selected] - hands.keypoints[index], axis=2).mean(1)
        if not (distances < _DUPLICATE_DISTANCE * lengths[index]).any():
            selected.append(index)
    return selected


class HandEstimator:
    """Extend poses that have the `body` skeleton with the keypoints that `stage`, a top-down hand model, finds."""

    def __init__(self, stage: Pipeline, body: Skeleton) -> None:
        spec = stage.spec
        if spec.multi_person or len(spec.skeleton) != len(HAND21):
            raise ModelError(
                f"`hands` must be a top-down model of {len(HAND21)} keypoints, such as rtmpose-m-hand, "
                f"got one with multi_person={spec.multi_person} and {len(spec.skeleton)} keypoints"
            )
        self.stage = stage
        self._locator = HandLocator(body)
        self.skeleton = add_hand_keypoints(body, [body.joints[index] for index in self._locator.wrist_indices])

    def add_hands(self, frames: Sequence[Any], bodies: Sequence[Poses], color: str = "bgr") -> list[Poses]:
        """Return the `bodies` of each of `frames` with their hands. The crops are batched across frames."""
        frames, rgb = check_frames(frames, color)
        regions = [self._locator.compute_boxes(frame_bodies) for frame_bodies in bodies]
        hands = self.stage.estimate_batch_in_boxes(frames, [boxes[lengths > 0] for boxes, lengths in regions], rgb)
        return [
            self._merge_hands(frame_bodies, frame_hands, lengths)
            for frame_bodies, frame_hands, (_, lengths) in zip(bodies, hands, regions)
        ]

    def _merge_hands(self, bodies: Poses, hands: Poses, lengths: Array) -> Poses:
        """Append `hands`, one per non-zero entry of `lengths` (N, 2). Any other hand scores 0 and lies at its wrist."""
        wrists = bodies.keypoints[:, self._locator.wrist_indices]
        has_box = lengths > 0
        selected = _select_hands(hands, wrists[has_box], lengths[has_box], self.stage.threshold)
        person_indices, side_indices = np.argwhere(has_box)[selected].T
        points = wrists[:, :, None].repeat(len(HAND21), 2)
        scores = np.zeros(points.shape[:3], np.float32)
        points[person_indices, side_indices] = hands.keypoints[selected]
        scores[person_indices, side_indices] = hands.keypoint_scores[selected]
        return replace(
            bodies,
            keypoints=np.concatenate([bodies.keypoints, points[:, 0], points[:, 1]], 1),
            keypoint_scores=np.concatenate([bodies.keypoint_scores, scores[:, 0], scores[:, 1]], 1),
            skeleton=self.skeleton,
        )


class BodyWithHandsPipeline(PosePipeline):
    """Run `body`, then `hands`. The people, their order, scores and boxes are those of `body`."""

    def __init__(self, body: PosePipeline, hands: HandEstimator) -> None:
        self._body = body
        self._hands = hands
        self.spec = body.spec
        self.threshold = body.threshold

    @property
    def stages(self) -> Networks[Pipeline]:
        return self._body.stages

    @property
    def all_stages(self) -> Sequence[Pipeline]:
        return (*self.stages, self._hands.stage)

    def batch(
        self, frames: Sequence[Any], boxes: Sequence[Any] | None = None, threshold: float = 0.0, color: str = "bgr"
    ) -> list[Poses]:
        return self._hands.add_hands(frames, self._body.batch(frames, boxes, threshold, color), color)

    def copy(self, threads: int, many_shapes: bool) -> BodyWithHandsPipeline:
        hands = HandEstimator(self._hands.stage.copy(threads, many_shapes), self.stages.last.spec.skeleton)
        return BodyWithHandsPipeline(self._body.copy(threads, many_shapes), hands)

    def close(self) -> None:
        for stage in self.all_stages:
            stage.close()
