"""The person detector's mosaic augmentation, targets and losses."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgepose.datasets.labels import Labels
from edgepose.decoders.centroid.person_detector import BOX_DISTANCE_SCALE, MAX_LOG_BOX_DISTANCE, PersonDetectorFamily
from edgepose.training.augmentation import (
    RandomAffine,
    apply_color_jitter,
    create_pixel_grid,
    fill_masked_pixels,
    transform_box_sizes,
    transform_points,
)
from edgepose.training.image_cache import ImageCache
from edgepose.training.mosaic import TILE_COUNT, PersonTable, compute_tile_bounds, create_tile_broadcaster
from edgepose.training.random_sampler import RandomSampler
from edgepose.training.tasks.base import (
    CELL_ORIGIN,
    PAD_VALUE,
    STRIDE,
    Task,
    clip_box_tops,
    compute_outlier_loss,
    create_background_instance,
    crop_upper_body,
)

OFFSET_SCALE = PersonDetectorFamily.defaults["offset_scale"]
_MAX_INSTANCES = 24  # per mosaic; further people are ignored
_SCALE_RANGE = (0.36, 1.4)  # relative to the scale at inference
_QUARTER_TURN_PROBABILITY = 0.11
_INVERSION_PROBABILITY = 0.15
_LEGS_ONLY_PROBABILITY = 0.2
_CLOSE_UP_PROBABILITY = 0.1
_EMPTY_IMAGE_WEIGHT = 1.5  # an image of n people has a total sampling weight of sqrt(n)
_REGRESSION_THRESHOLD = 0.2
_CENTROID_SIGMA = 0.07  # minimum, as a fraction of sqrt(box area)


class DetectorTask(Task):
    loss_names = ("joints", "centroid", "offsets", "box", "outliers")
    random_rows_per_sample = TILE_COUNT

    def __init__(
        self, labels: Labels, mosaic_size: int, long_side: int, memory_budget: int, device: torch.device
    ) -> None:
        self._mosaic_size = mosaic_size
        self._long_side = long_side
        images = labels.images
        keypoint_count = len(labels.skeleton)
        image_indices = []
        boxes = []
        keypoints = []
        weights = []
        for image_index, image in enumerate(images):
            people = image.scored_people
            for person in people or [create_background_instance(image, labels.skeleton)]:
                image_indices.append(image_index)
                boxes.append(person.box)
                keypoints.append(person.joints)
                weights.append(len(people) ** -0.5 if people else _EMPTY_IMAGE_WEIGHT)
        scales = np.array([_SCALE_RANGE[1] * long_side / max(image.size or ()) for image in images])
        cache = ImageCache(images, scales, memory_budget, device)
        super().__init__(labels.skeleton, cache, *map(np.array, (image_indices, boxes, keypoints, weights)))

        self._people = PersonTable(images, device)
        self._parents = torch.tensor([*labels.skeleton.parents, keypoint_count], device=device)
        self._depth = max(labels.skeleton.levels())

    def create_batch(self, random_values: Tensor, strength: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        mosaic_count = len(random_values) // TILE_COUNT
        mosaic_size = self._mosaic_size
        sampler = RandomSampler(random_values[:, 24:])
        mosaic_sampler = RandomSampler(random_values[::TILE_COUNT, :24])
        layout = mosaic_sampler.uniform()
        splits = (mosaic_size * mosaic_sampler.uniform_pair(0.38, 0.62)).round()
        splits = torch.where(torch.stack([layout > 0.28, layout > 0.68], 1), splits, mosaic_size)
        top_left, bottom_right = compute_tile_bounds(splits, mosaic_size)

        image_indices, boxes, keypoints = self._sample_instances(sampler.uniform())
        frame_tops = self._sample_frame_tops(sampler, _LEGS_ONLY_PROBABILITY, boxes, keypoints)
        boxes = clip_box_tops(boxes, frame_tops)
        affine = RandomAffine.sample(
            sampler, 0.08 + 0.17 * strength, _QUARTER_TURN_PROBABILITY, self._can_flip, _INVERSION_PROBABILITY
        )
        scale, centers = self._position_tiles(
            sampler, affine, image_indices, frame_tops, boxes, keypoints, (bottom_right - top_left).clamp(min=1)
        )
        tile_centers = (top_left + bottom_right - 1) / 2

        column, row = create_pixel_grid(mosaic_size, mosaic_size, random_values.device)
        broadcast = create_tile_broadcaster(splits, mosaic_size)
        inverse = affine.get_inverse_matrix(scale)
        column = column - broadcast(tile_centers[:, 0])
        row = row - broadcast(tile_centers[:, 1])
        x, y = (
            broadcast(inverse[:, axis_index, 0]) * column
            + broadcast(inverse[:, axis_index, 1]) * row
            + broadcast(centers[:, axis_index])
            for axis_index in (0, 1)
        )
        image_width, image_height = map(broadcast, self.cache.sizes[image_indices].unbind(1))
        in_image = (x > -1) & (y > broadcast(frame_tops - 1)) & (x < image_width) & (y < image_height)
        canvas = apply_color_jitter(self.cache.sample_pixels(image_indices, x, y, broadcast), mosaic_sampler, strength)
        # Input frames can have borders of any gray level, in addition to the letterbox padding.
        pad_value = torch.where(
            mosaic_sampler.bernoulli(0.6), PAD_VALUE, mosaic_sampler.uniform(-100, 200).clamp(min=0)
        )
        canvas = fill_masked_pixels(canvas, ~in_image, pad_value[:, None, None, None])

        people = self._transform_people(
            image_indices, frame_tops, affine, scale, centers, tile_centers, top_left, bottom_right
        )
        return canvas, self._encode_targets(
            *(values.unflatten(0, (mosaic_count, TILE_COUNT)).flatten(1, 2) for values in people)
        )

    def _position_tiles(
        self,
        sampler: RandomSampler,
        affine: RandomAffine,
        image_indices: Tensor,
        frame_tops: Tensor,
        boxes: Tensor,
        keypoints: Tensor,
        extents: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return each tile's scale factor, and the source image point at the tile's center."""
        origins = torch.stack([torch.zeros_like(frame_tops), frame_tops], 1)
        sizes = self.cache.sizes[image_indices] - origins
        has_person = (keypoints[..., 2] > 0).any(1)
        base_scale = self._long_side / sizes.amax(1)
        close_up = (
            sampler.bernoulli(_CLOSE_UP_PROBABILITY) & has_person & ((boxes[:, 3] - boxes[:, 1]) * base_scale > 140)
        )
        upper_boxes = crop_upper_body(boxes, keypoints, sampler.uniform(0.22, 0.55))
        boxes = torch.where((close_up & (frame_tops == 0))[:, None], upper_boxes, boxes)
        unit_matrices = affine.get_matrix(torch.ones_like(base_scale))
        fit_scale = (extents / transform_box_sizes(unit_matrices, (boxes[:, 2:] - boxes[:, :2]).clamp(min=2))).amin(1)
        scale = base_scale * torch.maximum(
            sampler.log_uniform(*_SCALE_RANGE), sampler.log_uniform(_SCALE_RANGE[0], 0.8)
        )
        limited_scale = torch.minimum(
            scale, torch.maximum(fit_scale * sampler.uniform(0.75, 1.4), base_scale * _SCALE_RANGE[0])
        )
        scale = torch.where(sampler.bernoulli(0.75) & has_person, limited_scale, scale)
        scale = torch.where(close_up, torch.minimum(fit_scale * sampler.uniform(0.85, 1.4), 4 * base_scale), scale)

        spans = transform_box_sizes(affine.get_inverse_matrix(scale), extents)
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2 + spans * sampler.uniform_pair(-0.25, 0.25) * ~close_up[:, None]
        # Padding gives little training signal, so a tile extends only slightly beyond its image.
        margins = torch.minimum(spans * sampler.uniform_pair(0.33, 0.5), sizes / 2)
        return scale, torch.minimum(torch.maximum(centers, origins + margins), origins + sizes - margins)

    def _transform_people(
        self,
        image_indices: Tensor,
        frame_tops: Tensor,
        affine: RandomAffine,
        scale: Tensor,
        centers: Tensor,
        tile_centers: Tensor,
        top_left: Tensor,
        bottom_right: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the keypoints, their visibility and the clipped box of each person in each tile's image."""
        keypoints, boxes, is_valid = self._people.gather_people(image_indices)
        boxes = clip_box_tops(boxes, frame_tops[:, None])
        is_valid = is_valid & (boxes[..., 3] > boxes[..., 1])
        matrices = affine.get_matrix(scale)
        keypoints = torch.where(affine.is_flipped[:, None, None, None], keypoints[:, :, self._flip_indices], keypoints)
        points = transform_points(matrices, keypoints[..., :2] - centers[:, None, None]) + tile_centers[:, None, None]
        within = ((points >= top_left[:, None, None] - 0.5) & (points < bottom_right[:, None, None] - 0.5)).all(-1)
        within = within & (keypoints[..., 1] >= frame_tops[:, None, None])

        box_centers = (
            transform_points(matrices, (boxes[..., :2] + boxes[..., 2:]) / 2 - centers[:, None]) + tile_centers[:, None]
        )
        half_sizes = transform_box_sizes(matrices, boxes[..., 2:] - boxes[..., :2]) / 2 * is_valid[..., None]
        corners = [box_centers - half_sizes, box_centers + half_sizes]
        clipped = torch.cat(
            [torch.minimum(torch.maximum(corner, top_left[:, None]), bottom_right[:, None]) for corner in corners], -1
        )
        return points, (keypoints[..., 2] > 0) & within & is_valid[..., None], clipped

    def _encode_targets(self, points: Tensor, visible: Tensor, boxes: Tensor) -> tuple[Tensor, ...]:
        """Return the target maps in NHWC order. Each cell is assigned to the nearest keypoint."""
        map_size = self._mosaic_size // STRIDE
        column, row = (STRIDE * values + CELL_ORIGIN for values in create_pixel_grid(map_size, map_size, points.device))
        is_target = visible.any(-1)
        is_target = is_target & (is_target.cumsum(1) <= _MAX_INSTANCES)
        left, top, right, bottom = boxes[..., None, None].unbind(2)
        in_columns = (
            (column > left - STRIDE / 2) & (column < right + STRIDE / 2) & (right > left) & ~is_target[..., None, None]
        )
        ignored = (in_columns & (row > top - STRIDE / 2) & (row < bottom + STRIDE / 2) & (bottom > top)).any(1)

        sample_indices = torch.arange(len(points), device=points.device)[:, None]
        selected = is_target.float().topk(min(_MAX_INSTANCES, is_target.shape[1]), 1).indices
        points = points[sample_indices, selected]
        visible = visible[sample_indices, selected]
        boxes = boxes[sample_indices, selected]
        centroids = (points * visible[..., None]).sum(2, keepdim=True) / visible.sum(2).clamp(min=1)[..., None, None]
        points = torch.cat([points, centroids], 2)
        visible = torch.cat([visible, visible.any(2, keepdim=True)], 2)
        parents = self._parents.expand_as(visible)
        for _ in range(self._depth - 1):  # a keypoint with an invisible parent uses its nearest visible ancestor
            parents = torch.where(visible.gather(2, parents), parents, self._parents[parents])
        parent_points = points.gather(2, parents[..., None].expand_as(points))

        node_indices = torch.arange(points.shape[2], device=points.device)
        is_centroid = node_indices == len(node_indices) - 1
        sizes = (boxes[..., 2:] - boxes[..., :2]).prod(-1).sqrt()
        sigmas = (3.6 + 0.018 * sizes).clamp(4.5, 9.0)
        # A large person's centroid is uncertain by several cells, so a narrow Gaussian would train a low score.
        centroid_sigmas = torch.maximum(1.25 * sigmas, _CENTROID_SIGMA * sizes)
        sigmas = torch.where(is_centroid, centroid_sigmas[..., None], sigmas[..., None])
        gaussians = [
            (-((axis.reshape(-1, 1) - points[:, :, None, :, axis_index]) / sigmas[:, :, None]).square() / 2).exp()
            for axis_index, axis in enumerate((column, row))
        ]
        # The centroid peak is the person score, so it must not depend on the position within the cell.
        gaussians = [
            torch.where(is_centroid, values / values.amax(2, keepdim=True).clamp(min=0.1), values)
            for values in gaussians
        ]
        heatmaps, owners = ((gaussians[0] * visible[:, :, None])[:, :, None] * gaussians[1][:, :, :, None]).max(1)
        heatmaps = heatmaps.clamp(max=1)  # a GPU's fast division can make x / x slightly exceed 1

        sample_indices = sample_indices[..., None, None]
        cell_weights = (
            heatmaps * (heatmaps > _REGRESSION_THRESHOLD) / sigmas[sample_indices, owners, node_indices].square()
        )
        cells = torch.stack(torch.broadcast_tensors(column, row), -1)
        offsets = (parent_points[sample_indices, owners, node_indices] - cells[:, :, None])[..., :-1, :] / OFFSET_SCALE
        offset_weights = (cell_weights * OFFSET_SCALE / (sizes[sample_indices, owners] + 30))[..., :-1]
        box = boxes[sample_indices[..., 0], owners[..., -1]]
        box_distances = torch.cat([cells - box[..., :2], box[..., 2:] - cells], -1).clamp(min=1)
        return heatmaps, ignored, offsets, offset_weights, box_distances, cell_weights[..., -1]

    def get_heatmaps(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return targets[0].permute(0, 3, 1, 2), outputs[0].float().sigmoid()

    def compute_losses(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        logits, predicted_offsets, log_distances = (output.permute(0, 2, 3, 1).float() for output in outputs[:3])
        heatmaps, ignored, offsets, offset_weights, box_distances, distance_weights = targets
        entropy = -torch.xlogy(heatmaps, heatmaps) - torch.xlogy(1 - heatmaps, 1 - heatmaps)
        divergence = functional.binary_cross_entropy_with_logits(logits, heatmaps, reduction="none") - entropy
        focal_weights = (logits.detach().sigmoid() - heatmaps).abs() * ((heatmaps > 0.02) | ~ignored[..., None])
        errors = (divergence * focal_weights).sum((0, 1, 2))
        masses = heatmaps.sum((0, 1, 2))

        offset_errors = (predicted_offsets.unflatten(-1, (-1, 2)) - offsets).abs().sum(-1) * offset_weights
        predicted_distances = BOX_DISTANCE_SCALE * log_distances.clamp(-6, MAX_LOG_BOX_DISTANCE).exp()
        intersection = _compute_area(torch.minimum(predicted_distances, box_distances))
        iou = intersection / (_compute_area(predicted_distances) + _compute_area(box_distances) - intersection)
        return torch.stack([
            errors[:-1].sum() / masses[:-1].sum().clamp(min=1),
            errors[-1] / masses[-1].clamp(min=1),
            30 * offset_errors.sum() / (offset_weights > 0).sum().clamp(min=1),
            1.3 * (-iou.log() * distance_weights).sum() / distance_weights.sum().clamp(min=1e-3),
            compute_outlier_loss(outputs[3:]),
        ])  # fmt: skip


def _compute_area(box_distances: Tensor) -> Tensor:
    return (box_distances[..., 0] + box_distances[..., 2]) * (box_distances[..., 1] + box_distances[..., 3])
