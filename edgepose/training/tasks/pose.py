"""The pose network's crop augmentation and losses."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgepose.core.arrays import Array, Size
from edgepose.datasets.labels import AREA_PER_BOX_AREA, ImageAnnotation, Labels
from edgepose.decoders.pose_network import MAPS_PER_KEYPOINT
from edgepose.training.augmentation import (
    RandomAffine,
    apply_color_jitter,
    create_pixel_grid,
    fill_masked_pixels,
    transform_box_sizes,
    transform_points,
)
from edgepose.training.image_cache import ImageCache
from edgepose.training.random_sampler import RandomSampler
from edgepose.training.tasks.base import (
    CELL_ORIGIN,
    PAD_VALUE,
    STRIDE,
    Task,
    clip_box_tops,
    compute_outlier_loss,
    crop_upper_body,
)

_NEGATIVE_FRACTION = 0.05
_QUARTER_TURN_PROBABILITY = 0.09
_INVERSION_PROBABILITY = 0.03
_LEGS_ONLY_PROBABILITY = 0.15
_CLOSE_UP_PROBABILITY = 0.08
_LARGE_JITTER_PROBABILITY = 0.06
_FULL_WEIGHT_SIZE = 60  # sqrt(box area) in pixels; smaller people are sampled less often
_LOCATION_SIGMA = 0.55  # cells
_OFFSET_SIGMA = 0.8  # cells


class PoseTask(Task):
    loss_names: Sequence[str] = ("location", "offset", "oks", "joint scores", "person score", "outliers")

    def __init__(self, labels: Labels, size: Size, padding: float, memory_budget: int, device: torch.device) -> None:
        images = labels.images
        no_keypoints = np.zeros((len(labels.skeleton), 3))
        people = [(image_index, person) for image_index, image in enumerate(images) for person in image.scored_people]
        negatives = _sample_negative_boxes(images) if labels.is_exhaustively_annotated else []
        boxes = np.array([person.box for _, person in people] + [box for _, box in negatives])
        boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 2)
        box_sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))[: len(people)]
        weights = np.sqrt([person.labelled.mean() for _, person in people]) * np.minimum(
            1, box_sizes / _FULL_WEIGHT_SIZE
        )
        weights = np.concatenate(
            [weights, np.full(len(negatives), _NEGATIVE_FRACTION * weights.sum() / max(len(negatives), 1))]
        )
        min_person_sizes = [
            min((max(person.box[2:] - person.box[:2]) for person in image.scored_people), default=0) for image in images
        ]
        scales = [
            1.2 * size[0] / (person_size or max(image.size or ()) / 2)
            for person_size, image in zip(min_person_sizes, images)
        ]
        super().__init__(
            labels.skeleton, ImageCache(images, np.array(scales), memory_budget, device),
            np.array([image_index for image_index, _ in (*people, *negatives)]), boxes,
            np.array([person.joints for _, person in people] + [no_keypoints] * len(negatives)), weights,
        )  # fmt: skip
        self._sigmas = self._to_tensor(labels.skeleton.sigmas)
        self.set_crop_geometry(size, padding)

    def set_crop_geometry(self, size: Size, padding: float) -> None:
        """Make crops of `size`, as (height, width), around boxes that are enlarged by the factor `padding`."""
        self._size = size
        self._padding = padding
        self._extent = self._to_tensor(size[::-1])

    def create_batch(self, random_values: Tensor, strength: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        sampler = RandomSampler(random_values)
        image_indices, full_boxes, keypoints = self._sample_instances(sampler.uniform())
        frame_tops = self._sample_frame_tops(sampler, _LEGS_ONLY_PROBABILITY, full_boxes, keypoints)
        full_boxes = clip_box_tops(full_boxes, frame_tops)
        # A partial box simulates a close-up, where the frame ends below the box, or a detection that omits the legs.
        is_large = (full_boxes[:, 3] - full_boxes[:, 1] > 1.5 * _FULL_WEIGHT_SIZE)[:, None]
        is_partial = (sampler.bernoulli(2 * _CLOSE_UP_PROBABILITY) & (frame_tops == 0))[:, None] & is_large
        boxes = torch.where(is_partial, crop_upper_body(full_boxes, keypoints, sampler.uniform(0.25, 0.7)), full_boxes)
        image_width, image_height = self.cache.sizes[image_indices].unbind(1)
        close_up = is_partial[:, 0] & sampler.bernoulli(0.7) & (boxes[:, 3] < full_boxes[:, 3])
        frame_height = torch.where(close_up, torch.minimum(boxes[:, 3], image_height), image_height)
        labelled = (keypoints[..., 2] > 0) & ~(close_up[:, None] & (keypoints[..., 1] > frame_height[:, None]))
        labelled = labelled & (keypoints[..., 1] >= frame_tops[:, None])
        person_size = torch.where(close_up[:, None], boxes[:, 2:] - boxes[:, :2], full_boxes[:, 2:] - full_boxes[:, :2])
        boxes = torch.where(sampler.bernoulli(0.1)[:, None], _compute_keypoint_boxes(boxes, keypoints, labelled), boxes)

        affine = RandomAffine.sample(
            sampler, 0.15 + 0.4 * strength, _QUARTER_TURN_PROBABILITY, self._can_flip, _INVERSION_PROBABILITY
        )
        sizes = boxes[:, 2:] - boxes[:, :2]
        jitter = torch.where(sampler.bernoulli(_LARGE_JITTER_PROBABILITY), 2.5, 0.8 + 0.4 * strength)
        shift = 0.05 * jitter[:, None] * torch.stack([sampler.normal(), sampler.normal()], 1)
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2 + sizes * shift
        fit_scale = (self._extent / transform_box_sizes(affine.get_matrix(torch.ones_like(jitter)), sizes)).amin(1)
        scale = fit_scale / (self._padding * (0.13 * jitter * sampler.normal()).exp())

        column, row = create_pixel_grid(*self._size, random_values.device)
        column = column - (self._size[1] - 1) / 2
        row = row - (self._size[0] - 1) / 2
        inverse = affine.get_inverse_matrix(scale)[..., None, None]
        x, y = (
            inverse[:, axis, 0] * column + inverse[:, axis, 1] * row + centers[:, axis, None, None] for axis in (0, 1)
        )
        crops = apply_color_jitter(
            self.cache.sample_pixels(image_indices, x, y, lambda values: values[:, None, None]), sampler, strength
        )
        crops = self._apply_cutout(crops, sampler, 0.15 + 0.5 * strength, column, row)
        in_frame = (x > -1) & (x < image_width[:, None, None])
        in_frame = in_frame & (y > frame_tops[:, None, None] - 1) & (y < frame_height[:, None, None])

        points = (
            transform_points(affine.get_matrix(scale), keypoints[..., :2] - centers[:, None]) + (self._extent - 1) / 2
        )
        points = torch.where(affine.is_flipped[:, None, None], points[:, self._flip_indices], points)
        labelled = torch.where(affine.is_flipped[:, None], labelled[:, self._flip_indices], labelled)
        areas = AREA_PER_BOX_AREA * person_size.prod(1) * scale.square()
        return fill_masked_pixels(crops, ~in_frame, crops.new_full((), PAD_VALUE)), (points, labelled, areas)

    def _apply_cutout(
        self, crops: Tensor, sampler: RandomSampler, probability: Tensor, column: Tensor, row: Tensor
    ) -> Tensor:
        """With `probability`, fill a rectangle of each NHWC crop with a solid color or part of another crop."""
        center, half_size = (
            values[..., None, None] for values in (sampler.uniform_pair(-0.45, 0.45), sampler.uniform_pair(0.06, 0.2))
        )
        in_columns = (column / self._size[1] - center[:, 0]).abs() < half_size[:, 0]
        in_rows = ((row / self._size[0] - center[:, 1]).abs() < half_size[:, 1]) & sampler.bernoulli(probability)[
            :, None, None
        ]
        colors = torch.stack([sampler.uniform(0, 255) for _ in range(3)], 1)[:, None, None]
        other_crops = crops.permute(0, 3, 1, 2).roll(1, 0).flip(2).permute(0, 2, 3, 1)
        return fill_masked_pixels(
            crops, in_columns & in_rows, fill_masked_pixels(other_crops, ~sampler.bernoulli(0.7)[:, None, None], colors)
        )

    def get_heatmaps(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        points, labelled, _ = targets
        logits = outputs[0][:, : len(self._sigmas)].float()
        column, row = (
            STRIDE * coordinates + CELL_ORIGIN
            for coordinates in create_pixel_grid(logits.shape[2], logits.shape[3], logits.device)
        )
        distances = (points[..., :1, None] - column).square() + (points[..., 1:, None] - row).square()
        target_heatmaps = (-distances / (2 * (STRIDE * _LOCATION_SIGMA) ** 2)).exp() * labelled[..., None, None]
        return target_heatmaps, 2 * logits.flatten(2).softmax(-1).view_as(logits)

    def compute_losses(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        points, labelled, areas = targets
        maps = outputs[0].float()
        batch_size, _, rows, columns = maps.shape
        location, dx, dy, quality, visibility = (
            maps[:, :-1].reshape(batch_size, MAPS_PER_KEYPOINT, -1, rows * columns).unbind(1)
        )
        cells = torch.arange(rows * columns, device=maps.device)
        column = cells % columns
        row = cells // columns
        target_points = (points - CELL_ORIGIN) / STRIDE
        target_dx = target_points[..., :1] - column
        target_dy = target_points[..., 1:] - row
        distances = target_dx.square() + target_dy.square()

        inside = labelled & ((points > -STRIDE / 2) & (points < self._extent + STRIDE / 2)).all(-1)
        weights = inside / inside.sum().clamp(min=1)
        log_target = (-distances / (2 * _LOCATION_SIGMA**2)).log_softmax(-1)
        divergence = (log_target.exp() * (log_target - location.log_softmax(-1))).sum(-1)
        offset_error = (
            ((dx - target_dx).abs() + (dy - target_dy).abs()) * (-distances / (2 * _OFFSET_SIGMA**2)).softmax(-1)
        ).sum(-1)

        # As at inference: a soft-argmax over the 3x3 cells around the peak.
        peak = location.argmax(-1, keepdim=True)
        in_window = ((row - peak // columns).abs() <= 1) & ((column - peak % columns).abs() <= 1)
        window_weights = torch.where(in_window, location, -1e4).softmax(-1)
        predicted_points = torch.stack(
            [(window_weights * (column + dx)).sum(-1), (window_weights * (row + dy)).sum(-1)], -1
        )
        squared_error = STRIDE**2 * (predicted_points - target_points).square().sum(-1)
        oks = (-squared_error / (2 * areas[:, None].clamp(min=1) * (2 * self._sigmas).square())).exp() * labelled
        quality, visibility = ((window_weights.detach() * values).sum(-1) for values in (quality, visibility))

        cross_entropy = functional.binary_cross_entropy_with_logits
        keypoint_score_loss = (
            cross_entropy(quality, oks.detach(), reduction="none") * labelled
        ).sum() / labelled.sum().clamp(min=1)
        keypoint_score_loss = keypoint_score_loss + 0.6 * cross_entropy(visibility, labelled.float())
        person_logit = maps[:, -1].mean((1, 2))
        visibility_probabilities = visibility.sigmoid()
        score = (
            person_logit.sigmoid()
            * (visibility_probabilities * quality.sigmoid()).sum(1)
            / (visibility_probabilities.sum(1) + 1e-3)
        ).clamp(1e-4, 1 - 1e-4)
        mean_oks = oks.detach().sum(1) / labelled.sum(1).clamp(min=1)
        person_score_loss = cross_entropy(score.logit(), mean_oks) + 0.5 * cross_entropy(
            person_logit, labelled.any(1).float()
        )
        localization_losses = [(values * weights).sum() for values in (divergence, offset_error, 1 - oks)]
        return torch.stack(
            [
                *localization_losses,
                0.5 * keypoint_score_loss,
                0.4 * person_score_loss,
                compute_outlier_loss(outputs[1:]),
            ]
        )


def _compute_keypoint_boxes(boxes: Tensor, keypoints: Tensor, labelled: Tensor) -> Tensor:
    """Return boxes around the `labelled` keypoints, as box propagation computes them from the previous frame."""
    low = torch.where(labelled[..., None], keypoints[..., :2], 1e6).amin(1)
    high = torch.where(labelled[..., None], keypoints[..., :2], -1e6).amax(1)
    half_size = torch.maximum(0.6 * (high - low), 0.15 * (boxes[:, 2:] - boxes[:, :2]).amax(1, keepdim=True))
    keypoint_boxes = torch.cat([(low + high) / 2 - half_size, (low + high) / 2 + half_size], 1)
    return torch.where(labelled.float().mean(1, keepdim=True) > 0.5, keypoint_boxes, boxes)


def _sample_negative_boxes(images: Sequence[ImageAnnotation]) -> list[tuple[int, Array]]:
    """Return (image index, box) pairs of random boxes that overlap no person by more than a small fraction."""
    rng = np.random.default_rng(0)
    negatives = []
    for image_index, image in enumerate(images):
        extent = np.array(image.size)[::-1]
        person_boxes = np.array([person.box for person in image.people]).reshape(-1, 1, 4)
        attempt_count = 3 if image.people else 12
        sizes = (
            extent.min() * rng.uniform(0.12, 0.9, (attempt_count, 1)) * rng.uniform((0.3, 0.7), 1, (attempt_count, 2))
        )
        centers = sizes / 2 + (extent - sizes) * rng.random((attempt_count, 2))
        low = np.maximum(person_boxes[..., :2], centers - 0.7 * sizes)
        high = np.minimum(person_boxes[..., 2:], centers + 0.7 * sizes)
        min_areas = np.minimum((person_boxes[..., 2:] - person_boxes[..., :2]).prod(2), sizes.prod(1))
        is_negative = ((high - low).clip(0).prod(2) <= 0.2 * min_areas).all(0)
        negatives += [(image_index, box) for box in np.hstack([centers - sizes / 2, centers + sizes / 2])[is_negative]]
    return negatives
