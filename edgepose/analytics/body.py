"""One person's visible keypoints by name, and the body measurements that detectors use.

A point is the complex number x + yj, in pixels with y down. For so few points that is much faster than NumPy.
"""

from __future__ import annotations

import functools
import math
from typing import Iterator, NamedTuple

from edgepose.core.keypoint_names import respell_names
from edgepose.core.poses import Poses
from edgepose.core.skeletons import COCO17
from edgepose.errors import InputError

SIDES = ("left", "right")
# An adult's torso length, from mid-shoulder to mid-hip, as a multiple of other segments.
_TORSO_RATIOS = (
    ("left_shoulder", "right_shoulder", 1.3),
    ("left_shoulder", "left_elbow", 1.6),
    ("right_shoulder", "right_elbow", 1.6),
)


class Body(NamedTuple):
    """A track's `id`, and its visible `points` by keypoint name."""

    id: int
    points: dict[str, complex]

    def get_midpoint(self, part: str) -> complex | None:
        """Return the mean of the visible left and right keypoints of `part`, or None if neither is visible."""
        left = self.points.get(f"left_{part}")
        right = self.points.get(f"right_{part}")
        if left is None or right is None:
            return right if left is None else left
        return (left + right) / 2

    def get_torso(self) -> complex | None:
        """Return the vector from the hips to the shoulders, or None if either is unseen."""
        shoulder = self.get_midpoint("shoulder")
        hip = self.get_midpoint("hip")
        return None if shoulder is None or hip is None else shoulder - hip

    def estimate_torso_length(self) -> float:
        """Return the torso length in pixels, or 0. Foreshortening only shortens, so the largest estimate is used."""
        lengths = [
            ratio * abs(self.points[first] - self.points[last])
            for first, last, ratio in _TORSO_RATIOS
            if first in self.points and last in self.points
        ]
        return max([abs(self.get_torso() or 0), *lengths])


def compute_tilt(vector: complex) -> float:
    """Return the angle between `vector` and the image's up direction, from 0 to 180 degrees."""
    return math.degrees(math.atan2(abs(vector.real), -vector.imag))


def list_paired_names(*parts: str) -> list[str]:
    return [f"{side}_{part}" for part in parts for side in SIDES]


@functools.lru_cache(maxsize=16)
def find_keypoint_indices(names: tuple[str, ...]) -> dict[str, int]:
    """Map each of `names` to its index, in both its own spelling and COCO's."""
    return {
        name: index for spelling in (respell_names(names, COCO17.joints), names) for index, name in enumerate(spelling)
    }


def get_track_ids(poses: Poses) -> list[int]:
    """Return the ids of `poses`, or raise `InputError` if they are untracked."""
    if poses.ids is None and len(poses):
        raise InputError("poses have no track ids; use stream(track=True) or Tracker.update")
    return [] if poses.ids is None else poses.ids.tolist()


def read_bodies(poses: Poses, min_score: float) -> Iterator[Body]:
    """Yield the confirmed tracks of `poses`, with the keypoints that were found and score `min_score` or more."""
    indices = find_keypoint_indices(poses.skeleton.joints)
    for track_id, points, scores in zip(get_track_ids(poses), poses.keypoints.tolist(), poses.keypoint_scores.tolist()):
        if track_id >= 0:
            yield Body(
                track_id,
                {name: complex(*points[index]) for name, index in indices.items() if 0 < scores[index] >= min_score},
            )
