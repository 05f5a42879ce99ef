"""Writing a model's poses as training labels: COCO keypoints JSON, or a YOLO-pose dataset."""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import numpy as np

from edgepose._system.dependencies import wrap_import_errors
from edgepose._system.files import generate_numbered_paths, replace_atomically, wrap_write_errors
from edgepose._system.scratch import create_scratch, remove_stale_scratch
from edgepose.core.arrays import Array, Pixels, Size
from edgepose.core.poses import Poses
from edgepose.core.skeletons import Skeleton, is_human_body
from edgepose.datasets.formats import find_image_directory
from edgepose.datasets.labels import AREA_PER_BOX_AREA
from edgepose.errors import OutputError
from edgepose.media.images.reading import encode_image

log = logging.getLogger(__name__)

_DESCRIPTION = "Model-labelled by edgepose: these are a model's predictions, and no person has checked them."
_MIN_KEYPOINT_SCORE = 0.3  # below it, most keypoints are ones that COCO train2017 leaves unlabelled
_VISIBLE = 2
_COMMON_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")  # other trainers read these
_WINDOWS_PATH_SYNTAX = re.compile(r"[\\:]")  # a reader takes these for a separator and a drive
_MAX_STEM_BYTES = 200


class LabelledImage(NamedTuple):
    name: str  # the stem for a file that has to be written
    size: Size  # upright, and in the pixels of `poses`
    poses: Poses
    path: Path | None  # the file that holds exactly this image, if there is one
    read_pixels: Callable[[], Pixels]


class _ImageStore:
    """Write images to `directory`/images, under stems that are unique even on a case-insensitive file system."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._used_stems: set[str] = set()

    def add_image(self, image: LabelledImage) -> str:
        """Copy or encode `image`, and return its file name. A link would let another tool modify the original."""
        safe_name = _WINDOWS_PATH_SYNTAX.sub("_", image.name).lstrip(".") or "image"
        stem = safe_name.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
        original_path = image.path if image.path and image.path.suffix.lower() in _COMMON_SUFFIXES else None
        requested_path = self.directory / "images" / f"{stem}{original_path.suffix if original_path else '.jpg'}"
        path = next(
            path for path in generate_numbered_paths(requested_path) if path.stem.casefold() not in self._used_stems
        )
        self._used_stems.add(path.stem.casefold())
        path.parent.mkdir(parents=True, exist_ok=True)
        if original_path:
            shutil.copyfile(original_path, path)
        else:
            path.write_bytes(encode_image(image.read_pixels(), path))
        return path.name


def _convert_to_labels(image: LabelledImage) -> Iterator[tuple[int, Array, Array]]:
    """Yield the class index, the x, y, width, height box and the (K, 3) keypoints of each person, within `image`."""
    limits = np.array(image.size[::-1])
    for person in image.poses:
        points = person.keypoints.astype(np.float64)
        is_labelled = (person.keypoint_scores >= _MIN_KEYPOINT_SCORE) & ((points >= 0) & (points <= limits)).all(1)
        keypoints = np.where(is_labelled[:, None], np.column_stack([points, np.full(len(points), _VISIBLE)]), 0)
        top_left, bottom_right = np.clip(person.box.astype(np.float64).reshape(2, 2), 0, limits)
        yield person.class_id or 0, np.concatenate([top_left, bottom_right - top_left]), keypoints


class _CocoWriter:
    """Refer to image files where they are, and store only the frames that have no file."""

    def __init__(self, path: Path, store: _ImageStore, skeleton: Skeleton, class_names: Sequence[str]) -> None:
        self._path = path
        self._store = store
        self._images: list[tuple[Path, Size]] = []  # a relative path is in the store
        self._annotations: list[str] = []  # serialised, as lists of floats take several times the memory
        self._categories = [
            {
                "id": class_index + 1,
                "name": name,
                "keypoints": list(skeleton.joints),
                "skeleton": [[start + 1, end + 1] for start, end in skeleton.limbs],
            }
            for class_index, name in enumerate(class_names)
        ]

    def add_image(self, image: LabelledImage) -> None:
        path = image.path and image.path.parent.resolve() / image.path.name
        if path is None or _WINDOWS_PATH_SYNTAX.search(os.path.relpath(path, self._path.parent.resolve())):
            path = Path("images", self._store.add_image(image))
        self._images.append((path, image.size))
        for person, (class_index, box, keypoints) in zip(image.poses, _convert_to_labels(image)):
            annotation = {
                "id": len(self._annotations) + 1,
                "image_id": len(self._images),
                "category_id": class_index + 1,
                "bbox": box.round(2).tolist(),
                "area": round(AREA_PER_BOX_AREA * box[2] * box[3], 2),
                "iscrowd": 0,
                "keypoints": [value for x, y, flag in keypoints.round(2).tolist() for value in (x, y, int(flag))],
                "num_keypoints": int(np.count_nonzero(keypoints[:, 2])),
                "score": round(person.score, 4),
                **({} if person.id is None or person.id < 0 else {"track_id": person.id}),
            }
            self._annotations.append(json.dumps(annotation))

    def format_document(self, store_directory: Path) -> str:
        image_directory = find_image_directory(self._path).resolve()
        images = [
            {
                "id": index + 1,
                "file_name": os.path.relpath(store_directory.resolve() / path, image_directory),
                "height": height,
                "width": width,
            }
            for index, (path, (height, width)) in enumerate(self._images)
        ]
        header = json.dumps({"info": {"description": _DESCRIPTION}, "categories": self._categories, "images": images})
        annotations = ",\n".join(self._annotations)
        return f'{header[:-1]}, "annotations": [\n{annotations}\n]}}\n'


class _YoloWriter:
    """Store every image. The format puts labels beside the images, where the user's own labels may be."""

    def __init__(self, path: Path, store: _ImageStore, skeleton: Skeleton, class_names: Sequence[str]) -> None:
        with wrap_import_errors():
            import yaml

        self._dump_yaml = yaml.safe_dump
        self._store = store
        self._settings: dict[str, Any] = {
            "names": dict(enumerate(class_names)),
            "kpt_shape": [len(skeleton), 3],
            "flip_idx": list(skeleton.mirrored()),
            "kpt_names": {class_index: list(skeleton.joints) for class_index in range(len(class_names))},
        }

    def add_image(self, image: LabelledImage) -> None:
        height, width = image.size
        lines = []
        for class_index, box, keypoints in _convert_to_labels(image):
            centered_box = np.concatenate([box[:2] + box[2:] / 2, box[2:]]) / (width, height, width, height)
            values = [*centered_box, *(keypoints / (width, height, 1)).ravel()]
            lines.append(
                f"{class_index} {' '.join(np.format_float_positional(value, 7, trim='-') for value in values)}\n"
            )
        label_path = (self._store.directory / "labels" / self._store.add_image(image)).with_suffix(".txt")
        label_path.parent.mkdir(exist_ok=True)
        label_path.write_text("".join(lines))

    def format_document(self, store_directory: Path) -> str:
        settings = {"description": _DESCRIPTION, "train": f"{store_directory.name}/images", **self._settings}
        return self._dump_yaml(settings, sort_keys=False, default_flow_style=None)


