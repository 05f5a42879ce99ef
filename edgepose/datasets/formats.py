"""Select the reader for a label file by its content."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Sequence

from edgepose._system.dependencies import wrap_import_errors
from edgepose._system.files import read_json
from edgepose.datasets.coco import read_coco
from edgepose.datasets.image_paths import ImageDirectory
from edgepose.datasets.labels import Labels
from edgepose.datasets.lsp import read_lsp
from edgepose.datasets.matlab import read_mat
from edgepose.datasets.mpii import read_mpii_json, read_mpii_mat
from edgepose.datasets.yolo import read_label_studio_yolo, read_yolo
from edgepose.errors import InputError, get_first_line

LABEL_SUFFIXES = (".json", ".mat", ".yaml", ".yml")
_FORMATS = "COCO keypoints JSON, a YOLO-pose data.yaml, MPII .mat or JSON, or LSP's joints.mat"


@contextmanager
def wrap_parse_errors(path: Path) -> Iterator[None]:
    """Convert the exceptions that a malformed or unreadable `path` causes in a reader to `InputError`."""
    try:
        with wrap_import_errors():
            yield
    except KeyError as error:
        raise InputError(f"{path} lacks the field {error}; export it again") from error
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError, RecursionError, EOFError) as error:
        raise InputError(f"{path} is malformed ({get_first_line(error)}); export it again") from error
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}; check {path}") from error


def read_labels(
    path: Path, image_directory: Path | None = None, split: str | None = None, classes: Sequence[str] = ()
) -> Labels:
    """Read the label file `path`.

    `split`, "train" or "val", selects a subset of a file that has both. Without `image_directory`, images are searched
    for near `path`.
    """
    suffix = path.suffix.lower()
    with wrap_parse_errors(path):
        if suffix in (".yaml", ".yml"):
            return read_yolo(path, image_directory, split, classes)
        if suffix == ".xml":
            raise InputError(f"{path} is XML; in CVAT, export as COCO Keypoints or Ultralytics YOLO Pose")
        directory = ImageDirectory(
            image_directory or find_image_directory(path), is_explicit=image_directory is not None
        )
        if suffix == ".mat":
            variables = read_mat(path)
            return (
                read_lsp(variables, path, directory.path, split)
                if "joints" in variables
                else read_mpii_mat(variables, path, directory)
            )
        document = read_json(path)
        if isinstance(document, dict) and "annotations" in document:
            return read_coco(document, path, directory, classes)
        if isinstance(document, dict) and document.keys() == {"categories", "info"}:
            return read_label_studio_yolo(document, path, image_directory, classes)
        first_entry = document[0] if isinstance(document, list) and document and isinstance(document[0], dict) else {}
        if "joints" in first_entry or "joint_self" in first_entry:
            return read_mpii_json(document, path, directory, split)
    if "annotations" in first_entry or "annotation_id" in first_entry:
        raise InputError(f"{path} is a Label Studio task list; export as YOLO with Images, and give its notes.json")
    if "score" in first_entry:
        raise InputError(f"{path} holds a model's results, not labels; pass it as `boxes` or `predictions`")
    raise InputError(f"{path} is not a label file; give {_FORMATS}")


def find_image_directory(path: Path) -> Path:
    if path.name.endswith("_annotations.coco.json"):  # Roboflow stores this file in the image directory
        return path.parent
    root = path.absolute().parent.parent
    cvat_subset = path.stem.partition("person_keypoints_")[2]
    subsets = filter(None, (cvat_subset, path.stem.rpartition("_")[2]))
    subset_directories = [parent / subset for subset in subsets for parent in (root / "images", root)]
    candidates = (path.parent / "images", *subset_directories, root / "images")
    return next(filter(Path.is_dir, candidates), path.parent)
