"""Event detection on a stream's results."""

from __future__ import annotations

from dataclasses import replace

from edgepose.analytics.monitor import EventMonitor
from edgepose.core.skeletons import Skeleton
from edgepose.runtime.streaming import PosedFrame


class EventReporter:
    """Adds events to results. `events` and `repetitions` are those of `EventMonitor`, and are validated at once."""

    def __init__(self, events: str, repetitions: str, is_live: bool) -> None:
        self.is_enabled = bool(events or repetitions)
        self._events = events
        self._repetitions = repetitions
        self._is_live = is_live
        self._monitors = {"": EventMonitor(events, repetitions)}

    def check_skeleton(self, skeleton: Skeleton) -> None:
        self._monitors[""].check_skeleton(skeleton)

    def add_events(self, result: PosedFrame) -> PosedFrame:
        """Return `result` with its `reported_events`, or unchanged if no events were requested."""
        if not self.is_enabled:
            return result
        source_key = result.source if self._is_live else ""  # as for trackers, since ids are unique per tracker
        if source_key not in self._monitors:
            self._monitors[source_key] = EventMonitor(self._events, self._repetitions)
        events = self._monitors[source_key].update(result.poses, result.time, result.events)
        return replace(result, reported_events=tuple(events))
