"""Read result files: predicted poses or detected boxes."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from edgepose._system.files import read_json
from edgepose.core.arrays import Array
from edgepose.core.poses import Poses
from edgepose.core.skeletons import Skeleton
from edgepose.datasets.formats import wrap_parse_errors
from edgepose.datasets.labels import Labels, normalize_id
from edgepose.datasets.matlab import get_records, read_mat
from edgepose.datasets.mpii import get_annotated_points
from edgepose.errors import InputError

_PERSON_CATEGORY = "1"


def _build_poses(people: Sequence[Any], scores: Sequence[float] | None, skeleton: Skeleton) -> Poses:
    keypoints = np.array(people, np.float64).reshape(len(people), len(skeleton), 3)
    if not (np.isfinite(keypoints).all() and np.isfinite(scores or []).all()):
        raise ValueError("a prediction is NaN or infinite")
    boxes = np.concatenate([keypoints[..., :2].min(1), keypoints[..., :2].max(1)], 1)
    person_scores = keypoints[..., 2].mean(1) if scores is None else np.array(scores)
    return Poses(keypoints[..., :2], keypoints[..., 2], person_scores, boxes, None, skeleton)


def _read_results_by_image(path: Path, field: str) -> dict[str, list[Mapping[str, Any]]]:
    entries = read_json(path)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and field in entry for entry in entries):
        raise InputError(f"{path} is not a COCO results list; each entry needs image_id, {field} and score")
    by_image: dict[str, list[Mapping[str, Any]]] = {}
    for entry in entries:
        by_image.setdefault(normalize_id(entry["image_id"]), []).append(entry)
    return by_image


def read_predictions(path: Path, labels: Labels) -> list[Poses]:
    """Return one `Poses` per image of `labels`, from `path`, a COCO results list or an MPII .mat file."""
    with wrap_parse_errors(path):
        if path.suffix.lower() == ".mat":
            return _parse_mat_predictions(read_mat(path), path, labels)
        by_image = _read_results_by_image(path, "keypoints")
        keys = [normalize_id(image.id) for image in labels.images]
        unknown_ids = by_image.keys() - set(keys)
        if unknown_ids:
            raise InputError(f"{path} has results for image {min(unknown_ids)}, which {labels.source} does not list")
        counts = {len(entry["keypoints"]) for entries in by_image.values() for entry in entries}
        if counts - {3 * len(labels.skeleton)}:
            raise InputError(
                f"{path} has {max(counts) // 3} keypoints per person, but the labels have {len(labels.skeleton)}"
            )
        groups = (by_image.get(key, []) for key in keys)
        return [
            _build_poses(
                [entry["keypoints"] for entry in group], [float(entry["score"]) for entry in group], labels.skeleton
            )
            for group in groups
        ]


def _parse_mat_predictions(variables: Mapping[str, Any], path: Path, labels: Labels) -> list[Poses]:
    skeleton = labels.skeleton
    groups = []
    if "preds" in variables:
        points = np.asarray(variables["preds"], np.float64)[..., :2].reshape(-1, len(skeleton), 2)
        counts = [len(image.scored_people) for image in labels.images]
        if len(points) != sum(counts):
            raise InputError(f"{path} predicts {len(points)} people, but {labels.source} labels {sum(counts)}")
        groups = np.split(np.dstack([points - 1, np.ones(points.shape[:2])]), np.cumsum(counts)[:-1])
    elif "pred" in variables:
        for entry in get_records(variables["pred"]):
            rectangles = get_records(entry.get("annorect", []))
            groups.append(np.zeros((len(rectangles), len(skeleton), 3)))
            for person, rectangle in zip(groups[-1], rectangles):
                for point in get_annotated_points(rectangle):
                    person[int(point["id"])] = float(point["x"]) - 1, float(point["y"]) - 1, point["score"]
        if len(groups) != len(labels.images):
            raise InputError(f"{path} predicts {len(groups)} groups, but {labels.source} labels {len(labels.images)}")
    else:
        raise InputError(f"{path} has neither `preds` nor `pred`, so it holds no MPII predictions")
    return [_build_poses(list(group), None, skeleton) for group in groups]


def read_boxes(path: Path) -> dict[str, Array]:
    """Return the person boxes of a COCO detections file by `normalize_id`, as rows of x1, y1, x2, y2 and score."""
    boxes = {}
    with wrap_parse_errors(path):
        for key, entries in _read_results_by_image(path, "bbox").items():
            people = [
                entry
                for entry in entries
                if normalize_id(entry.get("category_id", _PERSON_CATEGORY)) == _PERSON_CATEGORY
            ]
            rows = np.array([[*entry["bbox"], entry.get("score", 1.0)] for entry in people], np.float64)
            rows = rows.reshape(len(people), 5)
            rows[:, 2:4] += rows[:, :2]
            boxes[key] = rows
    if boxes and not any(map(len, boxes.values())):
        raise InputError(f"{path} has no box of category_id {_PERSON_CATEGORY}, which is COCO's person")
    return boxes
