"""Debouncing of a noisy condition, in seconds."""

from __future__ import annotations

import math

MAX_SAMPLE_GAP_SECONDS = 1.5  # a longer interval without a sample breaks continuity
_TIME_TOLERANCE = 1e-3  # seconds, as timestamps are rounded


class Debouncer:
    """A flag that is set once samples have been true for `set_seconds`, and cleared once false for `clear_seconds`."""

    def __init__(self, set_seconds: float, clear_seconds: float) -> None:
        self.is_set = False
        self._set_seconds = set_seconds
        self._clear_seconds = clear_seconds
        self._change_time: float | None = None
        self._sample_time = -math.inf

    def add_sample(self, value: bool, timestamp: float) -> bool:
        """Record `value` at `timestamp`, in seconds, and return whether it has just set the flag."""
        if value == self.is_set or timestamp - self._sample_time > MAX_SAMPLE_GAP_SECONDS:
            self._change_time = None
        self._sample_time = timestamp
        if value == self.is_set:
            return False
        if self._change_time is None:
            self._change_time = timestamp
        if timestamp - self._change_time + _TIME_TOLERANCE < (self._set_seconds if value else self._clear_seconds):
            return False
        self.is_set = value
        self._change_time = None
        return value
