"""The Numba kernel of `apply_pose_nms`, in a separate module so that Numba is imported only when needed."""

from __future__ import annotations

import numpy as np

from edgepose._system.jit import allow_in_kernels, compile_kernel
from edgepose.core.arrays import Array, Floats, Ints
from edgepose.core.oks import compute_similarity
from edgepose.decoders.ranking import insert_by_score
from edgepose.decoders.suppression import suppress_greedily

allow_in_kernels(compute_similarity)
allow_in_kernels(suppress_greedily)


@compile_kernel
def rank_scores(scores: Floats, min_score: float, order: Ints) -> int:
    """Fill `order` with the indices of the `scores` that reach `min_score`, highest first, and return their count."""
    count = 0
    for person in range(len(scores)):
        if scores[person] >= np.float32(min_score):
            count = insert_by_score(order, count, person, scores)
    return count


@allow_in_kernels
def _exceeds_max_oks(
    candidate: int, kept: Ints, keypoints: Floats, weights: Floats, boxes: Floats, sigmas: Array, max_oks: float
) -> bool:
    """Return whether the OKS of the pose at index `candidate` with any pose in `kept` exceeds `max_oks`."""
    for reference in kept:
        area = max((boxes[reference, 2] - boxes[reference, 0]) * (boxes[reference, 3] - boxes[reference, 1]), 1.0)
        similarity = 0.0
        total_weight = 0.0
        for index in range(len(sigmas)):
            dx = keypoints[reference, index, 0] - keypoints[candidate, index, 0]
            dy = keypoints[reference, index, 1] - keypoints[candidate, index, 1]
            similarity += weights[candidate, index] * compute_similarity(dx * dx + dy * dy, area, sigmas[index])
            total_weight += weights[candidate, index]
        if similarity > max_oks * max(total_weight, 1e-9):
            return True
    return False


@compile_kernel
def suppress_similar_poses(
    keypoints: Floats, weights: Floats, scores: Floats, boxes: Floats, sigmas: Array,
    max_oks: float, min_score: float, order: Ints,
) -> int:  # fmt: skip
    """Fill `order` with the indices of the surviving poses that reach `min_score`, highest first. Return their count.

    OKS is scaled by the higher-scoring pose's box area, and averaged with the other pose's (N, K) `weights`.
    """
    ranking = order[: rank_scores(scores, min_score, order)]
    return suppress_greedily(ranking, _exceeds_max_oks, (keypoints, weights, boxes, sigmas, max_oks))
