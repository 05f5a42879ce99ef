"""A fixed number of candidate people, and their ranking and duplicate suppression."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Callable, Sequence

import numpy as np

from edgepose.core.oks import compute_similarity
from edgepose.core.spec import ModelSpec
from edgepose.graph.end_to_end.tensor import Tensor, concatenate

# Each iteration resolves one more link of a chain in which a suppressed candidate overlaps the next.
# An odd count never keeps two duplicates.
_NMS_ITERATIONS = 7


@dataclass(frozen=True)
class Candidates:
    """One row per candidate. A rejected candidate keeps its row, with a score of 0.

    Attributes:
        scores: (N, 1).
        boxes: (N, 4) x1, y1, x2, y2.
        classes: (N, 1) class indices, if the model has several classes.
        keypoints: (N, K, 2).
        keypoint_scores: (N, K).
    """

    scores: Tensor
    boxes: Tensor
    classes: Tensor | None = None
    keypoints: Tensor | None = None
    keypoint_scores: Tensor | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def get_tensors(self) -> dict[str, Tensor]:
        tensors = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def map(self, function: Callable[[Tensor], Tensor]) -> Candidates:
        return Candidates(**{name: function(tensor) for name, tensor in self.get_tensors().items()})

    def take(self, indices: Tensor) -> Candidates:
        return self.map(lambda tensor: tensor.take(indices))

    def filter(self, mask: Tensor) -> Candidates:
        """Reject the candidates whose (N, 1) `mask` is 0."""
        return replace(self, scores=self.scores * mask)

    def select_best(self, count: int) -> Candidates:
        """Return at most `count` candidates, by descending score."""
        scores, indices = rank_scores(self.scores, count)
        return replace(self.take(indices), scores=scores)

    @property
    def box_sizes(self) -> Tensor:
        """The (N, 2) widths and heights."""
        return self.boxes[:, 2:] - self.boxes[:, :2]


def concatenate_candidates(parts: Sequence[Candidates]) -> Candidates:
    return Candidates(**{name: concatenate([getattr(part, name) for part in parts]) for name in parts[0].get_tensors()})


def rank_scores(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the N highest `scores`, at most `count`, as (N, 1) descending values and (N,) flat indices."""
    row = scores.reshape(1, -1)
    values, indices = row.select_top(min(count, row.shape[1]))
    return values.reshape(-1, 1), indices.reshape(-1)


def suppress_overlapping_boxes(ranked: Candidates, spec: ModelSpec) -> Candidates:
    """Apply `apply_box_nms` to `ranked`, which is in descending score."""
    if spec.nms_iou >= 1:
        return ranked

    def compute_overlaps(axis: int) -> Tensor:
        starts = ranked.boxes[:, axis : axis + 1]
        ends = ranked.boxes[:, axis + 2 : axis + 3]
        return (ends.minimum(ends.reshape(1, -1)) - starts.maximum(starts.reshape(1, -1))).apply("Relu")

    # IoU > t is equivalent to intersection > t / (1 + t) * (the sum of the areas).
    limits = ranked.box_sizes.reduce("ReduceProd", 1) * (spec.nms_iou / (1 + spec.nms_iou))
    is_duplicate = (compute_overlaps(0) * compute_overlaps(1)).is_above(limits + limits.reshape(1, -1))
    if ranked.classes is not None and not spec.agnostic_nms:
        is_duplicate = is_duplicate * abs(ranked.classes - ranked.classes.reshape(1, -1)).is_below(0.5)
    return _suppress_greedily(ranked, is_duplicate)


def suppress_similar_poses(ranked: Candidates, spec: ModelSpec) -> Candidates:
    """Apply `apply_pose_nms`, weighted by the keypoint scores, to `ranked`, which is in descending score."""
    if spec.nms_oks >= 1:
        return ranked
    assert ranked.keypoints is not None and ranked.keypoint_scores is not None
    count = len(ranked)
    coordinates = ranked.keypoints.transpose(2, 0, 1)
    differences = coordinates.reshape(2, count, 1, -1) - coordinates.reshape(2, 1, count, -1)
    squared_distances = (differences * differences).sum(0).reshape(count, count, -1)
    areas = ranked.box_sizes.reduce("ReduceProd", 1).maximum(1).reshape(count, 1, 1)
    exponent_factors = np.log(compute_similarity(1, 1, 1)) / np.square(spec.skeleton.sigmas)
    similarities = (squared_distances / areas * exponent_factors).apply("Exp")
    weights = ranked.keypoint_scores.reshape(1, count, -1)
    is_duplicate = (similarities * weights).sum(2).is_above(weights.sum(2) * spec.nms_oks)
    return _suppress_greedily(ranked, is_duplicate.reshape(count, count))


def _suppress_greedily(ranked: Candidates, is_duplicate: Tensor) -> Candidates:
    """Reject each candidate j for which the (N, N) `is_duplicate[i, j]` is 1 for a kept candidate i < j.

    Greedy suppression is the fixed point of this iteration (Cluster-NMS; Zheng et al., arXiv:2005.03572). Rows are
    compared by rank and not by score, so one of two duplicates with equal scores is rejected.
    """
    ranks = is_duplicate.create_constant([np.arange(len(ranked))])
    suppresses = is_duplicate * ranks.is_above(ranks.reshape(-1, 1))
    is_kept = (1 - suppresses.sum(0)).apply("Relu")
    for _ in range(min(_NMS_ITERATIONS, len(ranked) - 1) - 1):
        is_kept = (1 - is_kept @ suppresses).apply("Relu")
    return ranked.filter(is_kept.reshape(-1, 1))
