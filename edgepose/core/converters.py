"""Conversion of `Poses` from JSON and to third-party types. `Poses` exposes these functions as methods."""

from __future__ import annotations

import functools
import json
import math
from dataclasses import replace
from typing import Any, Mapping, Sequence

import numpy as np

from edgepose._system.dependencies import wrap_import_errors
from edgepose.core.keypoint_names import match_names
from edgepose.core.poses import Poses
from edgepose.core.skeletons import COCO17, Skeleton, find_built_in_skeleton
from edgepose.errors import InputError, get_first_line

_FIELDS = ("keypoints", "keypoint_scores", "score", "box")


def from_json(record: str | bytes | Mapping[str, Any], skeleton: Skeleton | None) -> Poses:
    try:
        fields = json.loads(record) if isinstance(record, (str, bytes)) else record
        people = fields["people"]
        if not isinstance(people, (list, tuple)):
            raise TypeError("people is not a list")
        names = fields.get("keypoint_names")
        if names is not None and not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise TypeError("keypoint_names is not a list of strings")
        time = None if fields.get("time") is None else float(fields["time"])
        keypoints, keypoint_scores, scores, boxes = arrays = [
            np.array([person[field] for person in people], np.float32) for field in _FIELDS
        ]
        if not all(np.isfinite(array).all() for array in arrays) or not math.isfinite(time or 0):
            raise ValueError("a number is null, NaN or infinite")
        ids = classes = None
        if any("id" in person for person in people):
            ids = np.array([person.get("id", -1) for person in people], np.int64)
        if any("class" in person for person in people):
            classes = np.array([person["class"] for person in people], np.int64)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else get_first_line(error)
        raise InputError(f"this is not one frame's poses ({reason}); give a line of `edgepose run --json`") from error

    record_skeleton = (skeleton or COCO17) if names is None else _build_skeleton(tuple(names))
    if people:
        poses = Poses(keypoints, keypoint_scores, scores, boxes, ids, record_skeleton, classes, time)
    else:
        poses = replace(Poses.empty(record_skeleton), time=time)
    return poses if skeleton is None or skeleton == record_skeleton else _reorder_keypoints(poses, skeleton)


@functools.lru_cache(maxsize=16)
def _build_skeleton(names: tuple[str, ...]) -> Skeleton:
    return find_built_in_skeleton(names) or Skeleton.from_dict({"joints": names})


def _reorder_keypoints(poses: Poses, skeleton: Skeleton) -> Poses:
    order = match_names(poses.skeleton.joints, skeleton.joints)
    if order is None:
        raise InputError(
            f"the record's keypoint_names ({', '.join(poses.skeleton.joints)}) are not those of skeleton "
            f"{skeleton.name}; omit the skeleton argument"
        )
    keypoint_scores = poses.keypoint_scores[:, order]
    return replace(poses, keypoints=poses.keypoints[:, order], keypoint_scores=keypoint_scores, skeleton=skeleton)


def _get_category_id(category_id: int | Sequence[int], class_id: int) -> int:
    if isinstance(category_id, (int, np.integer)):
        return int(category_id) + class_id
    if not 0 <= class_id < len(category_id):
        raise InputError(f"category_id has {len(category_id)} ids, and none for class {class_id}; give one per class")
    return int(category_id[class_id])


def to_coco(poses: Poses, image_id: int | str, category_id: int | Sequence[int]) -> list[dict[str, Any]]:
    # Omit bbox: with one, pycocotools treats the entries as box results and takes the area from it.
    return [
        {
            "image_id": image_id.item() if isinstance(image_id, np.generic) else image_id,
            "category_id": _get_category_id(category_id, person.get("class", 0)),
            "keypoints": np.column_stack([person["keypoints"], person["keypoint_scores"]]).ravel().tolist(),
            "score": person["score"],
            **({"track_id": person["id"]} if person.get("id", -1) >= 0 else {}),
        }
        for person in poses.to_dict()["people"]
    ]


def to_supervision(poses: Poses, min_score: float) -> Any:
    with wrap_import_errors():
        from supervision import KeyPoints

    if not len(poses):
        return KeyPoints.empty()
    is_visible = (poses.keypoint_scores > 0) & (poses.keypoint_scores >= min_score)
    class_ids = np.zeros(len(poses), int) if poses.classes is None else poses.classes.copy()
    # Its annotators skip a keypoint at (0, 0). Scores are positional, as the parameter's name depends on the version.
    points = KeyPoints(poses.keypoints * is_visible[..., None], class_ids, poses.keypoint_scores.copy())
    if hasattr(points, "detection_confidence"):
        points.detection_confidence = poses.scores.copy()
        points.visible = is_visible
    if poses.ids is not None:
        points.data["tracker_id"] = poses.ids.copy()
    return points


def to_supervision_detections(poses: Poses) -> Any:
    with wrap_import_errors():
        from supervision import Detections

    # supervision would treat all tentative tracks, whose id is -1, as one person.
    confirmed = poses[np.ones(len(poses), bool) if poses.ids is None else poses.ids >= 0]
    class_ids = np.zeros(len(confirmed), int) if confirmed.classes is None else confirmed.classes
    return Detections(confirmed.boxes, confidence=confirmed.scores, class_id=class_ids, tracker_id=confirmed.ids)
