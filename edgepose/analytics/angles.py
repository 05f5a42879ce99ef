"""Joint angles from 2D or 3D keypoints."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from edgepose.core.arrays import Array
from edgepose.core.poses import Person, Poses, UnknownJointError
from edgepose.errors import InputError

_KEYPOINT_TRIPLETS = ("shoulder elbow wrist", "hip shoulder elbow", "shoulder hip knee", "hip knee ankle")
DEFAULT_TRIPLETS = {
    f"{side}_{middle}": (f"{side}_{first}", f"{side}_{middle}", f"{side}_{last}")
    for side in ("left", "right")
    for first, middle, last in map(str.split, _KEYPOINT_TRIPLETS)
}


def joint_angles(
    poses: Poses | Person,
    hinges: Mapping[str, tuple[str, str, str]] | None = None,
    *,
    points: Array | None = None,
    min_score: float = 0.1,
    signed: bool = False,
) -> dict[str, Any]:
    """Return each joint angle in degrees, from 0 to 180 (straight): (N,) for `Poses`, and a scalar for a `Person`.

    Args:
        poses: Several people, or one.
        hinges: Names three joints for each angle, with its vertex in the middle. The default is the elbows, shoulders,
            hips and knees that the skeleton has.
        points: (N, K, 3) joints from `joints_3d`, or (K, 3) for a `Person`. Without them the angles are measured
            in the image plane.
        min_score: An angle is NaN if one of its joints scores less, was not found, or has no depth.
        signed: Give the rotation from the first joint to the last about the vertex, from -180 to 180, positive if it
            is clockwise in the image. The sign tells which way a joint bends.

    Raises:
        InputError: A hinge does not name three of the skeleton's joints, `points` has another shape, or both
            `points` and `signed` are given.

    Examples:
        >>> import numpy as np
        >>> from edgepose import Poses, joint_angles
        >>> keypoints = np.zeros((1, 17, 2))
        >>> keypoints[0, [5, 7, 9]] = (0, 0), (0, 30), (25, 30)  # the left shoulder, elbow and wrist
        >>> poses = Poses(keypoints, np.ones((1, 17)), [1.0], np.zeros((1, 4)))
        >>> round(float(joint_angles(poses[0])["left_elbow"]))
        90
    """
    if signed and points is not None:
        raise InputError("signed=True applies only to angles in the image plane; omit points")
    names = poses.skeleton.joints
    scores = poses.keypoint_scores
    if hinges is None:
        hinges = {name: triplet for name, triplet in DEFAULT_TRIPLETS.items() if set(triplet) <= set(names)}
    positions = np.asarray(poses.keypoints if points is None else points, np.float64)
    if positions.shape[:-1] != scores.shape:
        raise InputError(f"points has shape {positions.shape}; expected {(*scores.shape, 3)}, one row per keypoint")
    positions = np.where(((scores > 0) & (scores >= min_score))[..., None], positions, np.nan)
    angles = {}
    for name, triplet in hinges.items():
        if len(triplet) != 3 or not set(triplet) <= set(names):
            raise UnknownJointError(f"hinges[{name!r}] is {triplet}; expected three of {', '.join(names)}")
        first, vertex, last = (positions[..., names.index(keypoint), :] for keypoint in triplet)
        first_edge = first - vertex
        last_edge = last - vertex
        with np.errstate(invalid="ignore"):  # a zero-length edge has no direction
            cosine = (first_edge * last_edge).sum(-1) / (
                np.linalg.norm(first_edge, axis=-1) * np.linalg.norm(last_edge, axis=-1)
            )
        angles[name] = np.degrees(np.arccos(np.clip(cosine, -1, 1)))
        if signed:
            cross_product = first_edge[..., 0] * last_edge[..., 1] - first_edge[..., 1] * last_edge[..., 0]
            angles[name] *= np.where(cross_product < 0, -1, 1)
    return angles
