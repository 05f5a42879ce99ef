"""One person as the messages of REP-155 (ROS4HRI), in the layout of hri_msgs 2."""

from __future__ import annotations

import array
from typing import Any

import cv2
import numpy as np
from geometry_msgs.msg import Quaternion, Transform, TransformStamped, Vector3
from hri_msgs.msg import NormalizedPointOfInterest2D, NormalizedRegionOfInterest2D, Skeleton2D
from sensor_msgs.msg import Image

from edgepose.core.arrays import Array, Pixels, Size
from edgepose.core.keypoint_names import respell_names
from edgepose.core.poses import Person
from edgepose.core.skeletons import COCO17, Skeleton
from edgepose.errors import InputError

_SKELETON_POINT_COUNT = 18
_TORSO = ("left_shoulder", "right_shoulder", "left_hip", "right_hip")
_MIN_AXIS_LENGTH = 1e-6


def index_body_keypoints(skeleton: Skeleton) -> dict[str, int]:
    """Map the COCO names that `skeleton` has, in any spelling, to its indices. It must have shoulders and hips."""
    names = respell_names(skeleton.joints, COCO17.joints)
    if not set(_TORSO) <= set(names):
        raise InputError(f"ros4hri needs a model with shoulders and hips, got skeleton {skeleton.name!r}")
    return {name: index for index, name in enumerate(names) if name in COCO17.joints}


def _normalize_points(points: Array, frame_size: Size) -> Array:
    """Return (N, 2) pixel coordinates, whose centres are whole numbers, as fractions of the frame's size."""
    return np.asarray((points.astype(float) + 0.5) / frame_size[::-1])


def build_region(header: Any, person: Person, frame_size: Size) -> Any:
    xmin, ymin, xmax, ymax = _normalize_points(person.box.reshape(2, 2), frame_size).clip(0, 1).ravel().tolist()
    return NormalizedRegionOfInterest2D(header=header, xmin=xmin, ymin=ymin, xmax=xmax, ymax=ymax, c=person.score)


def build_cropped_image(header: Any, person: Person, frame: Pixels) -> Any:
    """Return the pixels of `person`'s box as a bgr8 `Image`, which has at least one pixel."""
    last_pixel = (frame.shape[1] - 1, frame.shape[0] - 1)
    left, top, right, bottom = person.box.reshape(2, 2).round().clip(0, last_pixel).astype(int).ravel()
    crop = frame[top : bottom + 1, left : right + 1]
    height, width = crop.shape[:2]
    data = array.array("B", crop.tobytes())  # rclpy checks every element of any other type
    return Image(header=header, height=height, width=width, step=3 * width, encoding="bgr8", data=data)


def build_skeleton(header: Any, person: Person, indices: dict[str, int], frame_size: Size) -> Any:
    """Return a `Skeleton2D`. A keypoint that is absent, or that had to be clipped to the frame, has a `c` of 0."""
    rows = np.zeros((_SKELETON_POINT_COUNT, 3))
    points = _normalize_points(person.keypoints, frame_size)
    for name, index in indices.items():
        rows[getattr(Skeleton2D, name.upper())] = (*points[index], person.keypoint_scores[index])
    shoulders = rows[[Skeleton2D.LEFT_SHOULDER, Skeleton2D.RIGHT_SHOULDER]]
    rows[Skeleton2D.NECK] = (*shoulders[:, :2].mean(0), shoulders[:, 2].min())
    clipped_rows = rows.clip(0, 1)
    clipped_rows[(clipped_rows != rows)[:, :2].any(1), 2] = 0
    return Skeleton2D(
        header=header, skeleton=[NormalizedPointOfInterest2D(x=x, y=y, c=c) for x, y, c in clipped_rows.tolist()]
    )


def build_body_transform(header: Any, body_id: str, points: Array, indices: dict[str, int]) -> Any:
    """Return the frame `body_ID` from (K, 3) `points` in metres, or None if the torso has no depth or no area.

    Its origin is between the hips. x points forward, y to the person's left, and z towards the head.
    """
    left_shoulder, right_shoulder, left_hip, right_hip = points[[indices[name] for name in _TORSO]]
    origin = (left_hip + right_hip) / 2
    up = (left_shoulder + right_shoulder) / 2 - origin
    forward = np.cross(left_shoulder - right_shoulder + left_hip - right_hip, up)
    if not np.linalg.norm(forward) > _MIN_AXIS_LENGTH:  # NaN fails too
        return None
    axes = np.column_stack([forward, np.cross(up, forward), up])
    rotation_vector = cv2.Rodrigues(axes / np.linalg.norm(axes, axis=0))[0].ravel()
    angle = np.linalg.norm(rotation_vector)
    vector_part = rotation_vector * np.sinc(angle / (2 * np.pi)) / 2  # sin(angle / 2) along the axis
    transform = Transform(
        translation=Vector3(**dict(zip("xyz", origin.tolist()))),
        rotation=Quaternion(**dict(zip("xyz", vector_part.tolist())), w=float(np.cos(angle / 2))),
    )
    return TransformStamped(header=header, child_frame_id=f"body_{body_id}", transform=transform)
