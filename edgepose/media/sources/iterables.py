"""A source for frames that the caller supplies as an iterable."""

from __future__ import annotations

import math
import numbers
import os
import reprlib
from typing import Any, Generator, Iterable

from edgepose.errors import InputError
from edgepose.media.sources.base import Frame, Source

_SOURCE_ADDRESS_TYPES = (str, bytes, os.PathLike, numbers.Integral)


def is_frame_iterable(source: Any) -> bool:
    """Return whether `source` is an iterable of frames, rather than a source address or a list of addresses."""
    if isinstance(source, (list, tuple)):
        return not (source and isinstance(source[0], _SOURCE_ADDRESS_TYPES))
    return isinstance(source, Iterable) and not isinstance(source, _SOURCE_ADDRESS_TYPES)


class IterableSource(Source):
    """An iterable of frames, assumed to be at 30 frames per second, or of `(frame, seconds)` pairs."""

    name = "frames"
    max_in_flight = 1  # the caller's own generator may reuse its buffer

    def __init__(self, items: Iterable[Any]) -> None:
        if getattr(items, "ndim", 4) == 3:
            raise InputError("stream takes many frames, got a 3-D array; for one frame, call the estimator itself")
        self._items = items

    def iterate_frames(self) -> Generator[Frame, None, None]:
        for index, item in enumerate(self._items):
            image, time = item if isinstance(item, tuple) and len(item) == 2 else (item, index / self.rate)
            if not (isinstance(time, numbers.Real) and math.isfinite(time)):
                raise InputError(f"item {index} must be (frame, seconds) with finite seconds, got {reprlib.repr(time)}")
            yield Frame(image, index, float(time), self.name)
