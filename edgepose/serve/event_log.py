"""A camera's recent events. A client may skip frames, but must not miss an event with them."""

from __future__ import annotations

import collections
import time
from typing import Any, Iterable

from edgepose.analytics.events import PoseEvent

_MAX_EVENTS = 256
_RECENT_SECONDS = 10.0


class EventLog:
    def __init__(self) -> None:
        self._entries: collections.deque[tuple[int, PoseEvent]] = collections.deque(maxlen=_MAX_EVENTS)

    def add_events(self, version: int, events: Iterable[PoseEvent]) -> None:
        self._entries.extend((version, event) for event in events)

    def list_events(self, after_version: int) -> list[dict[str, Any]]:
        """Return the events that were added after `after_version` or, if it is negative, in the last 10 seconds."""
        if after_version >= 0:
            return [event.to_dict() for version, event in self._entries if version > after_version]
        min_time = time.monotonic() - _RECENT_SECONDS
        return [event.to_dict() for _, event in self._entries if event.timestamp >= min_time]
