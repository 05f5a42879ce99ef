"""The `Frame` type and the base class of frame sources."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Generator, Sequence

from edgepose.core.arrays import Pixels, Size
from edgepose.core.yuv import YuvFrame, to_bgr

DEFAULT_FRAME_RATE = 30.0  # frames per second, for a source that reports no rate


def sanitize_frame_rate(reported_rate: float) -> float:
    return reported_rate if 0 < reported_rate < 500 else DEFAULT_FRAME_RATE


@dataclass(frozen=True, eq=False)
class Frame:
    pixels: Pixels | YuvFrame  # an array is BGR
    index: int  # counts dropped frames too
    time: float  # seconds: into the file, or on `time.monotonic`'s clock for a live source
    source: str
    dropped: int = 0  # cumulative count of frames skipped by a live source or lost in a damaged file
    full_size: Size | None = None  # if `image` was decoded at a reduced size

    @property
    def image(self) -> Pixels:
        """Return the frame as a BGR array, converting it on first use."""
        return to_bgr(self.pixels)

    @property
    def size(self) -> Size:
        """Return (height, width) without converting the frame."""
        return self.pixels.shape[0], self.pixels.shape[1]

    def prefetch_image(self) -> None:
        """Convert the frame on this thread, so that a later read of `image` costs nothing."""
        if isinstance(self.pixels, YuvFrame):
            self.pixels.prefetch_bgr()


class Source(ABC):
    name: str  # safe to display: it never contains a password
    length: int | None = None  # frame count, possibly estimated
    size: Size | None = None  # of the first frame, if that is known before reading
    rate: float = DEFAULT_FRAME_RATE
    live: bool = False
    files: Sequence[Path] = ()
    max_in_flight: int | None = None  # maximum number of frames processed concurrently, or None for no limit
    enough_side: int | None = None  # if set, JPEG files may be decoded at a reduced scale, down to this long side
    prefetch_images: bool = False  # set while the consumer reads BGR images, so that the decoding thread converts them

    @abstractmethod
    def iterate_frames(self) -> Generator[Frame, None, None]:
        """Yield the frames in order. Closing the generator releases the file or the camera."""
