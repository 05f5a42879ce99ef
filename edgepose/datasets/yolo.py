"""Ultralytics YOLO-pose datasets: a data.yaml, and a text file of normalised labels for each image."""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from edgepose._system.files import read_bytes
from edgepose.core.arrays import Size
from edgepose.core.keypoint_names import get_name_keys
from edgepose.core.skeletons import COCO17, Skeleton
from edgepose.datasets.classes import select_classes
from edgepose.datasets.flip_map import apply_flip_map
from edgepose.datasets.image_paths import ImageDirectory
from edgepose.datasets.labels import (
    ImageAnnotation,
    Labels,
    PersonAnnotation,
    build_skeleton,
    normalize_id,
    require_image_files,
)
from edgepose.errors import InputError
from edgepose.media.images.reading import IMAGE_SUFFIXES, read_image_size

_MAX_NORMALISED_COORDINATE = 2.0  # a keypoint may lie outside its image, but larger values are pixels
_MAX_ALIASES = 20  # nested aliases expand exponentially
_EXPECTED_SUFFIXES = (*IMAGE_SUFFIXES, ".txt", ".npy", ".cache")
# CVAT writes each subset under the name that the user gave it.
_SUBSET_KEYS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test",)}
_CVAT_PATH_PREFIX = "data/"  # starts each path in its image lists, though the export has no such directory


def read_yolo(path: Path, image_directory: Path | None, split: str | None, classes: Sequence[str] = ()) -> Labels:
    return _read_dataset(_read_settings(path), path, image_directory, split or "train", classes)


def read_label_studio_yolo(
    notes: Mapping[str, Any], path: Path, image_directory: Path | None, classes: Sequence[str]
) -> Labels:
    """Read Label Studio's YOLO export, which has `notes`, the content of notes.json, instead of a data.yaml."""
    categories = notes["categories"]
    keypoint_names = categories[0].get("keypoints")
    if not keypoint_names:
        raise InputError(f"{path} names no keypoints; add KeyPointLabels to the Label Studio project")
    settings = {
        "train": "images",
        "kpt_shape": [len(keypoint_names), 3],
        "kpt_names": keypoint_names,
        "names": {category["id"]: category["name"] for category in categories},
    }
    return _read_dataset(settings, path, image_directory, "train", classes)


def _read_dataset(
    settings: Mapping[str, Any], path: Path, image_directory: Path | None, split: str, classes: Sequence[str]
) -> Labels:
    keypoint_count, values_per_keypoint = map(int, settings["kpt_shape"])
    if values_per_keypoint not in (2, 3):
        raise InputError(f"{path}: kpt_shape has {values_per_keypoint} values per keypoint; expected 2 or 3")
    subset = _select_subset(settings, split, path)

    label_paths, non_image_files = _find_files(path, settings, subset, image_directory)
    files = list(label_paths)
    label_files = list(label_paths.values())
    require_image_files(files, path)
    sizes = [read_image_size(file) for file in files]
    rows = [
        _read_people(label_path, keypoint_count, values_per_keypoint, size) if label_path.is_file() else []
        for label_path, size in zip(label_files, sizes)
    ]
    names = _index_by_class(settings.get("names") or {})
    instances = [(class_id, person.scored) for people in rows for class_id, person in people]
    selected, notes = select_classes(instances, names, classes, path)
    keypoint_names = _get_keypoint_names(settings, {key: names.get(key, key) for key in selected}, keypoint_count, path)
    skeleton = apply_flip_map(build_skeleton(keypoint_names, keypoint_count), settings.get("flip_idx"), path)
    if not keypoint_names and keypoint_count == len(COCO17) and _has_coco_flip_pairs(skeleton):
        skeleton = COCO17
        notes += ("the keypoints have no kpt_names, and are taken to be in COCO's order",)
    if subset.lower() not in _SUBSET_KEYS[split]:
        notes += (f"it has no {split} subset, so {subset} is used",)
    images = [
        ImageAnnotation(index, file, [person for class_id, person in people if class_id in selected], size)
        for index, (file, people, size) in enumerate(zip(files, rows, sizes))
    ]
    missing = [label_path for label_path in label_files if not label_path.is_file()]
    if missing:
        notes += (f"{len(missing)} images have no label file, such as {missing[0]}, and count as empty",)
    if non_image_files:
        notes += (f"{len(non_image_files)} files are not named as images, such as {non_image_files[0].name}",)
    val_key = _find_subset(settings, "val")
    val_entries = _get_subset_entries(settings, val_key) if val_key else []
    candidate_paths = [_list_candidate_paths(path, settings, entry, image_directory) for entry in val_entries]
    has_validation = bool(candidate_paths) and all(any(map(_has_content, paths)) for paths in candidate_paths)
    if split == "train" and val_key and not has_validation:
        notes += ("its val images are missing",)
    return Labels(
        path,
        skeleton,
        images,
        notes=notes,
        validation_sources=(path,) if has_validation else (),
        other_files=tuple(label_files),
    )


