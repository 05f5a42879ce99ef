"""The graph forms of the top-down families' decoders. Modules that import Numba load on first use."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from edgepose.core.spec import ModelSpec
from edgepose.decoders.pose_network import MAPS_PER_KEYPOINT
from edgepose.decoders.simcc import SimCC
from edgepose.graph.end_to_end.tensor import Tensor, concatenate


class CropPoses(NamedTuple):
    keypoints: Tensor  # (N, K, 2), in crop pixels
    keypoint_scores: Tensor  # (N, K)
    scores: Tensor  # (N, 1)


def decode_crop_poses(outputs: Sequence[Tensor], spec: ModelSpec) -> CropPoses:
    """Decode the `outputs` of the top-down network that `spec` describes."""
    if spec.decoder == "refiner":
        return _decode_pose_network(outputs[0], spec)
    points, scores = _decode_simcc(outputs, spec) if spec.decoder == "simcc" else _decode_heatmaps(outputs[0], spec)
    keypoint_count = len(spec.skeleton)
    keypoint_scores = scores.reshape(-1, keypoint_count).clip(0, 1)
    return CropPoses(points.reshape(-1, keypoint_count, 2), keypoint_scores, keypoint_scores.reduce("ReduceMean", 1))


def _decode_heatmaps(heatmaps: Tensor, spec: ModelSpec) -> tuple[Tensor, Tensor]:
    from edgepose.graph.end_to_end.heatmaps import locate_keypoints

    cells, scores = locate_keypoints(heatmaps.reshape(-1, *heatmaps.shape[2:]), spec.refinement)
    input_size = np.array(spec.input_size[::-1])
    map_size = np.array(heatmaps.shape[:1:-1])
    if spec.refinement == "udp":
        return cells * ((input_size - 1) / (map_size - 1)), scores
    return cells * (input_size / map_size) + spec.cell_origin, scores


def _decode_simcc(outputs: Sequence[Tensor], spec: ModelSpec) -> tuple[Tensor, Tensor]:
    coordinates = []
    scores = []
    order_axes: Any = SimCC(spec).order_axes  # it reads only the shapes
    for bins, length in zip(order_axes(outputs), spec.input_size[::-1]):
        bin_count = bins.shape[2]
        maxima, indices = bins.reshape(-1, bin_count).select_top(1)
        coordinates.append(indices.look_up(np.arange(bin_count) * length / bin_count))
        scores.append(maxima)
    return concatenate(coordinates, 1), scores[0].minimum(scores[1])


def _decode_pose_network(maps: Tensor, spec: ModelSpec) -> CropPoses:
    """Apply `decode_keypoints` to (N, 5K + 1, H, W) `maps`."""
    from edgepose.decoders.subpixel import VISIBILITY_EPSILON

    count, _, height, width = maps.shape
    keypoint_count = len(spec.skeleton)
    weights = _compute_peak_weights(maps[:, :keypoint_count].reshape(-1, height, width))
    columns = (weights.sum(1) * np.arange(width)).sum(2)
    rows = (weights.sum(2) * np.arange(height)[:, None]).sum(1)
    cells = concatenate([columns, rows], 2).reshape(count, keypoint_count, 2)

    fields = maps[:, keypoint_count:-1].reshape(count, MAPS_PER_KEYPOINT - 1, keypoint_count, -1)
    means = (fields * weights.reshape(count, 1, keypoint_count, -1)).sum(3).reshape(count, -1, keypoint_count)
    keypoints = (cells + means[:, :2].transpose(0, 2, 1)) * spec.stride + spec.cell_origin
    quality, visibility = (means[:, field : field + 1].reshape(count, -1).apply("Sigmoid") for field in (2, 3))
    keypoint_scores = quality * visibility
    person_probabilities = maps[:, -1:].reshape(count, -1).reduce("ReduceMean", 1).apply("Sigmoid")
    scores = person_probabilities * keypoint_scores.sum(1) / (visibility.sum(1) + VISIBILITY_EPSILON)
    return CropPoses(keypoints, keypoint_scores * visibility.is_at_least(spec.joint_threshold), scores)


def _compute_peak_weights(logits: Tensor) -> Tensor:
    """Return the softmax of the (maps, H, W) `logits` over the 3x3 cells around each maximum, and 0 elsewhere."""
    map_count, height, width = logits.shape
    maxima, indices = logits.reshape(map_count, -1).select_top(1)
    row_mask, column_mask = (
        cells.look_up(np.abs(np.arange(length) - np.arange(length)[:, None]) <= 1)
        for cells, length in zip(divmod(indices, width), (height, width))
    )
    weights = (logits - maxima.reshape(-1, 1, 1)).apply("Exp") * row_mask.reshape(-1, height, 1) * column_mask
    return weights / weights.sum(1).sum(2)
