"""The multi-person DS-Hourglass's crops, targets and losses."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from edgepose.core.spec import ModelSpec
from edgepose.datasets.labels import Labels
from edgepose.training.augmentation import RandomAffine, create_pixel_grid, transform_points
from edgepose.training.mosaic import TILE_COUNT, PersonTable, compute_tile_bounds, create_tile_broadcaster
from edgepose.training.presets import Preset
from edgepose.training.random_sampler import RandomSampler
from edgepose.training.tasks.base import create_background_instance
from edgepose.training.tasks.heatmap import HeatmapTask
from edgepose.training.tasks.heatmap_losses import compute_heatmap_loss, compute_offset_loss
from edgepose.training.tasks.heatmap_targets import compute_valid_mask, encode_targets

_PAPER_PERSON_FRACTION = 234 / 256  # a person's height in the paper's crop
_MAX_PERSON_SIZE = 1.4  # relative to the tile size
_MAX_EMPTY_FRACTION = 0.1  # of the tiles
_MOSAIC_COLUMN_COUNT = 24  # the random values of a mosaic's first row that apply to the whole mosaic


class HourglassTask(HeatmapTask):
    """The targets are the heatmaps, their valid mask, the offsets and the person size at each offset."""

    loss_names = ("heatmaps", "offsets")
    random_rows_per_sample = TILE_COUNT

    def __init__(
        self, labels: Labels, spec: ModelSpec, preset: Preset, memory_budget: int, device: torch.device
    ) -> None:
        images = [image for image in labels.images if image.scored_people or not image.people]
        people = [(image_index, person) for image_index, image in enumerate(images) for person in image.scored_people]
        # A tile includes the instance's neighbors, so unweighted sampling would oversample crowds.
        weights = np.array([person.labelled.sum() / len(images[index].people) ** 0.5 for index, person in people])
        backgrounds = [
            (image_index, create_background_instance(image, spec.skeleton))
            for image_index, image in enumerate(images)
            if not image.people
        ]
        empty_fraction = min(_MAX_EMPTY_FRACTION, len(backgrounds) / len(labels.images))
        background_weight = weights.sum() * empty_fraction / (1 - empty_fraction) / max(len(backgrounds), 1)
        weights = np.concatenate([weights, np.full(len(backgrounds), background_weight)])
        super().__init__(images, people + backgrounds, weights, spec, preset, memory_budget, device)
        self._people = PersonTable(images, device)
        self._crop_size = preset.crop

    def prepare_step(self, step: int, batch_size: int) -> None:
        super().prepare_step(step, batch_size)
        jitter = self._preset.crop_jitter * (step % 3 - 1)
        self._crop_size = max(self._spec.size_multiple, self._preset.crop + jitter)

    def get_random_row_count(self, batch_size: int) -> int:
        """Return the row count for as many crops of this step's size as have the area of `batch_size` usual ones."""
        return super().get_random_row_count(max(2, round(batch_size * (self._preset.crop / self._crop_size) ** 2)))

    def _compute_inference_scales(self, boxes: Tensor, image_sizes: Tensor) -> Tensor:
        if self._preset.mosaic:
            return (boxes.new_tensor(self._spec.input_size[::-1]) / image_sizes).amin(1)
        long_sides = (boxes[:, 2:] - boxes[:, :2]).amax(1).clamp(min=1)
        return self._preset.crop * _PAPER_PERSON_FRACTION / long_sides

    def create_batch(self, random_values: Tensor, strength: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        crop_size = self._crop_size
        sampler = RandomSampler(random_values[:, _MOSAIC_COLUMN_COUNT:])
        mosaic_sampler = RandomSampler(random_values[::TILE_COUNT, :_MOSAIC_COLUMN_COUNT])
        splits = self._sample_splits(mosaic_sampler)
        top_left, bottom_right = compute_tile_bounds(splits, crop_size)
        image_indices, boxes, keypoints = self._sample_instances(sampler.uniform())
        affine = self._sample_affine(sampler)
        extents = (bottom_right - top_left).clamp(min=1)
        scale, centers = self._position_tiles(sampler, image_indices, boxes, keypoints, extents)

        column, row = create_pixel_grid(crop_size, crop_size, random_values.device)
        broadcast = create_tile_broadcaster(splits, crop_size)
        tile_centers = (top_left + bottom_right) / 2
        offsets = (column - broadcast(tile_centers[:, 0]), row - broadcast(tile_centers[:, 1]))
        crops = self._warp_images(image_indices, affine, scale, centers, offsets, broadcast)
        crops = self._apply_photometric_augmentation(crops, mosaic_sampler)
        return crops, self._create_targets(image_indices, affine, scale, centers, top_left, bottom_right)

    def _sample_splits(self, sampler: RandomSampler) -> Tensor:
        """Return the (N, 2) x and y that divide each crop into 1, 2 or 4 tiles. Small tiles have less background."""
        layout = sampler.uniform()
        is_split = torch.stack([layout > 0.35, layout > 0.7], 1) & self._preset.mosaic
        fractions = torch.stack([sampler.uniform(0.35, 0.65), sampler.uniform(0.4, 0.6)], 1)
        return torch.where(is_split, (self._crop_size * fractions).round(), self._crop_size)

    def _position_tiles(
        self, sampler: RandomSampler, image_indices: Tensor, boxes: Tensor, keypoints: Tensor, extents: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each tile's scale factor, and the source image point at the tile's center."""
        scale = self._sample_scales(sampler, image_indices, boxes)
        if not self._preset.mosaic:
            return scale, self._sample_centers(sampler, boxes, extents / scale[:, None])
        width_scale, height_scale = (extents / (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)).unbind(1)
        max_scale = _MAX_PERSON_SIZE * torch.minimum(height_scale, 1.3 * width_scale) * sampler.uniform(0.55, 1.0)
        has_person = (keypoints[..., 2] > 0).any(1)
        scale = torch.where(has_person, torch.minimum(scale, max_scale), scale)
        spans = extents / scale[:, None]
        # Padding gives little training signal, so a tile extends only slightly beyond its image.
        image_sizes = self.cache.sizes[image_indices]
        margins = torch.minimum(spans * sampler.uniform(0.4, 0.5)[:, None], image_sizes / 2)
        return scale, self._sample_centers(sampler, boxes, spans).clamp(margins, image_sizes - margins)

    def _create_targets(
        self,
        image_indices: Tensor,
        affine: RandomAffine,
        scale: Tensor,
        centers: Tensor,
        top_left: Tensor,
        bottom_right: Tensor,
    ) -> tuple[Tensor, ...]:
        keypoints, boxes, is_valid = self._people.gather_people(image_indices)
        keypoints = torch.where(affine.is_flipped[:, None, None, None], keypoints[:, :, self._flip_indices], keypoints)
        matrices = affine.get_matrix(scale)
        low = top_left[:, None, None]
        high = bottom_right[:, None, None]

        def transform_to_crop(source_points: Tensor) -> Tensor:
            return transform_points(matrices, source_points - centers[:, None, None]) + (low + high) / 2

        def group_by_crop(values: Tensor) -> Tensor:
            return torch.unflatten(values, 0, (-1, TILE_COUNT)).flatten(1, 2)

        points = transform_to_crop(keypoints[..., :2])
        is_labelled = keypoints[..., 2] > 0
        is_present = is_labelled & is_valid[..., None] & ((points >= low - 0.5) & (points < high - 0.5)).all(-1)
        sizes = scale[:, None] * (boxes[..., 2:] - boxes[..., :2]).prod(-1).clamp(min=1).sqrt()
        size = (self._crop_size, self._crop_size)
        heatmaps, offsets, size_maps = encode_targets(
            group_by_crop(points), group_by_crop(is_present), group_by_crop(sizes), size, self._spec, self._preset
        )

        corners = transform_to_crop(boxes[..., [0, 1, 2, 1, 0, 3, 2, 3]].unflatten(-1, (4, 2))).clamp(low, high)
        is_ignored = is_valid & ~is_labelled.any(-1)
        ignored_boxes = torch.cat([corners.amin(2), corners.amax(2)], -1) * is_ignored[..., None]
        return heatmaps, compute_valid_mask(group_by_crop(ignored_boxes), size, self._spec.stride), offsets, size_maps

    def get_heatmaps(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return targets[0], outputs[-2]

    def compute_losses(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        heatmaps, valid_mask, offsets, size_maps = targets
        is_balanced = self._preset.balanced_loss
        heatmap_loss = compute_heatmap_loss(outputs[0::2], heatmaps, valid_mask, is_balanced)
        offset_loss = compute_offset_loss(
            outputs[1::2], heatmaps, offsets, size_maps, self._spec.offset_scale, is_balanced
        )
        return torch.stack([heatmap_loss, offset_loss])
