"""`PoseEvent`, and the per-track bookkeeping that all event detectors share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Callable, Generic, Sequence, TypeVar

from edgepose.analytics.body import Body, find_keypoint_indices, read_bodies
from edgepose.core.poses import Poses
from edgepose.core.skeletons import Skeleton
from edgepose.errors import InputError
from edgepose.tracking.events import TrackEvent

MIN_KEYPOINT_SCORE = 0.3
_STATE_TIMEOUT_SECONDS = 60.0

State = TypeVar("State")


@dataclass(frozen=True)
class PoseEvent:
    """Something that a tracked person did.

    Attributes:
        kind: "fall", "raised-hand", "wave" or "repetition". An `EventMonitor` can also give "track-started",
            "track-lost", "track-recovered" and "track-ended".
        id: The person's track id.
        timestamp: The time of the frame that confirmed the event, in seconds.
        side: For a gesture, the person's own "left" or "right".
        angle: For a repetition, the angle's name.
        count: For a repetition, this track's total so far.
    """

    kind: str
    id: int
    timestamp: float
    side: str | None = None
    angle: str | None = None
    count: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serialisable fields that are set, with `timestamp` as `time`."""
        details = {"side": self.side, "angle": self.angle, "count": self.count}
        fields = {"kind": self.kind, "id": self.id, "time": round(self.timestamp, 4)}
        return {**fields, **{name: value for name, value in details.items() if value is not None}}


def check_positive(**parameters: float) -> None:
    """Raise `InputError` unless all `parameters` are finite and greater than 0."""
    for name, value in parameters.items():
        if not 0 < value < math.inf:
            raise InputError(f"{name} must be a finite number greater than 0, got {value!r}")


class EventDetector(Generic[State]):
    """The base class of the detectors. An instance serves one camera, and keeps a state for each track id."""

    def __init__(
        self, name: str, required_keypoints: Sequence[str], create_state: Callable[[], State], min_score: float
    ) -> None:
        if not 0 <= min_score <= 1:
            raise InputError(f"min_score must be from 0 to 1, got {min_score!r}")
        self._name = name
        self._required_keypoints = required_keypoints
        self._create_state = create_state
        self._min_score = min_score
        self._states: dict[int, State] = {}
        self._last_seen_times: dict[int, float] = {}
        self._time = -math.inf

    def check_skeleton(self, skeleton: Skeleton) -> None:
        """Raise `InputError` if `skeleton` lacks a keypoint that this detector needs."""
        indices = find_keypoint_indices(skeleton.joints)
        missing_names = [name for name in self._required_keypoints if name not in indices]
        if missing_names:
            raise InputError(
                f"{self._name} needs the keypoints {', '.join(missing_names)}, which skeleton {skeleton.name!r} "
                "lacks; use a model of the human body"
            )

    def update(
        self, poses: Poses, timestamp: float, track_events: Sequence[TrackEvent] | None = None
    ) -> list[PoseEvent]:
        """Return the events that the next frame confirms.

        Args:
            poses: The frame's tracked people. Those with id -1 are ignored.
            timestamp: The frame's time in seconds. If it goes backwards, all state is reset.
            track_events: The tracker's events for this frame. A track's state is freed when it ends or, if this
                is None, after it has been absent for 60 seconds.

        Raises:
            InputError: `poses` has no ids, its skeleton lacks a required keypoint, or `timestamp` is not finite.
        """
        self.check_skeleton(poses.skeleton)
        if timestamp is None or not math.isfinite(timestamp):
            raise InputError(f"timestamp must be a finite time in seconds, got {timestamp!r}")
        if timestamp < self._time:
            self._free_states(list(self._states))
        self._time = timestamp
        events = []
        for body in read_bodies(poses, self._min_score):
            if body.id not in self._states:
                self._states[body.id] = self._create_state()
            self._last_seen_times[body.id] = timestamp
            events += self._detect_events(self._states[body.id], body, timestamp)
        for track_id, state in self._states.items():
            events += self._detect_timed_events(state, track_id, timestamp)
        if track_events is None:
            min_time = timestamp - _STATE_TIMEOUT_SECONDS
            self._free_states([track_id for track_id, time in self._last_seen_times.items() if time < min_time])
        else:
            self._free_states([event.id for event in track_events if event.kind == "ended"])
        return events

    def _free_states(self, track_ids: list[int]) -> None:
        for track_id in track_ids:
            self._states.pop(track_id, None)
            self._last_seen_times.pop(track_id, None)

    def _detect_events(self, state: State, body: Body, timestamp: float) -> list[PoseEvent]:
        """Update the `state` of a track that is in this frame, and return its events."""
        raise NotImplementedError

    def _detect_timed_events(self, state: State, track_id: int, timestamp: float) -> list[PoseEvent]:
        """Return the events that are due at `timestamp` for a live track, whether or not it is in this frame."""
        return []
