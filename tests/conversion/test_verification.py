"""Verification metrics, on synthetic poses."""

from dataclasses import replace

import numpy as np
import pytest

from edgepose.calibration.images import Sample
from edgepose.conversion.verification.comparison import Comparison, SampleResult
from edgepose.conversion.verification.oks_error import measure_oks_error
from tests.support.people import create_standing_poses

SOURCE = create_standing_poses((100, 200), (300, 200))


def make_comparison(*results, tolerance=4.0):
    samples = [
        SampleResult(Sample("x", None, None, is_sample), SOURCE, poses, measure_oks_error(SOURCE, poses, 0.2))
        for poses, is_sample in results
    ]
    return Comparison("it", samples, [], tolerance, 0.2)


def test_reordered_people_have_zero_error():
    assert make_comparison((SOURCE[::-1], True)).oks_error.percent == 0


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (SOURCE[:1], "1 missing"),
        (create_standing_poses((100, 200), (300, 200), (500, 200)), "1 extra"),
        (SOURCE.shifted(1.5, 0), "keypoints are shifted"),
        (replace(SOURCE, scores=SOURCE.scores * 0.6), "loses"),
    ],
)
def test_every_error_type_fails_verification(result, message):
    check = make_comparison((result, True))
    assert not check.passed and message in check.format_summary()


def test_single_incorrect_keypoint_fails_within_overall_tolerance():
    moved = replace(SOURCE, keypoints=SOURCE.keypoints + 60 * (np.arange(17) == 9)[:, None])
    check = make_comparison(*[(moved, True)] * 3, tolerance=10)
    assert (
        check.oks_error.percent < 10
        and not check.passed
        and "one keypoint's OKS loss is too high; worst are left_wrist" in check.format_summary()
    )


def test_user_images_are_evaluated_and_reported_separately():
    user_results = [(SOURCE[:1], False), (SOURCE, False), (SOURCE, False)]
    check = make_comparison(*[(SOURCE, True)] * 26, *user_results)
    assert check.oks_error.percent < 2 and not check.passed
    assert "16.67% on your 3 images" in check.format_summary() and not check.to_dict()["own_images"]["passed"]


def test_nan_on_sample_without_people_fails():
    check = replace(make_comparison((SOURCE, True)), non_finite=["a white frame"])
    assert not check.passed and "a white frame" in check.format_summary()


def test_keypoint_is_weighted_by_its_higher_score():
    is_wrist = np.arange(17) == 9
    lost_wrists = replace(
        SOURCE, keypoints=SOURCE.keypoints + 500 * is_wrist[:, None], keypoint_scores=SOURCE.keypoint_scores * ~is_wrist
    )
    assert measure_oks_error(SOURCE, lost_wrists, 0.2).percent == pytest.approx(100 / 17, abs=0.01)


def test_person_whose_score_crosses_the_threshold_is_neither_missing_nor_extra():
    above = create_standing_poses((100, 200), score=0.205)
    below = create_standing_poses((100, 200), score=0.195)
    for error in (measure_oks_error(above, below, 0.2), measure_oks_error(below, above, 0.2)):
        assert (error.missing_count, error.extra_count) == (0, 0)


@pytest.mark.parametrize(("score_ratio", "expected_percent"), [(0.92, 0), (0.7, 20)])
def test_only_score_change_beyond_a_tenth_is_penalised(score_ratio, expected_percent):
    result = replace(SOURCE, scores=SOURCE.scores * score_ratio)
    assert measure_oks_error(SOURCE, result, 0.2).percent == pytest.approx(expected_percent, abs=0.01)


def test_user_images_with_too_few_people_cannot_fail_verification():
    check = make_comparison(*[(SOURCE, True)] * 26, (SOURCE[:1], False))
    assert not check.user_images.passed
    assert check.passed and "does not count" in check.format_summary()


def test_paired_people_are_compared_in_order():
    assert measure_oks_error(SOURCE, SOURCE[::-1], 0.2, is_paired=True).percent > 99


def test_peak_switch_is_not_counted_as_a_shift():
    switched = replace(SOURCE, keypoints=SOURCE.keypoints + 60 * (np.arange(17) == 9)[:, None])
    error = measure_oks_error(SOURCE, switched, 0.2)
    assert error.percent > 5 and error.shift_percent == 0
