"""The crops, targets and loss of the top-down heatmap networks: HRNet and the single-person DS-Hourglass."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from edgepose.core.crops import compute_guide_flags
from edgepose.core.spec import ModelSpec
from edgepose.datasets.labels import Labels
from edgepose.training.augmentation import create_pixel_grid, reduce_resolution, subsample_images, transform_points
from edgepose.training.image_cache import MAX_SAMPLING_STEP
from edgepose.training.presets import Preset
from edgepose.training.random_sampler import RandomSampler
from edgepose.training.tasks.heatmap import HeatmapTask
from edgepose.training.tasks.heatmap_losses import compute_heatmap_loss
from edgepose.training.tasks.heatmap_targets import encode_targets

_DOWNSCALED_SIZE_RANGE = (20, 96)  # a person's height in pixels
_LOWER_BODY_PARTS = ("hip", "knee", "ankle")


class TopDownTask(HeatmapTask):
    """The targets are the heatmaps, their valid mask and each person's height in source pixels."""

    loss_names = ("heatmaps",)

    def __init__(
        self, labels: Labels, spec: ModelSpec, preset: Preset, memory_budget: int, device: torch.device
    ) -> None:
        images = [image for image in labels.images if image.scored_people]
        people = [(image_index, person) for image_index, image in enumerate(images) for person in image.scored_people]
        weights = np.array([person.labelled.sum() for _, person in people])
        super().__init__(images, people, weights, spec, preset, memory_budget, device)
        self._extent = self._to_tensor(spec.input_size[::-1])
        self._person_height = spec.input_size[0] / spec.box_padding  # in input pixels
        is_lower_body = [any(part in name for part in _LOWER_BODY_PARTS) for name in spec.skeleton.joints]
        self._is_lower_body = torch.tensor(is_lower_body, device=device)

    def _compute_inference_scales(self, boxes: Tensor, image_sizes: Tensor) -> Tensor:
        box_sizes = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
        return (boxes.new_tensor(self._spec.input_size[::-1]) / box_sizes).amin(1) / self._spec.box_padding

    def create_batch(self, random_values: Tensor, strength: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        spec = self._spec
        sampler = RandomSampler(random_values)
        image_indices, full_boxes, keypoints = self._sample_instances(sampler.uniform())
        boxes = self._sample_half_body_boxes(sampler, full_boxes, keypoints)
        affine = self._sample_affine(sampler)
        scale = self._sample_scales(sampler, image_indices, boxes)
        centers = self._sample_centers(sampler, boxes, self._extent / scale[:, None])

        column, row = create_pixel_grid(*spec.input_size, random_values.device)
        offsets = (column - spec.input_size[1] / 2, row - spec.input_size[0] / 2)
        crops = self._warp_images(image_indices, affine, scale, centers, offsets, lambda values: values[:, None, None])
        crops, source_heights = self._downscale_people(sampler, crops, self._person_height / scale)
        crops = self._apply_photometric_augmentation(crops, sampler)

        keypoints = torch.where(affine.is_flipped[:, None, None], keypoints[:, self._flip_indices], keypoints)
        points = transform_points(affine.get_matrix(scale), keypoints[..., :2] - centers[:, None]) + self._extent / 2
        is_present = (keypoints[..., 2] > 0) & ((points >= -0.5) & (points < self._extent - 0.5)).all(-1)
        sizes = scale * (full_boxes[:, 2:] - full_boxes[:, :2]).prod(1).clamp(min=1).sqrt()
        (heatmaps,) = encode_targets(
            points[:, None], is_present[:, None], sizes[:, None], spec.input_size, spec, self._preset
        )
        return crops, (heatmaps, is_present[..., None, None].float(), source_heights)

    def _sample_half_body_boxes(self, sampler: RandomSampler, boxes: Tensor, keypoints: Tensor) -> Tensor:
        """Replace some of the (N, 4) `boxes` with a box around the upper or lower `keypoints`, if enough exist."""
        is_labelled = keypoints[..., 2] > 0
        is_selected = (is_labelled & (self._is_lower_body == sampler.bernoulli(0.5)[:, None]))[..., None]
        selected_counts = is_selected.sum(1)
        points = keypoints[..., :2]
        centers = (points * is_selected).sum(1) / selected_counts.clamp(min=1)
        spans = torch.where(is_selected, points, -torch.inf).amax(1) - torch.where(is_selected, points, torch.inf).amin(
            1
        )
        half_sizes = 0.6 * spans.clamp(min=8)
        is_half_body = sampler.bernoulli(self._preset.half_body_chance) & (is_labelled.sum(1) > 8)
        half_body_boxes = torch.cat([centers - half_sizes, centers + half_sizes], 1)
        return torch.where(is_half_body[:, None] & (selected_counts >= 3), half_body_boxes, boxes)

    def _downscale_people(self, sampler: RandomSampler, crops: Tensor, source_heights: Tensor) -> tuple[Tensor, Tensor]:
        """Simulate distant people in some of `crops`. Return the crops and the people's new `source_heights`."""
        target_heights = sampler.log_uniform(*_DOWNSCALED_SIZE_RANGE)
        is_downscaled = sampler.bernoulli(self._preset.shrink_chance) & (target_heights < source_heights)
        factors = torch.where(is_downscaled, target_heights / self._person_height, 1)
        crops = reduce_resolution(crops, factors, self._spec.interpolation == "cubic")
        return crops, torch.where(is_downscaled, target_heights, source_heights)

    def create_inputs(self, images: Tensor, targets: Sequence[Tensor]) -> list[Tensor]:
        """Return `images`, and a fusion network's low-resolution inputs with their guide channels."""
        source_heights = targets[2]
        inputs = [images]
        for input_index, divisor in enumerate(self._spec.small_inputs):
            needs_low_pass = divisor * source_heights / self._person_height > MAX_SAMPLING_STEP
            crops = subsample_images(images, divisor, needs_low_pass)
            if self._spec.guide_limits:
                flags = compute_guide_flags(source_heights.cpu().numpy(), self._spec)[:, input_index]
                guide = crops.new_tensor(flags).view(-1, 1, 1, 1).expand(*crops.shape[:3], 1)
                crops = torch.cat([crops, guide], 3)
            inputs.append(crops)
        return inputs

    def get_heatmaps(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return targets[0], outputs[-1]

    def compute_losses(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        return compute_heatmap_loss(outputs, targets[0], targets[1], self._preset.balanced_loss)[None]
