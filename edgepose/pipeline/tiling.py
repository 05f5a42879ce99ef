"""Tiled detection of small people in a large frame."""

from __future__ import annotations

import math
import numbers
from typing import Any, Callable

import numpy as np

from edgepose.core.arrays import Array, Ints
from edgepose.core.frames import AnyFrame, DeviceFrame
from edgepose.core.oks import estimate_body_areas
from edgepose.core.poses import MAX_PEOPLE, Poses
from edgepose.decoders.suppression import suppress_greedily
from edgepose.errors import InputError

MAX_TILES = 256
_MIN_TILE_SIZE = 64
_OVERLAP = 0.25
_TILE_EDGE_MARGIN = 0.04  # of the tile size: a person this near an inner edge may be truncated
_MAX_KEYPOINT_DISTANCE = 0.35  # of the square root of the body's area
_MIN_MATCH_RATIO = 0.5  # of the lower-scoring pose's keypoint scores
_MAX_COVERED_RATIO = 0.6  # of a truncated detection's box, by a kept box


class Tiling:
    def __init__(self, tile_size: Any) -> None:
        if not isinstance(tile_size, numbers.Integral) or tile_size < _MIN_TILE_SIZE:
            raise InputError(f"tile must be an integer of at least {_MIN_TILE_SIZE} pixels, got {tile_size!r}")
        self._tile_size: int = int(tile_size)

    def _get_tile_starts(self, length: int) -> list[int]:
        excess = max(length - self._tile_size, 0)
        step_count = math.ceil(excess / (self._tile_size * (1 - _OVERLAP)))
        return [round(excess * step / max(step_count, 1)) for step in range(step_count + 1)]

    def detect_people(self, detect: Callable[[AnyFrame], Poses], frame: Array | DeviceFrame) -> Poses:
        """Run `detect` on the whole `frame` for large people and on each tile for small ones, and merge the results."""
        tile_size = self._tile_size
        corners = [
            (left, top)
            for top in self._get_tile_starts(frame.shape[0])
            for left in self._get_tile_starts(frame.shape[1])
        ]
        if len(corners) > MAX_TILES:
            raise InputError(
                f"tile {tile_size} gives {len(corners)} tiles, above the limit of {MAX_TILES}; increase it"
            )
        full_frame_poses = detect(frame)
        if len(corners) == 1:
            return full_frame_poses
        parts = [full_frame_poses]
        is_truncated = [np.zeros(len(full_frame_poses), bool)]
        for left, top in corners:
            poses = detect(frame[top : top + tile_size, left : left + tile_size])
            corner = np.array([left, top])
            near_start = (poses.boxes[:, :2] < _TILE_EDGE_MARGIN * tile_size) & (corner > 0)
            near_end = (poses.boxes[:, 2:] > (1 - _TILE_EDGE_MARGIN) * tile_size) & (
                corner + tile_size < frame.shape[1::-1]
            )
            is_truncated.append((near_start | near_end).any(1))
            parts.append(poses.shifted(left, top))
        return merge_tile_detections(Poses.concatenate(parts), np.concatenate(is_truncated))


def merge_tile_detections(poses: Poses, is_truncated: Array) -> Poses:
    """Merge `poses` into one per person.

    The best detection that `is_truncated` (N,) does not flag is kept, and its duplicates supply its missing keypoints.
    """
    merged = Poses(
        poses.keypoints.copy(), poses.keypoint_scores.copy(), poses.scores, poses.boxes.copy(),
        None, poses.skeleton, poses.classes,
    )  # fmt: skip
    max_distances = _MAX_KEYPOINT_DISTANCE * np.sqrt(estimate_body_areas(poses))
    flip_indices = np.array(poses.skeleton.mirrored())
    ranking = np.lexsort((-poses.scores, is_truncated))
    # This runs uncompiled, so that tiles do not make a model that needs no Numba load it.
    kept = ranking[: suppress_greedily(ranking, _merge_duplicate, (merged, is_truncated, max_distances, flip_indices))]
    return merged[kept[np.argsort(-poses.scores[kept], kind="stable")[:MAX_PEOPLE]]]


def _merge_duplicate(
    candidate: int, kept: Ints, poses: Poses, is_truncated: Array, max_distances: Array, flip_indices: Ints
) -> bool:
    """Return whether the row `candidate` of `poses` duplicates a row in `kept`, and complete its match in place."""
    match_ratios = _compute_match_ratios(candidate, kept, poses, max_distances, flip_indices)
    if match_ratios.max() > _MIN_MATCH_RATIO:
        _copy_missing_keypoints(poses, candidate, kept[match_ratios.argmax()])
        return True
    if not is_truncated[candidate]:
        return False
    box = poses.boxes[candidate]
    overlaps = np.minimum(poses.boxes[kept, 2:], box[2:]) - np.maximum(poses.boxes[kept, :2], box[:2])
    return bool(overlaps.clip(min=0).prod(1).max() > _MAX_COVERED_RATIO * np.prod(box[2:] - box[:2]))


def _compute_match_ratios(candidate: int, kept: Ints, poses: Poses, max_distances: Array, flip_indices: Ints) -> Array:
    """Return the score-weighted fraction of `candidate`'s keypoints near the same or flipped one of each of `kept`."""
    kept_keypoints = poses.keypoints[kept]
    distances = np.minimum(
        np.linalg.norm(kept_keypoints - poses.keypoints[candidate], axis=2),
        np.linalg.norm(kept_keypoints[:, flip_indices] - poses.keypoints[candidate], axis=2),
    )
    is_close = distances < np.maximum(max_distances[kept], max_distances[candidate])[:, None]
    # Two parts of a person on a tile boundary have in common only the keypoints in the overlap.
    scores = poses.keypoint_scores[candidate]
    common_scores = np.minimum(poses.keypoint_scores[kept], scores)
    return np.asarray((is_close * common_scores).sum(1) / np.maximum(common_scores.sum(1), 0.25 * scores.sum() + 1e-9))


def _copy_missing_keypoints(poses: Poses, source: int, target: int) -> None:
    """Copy the keypoints that the row `target` of `poses` lacks from the row `source`, and extend its box to them."""
    scores = poses.keypoint_scores
    is_missing = (scores[target] == 0) & (scores[source] > 0)
    keypoints = poses.keypoints[source, is_missing]
    poses.keypoints[target, is_missing] = keypoints
    scores[target, is_missing] = scores[source, is_missing]
    points = np.vstack([poses.boxes[target].reshape(2, 2), keypoints.clip(*poses.boxes[source].reshape(2, 2))])
    poses.boxes[target] = np.concatenate([points.min(0), points.max(0)])
