"""Looped playback of a file at its own frame rate, as a simulated camera."""

from __future__ import annotations

import itertools
import time
from typing import Generator

from edgepose.core.arrays import Pixels
from edgepose.core.yuv import YuvFrame
from edgepose.media.sources.base import Source

_MAX_INTERVAL_SECONDS = 1.0


class Replay:
    """Play `source` through the interface of `cv2.VideoCapture`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._frames = self._loop_frames()

    def _loop_frames(self) -> Generator[Pixels | YuvFrame, None, None]:
        source = self._source
        due_time = time.monotonic()
        # A still image is decoded once.
        frames = itertools.repeat(next(source.iterate_frames())) if source.length == 1 else None
        while True:
            previous_time = None
            for frame in frames or source.iterate_frames():
                interval_seconds = (
                    1 / source.rate
                    if previous_time is None or frame.time <= previous_time
                    else frame.time - previous_time
                )
                # After a delay, playback resumes at normal speed instead of catching up.
                due_time = max(due_time + min(interval_seconds, _MAX_INTERVAL_SECONDS), time.monotonic())
                previous_time = frame.time
                time.sleep(max(0.0, due_time - time.monotonic()))
                yield frame.pixels

    def get(self, property_id: int) -> float:
        return self._source.rate

    def grab(self) -> bool:
        self._grabbed_frame = next(self._frames)
        return True

    def retrieve(self) -> tuple[bool, Pixels | YuvFrame]:
        return True, self._grabbed_frame

    def release(self) -> None:
        self._frames.close()
