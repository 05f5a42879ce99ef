"""Resize and pad a frame into a network input, and map positions back to the frame."""

from __future__ import annotations

import math
from dataclasses import dataclass

import cv2
import numpy as np

from edgepose.core.arrays import Array, Pixels, Size
from edgepose.core.spec import ModelSpec

_GREY_LEVEL = 128


def _scale_to_fit(frame_size: Size, input_size: Size) -> Size:
    scale = min(input_size[0] / frame_size[0], input_size[1] / frame_size[1])
    height, width = (max(1, round(length * scale)) for length in frame_size)
    return height, width


@dataclass(frozen=True)
class Letterbox:
    """A frame scaled to fit the input, with padding around it."""

    frame_size: Size
    scaled_size: Size
    input_size: Size
    pad_value: int
    corner: tuple[int, int] = (0, 0)  # top and left of the image within the input

    @classmethod
    def fit(cls, frame_size: Size, spec: ModelSpec) -> Letterbox:
        if spec.letterbox_align == "stretch":
            return cls(frame_size, spec.input_size, spec.input_size, spec.pad_value)
        height, width = _scale_to_fit(frame_size, spec.input_size)
        is_centred = spec.letterbox_align == "centre"
        rows, columns = spec.input_size
        if spec.fit_to_frame:
            margin = spec.letterbox_margin
            step = spec.size_multiple
            rows = min(rows, step * math.ceil((height + margin) / step))
            columns = min(columns, step * math.ceil((width + margin) / step))
        corner = ((rows - height) // 2, (columns - width) // 2) if is_centred else (0, 0)
        return cls(frame_size, (height, width), (rows, columns), spec.pad_value, corner)

    @classmethod
    def fit_top_left(cls, frame_size: Size, input_size: Size) -> Letterbox:
        """Fit a frame into the top left corner of `input_size` (height, width), with grey padding."""
        return cls(frame_size, _scale_to_fit(frame_size, input_size), input_size, _GREY_LEVEL)

    @property
    def frame_pixels_per_input_pixel(self) -> tuple[float, float]:
        """The scale along x and y. The two differ because `scaled_size` is rounded, or stretched."""
        return self.frame_size[1] / self.scaled_size[1], self.frame_size[0] / self.scaled_size[0]

    def to_frame(self, points: Array, origin: float = -0.5) -> Array:
        """Map (..., 2) `points` from input to frame pixels. `origin` is the coordinate of the top and left edges."""
        return np.asarray((points - self.corner[::-1] - origin) * self.frame_pixels_per_input_pixel + origin)

    def clip_boxes(self, corners: Array) -> Array:
        """Return (N, 2, 2) `corners`, in frame pixels, as (N, 4) boxes clipped to the frame."""
        return np.asarray(corners.clip(0, np.array(self.frame_size[::-1]) - 1).reshape(-1, 4))

    def fill(self, canvas: Pixels, frame: Pixels, rgb: bool = False) -> None:
        """Write `frame` into `canvas`, an (H, W, 3) network input, as BGR."""
        height, width = self.scaled_size
        top, left = self.corner
        rows = canvas[top : top + height]
        image = rows[:, left : left + width]
        # At an odd integer factor (1080p to 640), bilinear equals nearest-neighbour sampling, which is faster.
        factor = len(frame) // height
        is_pixel_aligned = factor % 2 == 1 and frame.shape[:2] == (factor * height, factor * width)
        cv2.resize(
            frame, (width, height), image, 0, 0, cv2.INTER_NEAREST_EXACT if is_pixel_aligned else cv2.INTER_LINEAR
        )
        if rgb:
            cv2.cvtColor(image, cv2.COLOR_RGB2BGR, dst=image)
        for padding in (canvas[:top], canvas[top + height :], rows[:, :left], rows[:, left + width :]):
            padding.fill(self.pad_value)


def letterbox_image(image: Pixels, size: Size) -> Pixels:
    """Return a frame of `size` (height, width) with `image` scaled to fit in its top left corner."""
    frame = np.empty((*size, 3), np.uint8)
    Letterbox.fit_top_left(image.shape[:2], size).fill(frame, image)
    return frame
