"""The tracker's events and locks, on synthetic poses."""

import pytest

from edgepose import InputError, Poses, Tracker, TrackEvent
from tests.support.people import create_standing_poses


def collect_events(tracker, presence, start_time=0.0):
    """Update `tracker` at 4 fps, with a person for each "x" in `presence`, and return all events."""
    events = []
    for index, symbol in enumerate(presence):
        tracker.update(create_standing_poses((200, 200)) if symbol == "x" else Poses.empty(), start_time + index / 4)
        events += tracker.events
    return events


def test_events_follow_the_track_and_ignore_one_missed_frame():
    assert collect_events(Tracker(max_age=1), "x.x..x......") == [
        TrackEvent("started", 1, 0.0),
        TrackEvent("lost", 1, 1.0),
        TrackEvent("recovered", 1, 1.25),
        TrackEvent("lost", 1, 1.75),
        TrackEvent("ended", 1, 2.5),
    ]


def test_locked_track_ends_only_after_unlock():
    tracker = Tracker(max_age=1)
    collect_events(tracker, "x")
    tracker.lock(1)
    assert [event.kind for event in collect_events(tracker, "..", 1000)] == ["lost"]
    tracker.unlock(1)
    assert [event.kind for event in collect_events(tracker, ".", 1001)] == ["ended"]


@pytest.mark.parametrize("track_id", [-1, 2, "1"])
def test_lock_rejects_an_unknown_id(track_id):
    tracker = Tracker()
    collect_events(tracker, "x")
    with pytest.raises(InputError, match=rf"live ids \[1\], got {track_id!r}"):
        tracker.lock(track_id)
