"""The Leeds Sports Pose set, and its extension."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

import numpy as np

from edgepose.core.skeletons import LSP14
from edgepose.datasets.labels import ImageAnnotation, Labels, PersonAnnotation
from edgepose.errors import InputError


def read_lsp(variables: Mapping[str, Any], source: Path, image_directory: Path, split: str | None) -> Labels:
    raw_keypoints = np.atleast_3d(np.asarray(variables["joints"], np.float64))
    is_extended = raw_keypoints.shape[:2] == (len(LSP14), 3)
    if not is_extended and raw_keypoints.shape[:2] != (3, len(LSP14)):
        raise InputError(f"{source} has keypoints of shape {raw_keypoints.shape}; LSP has 3 x {len(LSP14)} x images")
    people = raw_keypoints.transpose(2, 0, 1) if is_extended else raw_keypoints.T
    # The original's flag means occluded, and the extension's means labelled.
    visibility = 2 * people[..., 2] if is_extended else 2 - people[..., 2]
    keypoints = np.dstack([people[..., :2] - 1, visibility])  # MATLAB coordinates are 1-based
    indices = range(len(keypoints))
    if split is not None and not is_extended:
        indices = indices[: len(keypoints) // 2] if split == "train" else indices[len(keypoints) // 2 :]
    images = [
        ImageAnnotation(
            index + 1,
            image_directory / f"im{index + 1:0{4 + is_extended}d}.jpg",
            [PersonAnnotation.create(keypoints[index])],
        )
        for index in indices
    ]
    return Labels(source, LSP14, images, is_exhaustively_annotated=False)
