"""The rule that combines a detector's box score and a pose network's score into a person's score."""

from __future__ import annotations

from dataclasses import dataclass

from edgepose.core.spec import ModelSpec

# The height of a centroid peak says little about a box's quality, so it has a low weight, as in the default model.
_PEAK_SCORE_POWER = 0.15


@dataclass(frozen=True)
class ScoringRule:
    """The scoring constants of a two-network model. A person's score is pose score * box score ** `box_score_power`.

    Attributes:
        box_score_power: The exponent of the box score.
        default_threshold: The model's default person score threshold.
        default_detector_threshold: The box score threshold at `default_threshold`.
        uncropped_pose_score: The pose score of a detection that gets no crop. Its person score reaches
            `default_threshold` if its box score reaches `default_detector_threshold`.
    """

    box_score_power: float
    default_threshold: float
    default_detector_threshold: float
    uncropped_pose_score: float

    @classmethod
    def from_specs(cls, detector: ModelSpec, pose: ModelSpec) -> ScoringRule:
        """Create the rule for the boxes of `detector` and the top-down network `pose`."""
        if detector.decoder == "finder" and pose.decoder != "refiner":
            # This detector's threshold leaves false positives for the pose network's full threshold to reject.
            power = _PEAK_SCORE_POWER
            threshold = pose.threshold
            uncropped_pose_score = min(1.0, threshold / max(detector.threshold, 1e-6) ** power)
        else:
            power = pose.box_score_power
            threshold = detector.threshold**power * pose.threshold
            uncropped_pose_score = pose.threshold
        return cls(power, threshold, detector.threshold, uncropped_pose_score)

    def get_detector_threshold(self, threshold: float) -> float:
        """Return the box score threshold for the person score `threshold`.

        Below `default_threshold` it scales linearly. Above it, boxes whose score to the power `box_score_power` is less
        than `threshold` are skipped, since their poses cannot pass.
        """
        if threshold < self.default_threshold:
            return float(self.default_detector_threshold * threshold / self.default_threshold)
        return float(max(self.default_detector_threshold, threshold ** (1 / max(self.box_score_power, 1e-3))))
