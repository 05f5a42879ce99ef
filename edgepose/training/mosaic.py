"""Mosaics: square crops that are divided into up to four tiles, each showing a different image."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from edgepose.datasets.labels import ImageAnnotation

TILE_COUNT = 4  # per mosaic, in row-major order; an unused tile has zero area


class PersonTable:
    """Every annotated person of `images`, on `device`. A person who is not scored has no labelled keypoints."""

    def __init__(self, images: Sequence[ImageAnnotation], device: torch.device) -> None:
        people = [person for image in images for person in image.people]
        boxes = np.array([person.box for person in people])
        keypoints = np.array([person.joints * person.scored for person in people])
        self._boxes = torch.tensor(boxes, dtype=torch.float32, device=device)
        self._keypoints = torch.tensor(keypoints, dtype=torch.float32, device=device)
        person_counts = [len(image.people) for image in images]
        self._person_counts = torch.tensor(person_counts, device=device)
        self._max_person_count = max(person_counts)
        self._person_offsets = self._person_counts.cumsum(0) - self._person_counts

    def gather_people(self, image_indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (N, P, K, 3) keypoints and (N, P, 4) boxes in `image_indices`, and an (N, P) validity mask."""
        slots = torch.arange(self._max_person_count, device=image_indices.device)
        is_valid = slots < self._person_counts[image_indices][:, None]
        rows = torch.where(is_valid, self._person_offsets[image_indices][:, None] + slots, 0)
        return self._keypoints[rows], self._boxes[rows], is_valid


def compute_tile_bounds(splits: Tensor, mosaic_size: int) -> tuple[Tensor, Tensor]:
    """Return the (4N, 2) top left and exclusive bottom right corners of the tiles, for the (N, 2) x and y `splits`."""
    tile_indices = torch.arange(TILE_COUNT, device=splits.device)
    is_second_half = torch.stack([tile_indices % 2, tile_indices // 2], 1) > 0
    top_left = torch.where(is_second_half, splits[:, None], 0).flatten(0, 1)
    bottom_right = torch.where(is_second_half, mosaic_size, splits[:, None]).flatten(0, 1)
    return top_left, bottom_right


def create_tile_broadcaster(splits: Tensor, mosaic_size: int) -> Callable[[Tensor], Tensor]:
    """Return a function that broadcasts per-tile values to per-pixel values, for mosaics divided at `splits`.

    A mosaic has only two distinct rows, so whole rows are copied.
    """
    is_right, is_lower = (torch.arange(mosaic_size, device=splits.device) >= splits[..., None]).unbind(1)
    rows = (2 * torch.arange(len(splits), device=splits.device)[:, None] + is_lower).flatten()

    def broadcast(values: Tensor) -> Tensor:
        left_values, right_values = values.reshape(-1, 2, 2, 1).unbind(2)
        return (
            torch.where(is_right[:, None], right_values, left_values)
            .flatten(0, 1)
            .index_select(0, rows)
            .view(-1, mosaic_size, mosaic_size)
        )

    return broadcast
