"""Frame types and their validation."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, Iterable, Union

import numpy as np

from edgepose.core.arrays import Array, Pixels, Shape, Size
from edgepose.core.yuv import PIXEL_FORMATS, YuvFrame
from edgepose.errors import InputError

MAX_FRAME_DIMENSION = 16384
MAX_FRAME_PIXELS = 8192 * 8192
_NAMED_SIZES = {"480p": "480x640", "720p": "720x1280", "1080p": "1080x1920", "4k": "2160x3840"}


def parse_frame_size(name: str) -> Size:
    """Parse `name`, which is HxW or a name such as 1080p, as (height, width). The range is not checked."""
    match = re.fullmatch(r"(\d{1,9})x(\d{1,9})", _NAMED_SIZES.get(name.lower(), name.lower()))
    if match is None:
        raise InputError(f"frame size must be HxW or one of {', '.join(_NAMED_SIZES)}, got {name!r}")
    return int(match[1]), int(match[2])


def check_frame_size(height: int, width: int, label: object = "the frame") -> None:
    if height < 1 or width < 1:
        raise InputError(f"{label} is empty ({height}x{width}); check the crop or the camera")
    if max(height, width) > MAX_FRAME_DIMENSION or height * width > MAX_FRAME_PIXELS:
        raise InputError(
            f"{label} is {height}x{width}, which exceeds the maximum of {MAX_FRAME_DIMENSION} per side "
            f"and {MAX_FRAME_PIXELS:,} pixels; resize it first"
        )


def _check_layout(shape: Shape, dtype: np.dtype[Any]) -> None:
    if dtype != np.uint8:
        raise InputError(f"the frame is {dtype}; expected uint8 values from 0 to 255")
    if len(shape) != 3 or shape[2] != 3:
        raise InputError(
            f"the frame has shape {shape}; expected height x width x 3 (cv2.cvtColor converts grey and BGRA)"
        )
    check_frame_size(shape[0], shape[1])


def validate_host_frame(frame: Any) -> Pixels:
    """Return `frame` if it is a uint8 (H, W, 3) array within the size limits, or raise `InputError`."""
    if frame is None:
        raise InputError("the frame is None; cv2.imread and VideoCapture.read return None on failure")
    if not isinstance(frame, np.ndarray):
        raise InputError(f"the frame is a {type(frame).__name__}; expected a uint8 array (read_image opens a file)")
    _check_layout(frame.shape, frame.dtype)
    return frame


def is_rgb(color: str) -> bool:
    if color not in ("bgr", "rgb"):
        raise InputError(f"color {color!r} is unknown; use 'bgr' or 'rgb'")
    return color == "rgb"


@dataclass(frozen=True)
class DeviceFrame:
    """A frame in GPU memory, described by its `__cuda_array_interface__`."""

    address: int
    shape: tuple[int, int, int]
    row_bytes: int
    stream: int | None  # the CUDA stream on which the producer may still be writing

    @classmethod
    def from_cuda_array(cls, frame: Any) -> DeviceFrame:
        interface = frame.__cuda_array_interface__
        shape = tuple(interface["shape"])
        _check_layout(shape, np.dtype(interface["typestr"]))
        row_bytes, *pixel_strides = interface.get("strides") or (shape[1] * 3, 3, 1)
        if pixel_strides != [3, 1] or row_bytes < shape[1] * 3:
            raise InputError("the GPU frame's pixels are not packed along each row; make it contiguous first")
        return cls(interface["data"][0], shape, row_bytes, interface.get("stream"))

    def __getitem__(self, region: tuple[slice, slice]) -> DeviceFrame:
        rows, columns = (range(length)[axis_slice] for length, axis_slice in zip(self.shape, region))
        address = self.address + rows.start * self.row_bytes + 3 * columns.start
        return replace(self, address=address, shape=(len(rows), len(columns), 3))


@dataclass(frozen=True)
class UploadedFrame:
    """A frame that one runner uploaded to the GPU. Another may crop it until the first loads its next frame."""

    shape: tuple[int, int, int]
    descriptor_address: int


InputFrame = Union[Array, YuvFrame, DeviceFrame]
AnyFrame = Union[InputFrame, UploadedFrame]


def check_frames(frames: Iterable[Any], color: str) -> tuple[list[InputFrame], bool]:
    """Validate `frames` in the pixel format `color`. Return them, and whether packed pixels are RGB."""
    if color in PIXEL_FORMATS:
        frames = [frame if isinstance(frame, YuvFrame) else YuvFrame.from_array(frame, color) for frame in frames]
    elif color not in ("bgr", "rgb"):
        raise InputError(f"color {color!r} is unknown; use 'bgr', 'rgb', 'nv12' or 'i420'")
    checked_frames = [_check_frame(frame) for frame in frames]
    if color == "rgb" and any(isinstance(frame, YuvFrame) for frame in checked_frames):
        raise InputError("color is 'rgb', but the frame is YUV; remove color")
    return checked_frames, color == "rgb"


def _check_frame(frame: Any) -> InputFrame:
    if isinstance(frame, (DeviceFrame, YuvFrame)):
        check_frame_size(*frame.shape[:2])
        return frame
    return (
        DeviceFrame.from_cuda_array(frame) if hasattr(frame, "__cuda_array_interface__") else validate_host_frame(frame)
    )
