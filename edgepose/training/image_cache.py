"""Decoded images in one flat tensor, so that a few gathers warp a whole batch."""

from __future__ import annotations

import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Callable, Iterator, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from edgepose.core.arrays import Array
from edgepose.datasets.labels import ImageAnnotation
from edgepose.media.images.reading import read_image
from edgepose.training.threads import get_decoder_count

MAX_SAMPLING_STEP = 2.0  # source pixels per output pixel, above which sampling would alias
_DECODE_BATCH_SIZE = 256
_MEMORY_FRACTION = 0.3
_CUBIC_COEFFICIENT = -0.75  # as in OpenCV, which crops at inference


def get_memory_budget(device: torch.device) -> int:
    """Return the number of bytes on `device` that this process may use to cache images."""
    if device.type == "cuda":
        return int(_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0])
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    return int(_MEMORY_FRACTION * memory)


class ImageCache:
    """Images that exceed `memory_budget` bytes are split into shards, of which one is loaded at a time."""

    def __init__(
        self,
        images: Sequence[ImageAnnotation],
        max_scales: Array,
        memory_budget: int,
        device: torch.device,
        level_count: int = 1,
    ) -> None:
        """Allocate the cache. Each image is downscaled by its entry in `max_scales`, if that is below 1.

        It is stored as a pyramid of `level_count` levels, each half the size of the previous one.
        """
        self._images = images
        annotated_sizes = np.array([image.size for image in images])[:, ::-1]
        scales = np.minimum(max_scales, 1) / 2 ** np.arange(level_count)[:, None]
        self._cached_sizes = np.maximum(1, np.rint(annotated_sizes * scales[..., None])).astype(np.int64)
        level_areas = self._cached_sizes.prod(2)
        areas = level_areas.sum(0)
        self.shard_count = min(len(images), math.ceil(4 * int(areas.sum()) / memory_budget))
        starts = np.zeros_like(areas)
        capacity = 0
        for shard in range(self.shard_count):
            ends = np.cumsum(areas[shard :: self.shard_count])
            starts[shard :: self.shard_count] = ends - areas[shard :: self.shard_count]
            capacity = max(capacity, int(ends[-1]))
        self.loaded_shard: int | None = None
        self.sizes = torch.tensor(annotated_sizes.copy(), dtype=torch.float32, device=device)  # width, height
        self._device_sizes = torch.tensor(self._cached_sizes, device=device)  # by level, then by image
        self._starts = torch.tensor(starts + level_areas.cumsum(0) - level_areas, device=device)
        self._pixels = torch.zeros(capacity, dtype=torch.int32, device=device)  # BGRA, so that a pixel is one gather

    def load_shard(self, shard: int) -> None:
        image_indices = range(shard, len(self._images), self.shard_count)
        offset = 0
        with ThreadPoolExecutor(get_decoder_count()) as executor:
            for start_index in range(0, len(image_indices), _DECODE_BATCH_SIZE):
                pixels = np.concatenate(
                    list(
                        executor.map(self._decode_image, image_indices[start_index : start_index + _DECODE_BATCH_SIZE])
                    )
                )
                self._pixels[offset : offset + len(pixels)] = torch.from_numpy(pixels)
                offset += len(pixels)
        self.loaded_shard = shard

    def _decode_image(self, image_index: int) -> Array:
        pixels = read_image(self._images[image_index].path)
        levels = []
        for size in self._cached_sizes[:, image_index].tolist():
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)  # type: ignore[assignment]
            levels.append(cv2.cvtColor(pixels, cv2.COLOR_BGR2BGRA).view(np.int32).ravel())
        return np.concatenate(levels)

    def _select_levels(self, image_indices: Tensor, scale: Tensor) -> Tensor:
        """Return each image's largest pyramid level that does not alias when the image is warped by `scale`."""
        steps = self._device_sizes[0][image_indices, 0] / self.sizes[image_indices, 0] / scale
        return (steps / MAX_SAMPLING_STEP).log2().ceil().clamp(0, len(self._device_sizes) - 1).long()

    def sample_pixels(
        self,
        image_indices: Tensor,
        x: Tensor,
        y: Tensor,
        broadcast: Callable[[Tensor], Tensor],
        scale: Tensor | None = None,
        is_cubic: bool = False,
    ) -> Tensor:
        """Return bilinear or bicubic NHWC BGR samples at the (N, H, W) points `x` and `y`, in annotation pixels.

        Edges are replicated. `broadcast` maps one value per entry of `image_indices` to the points in that image.
        `scale`, in output pixels per annotation pixel, selects the pyramid levels; without it, the largest is read.
        """
        levels = torch.zeros_like(image_indices) if scale is None else self._select_levels(image_indices, scale)
        width, height = self._device_sizes[levels, image_indices].unbind(-1)
        annotated_width, annotated_height = self.sizes[image_indices].unbind(-1)
        max_column = broadcast(width - 1)
        max_row = broadcast(height - 1)
        left, weight_x = _split_position(x, broadcast(width / annotated_width), max_column)
        top, weight_y = _split_position(y, broadcast(height / annotated_height), max_row)
        starts = broadcast(self._starts[levels, image_indices])
        pitch = broadcast(width)
        shifts = torch.arange(0, 24, 8, dtype=torch.int32, device=x.device).view(3, 1, 1)
        column_indices = _compute_tap_indices(left, max_column, is_cubic)
        interpolate_columns = _create_interpolator(weight_x, is_cubic)

        def sample_row(row_index: Tensor) -> Tensor:
            start = starts + row_index * pitch
            packed_taps = (self._pixels.take(start + column_index)[:, None] for column_index in column_indices)
            return interpolate_columns((packed >> shifts).byte().float() for packed in packed_taps)

        rows = map(sample_row, _compute_tap_indices(top, max_row, is_cubic))
        planes = _create_interpolator(weight_y, is_cubic)(rows)
        # The result is planar in memory, because a CPU cannot vectorize later operations along an axis of length 3.
        return (planes.clamp_(0, 255) if is_cubic else planes).permute(0, 2, 3, 1)


def _split_position(position: Tensor, scale: Tensor, max_index: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N, H, W) integer and (N, 1, H, W) fractional parts of `position` in an image resized by `scale`."""
    position = torch.minimum(((position + 0.5) * scale - 0.5).clamp(min=0), max_index)
    low = position.long()
    return low, (position - low)[:, None]


def _compute_tap_indices(low: Tensor, max_index: Tensor, is_cubic: bool) -> list[Tensor]:
    indices = [low, torch.minimum(low + 1, max_index)]
    return [(low - 1).clamp_(min=0), *indices, torch.minimum(low + 2, max_index)] if is_cubic else indices


def _create_interpolator(fraction: Tensor, is_cubic: bool) -> Callable[[Iterator[Tensor]], Tensor]:
    """Return a function that interpolates two taps, or four if `is_cubic`, at `fraction` between the middle two."""
    if not is_cubic:
        return lambda taps: torch.lerp(next(taps), next(taps), fraction)
    remainder = 1 - fraction
    outer_weight = _CUBIC_COEFFICIENT * fraction * remainder
    weight_0 = outer_weight * remainder
    weight_3 = outer_weight * fraction
    smoothstep = fraction.square() * (3 - 2 * fraction)
    other_weights = (1 - smoothstep - weight_3, smoothstep - weight_0, weight_3)

    def interpolate_cubic(taps: Iterator[Tensor]) -> Tensor:
        total = next(taps).mul_(weight_0)
        for tap, weight in zip(taps, other_weights):
            total.addcmul_(tap, weight)
        return total

    return interpolate_cubic
