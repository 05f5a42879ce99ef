"""The latest result of each camera. Only the event loop's thread may access these objects."""

from __future__ import annotations

import asyncio
import collections
import time
from contextlib import suppress
from enum import Enum
from typing import Any, Iterable

from edgepose.media.sources.live import CameraState
from edgepose.runtime.streaming import PosedFrame
from edgepose.serve.event_log import EventLog
from edgepose.serve.responses import to_compact_json

_FPS_WINDOW_SECONDS = 3.0
# Seconds. The minimum exceeds the camera's own timeout, so that a lost camera is not reported as a stall.
_MIN_STALL_TIMEOUT = 4.0
_MAX_STALL_TIMEOUT = 30.0  # also applies to the first result, which waits for the model's warm-up
_STALL_INTERVAL_COUNT = 3


class FeedState(Enum):
    CONNECTING = "connecting"
    LIVE = "live"
    STALLED = "stalled"  # the camera delivers frames, but inference produces no results
    LOST = "lost"


class Feed:
    """One camera's state and latest result. `result` is None unless it is live, so clients never get stale poses."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.state = FeedState.CONNECTING
        self.has_connected = False
        self.result: PosedFrame | None = None
        self.version = 0  # `Feeds.version` at the last update
        self._latency = 0.0
        self._result_times: collections.deque[float] = collections.deque()
        self._json: str | None = None
        self._event_log: EventLog | None = None  # None unless results report events
        self._wait_start_time = time.monotonic()
        self._stall_timeout = _MAX_STALL_TIMEOUT
        self._has_had_result = False

    def detect_failure(self, camera_state: CameraState) -> FeedState | None:
        """Return LOST or STALLED if the feed must change to it, given the current `camera_state`. Call it regularly."""
        now = time.monotonic()
        if camera_state is CameraState.LIVE:
            self.has_connected = True
            failure = FeedState.STALLED if now - self._wait_start_time > self._stall_timeout else None
        else:
            self._wait_start_time = now
            failure = FeedState.LOST if camera_state is CameraState.LOST else None
        return None if failure is self.state else failure

    def _restart_stall_timer(self, latency: float) -> None:
        """Scale the timeout to the last interval between results, so that a slow model or camera is not a stall."""
        now = time.monotonic()
        interval = now - self._wait_start_time if self._has_had_result else latency
        self._stall_timeout = min(max(_STALL_INTERVAL_COUNT * interval, _MIN_STALL_TIMEOUT), _MAX_STALL_TIMEOUT)
        self._wait_start_time = now
        self._has_had_result = True

    def update_state(self, version: int, state: FeedState, result: PosedFrame | None, latency: float) -> None:
        self.version = version
        self.state = state
        self.result = result
        self._latency = latency
        self._json = None
        if result is None:
            self._result_times.clear()
            return
        if result.reported_events is not None:
            self._event_log = self._event_log or EventLog()
            self._event_log.add_events(version, result.reported_events)
        self.has_connected = True
        self._restart_stall_timer(latency)
        self._result_times.append(result.time + latency)
        while len(self._result_times) > 2 and self._result_times[-1] - self._result_times[0] > _FPS_WINDOW_SECONDS:
            self._result_times.popleft()

    @property
    def fps(self) -> float:
        seconds = self._result_times[-1] - self._result_times[0] if self._result_times else 0
        return (len(self._result_times) - 1) / seconds if seconds > 0 else 0.0

    def to_json(self, after_version: int = -1) -> str:
        """Return the feed as JSON, with the events that `EventLog.list_events` gives for `after_version`."""
        if self._event_log is None:
            return self._serialize_record()
        return (
            f'{self._serialize_record()[:-1]},"events":{to_compact_json(self._event_log.list_events(after_version))}}}'
        )

    def _serialize_record(self) -> str:
        """Return the feed as JSON, without events. It is serialised on demand, and at most once per frame."""
        if self._json is None:
            record: dict[str, Any] = {"source": self.name, "state": self.state.value, "fps": round(self.fps, 1)}
            if self.result is None:
                record["people"] = []
            else:
                arrival_timestamp = time.time() - (time.monotonic() - self.result.time)
                record.update(
                    latency=round(self._latency, 4), timestamp=round(arrival_timestamp, 3), **self.result.to_dict()
                )
            record.pop("events", None)
            self._json = to_compact_json(record)
        return self._json


class Feeds:
    """All cameras' feeds. Publishing never blocks on a client, and a slow client skips to the latest result."""

    def __init__(self, names: Iterable[str]) -> None:
        self.by_name = {name: Feed(name) for name in names}
        self.version = 0
        self._update_event = asyncio.Event()

    def publish(self, name: str, state: FeedState, result: PosedFrame | None = None, latency: float = 0.0) -> None:
        self.version += 1
        self.by_name[name].update_state(self.version, state, result, latency)
        self._update_event.set()
        self._update_event = asyncio.Event()

    async def wait_for_update(self, version: int, timeout: float) -> None:
        if self.version == version:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._update_event.wait(), timeout)


def serialize_feeds(feeds: Iterable[Feed], skeleton_json: str) -> str:
    return f'{{"skeleton":{skeleton_json},"cameras":[{",".join(feed.to_json() for feed in feeds)}]}}\n'
