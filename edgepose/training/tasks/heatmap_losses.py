"""The losses of DS-Hourglass and HRNet, summed over a network's stages.

A balanced loss is normalized by the people in the batch. The papers' losses are averaged over all cells.
"""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_FOREGROUND_THRESHOLD = 0.05  # below this a cell is background
_BACKGROUND_WEIGHT = 0.2
_REGRESSION_THRESHOLD = 0.2  # offsets are supervised only where a peak could be decoded
_OFFSET_WEIGHT = 0.6
_SIZE_FLOOR = 30.0  # input pixels; keeps tiny people from dominating


def compute_heatmap_loss(stages: Sequence[Tensor], heatmaps: Tensor, valid_mask: Tensor, is_balanced: bool) -> Tensor:
    """Return the squared error of the NCHW `stages`. `valid_mask` is 0 where the target `heatmaps` are unknown."""
    if not is_balanced:
        return torch.stack([((stage - heatmaps).square() * valid_mask).mean() for stage in stages]).sum()
    weights = torch.where(heatmaps > _FOREGROUND_THRESHOLD, 1.0, _BACKGROUND_WEIGHT * valid_mask)
    weights = weights / heatmaps.square().sum().clamp(min=len(heatmaps))
    # Matching the network's memory layout once saves a transposing pass in every stage.
    heatmaps = heatmaps.contiguous(memory_format=torch.channels_last)
    weights = weights.contiguous(memory_format=torch.channels_last)
    return torch.stack([((stage - heatmaps).square() * weights).sum() for stage in stages]).sum()


def compute_offset_loss(
    stages: Sequence[Tensor], heatmaps: Tensor, offsets: Tensor, sizes: Tensor, offset_scale: float, is_balanced: bool
) -> Tensor:
    """Return the error of the NCHW `stages` from `offsets`, where the person `sizes` are above 0.

    It is an L1 loss weighted by `heatmaps` if `is_balanced`, and a smooth L1 loss otherwise.
    """
    if not is_balanced:
        offset_mask = (sizes > 0).repeat_interleave(2, dim=1)
        return torch.stack([functional.smooth_l1_loss(stage.float() * offset_mask, offsets) for stage in stages]).sum()
    crop, keypoint, row, column = ((heatmaps[:, :-1] > _REGRESSION_THRESHOLD) & (sizes > 0)).nonzero(as_tuple=True)
    heatmap_values = heatmaps[crop, keypoint, row, column]
    cell_weights = (
        heatmap_values
        / heatmap_values.sum().clamp(min=1)
        * offset_scale
        / (sizes[crop, keypoint, row, column] + _SIZE_FLOOR)
    )
    xy_indices = (crop[:, None], torch.stack([2 * keypoint, 2 * keypoint + 1], 1), row[:, None], column[:, None])
    errors = [(stage[xy_indices] - offsets[xy_indices]).abs().sum(1) for stage in stages]
    return _OFFSET_WEIGHT * (torch.stack(errors) * cell_weights).sum()
