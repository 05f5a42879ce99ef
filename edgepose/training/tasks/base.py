"""The interface between the trainer and one network's batches and losses."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from edgepose.core.arrays import Array
from edgepose.core.skeletons import Skeleton
from edgepose.datasets.labels import ImageAnnotation, PersonAnnotation
from edgepose.training.image_cache import ImageCache
from edgepose.training.random_sampler import RandomSampler

# The output grid and the padding of the cascade's networks.
STRIDE = 8
CELL_ORIGIN = 3.5
PAD_VALUE = 128.0
_MIN_STEPS_PER_SHARD = 100
_OUTLIER_DEVIATIONS = 4.0
_OUTLIER_WEIGHT = 2.0


class Task(ABC):
    """Generates training samples around instances, each of which is a box in an image."""

    loss_names: Sequence[str]
    random_rows_per_sample = 1
    is_capturable = True  # whether a step has fixed shapes and no host synchronization, as a CUDA graph requires

    def __init__(
        self,
        skeleton: Skeleton,
        cache: ImageCache,
        image_indices: Array,
        boxes: Array,
        keypoints: Array,
        weights: Array,
    ) -> None:
        self.cache = cache
        self._device = cache.sizes.device
        self._image_indices = torch.tensor(image_indices, device=self._device)
        self._boxes, self._keypoints, self._weights = map(self._to_tensor, (boxes, keypoints, weights))
        self._cumulative_weights = torch.linspace(0, 1, len(image_indices), device=self._device)
        self._flip_indices = torch.tensor(skeleton.mirrored(), device=self._device)
        self._can_flip = bool(skeleton.mirror_pairs)  # unnamed keypoints have no known flip pairs
        is_leg = [any(part in name.lower() for part in ("knee", "ankle")) for name in skeleton.joints]
        self._is_leg_keypoint = torch.tensor(is_leg, device=self._device)

    def __len__(self) -> int:
        return len(self._image_indices)

    def _to_tensor(self, values: object) -> Tensor:
        return torch.tensor(np.asarray(values), dtype=torch.float32, device=self._device)

    def prepare_step(self, step: int, batch_size: int) -> None:
        """Load the image shard for `step`. A shard stays loaded for about one epoch of its instances."""
        shard_count = self.cache.shard_count
        shard = step // max(_MIN_STEPS_PER_SHARD, math.ceil(len(self) / shard_count / batch_size)) % shard_count
        if shard != self.cache.loaded_shard:
            self.cache.load_shard(shard)
            cumulative = (self._weights.double() * (self._image_indices % shard_count == shard)).cumsum(0)
            self._cumulative_weights.copy_(cumulative / cumulative[-1].clamp(min=1e-9))

    def get_random_row_count(self, batch_size: int) -> int:
        """Return the number of rows of random values that `create_batch` needs for the prepared step."""
        return batch_size * self.random_rows_per_sample

    def _sample_instances(self, uniform: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        indices = torch.searchsorted(self._cumulative_weights, uniform.contiguous(), right=True).clamp(
            max=len(self) - 1
        )
        return self._image_indices[indices], self._boxes[indices], self._keypoints[indices]

    def _sample_frame_tops(
        self, sampler: RandomSampler, probability: float, boxes: Tensor, keypoints: Tensor
    ) -> Tensor:
        """Return the (N,) image rows at which the frames begin. With `probability`, only the legs lie below the row.

        The row is 0 otherwise, and for a person with fewer than three labelled knees and ankles below it.
        """
        rows = torch.lerp(boxes[:, 1], boxes[:, 3], sampler.uniform(0.3, 0.62))
        is_remaining = self._is_leg_keypoint & (keypoints[..., 2] > 0) & (keypoints[..., 1] > rows[:, None])
        return rows * (sampler.bernoulli(probability) & (is_remaining.sum(1) >= 3))

    @abstractmethod
    def create_batch(self, random_values: Tensor, strength: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return NHWC BGR images and their targets, from uniform `random_values`.

        `strength`, from 0 to 1, scales the augmentation.
        """

    def create_inputs(self, images: Tensor, targets: Sequence[Tensor]) -> list[Tensor]:
        """Return the network's NHWC inputs, before normalization, for a batch's `images` and `targets`."""
        return [images]

    def run_network(self, network: Any, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the outputs of `network` that `compute_losses` takes, for the normalized NCHW `inputs`."""
        outputs: Sequence[Tensor] = network.compute_logits(*inputs)
        return outputs

    @abstractmethod
    def get_heatmaps(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the target and predicted NCHW heatmaps, for visualization."""

    @abstractmethod
    def compute_losses(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        """Return one loss for each entry of `loss_names`."""


def create_background_instance(image: ImageAnnotation, skeleton: Skeleton) -> PersonAnnotation:
    """Return an instance that covers all of `image` and has none of `skeleton`'s keypoints labelled."""
    return PersonAnnotation.create(np.zeros((len(skeleton), 3)), [0, 0, *(image.size or ())[::-1]])


def compute_outlier_loss(encoder_maps: Sequence[Tensor]) -> Tensor:
    """Penalize activations in `encoder_maps` that exceed `_OUTLIER_DEVIATIONS` times their channel's RMS.

    On a few inputs, ImageNet weights give activations 100 times the typical value, which no INT8 scale can represent.
    """
    total = torch.zeros((), device=encoder_maps[0].device)
    for maps in encoder_maps:
        maps = maps.float()
        deviations = maps.abs() * (maps.square().mean((0, 2, 3), keepdim=True) + 1e-6).rsqrt()
        total = total + (deviations - _OUTLIER_DEVIATIONS).relu().square().mean()
    return _OUTLIER_WEIGHT * total


def clip_box_tops(boxes: Tensor, frame_tops: Tensor) -> Tensor:
    """Return the (..., 4) `boxes` without their parts above `frame_tops`, which broadcasts to (...)."""
    left, top, right, bottom = boxes.unbind(-1)
    return torch.stack([left, torch.maximum(top, frame_tops), right, torch.maximum(bottom, frame_tops)], -1)


def crop_upper_body(boxes: Tensor, keypoints: Tensor, fraction: Tensor) -> Tensor:
    """Return the top `fraction` of each of the (N, 4) `boxes`, narrowed to the `keypoints` in it."""
    left, top, right, bottom = boxes.unbind(1)
    new_bottom = top + fraction * (bottom - top)
    within = (keypoints[..., 2] > 0) & (keypoints[..., 1] < new_bottom[:, None])
    margin = 0.2 * (new_bottom - top)
    new_left = torch.where(within, keypoints[..., 0], right[:, None]).amin(1) - margin
    new_right = torch.where(within, keypoints[..., 0], left[:, None]).amax(1) + margin
    upper_boxes = torch.stack([torch.maximum(new_left, left), top, torch.minimum(new_right, right), new_bottom], 1)
    return torch.where(within.sum(1, keepdim=True) >= 3, upper_boxes, boxes)
