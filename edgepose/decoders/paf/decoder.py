"""The part affinity field decoder, which owns the Numba kernels' work arrays and calls the kernels in order."""

from __future__ import annotations

import numpy as np

from edgepose.core.arrays import Array, Floats, Ints
from edgepose.core.poses import MAX_PEOPLE
from edgepose.core.spec import ModelSpec
from edgepose.decoders.centroid.peaks import PEAK_FIELDS, SCORE, find_peaks
from edgepose.decoders.centroid.people import compute_keypoint_boxes, rank_instances, suppress_duplicates
from edgepose.decoders.paf.grouping import collect_instances, group_peaks
from edgepose.decoders.paf.limbs import END, START, score_limbs

_MIN_KEYPOINTS = 3
_MAX_CANDIDATES = 2 * MAX_PEOPLE  # suppression is quadratic in the candidate count


class PafDecoder:
    """A decoder that reuses its work arrays, and is therefore not thread-safe.

    It keeps the `MAX_PEOPLE` highest peaks of each heatmap, which bounds its time and memory on any input.
    """

    def __init__(self, spec: ModelSpec, x_offset: int) -> None:
        """Allocate for `spec`. Limb n's x component is field channel 2n + `x_offset`, and its y component the other."""
        skeleton = spec.skeleton
        keypoint_count = len(skeleton)
        peak_count = keypoint_count * MAX_PEOPLE
        rows = [(*limb, 2 * index + x_offset, 2 * index + 1 - x_offset) for index, limb in enumerate(skeleton.limbs)]
        self._topology = np.array(rows, np.int64).reshape(-1, 4)
        self._min_keypoints = min(_MIN_KEYPOINTS, keypoint_count)
        self._thresholds = np.full(keypoint_count, spec.joint_threshold, np.float32)
        self._parents = np.array(skeleton.parents, np.int64)
        self._flip_indices = np.array(skeleton.mirrored(), np.int64)
        self._peaks = np.zeros((keypoint_count, MAX_PEOPLE, PEAK_FIELDS), np.float32)
        self._counts = np.zeros(keypoint_count, np.int64)
        self._pairs = np.empty((len(rows) * MAX_PEOPLE**2, 2), np.int64)
        self._pair_scores = np.empty(len(self._pairs), np.float32)
        self._groups = np.empty(peak_count, np.int64)
        self._members = np.empty((peak_count, keypoint_count), np.int64)
        self._instances = np.empty((peak_count // self._min_keypoints, keypoint_count + 1, 3), np.float32)
        self._scores = np.empty(len(self._instances), np.float32)
        self._ranking = np.empty(len(self._instances), np.int64)

    def _score_limbs(self, fields: Floats, counts: Ints) -> int:
        return score_limbs(fields, self._topology, self._peaks, counts, self._pairs, self._pair_scores)

    def decode_instances(self, heatmaps: Floats, fields: Floats, threshold: float) -> tuple[Floats, Floats, Floats]:
        """Return the instances in (K, H, W) `heatmaps` and (2L, H, W) `fields` that reach `threshold`, best first.

        The result is (N, K, x y score) keypoints, (N,) scores and (N, 2, 2) box corners, in cells.
        """
        peaks = self._peaks
        counts = self._counts
        instances = self._instances
        ranking = self._ranking
        find_peaks(heatmaps, self._thresholds, peaks, counts)
        order = (-self._pair_scores[: self._score_limbs(fields, counts)]).argsort(kind="stable")
        group_peaks(self._pairs, order, counts, self._groups, self._members)
        count = collect_instances(
            peaks, counts, self._groups, self._members, self._parents, self._min_keypoints, instances
        )
        count = rank_instances(instances[:count], self._min_keypoints, float(threshold), self._scores, ranking)
        count = suppress_duplicates(instances, ranking[: min(count, _MAX_CANDIDATES)], self._flip_indices)
        ranking = ranking[: min(count, MAX_PEOPLE)]
        instances = instances.take(ranking, 0)
        corners = np.empty((len(ranking), 2, 2), np.float32)
        compute_keypoint_boxes(instances, corners)
        return instances[:, :-1], self._scores[ranking], corners

    def score_best_limbs(self, heatmaps: Floats, fields: Floats, min_peak_score: float) -> Array:
        """Return the limb scores between each heatmap's highest peak, for the limbs whose peaks reach `min_peak_score`.

        A limb that its field does not connect scores 0.
        """
        find_peaks(heatmaps, self._thresholds, self._peaks, self._counts)
        is_detected = (self._counts > 0) & (self._peaks[:, 0, SCORE] >= min_peak_score)
        scores = np.zeros(np.count_nonzero(is_detected[self._topology[:, (START, END)]].all(1)))
        connected_count = self._score_limbs(fields, is_detected.astype(np.int64))
        scores[:connected_count] = self._pair_scores[:connected_count]
        return scores
