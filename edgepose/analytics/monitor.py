"""`EventMonitor`: several detectors, selected by name as on the command line."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from edgepose.analytics.events import EventDetector, PoseEvent
from edgepose.analytics.falls import FallDetector
from edgepose.analytics.gestures import RaisedHandDetector, WaveDetector
from edgepose.analytics.repetitions import RepetitionCounter
from edgepose.core.poses import Poses
from edgepose.core.skeletons import Skeleton
from edgepose.errors import InputError
from edgepose.tracking.events import TrackEvent

_DETECTORS: dict[str, Callable[[], EventDetector[Any]]] = {
    "fall": FallDetector,
    "raised-hand": RaisedHandDetector,
    "wave": WaveDetector,
}
_TRACKS = "tracks"


class EventMonitor:
    """Run several detectors, with their default settings, on one camera's poses.

    Args:
        events: Any of "fall", "raised-hand", "wave" and "tracks", as a list or separated by commas.
        repetitions: Angles to count, in the same form. Each is a name such as "left_knee", or NAME:REST:PEAK with
            thresholds in degrees.

    Raises:
        InputError: An event or an angle is unknown, or its thresholds are invalid.
    """

    def __init__(self, events: str | Sequence[str] = (), repetitions: str | Sequence[str] = ()) -> None:
        event_names = _split_names(events)
        for name in event_names:
            if name not in (*_DETECTORS, _TRACKS):
                raise InputError(f"`events` accepts {', '.join(_DETECTORS)} and {_TRACKS}, got {name!r}")
        counter_settings = _split_names(repetitions)
        if len({text.partition(":")[0] for text in counter_settings}) < len(counter_settings):
            raise InputError(f"`repetitions` must name each angle once, got {','.join(counter_settings)!r}")
        self._reports_tracks = _TRACKS in event_names
        self._detectors = [_DETECTORS[name]() for name in event_names if name != _TRACKS]
        self._detectors += map(_parse_counter, counter_settings)

    def check_skeleton(self, skeleton: Skeleton) -> None:
        """Raise `InputError` if `skeleton` lacks a keypoint that a detector needs."""
        for detector in self._detectors:
            detector.check_skeleton(skeleton)

    def update(
        self, poses: Poses, timestamp: float, track_events: Sequence[TrackEvent] | None = None
    ) -> list[PoseEvent]:
        """Return the next frame's events, track events first. The arguments are those of `EventDetector.update`."""
        events = []
        if self._reports_tracks:
            events += [PoseEvent(f"track-{event.kind}", event.id, event.timestamp) for event in track_events or ()]
        for detector in self._detectors:
            events += detector.update(poses, timestamp, track_events)
        return events


def _split_names(names: str | Sequence[str]) -> list[str]:
    text = names if isinstance(names, str) else ",".join(names)
    return list(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def _parse_counter(text: str) -> RepetitionCounter:
    if ":" not in text:
        return RepetitionCounter(text)
    try:
        angle, rest, peak = text.split(":")
        thresholds = (float(rest), float(peak))
    except ValueError as error:
        raise InputError(
            f"`repetitions` accepts NAME or NAME:REST:PEAK, as in left_knee:150:110, got {text!r}"
        ) from error
    return RepetitionCounter(angle, thresholds)
