"""Events in the output of `run` and `serve`."""

import json
import time
from dataclasses import replace

import numpy as np
import pytest

from edgepose import PoseEvent, Poses
from edgepose.runtime.events import EventReporter
from edgepose.runtime.streaming import PosedFrame
from edgepose.serve.feeds import Feed, FeedState
from tests.support.animation import move_left_arm
from tests.support.people import STANDING_KEYPOINTS, create_standing_poses, write_video
from tests.support.service import run_serve_command, wait_until

FRAME = np.zeros((8, 8, 3), np.uint8)


def test_run_reports_events_only_on_request(cli, tmp_path, person_frame):
    arguments = (
        "run",
        write_video(tmp_path / "clip.avi", [person_frame] * 2),
        "--backend",
        "onnxruntime",
        "--json",
        "-",
    )
    assert '"events"' not in cli.succeeds(*arguments, "--track")
    result = cli(*arguments, "--events", "fall,tracks", "--events", "wave")
    records = [json.loads(line) for line in result.out.splitlines()]
    assert [record["events"] for record in records] == [[{"kind": "track-started", "id": 1, "time": 0}], []]
    assert "0.0 s: person 1: track-started" in result.err


def test_invalid_event_options_are_refused(cli, sample_path):
    assert "--events accepts fall" in cli.refused("run", sample_path, "--events", "jump")
    assert "left_knee" in cli.refused("run", sample_path, "--repetitions", "knee")
    assert "--no-track" in cli.refused("serve", sample_path, "--events", "fall", "--no-track")


def test_cameras_that_share_a_track_id_have_separate_state():
    reporter = EventReporter("raised-hand", "", is_live=True)
    lowered = replace(create_standing_poses((0, 0)), ids=[1])
    raised = replace(lowered, keypoints=[200 * move_left_arm(STANDING_KEYPOINTS, 150, 0)])
    results = [
        reporter.add_events(PosedFrame(FRAME, poses, index, index / 10, source, 0))
        for index in range(10)
        for source, poses in (("door", raised), ("yard", lowered))
    ]
    assert [result.source for result in results if result.reported_events] == ["door"]


def test_a_client_that_skips_frames_gets_each_event_once():
    feed = Feed("door")
    now = time.monotonic()
    for version, events in enumerate([(PoseEvent("wave", 1, now - 60),), (PoseEvent("fall", 2, now),), ()], 1):
        result = PosedFrame(FRAME, Poses.empty(), version, now, "door", 0, reported_events=events)
        feed.update_state(version, FeedState.LIVE, result, 0)

    def list_kinds(*version):
        return [event["kind"] for event in json.loads(feed.to_json(*version))["events"]]

    assert [list_kinds(version) for version in range(4)] == [["wave", "fall"], ["fall"], [], []]
    assert list_kinds() == ["fall"] and feed.to_json().count('"events"') == 1


@pytest.mark.slow
def test_serve_reports_events(tmp_path, sample_path):
    arguments = [sample_path, "--backend", "onnxruntime", "--events", "tracks,fall"]
    with run_serve_command(arguments, tmp_path / "log") as client:
        events = wait_until(lambda: client.get_json("/poses")["cameras"][0].get("events"))
    assert (events[0]["kind"], events[0]["id"]) == ("track-started", 1)
