"""The conversion report, on synthetic poses."""

import re
from pathlib import Path

import numpy as np
import pytest

from edgepose.calibration.images import Sample
from edgepose.conversion.report.page import render_report_page
from edgepose.conversion.report.summary import Layer, Report
from edgepose.conversion.verification.comparison import Comparison, SampleResult
from edgepose.conversion.verification.oks_error import measure_oks_error
from edgepose.core.spec import ModelSpec
from tests.support.browser import LAPTOP, PHONE, launch_browser
from tests.support.people import create_standing_poses

CROWD = create_standing_poses(*[(100 + 150 * index, 150) for index in range(8)])
ONE_PERSON = CROWD[:1]


def make_sample_result(name, source, result, is_sample=True):
    sample = Sample(name, np.zeros((300, 1280, 3), np.uint8), None, is_sample)
    return SampleResult(sample, source, result, measure_oks_error(source, result, 0.2))


def make_report(samples):
    layers = [Layer("/backbone/stage" * 8, "int8", 100, 0.5)]
    check = Comparison("the INT8 graph", samples, [], 10.0, 0.2)
    return Report(Path("<b>source.pt"), Path("pose.onnx"), ModelSpec(precision="int8"), layers, [check])


def test_worst_images_are_ranked_by_the_percentage_in_their_captions():
    crowds = [make_sample_result(f"crowd {index}", CROWD, CROWD[:6]) for index in range(6)]
    report = make_report([*crowds, make_sample_result("portrait", ONE_PERSON, ONE_PERSON[:0])])
    captions = re.findall(r"<figcaption>(.*?): ([\d.]+)%", render_report_page(report))
    assert captions[:2] == [("portrait", "100.0"), ("crowd 0", "25.0")]
    assert next(iter(report.to_dict()["checks"][0]["worst_images"])) == "portrait"


@pytest.mark.parametrize(("people_count", "is_enforced"), [(4, False), (5, True)])
def test_metric_from_too_few_people_is_reported_as_not_enforced(people_count, is_enforced):
    user_sample = make_sample_result("own.jpg", CROWD[:people_count], CROWD[: people_count - 1], is_sample=False)
    report = make_report([*[make_sample_result("sample", CROWD, CROWD)] * 3, user_sample])
    assert report.passed is not is_enforced
    assert ("does not count: a reliable figure needs at least 5 people" in report.lines()[0]) is not is_enforced
    assert ("These figures do not count" in render_report_page(report)) is not is_enforced


def test_failure_reports_metric_value_and_limit():
    report = make_report([make_sample_result("sample", CROWD, CROWD.shifted(3, 0))])
    oks_error = report.checks[0].oks_error
    assert oks_error.percent < 10
    assert f"at {oks_error.shift_percent:.2f}% against a limit of 2%, keypoints are shifted" in report.lines()[0]
    assert "Nothing was written" in render_report_page(report)
    assert "Nothing was written" not in render_report_page(make_report([make_sample_result("sample", CROWD, CROWD)]))


@pytest.mark.slow
def test_page_is_readable_at_phone_and_laptop_viewports():
    report = make_report([make_sample_result("long_name_" * 12, CROWD, CROWD.shifted(3, 0))])
    with launch_browser() as browser:
        for viewport in (PHONE, LAPTOP):
            page = browser.new_page(viewport=viewport, is_mobile=viewport is PHONE)
            page.set_content(render_report_page(report))
            assert page.evaluate("visualViewport.scale") == 1
            assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"]
            text = page.inner_text("body")
            for expected in ("object keypoint similarity", "Blue is the source", "<b>source.pt"):
                assert expected in text
            failed_row = page.locator("tr:has(.failed) td").all_inner_texts()
            assert failed_row[1:] == [f"{report.checks[0].oks_error.shift_percent:.2f}%", "2%", "failed"]
