"""COCO keypoints JSON, as COCO, CrowdPose, AI Challenger, OCHuman, CVAT, Label Studio and Roboflow write it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from edgepose.core.keypoint_names import get_name_keys
from edgepose.core.skeletons import COCO17, Skeleton
from edgepose.datasets.classes import select_classes
from edgepose.datasets.image_paths import ImageDirectory
from edgepose.datasets.labels import ImageAnnotation, Labels, PersonAnnotation, build_skeleton, normalize_id
from edgepose.datasets.separate_boxes import has_keypoints, join_separate_boxes
from edgepose.errors import InputError


def read_coco(
    document: Mapping[str, Any], source: Path, image_directory: ImageDirectory, classes: Sequence[str] = ()
) -> Labels:
    categories = {normalize_id(entry["id"]): entry for entry in document.get("categories") or []}
    names = {key: entry.get("name", key) for key, entry in categories.items()}
    annotations = [
        {**entry, "image_id": normalize_id(entry["image_id"]), "category_id": normalize_id(entry.get("category_id"))}
        for entry in document["annotations"]
    ]
    annotations, keypoint_categories, join_notes = join_separate_boxes(annotations, names)
    # A person's box without keypoints is an ignore region, but a box of another class is not.
    instances = [(entry["category_id"], has_keypoints(entry)) for entry in annotations]
    requested = {name.lower() for name in classes}
    box_ids = [box_id for box_id, key in keypoint_categories.items() if {key, str(names.get(key)).lower()} & requested]
    selected, notes = select_classes(instances, names, [*classes, *box_ids], source)
    keypoint_annotations = [
        entry for entry in annotations if entry.get("keypoints") and entry["category_id"] in selected
    ]
    if not keypoint_annotations:
        raise InputError(f"{source} has no person with keypoints; export it as COCO Keypoints, not as instances")
    used_ids = {keypoint_categories.get(entry["category_id"], entry["category_id"]) for entry in keypoint_annotations}
    category = _get_keypoint_category(categories, used_ids, {key for key, _ in instances}, source)
    skeleton = _parse_skeleton(category, len(keypoint_annotations[0]["keypoints"]) // 3)

    images = {normalize_id(entry["id"]): _parse_image(entry, image_directory) for entry in document["images"]}
    if len(images) != len(document["images"]):
        raise InputError(f"{source} has duplicate image ids; give each image a unique id")
    for index, entry in enumerate(annotations):
        if entry["category_id"] not in selected:
            continue
        location = f"annotation {entry.get('id', index)} in {source}"
        if entry["image_id"] not in images:
            raise InputError(f"{location} is for image {entry['image_id']!r}, which the file does not list")
        images[entry["image_id"]].people.append(_parse_person(entry, len(skeleton), location))
    return Labels(source, skeleton, list(images.values()), notes=(*join_notes, *notes))


def _get_keypoint_category(
    categories: Mapping[str, Mapping[str, Any]], used_ids: set[str], annotated_ids: set[str], source: Path
) -> Mapping[str, Any]:
    """Return the category that names the keypoints of the annotations whose category_id is in `used_ids`."""
    named = {key: category for key, category in categories.items() if category.get("keypoints")}
    unlisted_ids = used_ids - categories.keys()
    candidates = [category for key, category in named.items() if key in used_ids or unlisted_ids]
    if len({tuple(get_name_keys([*map(str, category["keypoints"])])) for category in candidates}) > 1:
        if unlisted_ids:
            raise InputError(
                f"{source} has keypoints with category_id {min(unlisted_ids)}; expected one of {', '.join(named)}"
            )
        raise InputError(f"{source} has categories with different keypoints; choose one with `classes`")
    # Roboflow lists a parent category without keypoints first, so ids that are off by one refer to that.
    unused = [category for key, category in named.items() if key not in annotated_ids and len(named) == 1]
    return next(iter(candidates or unused), categories.get(min(used_ids), {}))


def _parse_skeleton(category: Mapping[str, Any], keypoint_count: int) -> Skeleton:
    names = category.get("keypoints") or []
    if not names and keypoint_count == len(COCO17):
        return COCO17
    pairs = [(int(start), int(end)) for start, end in category.get("skeleton") or []]
    index_base = 0 if any(0 in pair for pair in pairs) else 1
    edges = [(a - index_base, b - index_base) for a, b in pairs]
    # Some files contain the skeleton edges of another dataset.
    edges_are_valid = all(max(edge) < (len(names) or keypoint_count) for edge in edges)
    return build_skeleton(names, len(names) or keypoint_count, edges if edges_are_valid else [])


def _parse_image(entry: Mapping[str, Any], image_directory: ImageDirectory) -> ImageAnnotation:
    size = (int(entry["height"]), int(entry["width"])) if entry.get("height") and entry.get("width") else None
    return ImageAnnotation(entry["id"], image_directory.find(entry["file_name"]), [], size)


def _parse_person(entry: Mapping[str, Any], keypoint_count: int, location: str) -> PersonAnnotation:
    values = entry.get("keypoints") or np.zeros(3 * keypoint_count)
    if len(values) != 3 * keypoint_count:
        raise InputError(
            f"{location} has {len(values)} keypoint values, but {keypoint_count} keypoints need {3 * keypoint_count}"
        )
    try:
        box = None
        if entry.get("bbox"):
            x, y, width, height = map(float, entry["bbox"])
            box = (x, y, x + width, y + height)
        return PersonAnnotation.create(values, box, entry.get("area"), crowd=bool(int(entry.get("iscrowd") or 0)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{location} is malformed: {error}") from error
