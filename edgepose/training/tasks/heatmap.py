"""The sampling and augmentation that DS-Hourglass and HRNet share, configured by a `Preset`."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from edgepose.core.arrays import Array
from edgepose.core.spec import ModelSpec
from edgepose.datasets.labels import ImageAnnotation, PersonAnnotation
from edgepose.training.augmentation import (
    RandomAffine,
    add_gaussian_noise,
    apply_color_jitter,
    fill_masked_pixels,
)
from edgepose.training.image_cache import ImageCache
from edgepose.training.presets import Preset
from edgepose.training.random_sampler import RandomSampler
from edgepose.training.tasks.base import Task

_PYRAMID_LEVEL_COUNT = 4


class HeatmapTask(Task):
    """Trains a network with Gaussian heatmap targets. The preset's augmentation has a constant strength."""

    is_capturable = False  # the targets are sparse, so tensor shapes depend on the batch

    def __init__(
        self,
        images: Sequence[ImageAnnotation],
        instances: Sequence[tuple[int, PersonAnnotation]],
        weights: Array,
        spec: ModelSpec,
        preset: Preset,
        memory_budget: int,
        device: torch.device,
    ) -> None:
        """Sample `instances`, which are pairs of an index into `images` and a person, in proportion to `weights`."""
        self._spec = spec
        self._preset = preset
        image_indices = np.array([image_index for image_index, _ in instances])
        boxes = np.array([person.crop_box for _, person in instances])
        keypoints = np.array([person.joints for _, person in instances])
        image_sizes = np.array([image.size for image in images])[:, [1, 0]]
        scales = self._compute_inference_scales(torch.tensor(boxes), torch.tensor(image_sizes[image_indices]))
        max_zoom = preset.zoom[1] * (2 if preset.half_body_chance else 1)
        max_scales = np.zeros(len(images))
        np.maximum.at(max_scales, image_indices, max_zoom * scales.numpy())
        cache = ImageCache(images, max_scales, memory_budget, device, _PYRAMID_LEVEL_COUNT)
        super().__init__(spec.skeleton, cache, image_indices, boxes, keypoints, weights)

    @abstractmethod
    def _compute_inference_scales(self, boxes: Tensor, image_sizes: Tensor) -> Tensor:
        """Return the scale factor that inference applies to each of the (N, 4) `boxes`, in (N, 2) `image_sizes`."""

    def _sample_affine(self, sampler: RandomSampler) -> RandomAffine:
        return RandomAffine.sample_uniform(sampler, self._preset.rotation, self._preset.rotation_chance, self._can_flip)

    def _sample_scales(self, sampler: RandomSampler, image_indices: Tensor, boxes: Tensor) -> Tensor:
        inference_scales = self._compute_inference_scales(boxes, self.cache.sizes[image_indices])
        return inference_scales * sampler.log_uniform(*self._preset.zoom)

    def _sample_centers(self, sampler: RandomSampler, boxes: Tensor, spans: Tensor) -> Tensor:
        """Return the centers of `boxes`, shifted by up to the preset's fraction of the (N, 2) `spans`."""
        shifts = spans * sampler.uniform_pair(-self._preset.shift, self._preset.shift)
        return (boxes[:, :2] + boxes[:, 2:]) / 2 + shifts

    def _warp_images(
        self,
        image_indices: Tensor,
        affine: RandomAffine,
        scale: Tensor,
        centers: Tensor,
        offsets: tuple[Tensor, Tensor],
        broadcast: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Return padded NHWC BGR crops. `offsets` holds each output pixel's x and y distance from `centers`."""
        inverse = affine.get_inverse_matrix(scale)
        x, y = (
            broadcast(inverse[:, axis, 0]) * offsets[0]
            + broadcast(inverse[:, axis, 1]) * offsets[1]
            + broadcast(centers[:, axis])
            for axis in (0, 1)
        )
        crops = self.cache.sample_pixels(image_indices, x, y, broadcast, scale, self._spec.interpolation == "cubic")
        max_x, max_y = map(broadcast, (self.cache.sizes[image_indices] - 0.5).unbind(1))
        is_padding = (x < -0.5) | (y < -0.5) | (x > max_x) | (y > max_y)
        return fill_masked_pixels(crops, is_padding, crops.new_full((), self._spec.pad_value))

    def _apply_photometric_augmentation(self, crops: Tensor, sampler: RandomSampler) -> Tensor:
        if not self._preset.photometric:
            return crops
        return add_gaussian_noise(apply_color_jitter(crops, sampler, crops.new_ones(())), sampler)

    def run_network(self, network: Any, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the outputs of every stage, in order, for intermediate supervision."""
        return [maps for stage in network.forward_all_stages(*inputs) for maps in stage]
