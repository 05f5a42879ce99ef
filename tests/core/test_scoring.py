"""The scoring rule of two-network models."""

import pytest

from edgepose.core.scoring import ScoringRule
from edgepose.core.spec import ModelSpec


def create_rule(detector_decoder, pose_decoder):
    detector = ModelSpec(decoder=detector_decoder, threshold=0.25)
    pose = ModelSpec(decoder=pose_decoder, multi_person=False, threshold=0.4, box_score_power=0.5)
    return ScoringRule.from_specs(detector, pose)


@pytest.mark.parametrize(
    ("detector", "pose", "expected_power", "expected_threshold"),
    [("finder", "refiner", 0.5, 0.2), ("yolox", "simcc", 0.5, 0.2), ("finder", "simcc", 0.15, 0.4)],
)
def test_uncropped_detection_at_the_detector_threshold_reaches_the_default_threshold(
    detector, pose, expected_power, expected_threshold
):
    rule = create_rule(detector, pose)
    assert rule.box_score_power == expected_power
    assert rule.default_threshold == pytest.approx(expected_threshold)
    assert rule.uncropped_pose_score * 0.25**expected_power == pytest.approx(expected_threshold)


@pytest.mark.parametrize(("threshold", "expected"), [(0, 0), (0.1, 0.125), (0.2, 0.25), (0.4, 0.25), (0.8, 0.64)])
def test_detector_threshold_follows_the_person_threshold(threshold, expected):
    assert create_rule("yolox", "simcc").get_detector_threshold(threshold) == pytest.approx(expected)