_WRITERS: dict[str, type[_CocoWriter | _YoloWriter]] = {".json": _CocoWriter, ".yaml": _YoloWriter, ".yml": _YoloWriter}


def check_labels_path(path: Path) -> None:
    """Raise `OutputError` unless `path` names a label format and holds no data. Earlier labels may have been edited."""
    if path.suffix.lower() not in _WRITERS:
        raise OutputError(f"`labels_out` is {path}; the suffix must be .json for COCO, or .yaml for YOLO pose")
    if _has_data(path):
        raise OutputError(f"`labels_out` never replaces a file, and {path} exists; choose a new name, or delete it")


def _has_data(path: Path) -> bool:
    return path.is_dir() or (path.is_file() and path.stat().st_size > 0)


@contextmanager
def open_labels_sink(
    path: Path, skeleton: Skeleton, class_names: Sequence[str] = ()
) -> Iterator[Callable[[LabelledImage], None]]:
    """Yield a function that adds an image to the labels at `path`, which appear only if the block succeeds.

    Images and YOLO's text files go to a new directory beside `path`. No existing file is changed.
    """
    check_labels_path(path)
    class_names = class_names or ["person" if is_human_body(skeleton) else skeleton.name]
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_stale_scratch(path.parent)
        with create_scratch(path.parent, is_directory=True) as staging_directory:
            store = _ImageStore(staging_directory / "files")
            writer = _WRITERS[path.suffix.lower()](path, store, skeleton, class_names)
            yield writer.add_image
            store_name = f"{_WINDOWS_PATH_SYNTAX.sub('_', path.stem).replace('.', '_')}-files"
            store_directory = next(
                candidate
                for candidate in generate_numbered_paths(path.with_name(store_name))
                if not os.path.lexists(candidate)
            )
            destination = next(candidate for candidate in generate_numbered_paths(path) if not _has_data(candidate))
            if destination != path:
                log.warning("%s was created during the run and is kept; the labels are in %s", path, destination)
            with replace_atomically(destination) as temporary_path:
                temporary_path.write_text(writer.format_document(store_directory), "utf-8")
                if store.directory.exists():
                    store.directory.rename(store_directory)
