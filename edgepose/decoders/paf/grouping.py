"""Grouping of peaks into instances along scored limbs."""

from __future__ import annotations

from edgepose._system.jit import allow_in_kernels, compile_kernel
from edgepose.core.arrays import Floats, Ints
from edgepose.decoders.centroid.peaks import SCORE, X, Y

_NONE = -1


@allow_in_kernels
def _merge_groups(target: int, source: int, groups: Ints, members: Ints) -> None:
    """Move the peaks of group `source` to group `target`, unless both have a peak of the same keypoint."""
    for keypoint in range(members.shape[1]):
        if members[target, keypoint] != _NONE and members[source, keypoint] != _NONE:
            return
    for keypoint in range(members.shape[1]):
        peak = members[source, keypoint]
        if peak != _NONE:
            members[target, keypoint] = peak
            groups[peak] = target


@compile_kernel
def group_peaks(pairs: Ints, order: Ints, counts: Ints, groups: Ints, members: Ints) -> None:
    """Join the `pairs` of peaks from `score_limbs`, visited in `order`, into groups with one peak per keypoint.

    `groups` (K * capacity,) receives each peak's group, which is the index of one of its peaks. Row g of `members`
    (K * capacity, K) receives the peaks of group g, or -1. The best limbs of all types go first, as in Kruskal's
    algorithm, so that a weak torso limb cannot override strong limbs elsewhere.
    """
    capacity = len(groups) // len(counts)
    for keypoint in range(len(counts)):
        for peak in range(keypoint * capacity, keypoint * capacity + counts[keypoint]):
            groups[peak] = peak
            for other in range(len(counts)):
                members[peak, other] = _NONE
            members[peak, keypoint] = peak
    for index in order:
        target = groups[pairs[index, 0]]
        source = groups[pairs[index, 1]]
        if target != source:
            _merge_groups(target, source, groups, members)


@compile_kernel
def collect_instances(
    peaks: Floats, counts: Ints, groups: Ints, members: Ints, parents: Ints, min_keypoints: int, instances: Floats
) -> int:
    """Fill `instances` (N, K + 1, x y score), in cells, with the groups of `min_keypoints` or more. Return the count.

    The last node is the mean of the detected keypoints. An undetected keypoint gets score 0, and the position of its
    nearest detected ancestor in `parents`. N must be at least K * capacity // `min_keypoints`.
    """
    keypoint_count, capacity, _ = peaks.shape
    count = 0
    for root_keypoint in range(keypoint_count):
        for group in range(root_keypoint * capacity, root_keypoint * capacity + counts[root_keypoint]):
            if groups[group] != group:
                continue
            detected_count = 0
            for keypoint in range(keypoint_count):
                detected_count += members[group, keypoint] != _NONE
            if detected_count < min_keypoints:
                continue
            for field in (X, Y, SCORE):
                total = 0.0
                for keypoint in range(keypoint_count):
                    peak = members[group, keypoint]
                    value = 0.0 if peak == _NONE else peaks[keypoint, peak - keypoint * capacity, field]
                    instances[count, keypoint, field] = value
                    total += value
                instances[count, keypoint_count, field] = total / detected_count
            for keypoint in range(keypoint_count):
                ancestor = keypoint
                while ancestor < keypoint_count and members[group, ancestor] == _NONE:
                    ancestor = parents[ancestor]
                instances[count, keypoint, X] = instances[count, ancestor, X]
                instances[count, keypoint, Y] = instances[count, ancestor, Y]
            count += 1
    return count
