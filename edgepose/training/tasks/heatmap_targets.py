"""Encoding keypoints as the target maps of DS-Hourglass and HRNet. `edgepose.decoders` is the inverse."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from edgepose.core.arrays import Size
from edgepose.core.spec import ModelSpec
from edgepose.training.presets import Preset

_GAUSSIAN_CUTOFF = 0.01  # Gaussians are truncated below this value
_FACE_SIGMA = 0.05  # keypoints with a smaller OKS sigma get a narrower Gaussian
# The columns of the node table. A node is a keypoint or a centroid inside its tile.
_CROP, _CHANNEL, _X, _Y, _SIGMA, _PARENT_X, _PARENT_Y, _SIZE = range(8)


def encode_targets(
    points: Tensor, is_present: Tensor, person_sizes: Tensor, size: Size, spec: ModelSpec, preset: Preset
) -> tuple[Tensor, ...]:
    """Return the target maps of N crops of `size`, with P people each.

    `points` is (N, P, K, 2) and `person_sizes` (N, P), in input pixels. `is_present` is (N, P, K).
    A top-down `spec` has only (N, K, H, W) heatmaps. A multi-person one has (N, K + 1, H, W) heatmaps, (N, 2K, H, W)
    offsets in units of its offset scale, and (N, K, H, W) person sizes, which are 0 where a cell has no offset.
    """
    rows, columns = (dimension // spec.stride for dimension in size)
    device = points.device
    keypoint_count = len(spec.skeleton)
    shape = (len(points), keypoint_count + spec.multi_person, rows, columns)
    nodes = _build_node_table(points, is_present, person_sizes, spec, preset)

    # Evaluate every node on a square window of cells, and keep the cells above the cutoff.
    max_sigma = float(nodes[:, _SIGMA].max()) if len(nodes) else 0.0
    radius = math.ceil(max_sigma * math.sqrt(-2 * math.log(_GAUSSIAN_CUTOFF)) / spec.stride)
    cell_offsets = torch.arange(-radius, radius + 1, device=device)
    nearest = ((nodes[:, [_X, _Y]] - spec.cell_origin) / spec.stride).round().long()
    cell_x = nearest[:, 0, None, None] + cell_offsets
    cell_y = nearest[:, 1, None, None] + cell_offsets[:, None]
    x = cell_x * spec.stride + spec.cell_origin
    y = cell_y * spec.stride + spec.cell_origin
    distances = (x - nodes[:, _X, None, None]) ** 2 + (y - nodes[:, _Y, None, None]) ** 2
    gaussians = torch.exp(-distances / (2 * nodes[:, _SIGMA, None, None] ** 2))
    inside = (gaussians > _GAUSSIAN_CUTOFF) & (cell_x >= 0) & (cell_x < columns) & (cell_y >= 0) & (cell_y < rows)
    node, dy, dx = inside.nonzero(as_tuple=True)
    owners = nodes[node]
    planes = (owners[:, _CROP] * shape[1] + owners[:, _CHANNEL]).long()
    cells = (planes * rows + cell_y[node, dy, 0]) * columns + cell_x[node, 0, dx]

    is_averaged = preset.overlap == "average"
    flat = torch.zeros(math.prod(shape), device=device)
    heatmaps = flat.scatter_reduce(0, cells, gaussians[node, dy, dx], "sum" if is_averaged else "amax").clamp_(max=1)
    if not spec.multi_person:
        return (heatmaps.view(shape),)

    values = torch.stack(
        [
            (owners[:, _PARENT_X] - x[node, 0, dx]) / spec.offset_scale,
            (owners[:, _PARENT_Y] - y[node, dy, 0]) / spec.offset_scale,
            owners[:, _SIZE],
        ]
    )
    if not is_averaged:
        distance = distances[node, dy, dx]
        is_closest = distance == flat.scatter_reduce(0, cells, distance, "amin", include_self=False)[cells]
        cells = cells[is_closest]
        values = values[:, is_closest]
    overlap_counts = flat.index_add(0, cells, torch.ones_like(values[0]))[cells]
    fields = (
        flat.new_zeros(3, len(flat))
        .index_add_(1, cells, values / overlap_counts)
        .view(3, *shape)[:, :, :keypoint_count]
    )
    offsets = fields[:2].permute(1, 2, 0, 3, 4).reshape(len(points), 2 * keypoint_count, rows, columns)
    return heatmaps.view(shape), offsets, fields[2]


def _build_node_table(
    points: Tensor, is_present: Tensor, person_sizes: Tensor, spec: ModelSpec, preset: Preset
) -> Tensor:
    """Return an (M, 8) table with one row per keypoint and centroid that is present."""
    crop_count, _, keypoint_count = is_present.shape
    device = points.device
    present_counts = is_present.sum(2, keepdim=True)
    centroids = (points * is_present[..., None]).sum(2, keepdim=True) / present_counts.clamp(min=1)[..., None]
    points = torch.cat([points, centroids], 2)
    is_present = torch.cat([is_present, (present_counts > 0) & spec.multi_person], 2)

    # A keypoint with an absent parent uses its nearest ancestor that is present.
    parent_indices = torch.tensor([*spec.offset_parents, keypoint_count], device=device)
    parents = parent_indices.expand_as(is_present)
    for _ in range(max(spec.skeleton.levels())):
        parents = torch.where(is_present.gather(2, parents), parents, parent_indices[parents])

    sizes = person_sizes[..., None]
    table = points.new_empty(*is_present.shape, 8)
    table[..., _CROP] = torch.arange(crop_count, device=device).view(-1, 1, 1)
    table[..., _CHANNEL] = torch.arange(keypoint_count + 1, device=device)
    table[..., _SIZE] = sizes
    table[..., [_X, _Y]] = points
    table[..., [_PARENT_X, _PARENT_Y]] = points.gather(2, parents[..., None].expand_as(points))
    sigma_factors = points.new_tensor([*(0.75 if sigma < _FACE_SIGMA else 1.0 for sigma in spec.skeleton.sigmas), 1.4])
    table[..., _SIGMA] = preset.sigma or ((2.6 + 0.026 * sizes).clamp(max=9.0) * sigma_factors).clamp(min=3.0)
    return table[is_present]


def compute_valid_mask(ignored_boxes: Tensor, size: Size, stride: int) -> Tensor:
    """Return an (N, 1, H, W) mask for crops of `size` that is 0 in the (N, P, 4) `ignored_boxes`, in input pixels."""
    # Pixel centres are whole numbers, so `ceil` gives the first pixel inside a box, and the first after it.
    left, top, right, bottom = (ignored_boxes.ceil() / stride).round()[..., None].unbind(2)
    row, column = (torch.arange(dimension // stride, device=ignored_boxes.device) for dimension in size)
    in_rows = ((row >= top) & (row < bottom)).float()
    in_columns = ((column >= left) & (column < right)).float()
    return (in_rows.mT @ in_columns == 0).float()[:, None]
