"""Choosing a trained model's default score thresholds. docs/training.md gives the rules.

Training moves the scores, so the thresholds of the starting checkpoint no longer fit.
"""

from __future__ import annotations

import numpy as np

from edgepose.core.arrays import Array
from edgepose.training.matching import Matches

_CANDIDATES = np.arange(1, 1000) / 1000
_DISCARDED_FRACTION = 0.03  # of the true positives, that a threshold may discard
_UNCHECKED_DISCARDED_FRACTION = 0.05  # higher, since no false positives stop one outlier from setting the threshold
_MIN_RELATIVE_PRECISION = 0.75  # as a fraction of the precision at the best F2
_MIN_USEFUL_F2 = 0.1  # below this, the true positives may be coincidences
_MIN_RELIABLE_COUNT = 100  # true positives
_MIN_RELIABLE_PRECISION = 0.5  # a lower one suggests that the labels omit people


def choose_threshold(matches: Matches, initial: float, is_held_out: bool) -> float:
    """Return the person score threshold for `matches`.

    `initial` is the starting model's threshold. `is_held_out` says that the images were not trained on. Without that,
    only false positives raise the threshold above `initial`.
    """
    true_scores = matches.scores[matches.is_true]
    true_counts = _count_at_candidates(true_scores)
    pose_counts = _count_at_candidates(matches.scores)
    precisions = true_counts / pose_counts.clip(min=1)
    f2_scores = 5 * true_counts / (pose_counts + 4 * matches.person_count)
    if f2_scores.max() < _MIN_USEFUL_F2:
        return initial
    best_indices = np.flatnonzero(f2_scores == f2_scores.max())
    best_index = best_indices[0]
    upper_bound = np.clip(initial, _CANDIDATES[best_index], _CANDIDATES[best_indices[-1]])
    # The limit is relative because unlabelled people lower the precision at every threshold.
    is_imprecise = precisions[:best_index] < _MIN_RELATIVE_PRECISION * precisions[best_index]
    lower_bound = _CANDIDATES[1 : best_index + 1][is_imprecise].max(initial=_CANDIDATES[0])

    target = _estimate_low_quantile(true_scores, _DISCARDED_FRACTION)
    has_reliable_count = len(true_scores) >= _MIN_RELIABLE_COUNT
    if not (is_held_out and has_reliable_count and precisions[best_index] >= _MIN_RELIABLE_PRECISION):
        target = min(target, initial)
    return float(np.clip(target, lower_bound, upper_bound))


def choose_threshold_by_recall(matches: Matches, initial: float) -> float:
    """Return the person score threshold for labels that cannot show false positives. It is at most `initial`."""
    return lower_threshold(matches.scores[matches.is_true], initial, _UNCHECKED_DISCARDED_FRACTION)


def lower_threshold(true_scores: Array, initial: float, discarded_fraction: float = _DISCARDED_FRACTION) -> float:
    """Return `initial`, or a lower threshold if it would discard more than `discarded_fraction` of `true_scores`."""
    return min(initial, _estimate_low_quantile(true_scores, discarded_fraction)) if len(true_scores) else initial


def _estimate_low_quantile(scores: Array, fraction: float) -> float:
    """Return a threshold with about `fraction` of `scores` below it, less a margin for a small sample."""
    return float(np.quantile(scores, fraction, method="lower")) * len(scores) / (len(scores) + 1)


def _count_at_candidates(scores: Array) -> Array:
    """Return how many `scores` reach each candidate threshold."""
    return np.asarray(len(scores) - np.sort(scores).searchsorted(_CANDIDATES))
