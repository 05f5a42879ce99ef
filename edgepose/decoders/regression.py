"""Coordinate regression: networks that output each person's keypoints as fractions of the input size."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar, NamedTuple, Sequence

import numpy as np

from edgepose.core.arrays import Array, Floats, Shape
from edgepose.core.letterbox import Letterbox
from edgepose.core.poses import Poses
from edgepose.decoders.anchors import LABEL_ORIGIN, compute_box_corners
from edgepose.decoders.base import Family

_STRETCHED_INPUT = {"letterbox_align": "stretch", "size_multiple": 1, "threshold": 0.5}
_MOVENET_KEYPOINT_COUNT = 17
_MOVENET_SINGLE_POSE_SHAPE = (1, _MOVENET_KEYPOINT_COUNT, 3)
_MOVENET_MULTI_POSE_SHAPE = (6, 3 * _MOVENET_KEYPOINT_COUNT + 5)
_MOVENET_MAX_MAGNITUDE = 2.0  # a coordinate may lie outside the input, but not by a whole input size
_RFDETR_MIN_FIELD_COUNT = 7
_RFDETR_UNCERTAINTY_POWER = 0.2  # the exporter's default `trace_alpha`


class Candidates(NamedTuple):
    """N people, with x and y in fractions of the input size."""

    keypoints: Array  # (N, K, 2)
    keypoint_scores: Array  # (N, K)
    scores: Array  # (N,)
    corners: Array | None = None  # (N, 2, 2), or None if the network predicts no boxes


class CoordinateRegression(Family):
    """The base of the families whose networks output a fixed number of distinct people, and so need no NMS."""

    has_map_outputs = False

    @abstractmethod
    def read_candidates(self, outputs: Sequence[Floats]) -> Candidates:
        """Return every person in `outputs`, in any order."""

    def decode(self, outputs: Sequence[Floats], placement: Letterbox, threshold: float) -> Poses:
        candidates = self.read_candidates(outputs)
        order = np.argsort(-candidates.scores, kind="stable")
        order = order[candidates.scores[order] >= threshold]
        keypoints = candidates.keypoints[order]
        if candidates.corners is None:
            corners = np.stack([keypoints.min(1), keypoints.max(1)], 1)
        else:
            corners = candidates.corners[order]
        input_size = placement.input_size[::-1]
        return Poses(
            placement.to_frame(keypoints * input_size, LABEL_ORIGIN),
            candidates.keypoint_scores[order],
            candidates.scores[order],
            placement.clip_boxes(placement.to_frame(corners * input_size, LABEL_ORIGIN)),
            None,
            self.spec.skeleton,
        )


class MoveNet(CoordinateRegression):
    """Single-pose (1, 1, 17, 3) rows of y, x and score, or multi-pose (1, 6, 56), which appends a box and its score."""

    defaults: ClassVar = {
        "mean": (0.0,) * 3, "std": (1 / 255,) * 3, "pad_value": 0, "letterbox_align": "centre", "size_multiple": 32,
        "threshold": 0.2,
    }  # fmt: skip
    default_size = 256
    checks_values = True

    @classmethod
    def joints_in(cls, shapes: Sequence[Shape]) -> int | None:
        is_movenet = [shape[1:] for shape in shapes] in ([_MOVENET_SINGLE_POSE_SHAPE], [_MOVENET_MULTI_POSE_SHAPE])
        return _MOVENET_KEYPOINT_COUNT if is_movenet else None

    def fits(self, shapes: Sequence[Shape]) -> bool:
        return self.joints_in(shapes) == self.joints

    def describe_misfit(self, outputs: Sequence[Floats]) -> str | None:
        magnitude = np.abs(outputs[0]).max()
        if magnitude > _MOVENET_MAX_MAGNITUDE:
            return f"its values reach {magnitude:.3g}, and MoveNet's coordinates and scores are from 0 to 1"
        return None

    def read_candidates(self, outputs: Sequence[Floats]) -> Candidates:
        rows = outputs[0][0]
        if rows.ndim == 3:
            keypoint_scores = rows[..., 2].clip(0, 1)
            return Candidates(rows[..., 1::-1], keypoint_scores, keypoint_scores.mean(1))
        keypoints = rows[:, :-5].reshape(-1, self.joints, 3)
        corners = rows[:, -5:-1].reshape(-1, 2, 2)[..., ::-1]
        return Candidates(keypoints[..., 1::-1], keypoints[..., 2].clip(0, 1), rows[:, -1].clip(0, 1), corners)


class DetrPose(CoordinateRegression):
    """`scores` (1, N) and `keypoints` (1, N, K, 2). It has no keypoint scores, so each takes its person's."""

    defaults: ClassVar = {**_STRETCHED_INPUT, "mean": (0.0,) * 3, "std": (1.0,) * 3}
    layout_rewrite = "detrpose_without_labels"

    @classmethod
    def joints_in(cls, shapes: Sequence[Shape]) -> int | None:
        has_layout = [*map(len, shapes)] in ([2, 4], [2, 2, 4]) and shapes[-1][1::2] == (shapes[0][1], 2)
        return shapes[-1][2] if has_layout else None

    def fits(self, shapes: Sequence[Shape]) -> bool:
        return self.joints_in(shapes) == self.joints

    def read_candidates(self, outputs: Sequence[Floats]) -> Candidates:
        scores = outputs[0][0]
        return Candidates(outputs[-1][0], np.repeat(scores[:, None], self.joints, 1), scores)


class RfDetr(CoordinateRegression):
    """`dets` (1, N, 4), class logits in `labels` (1, N, classes), and `keypoints` (1, N, slots, fields).

    There are K slots, or 2K if class 0 is the background. Fields 0 to 2 are x, y and the presence logit. Fields 4 to 6
    are the Cholesky factor of the position's precision matrix: log l11, l21 and log l22.
    """

    defaults: ClassVar = _STRETCHED_INPUT

    @classmethod
    def joints_in(cls, shapes: Sequence[Shape]) -> int | None:
        if [*map(len, shapes)] != [3, 3, 4] or shapes[0][2] != 4 or shapes[2][3] < _RFDETR_MIN_FIELD_COUNT:
            return None
        slot_count = shapes[2][2]
        return 17 if slot_count == 2 * 17 else slot_count

    def fits(self, shapes: Sequence[Shape]) -> bool:
        if self.joints_in(shapes) is None:
            return False
        return shapes[2][2] == self.joints or (shapes[2][2] == 2 * self.joints and shapes[1][2] > 1)

    def read_candidates(self, outputs: Sequence[Floats]) -> Candidates:
        boxes, logits, slots = (output[0] for output in outputs)
        class_index = slots.shape[1] // self.joints - 1
        fields = slots[:, -self.joints :].astype(np.float64)
        presence = _apply_sigmoid(fields[..., 2])
        inverse_l11_squared = np.exp(-2 * fields[..., 4])
        inverse_l22_squared = np.exp(-2 * fields[..., 6])
        covariance_traces = inverse_l11_squared + inverse_l22_squared * (1 + fields[..., 5] ** 2 * inverse_l11_squared)
        mean_traces = np.average(covariance_traces, 1, presence.clip(min=1e-12))
        odds = _apply_sigmoid(logits[:, class_index]) * mean_traces**-_RFDETR_UNCERTAINTY_POWER
        return Candidates(fields[..., :2], presence, odds / (1 + odds), compute_box_corners(boxes[:, :2], boxes[:, 2:]))


def _apply_sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))