def _read_settings(path: Path) -> dict[str, Any]:
    import yaml

    data = read_bytes(path)
    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(data)) > _MAX_ALIASES:
            raise InputError(f"{path} has more than {_MAX_ALIASES} YAML aliases; replace the aliases with their values")
        settings = yaml.safe_load(data)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML ({' '.join(str(error).split())[:200]})") from error
    if not isinstance(settings, dict) or "kpt_shape" not in settings:
        raise InputError(f"{path} has no kpt_shape, so it is not a YOLO-pose data set")
    return settings


def _find_subset(settings: Mapping[str, Any], split: str) -> str | None:
    return next((key for key in settings if str(key).lower() in _SUBSET_KEYS[split] and settings[key]), None)


def _select_subset(settings: Mapping[str, Any], split: str, path: Path) -> str:
    """Return the key of the subset for `split`. A CVAT task has one subset, which is used whatever its name."""
    key = _find_subset(settings, split)
    if key is not None:
        return key
    standard_keys = [_find_subset(settings, name) for name in _SUBSET_KEYS]
    keys = [key for key, value in settings.items() if key in standard_keys or value == f"{key}.txt"]
    is_held_out = split == "train" and any(standard_keys)
    if len(keys) != 1 or is_held_out:
        raise InputError(
            f"{path} names no {split!r} images (its subsets: {', '.join(map(str, keys)) or 'none'}); "
            f"add a `{split}:` entry, or choose another `split`"
        )
    return keys[0]


def _get_subset_entries(settings: Mapping[str, Any], subset: str) -> list[str]:
    entries = settings.get(subset) or []
    return [str(entry).replace("\\", "/") for entry in (entries if isinstance(entries, list) else [entries])]


def _list_candidate_paths(
    path: Path, settings: Mapping[str, Any], entry: str, image_directory: Path | None
) -> list[Path]:
    """Return the possible locations of the subset `entry`, in order of preference.

    The `path` setting often names another machine's directory, and Roboflow writes a spurious ../ prefix.
    """
    base_directory = path.absolute().parent
    parts = PureWindowsPath(entry).parts
    default_paths = [
        base_directory / str(settings.get("path") or "") / entry,
        base_directory / entry,
        base_directory / entry.replace("../", "", 1),
    ]
    roots = [] if image_directory is None else [image_directory.absolute()]
    relocated_paths = [
        root.joinpath(*parts[start:]) for root in roots for start in range(os.path.isabs(entry), len(parts))
    ]
    return [*relocated_paths, *default_paths]


def _find_files(
    path: Path, settings: Mapping[str, Any], subset: str, image_directory: Path | None
) -> tuple[dict[Path, Path], list[Path]]:
    """Return the label file of each image, and the files among the images that are not images."""
    label_paths: dict[Path, Path] = {}
    non_image_files: list[Path] = []
    for entry in _get_subset_entries(settings, subset):
        candidate_paths = _list_candidate_paths(path, settings, entry, image_directory)
        subset_path = next(filter(_has_content, candidate_paths), None)
        # Label Studio can export labels alone. With several subsets, one directory would mix their images.
        if subset_path is None and image_directory is not None and entry == "images":
            subset_path = image_directory.absolute()
        if subset_path is None:
            raise InputError(
                f"{path} names {entry}, but {candidate_paths[0]} is missing or empty; "
                "correct its `path`, or pass `images`"
            )
        if subset_path.is_dir():
            files = [
                file for file in sorted(subset_path.rglob("[!.]*")) if "/." not in f"/{file.relative_to(subset_path)}"
            ]
            for file in files:
                if file.suffix.lower() in IMAGE_SUFFIXES:
                    exported_path = path.absolute().parent / entry / file.relative_to(subset_path)
                    label_paths[file] = _find_label_file(file, exported_path)
            non_image_files += [
                file for file in files if file.suffix.lower() not in _EXPECTED_SUFFIXES and file.is_file()
            ]
        else:
            label_paths.update(_read_image_list(subset_path, image_directory))
    return label_paths, non_image_files


