"""The OKS error of a converted model's poses relative to its source's."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Sequence

import numpy as np

from edgepose.core.arrays import Array
from edgepose.core.oks import compute_keypoint_similarities, compute_weighted_mean, estimate_body_areas, match_greedily
from edgepose.core.poses import Poses

_MIN_MATCH_OKS = 0.1  # the minimum OKS at which two poses are matched
_PEAK_SWITCH_SIMILARITY = 0.8  # below this similarity, a keypoint has switched to another heatmap peak
_SHIFT_TOLERANCE_FRACTION = 0.2
_MAX_RELATIVE_OFFSET_ERROR = 0.2  # relative to the offsets' length
_MAX_KEYPOINT_LOSS_PERCENT = 40.0
_MIN_KEYPOINT_WEIGHT = 3.0  # so that one peak switch cannot fail a rarely visible keypoint
SCORE_TOLERANCE = 0.1  # the relative score change that is not penalised


@dataclass(frozen=True)
class Criterion:
    """One error metric and its limit, both in percent."""

    name: str
    failure_message: str
    percent: float
    limit_percent: float

    @property
    def passed(self) -> bool:
        return self.percent <= self.limit_percent


@dataclass(frozen=True, eq=False)
class OksError:
    """OKS lost against the source. Each keypoint is weighted by the higher of its two scores."""

    oks_loss: Array  # (K,)
    weight: Array  # (K,)
    localisation_loss: Array  # (K,): the part of `oks_loss` from small shifts, excluding peak switches
    person_count: int = 0
    missing_count: int = 0
    extra_count: int = 0
    offset_error: float = 0.0  # summed, in pixels; see offsets.py
    offset_length: float = 0.0

    @property
    def percent(self) -> float:
        return 100 * float(self.oks_loss.sum() / max(self.weight.sum(), 1e-9))

    @property
    def shift_percent(self) -> float:
        return 100 * float(self.localisation_loss.sum() / max(self.weight.sum(), 1e-9))

    @property
    def percent_by_keypoint(self) -> Array:
        return np.asarray(100 * self.oks_loss / self.weight.clip(min=_MIN_KEYPOINT_WEIGHT))

    def get_criteria(self, tolerance: float) -> list[Criterion]:
        """Return each error metric with its limit for `tolerance`, in percent. The overall metric is first.

        Switches between two nearly equal peaks cost little AP, since the source is no more often correct. A systematic
        shift or one incorrect keypoint costs much more, and the overall metric would mask it, so each has its own
        limit.
        """
        criteria = [
            Criterion("OKS lost overall", "the overall OKS loss is too high", self.percent, tolerance),
            Criterion(
                "OKS lost to small shifts",
                "keypoints are shifted",
                self.shift_percent,
                _SHIFT_TOLERANCE_FRACTION * tolerance,
            ),
            Criterion(
                "OKS lost at the worst keypoint",
                "one keypoint's OKS loss is too high",
                float(self.percent_by_keypoint.max()),
                max(_MAX_KEYPOINT_LOSS_PERCENT, 4 * tolerance),
            ),
        ]
        if self.offset_length or self.offset_error:
            percent = 100 * self.offset_error / max(self.offset_length, 1e-9)
            limit = max(100 * _MAX_RELATIVE_OFFSET_ERROR, tolerance)
            criteria.append(Criterion("Change in grouping offsets", "the grouping offsets differ", percent, limit))
        return criteria

    @classmethod
    def accumulate(cls, errors: Sequence[OksError]) -> OksError:
        return cls(**{field.name: sum(getattr(error, field.name) for error in errors) for field in fields(cls)})  # type: ignore[arg-type]


def _compute_keypoint_weights(source: Poses, result: Poses) -> Array:
    return np.asarray(np.maximum(source.keypoint_scores[:, None], result.keypoint_scores[None]))


def _compute_score_ratios(source: Poses, result: Poses) -> Array:
    higher_scores = np.maximum.outer(source.scores, result.scores)
    return np.asarray(np.minimum.outer(source.scores, result.scores) / higher_scores.clip(1e-9))


def match_poses(source: Poses, result: Poses) -> list[tuple[int, int]]:
    """Return the index in `source` and the index in `result` of each person that both have."""
    oks = compute_weighted_mean(
        compute_keypoint_similarities(source, result, None), _compute_keypoint_weights(source, result)
    )
    return match_greedily(oks * _compute_score_ratios(source, result), _MIN_MATCH_OKS)


def measure_oks_error(source: Poses, result: Poses, threshold: float, is_paired: bool = False) -> OksError:
    """Compare the poses of one frame. `is_paired` means that `source` and `result` list the same people in order.

    A person counts if either score is at least `threshold`. An unmatched person loses their whole weight.
    """
    areas = None
    if is_paired:  # a low-confidence pose can collapse to a point, but its box preserves the scale
        areas = np.maximum(estimate_body_areas(source), 0.25 * (source.boxes[:, 2:] - source.boxes[:, :2]).prod(1))
    similarity = compute_keypoint_similarities(source, result, areas)
    weights = _compute_keypoint_weights(source, result)
    ratios = _compute_score_ratios(source, result)
    pairs = [(index, index) for index in range(len(source))] if is_paired else match_poses(source, result)

    oks_loss, weight, localisation_loss = np.zeros((3, len(source.skeleton)))
    unmatched = [source.scores >= threshold, result.scores >= threshold]
    for source_index, result_index in pairs:
        if unmatched[0][source_index] or unmatched[1][result_index]:
            agreement = similarity[source_index, result_index] * min(
                1.0, ratios[source_index, result_index] + SCORE_TOLERANCE
            )
            oks_loss += weights[source_index, result_index] * (1 - agreement)
            weight += weights[source_index, result_index]
            localisation_loss += (
                weights[source_index, result_index]
                * (1 - similarity[source_index, result_index])
                * (similarity[source_index, result_index] > _PEAK_SWITCH_SIMILARITY)
            )
            unmatched[0][source_index] = unmatched[1][result_index] = False
    for poses, is_unmatched in zip((source, result), unmatched):
        oks_loss += poses.keypoint_scores[is_unmatched].sum(0)
        weight += poses.keypoint_scores[is_unmatched].sum(0)
    return OksError(
        oks_loss,
        weight,
        localisation_loss,
        int((source.scores >= threshold).sum()),
        int(unmatched[0].sum()),
        int(unmatched[1].sum()),
    )
