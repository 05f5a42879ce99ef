"""MPII labels: the release .mat, the evaluation .mat files, and the JSON lists of HRNet, MMPose and CPM."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from edgepose.core.arrays import Array
from edgepose.core.skeletons import MPII16
from edgepose.datasets.image_paths import ImageDirectory
from edgepose.datasets.labels import ImageAnnotation, Labels, PersonAnnotation
from edgepose.datasets.matlab import get_records, has_value, read_mat
from edgepose.errors import InputError

_HEAD_SIZE_RATIO = 0.6  # of the head box's diagonal
_PIXELS_PER_SCALE = 200
_CENTRE_Y_OFFSET = 15  # pixels per unit of scale; the standard crop is shifted down to include the feet
_HEAD_BOX_FILES = ("gt_valid.mat", "mpii_gt_val.mat")


def _build_person(keypoints: Array, head: Any = None, centre: Any = None, scale: Any = None) -> PersonAnnotation:
    """Build an annotation from (K, 3) `keypoints`, a `head` box and a crop `centre`, all in 1-based pixels."""
    head_size = window = None
    if head is not None:
        corners = np.asarray(head, np.float64).reshape(2, 2)
        head_size = _HEAD_SIZE_RATIO * float(np.linalg.norm(corners[1] - corners[0]))
    if centre is not None and scale:
        crop_centre = np.asarray(centre, np.float64) + (-1, _CENTRE_Y_OFFSET * float(scale) - 1)
        window = np.concatenate(
            [crop_centre - _PIXELS_PER_SCALE / 2 * float(scale), crop_centre + _PIXELS_PER_SCALE / 2 * float(scale)]
        )
    return PersonAnnotation.create(keypoints - (1, 1, 0), head_size=head_size, window=window)


def get_annotated_points(rectangle: dict[str, Any]) -> list[dict[str, Any]]:
    containers = get_records(rectangle.get("annopoints", []))
    return [
        point for container in containers for point in get_records(container.get("point", [])) if has_value(point, "id")
    ]


def _parse_rectangle(rectangle: dict[str, Any]) -> PersonAnnotation:
    keypoints = np.zeros((len(MPII16), 3))
    for point in get_annotated_points(rectangle):
        is_occluded = has_value(point, "is_visible") and not int(point["is_visible"])
        keypoints[int(point["id"])] = point["x"], point["y"], 1 if is_occluded else 2
    head = [rectangle[name] for name in ("x1", "y1", "x2", "y2")] if has_value(rectangle, "x1") else None
    centre = next(([position["x"], position["y"]] for position in get_records(rectangle.get("objpos", []))), None)
    return _build_person(keypoints, head, centre, rectangle["scale"] if has_value(rectangle, "scale") else None)


def read_mpii_mat(variables: Mapping[str, Any], source: Path, image_directory: ImageDirectory) -> Labels:
    if "pos_gt_src" in variables:
        points, heads = (np.atleast_3d(variables[name]).transpose(2, 0, 1) for name in ("pos_gt_src", "headboxes_src"))
        flags = 2.0 * (np.asarray(variables["jnt_missing"]).reshape(len(MPII16), -1).T == 0)
        people = [_build_person(keypoints, head) for keypoints, head in zip(np.dstack([points, flags]), heads)]
        return Labels(
            source,
            MPII16,
            [
                ImageAnnotation(person_index, image_directory.find("(not named)"), [annotation])
                for person_index, annotation in enumerate(people)
            ],
        )

    container = variables.get("RELEASE", variables)
    name = next((key for key in container if key.startswith("annolist")), None)
    if name is None:
        raise InputError(f"{source} holds neither MPII nor LSP labels; if it is a result, pass it as `predictions`")
    images = []
    for index, entry in enumerate(get_records(container[name])):
        file_name = next((str(image["name"]) for image in get_records(entry.get("image", []))), "(not named)")
        people = [_parse_rectangle(rectangle) for rectangle in get_records(entry.get("annorect", []))]
        # The release also lists its test images, whose labels are withheld.
        if "RELEASE" not in variables or any(person.scored for person in people):
            images.append(ImageAnnotation(index, image_directory.find(file_name), people))
    return Labels(source, MPII16, images)


def read_mpii_json(
    entries: Sequence[Mapping[str, Any]], source: Path, image_directory: ImageDirectory, split: str | None
) -> Labels:
    """Read an MPII JSON list. Each of `entries` is one person, and becomes its own image to preserve the order."""
    heads = _read_head_boxes(source, len(entries))
    has_both_splits = len({bool(entry.get("isValidation")) for entry in entries}) == 2
    images = []
    for index, entry in enumerate(entries):
        if split is not None and has_both_splits and bool(entry.get("isValidation")) != (split == "val"):
            continue
        raw_keypoints = np.asarray(entry["joints"] if "joints" in entry else entry["joint_self"], np.float64)
        if len(raw_keypoints) != len(MPII16):
            raise InputError(
                f"person {index} in {source} has {len(raw_keypoints)} keypoints, but MPII has {len(MPII16)}"
            )
        if "joints" in entry:
            flags = 2 * np.asarray(entry["joints_vis"], np.float64)
        else:
            flags = np.where((raw_keypoints[:, 2] > 1) | (raw_keypoints[:, :2] <= 0).all(1), 0, raw_keypoints[:, 2] + 1)
        centre = entry.get("center", entry.get("objpos"))
        scale = entry.get("scale", entry.get("scale_provided"))
        person = _build_person(
            np.column_stack([raw_keypoints[:, :2], flags]), None if heads is None else heads[index], centre, scale
        )
        images.append(ImageAnnotation(index, image_directory.find(entry.get("image") or entry["img_paths"]), [person]))
    return Labels(
        source, MPII16, images, is_exhaustively_annotated=False, validation_sources=(source,) if has_both_splits else ()
    )


def _read_head_boxes(source: Path, person_count: int) -> Array | None:
    """Return (person_count, 2, 2) head boxes from a file next to `source`, or None. The JSON lists have none."""
    candidates = [read_mat(path)["headboxes_src"] for path in map(source.with_name, _HEAD_BOX_FILES) if path.is_file()]
    candidates += [np.load(path) for path in [source.with_name("mpii_headboxes.npy")] if path.is_file()]
    return next((np.moveaxis(boxes, 2, 0) for boxes in candidates if boxes.shape == (2, 2, person_count)), None)