def _read_image_list(list_path: Path, image_directory: Path | None) -> Iterator[tuple[Path, Path]]:
    """Yield the path of each image that the text file `list_path` names, with that of its label file."""
    list_directory = ImageDirectory(list_path.parent, is_explicit=False)
    explicit_directory = (
        None if image_directory is None else ImageDirectory(image_directory.absolute(), is_explicit=True)
    )
    for line in filter(None, map(str.strip, list_path.read_text("utf-8-sig").splitlines())):
        if line.startswith(_CVAT_PATH_PREFIX) and not (list_path.parent / line).is_file():
            line = line[len(_CVAT_PATH_PREFIX) :]
        listed_path = list_path.parent / line.replace("\\", "/")
        if PureWindowsPath(line).anchor:
            image = (explicit_directory or list_directory).find(line)
        else:
            image = (
                listed_path if explicit_directory is None or listed_path.is_file() else explicit_directory.find(line)
            )
        yield image, _find_label_file(image, listed_path)


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


def _find_label_file(image: Path, exported_path: Path) -> Path:
    """Return the label file of `image`. An export without images has it where the image would be, `exported_path`."""
    candidates = [_get_label_path(image), _get_label_path(exported_path)]
    return next(filter(Path.is_file, candidates), candidates[0])


def _get_label_path(image: Path) -> Path:
    before, separator, after = str(image).rpartition(f"{os.sep}images{os.sep}")
    return Path(f"{before}{os.sep}labels{os.sep}{after}" if separator else after).with_suffix(".txt")


def _read_people(
    label_path: Path, keypoint_count: int, values_per_keypoint: int, size: Size
) -> list[tuple[str, PersonAnnotation]]:
    """Return the class id and annotation of each line of `label_path`, scaled to `size` (height, width)."""
    people = []
    width_height = np.array(size[::-1])
    for line_number, line in enumerate(label_path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if not line.strip():
            continue
        location = f"line {line_number} of {label_path}"
        try:
            row = np.array([float(token) for token in line.split()])
        except ValueError as error:
            raise InputError(f"{location} must contain only space-separated numbers ({error})") from error
        if len(row) == 5:  # a box alone
            row = np.pad(row, (0, keypoint_count * values_per_keypoint))
        if (
            len(row) == 6 + keypoint_count * values_per_keypoint
            and line.split()[-1].isdecimal()
            and values_per_keypoint == 3
        ):  # CVAT's track id
            row = row[:-1]
        if len(row) != 5 + keypoint_count * values_per_keypoint:
            raise InputError(
                f"{location} has {len(row)} values, "
                f"but {keypoint_count} keypoints need {5 + keypoint_count * values_per_keypoint}"
            )
        points = row[5:].reshape(keypoint_count, values_per_keypoint)
        flags = points[:, 2] if values_per_keypoint == 3 else 2.0 * ((points >= 0).all(1) & points.any(1))
        if not np.abs([*row[1:5], *points[flags > 0, :2].ravel()]).max() <= _MAX_NORMALISED_COORDINATE:
            raise InputError(f"{location} is not normalised; divide x by the image's width and y by its height")
        box = np.concatenate([row[1:3] - row[3:5] / 2, row[1:3] + row[3:5] / 2]) * np.tile(width_height, 2)
        people.append(
            (str(int(row[0])), PersonAnnotation.create(np.column_stack([points[:, :2] * width_height, flags]), box))
        )
    return people


def _index_by_class(values: Any) -> dict[str, Any]:
    """Return a list or a mapping with one value per class as a mapping from normalised class ids."""
    items = enumerate(values) if isinstance(values, list) else values.items()
    return {normalize_id(key): value for key, value in items}


def _get_keypoint_names(
    settings: Mapping[str, Any], class_names: Mapping[str, Any], keypoint_count: int, path: Path
) -> list[str]:
    """Return the `kpt_names` of the classes in `class_names`. It is one list, or one per class id or class name."""
    kpt_names = settings.get("kpt_names") or []
    if not isinstance(kpt_names, (list, dict)):
        raise InputError(f"{path}: kpt_names is {kpt_names!r}; expected a list of {keypoint_count} names")
    by_class = _index_by_class(kpt_names)
    if all(isinstance(value, list) for value in by_class.values()):
        selected = [names for key, names in by_class.items() if key in class_names or key in class_names.values()]
        name_lists = [[str(name) for name in names] for names in selected or by_class.values()]
    else:  # one name per keypoint index
        name_lists = [[str(by_class[key]) for key in sorted(by_class, key=int)]]
    if len({tuple(get_name_keys(names)) for names in name_lists}) > 1:
        raise InputError(f"{path} has classes with different kpt_names; choose one with `classes`")
    if name_lists and len(name_lists[0]) != keypoint_count:
        raise InputError(
            f"{path}: kpt_names has {len(name_lists[0])} names; expected {keypoint_count}, as in kpt_shape"
        )
    return name_lists[0] if name_lists else []


def _has_coco_flip_pairs(skeleton: Skeleton) -> bool:
    return not skeleton.mirror_pairs or skeleton.mirrored() == COCO17.mirrored()
