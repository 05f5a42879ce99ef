"""The tracker's options reach it from each command."""

import inspect

import pytest

from edgepose import InputError, Tracker
from edgepose.runtime.options import TRACKER_OPTIONS


@pytest.fixture(params=["run", "serve", "eval"])
def command(request, tmp_path, sample_path):
    (tmp_path / "gt.txt").write_text("1,1,1,1,9,9")
    if request.param == "eval":
        pytest.importorskip("motmetrics")
        return ["eval", "--labels", tmp_path]
    if request.param == "serve":
        pytest.importorskip("aiohttp")
    return [request.param, sample_path]


def test_every_argument_of_the_tracker_is_an_option():
    assert TRACKER_OPTIONS.keys() == inspect.signature(Tracker).parameters.keys()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--max-age 10", {"max_age": 10}),
        ("--no-smooth --min-cutoff 0.5 --beta 0", {"smooth": False, "min_cutoff": 0.5, "beta": 0}),
    ],
)
def test_only_the_given_options_are_passed(cli, command, monkeypatch, arguments, expected):
    received = []

    def record_settings(tracker, **settings):
        received.append(settings)
        raise InputError("recorded")

    monkeypatch.setattr(Tracker, "__init__", record_settings)
    assert "recorded" in cli.refused(*command, *arguments.split())
    assert received == [expected]


def test_an_invalid_value_is_refused(cli, command):
    assert "at least 0 seconds" in cli.refused(*command, "--max-age", "-1")
