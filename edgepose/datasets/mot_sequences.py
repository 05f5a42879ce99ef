"""Find and read labelled tracking sequences: MOTChallenge's layout, or a video beside its `gt.txt`."""

from __future__ import annotations

import configparser
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from edgepose._system.files import read_bytes
from edgepose.core.arrays import Array
from edgepose.datasets.classes import select_classes
from edgepose.datasets.formats import wrap_parse_errors
from edgepose.datasets.mot import NO_CLASS, TrackBoxes, read_track_boxes
from edgepose.errors import InputError, get_first_line
from edgepose.media.sinks.writers import VIDEO_SUFFIXES
from edgepose.media.sources.base import Source
from edgepose.media.sources.files import Files, open_file

_LABEL_PATHS = ("gt/gt.txt", "gt.txt")
_MAX_SEARCH_DEPTH = 2  # MOT17/train/MOT17-02-DPM
_PEDESTRIAN_CLASS = 1
_DISTRACTOR_CLASSES = (2, 7, 8, 12)  # person on a vehicle, static person, distractor and reflection
_MOT20_DISTRACTOR_CLASSES = (*_DISTRACTOR_CLASSES, 6)  # non-motorised vehicle


@dataclass(frozen=True, eq=False)
class MotSequence:
    """One sequence's labels, and the location of its frames.

    Attributes:
        is_scored: (N,) whether each label counts.
        is_distractor: (N,) whether a prediction that matches each label is neither right nor wrong.
        frame_rate: Frames per second from seqinfo.ini, if it has them. So is `frame_count`.
        media_paths: The image directories or videos that could hold the frames.
    """

    name: str
    directory: Path
    labels_path: Path
    labels: TrackBoxes
    is_scored: Array
    is_distractor: Array
    frame_rate: float | None
    frame_count: int | None
    media_paths: Sequence[Path]

    def open_frames(self) -> Source:
        """Open the sequence's images or video. Raise `InputError` if images are missing."""
        if len(self.media_paths) != 1:
            raise InputError(
                f"{self.directory} has no img1 directory and {len(self.media_paths)} videos; "
                "pass one sequence, with its video or image directory as `images`"
            )
        source = open_file(self.media_paths[0])
        if isinstance(source, Files):
            source.rate = self.frame_rate or source.rate
            self.check_frame_count(len(source.files), source.name)
        return source

    def check_frame_count(self, frame_count: int, source_name: str) -> None:
        """Raise `InputError` if the labels or seqinfo.ini describe another length than `frame_count`."""
        if self.frame_count not in (None, frame_count):
            raise InputError(
                f"{source_name} has {frame_count} frames, but seqLength in seqinfo.ini is {self.frame_count}; "
                "every frame is required"
            )
        if self.labels.frames.max() > frame_count:
            raise InputError(
                f"{source_name} has {frame_count} frames, but {self.labels_path} labels frame "
                f"{self.labels.frames.max()}; every frame is required"
            )


def is_mot_path(path: Path) -> bool:
    """Return whether `path` names tracking labels, rather than a file of keypoint labels."""
    return path.is_dir() or path.suffix.lower() in (".txt", ".csv")


def read_sequences(path: Path, media_path: Path | None = None, classes: Sequence[str] = ()) -> list[MotSequence]:
    """Read the sequences in `path`: a label file, a sequence's directory, or a directory of sequences.

    `media_path` is the video or image directory of a single sequence. `classes` has the names or ids to score.
    """
    labels_paths = list(_find_label_files(path, _MAX_SEARCH_DEPTH)) if path.is_dir() else [path]
    if not labels_paths:
        raise InputError(
            f"{path} has no gt.txt or gt/gt.txt, nor have its subdirectories; for keypoint labels, pass the file"
        )
    if len(labels_paths) == 1:
        return [_read_sequence(labels_paths[0], None, media_path, classes)]
    if media_path is not None:
        raise InputError(f"`images` applies to one sequence, but {path} has {len(labels_paths)}; pass one of them")
    return [_read_sequence(labels_path, path, None, classes) for labels_path in labels_paths]


def _find_label_files(directory: Path, depth: int) -> Iterator[Path]:
    labels_paths = [directory / name for name in _LABEL_PATHS if (directory / name).is_file()]
    yield from labels_paths[:1]
    if depth and not labels_paths:
        for child in sorted(directory.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _find_label_files(child, depth - 1)


def _read_sequence(
    labels_path: Path, root: Path | None, media_path: Path | None, classes: Sequence[str]
) -> MotSequence:
    directory = labels_path.parent if root else labels_path.parent.resolve()
    directory = directory.parent if directory.name == "gt" else directory
    labels = read_track_boxes(labels_path)
    scored_classes, distractor_classes = _select_classes(labels, labels_path, directory.name, classes)
    is_scored = (labels.flags != 0) & (labels.ids >= 0) & np.isin(labels.classes, scored_classes)
    if not is_scored.any():
        raise InputError(
            f"none of the {len(labels.ids)} boxes in {labels_path} is scored; "
            "that requires an id of at least 0, a flag other than 0, and class 1 or one of `classes`"
        )
    frame_rate, frame_count, image_directory_name = _read_sequence_info(directory / "seqinfo.ini")
    if media_path is not None:
        media_paths = [media_path]
    elif (directory / image_directory_name).is_dir():
        media_paths = [directory / image_directory_name]
    else:
        media_paths = [path for path in sorted(directory.glob("[!.]*")) if path.suffix.lower() in VIDEO_SUFFIXES]
    return MotSequence(
        name=str(directory.relative_to(root)) if root else directory.name,
        directory=directory,
        labels_path=labels_path,
        labels=labels,
        is_scored=is_scored,
        is_distractor=np.isin(labels.classes, [key for key in distractor_classes if key not in scored_classes]),
        frame_rate=frame_rate,
        frame_count=frame_count,
        media_paths=media_paths,
    )


def _select_classes(
    labels: TrackBoxes, labels_path: Path, sequence_name: str, requested: Sequence[str]
) -> tuple[list[int], Sequence[int]]:
    """Return the scored class ids and the distractor class ids. CVAT numbers its own classes, in labels.txt."""
    names_path = labels_path.with_name("labels.txt")
    names = {}
    distractor_classes: Sequence[int] = ()
    if names_path.is_file() and names_path != labels_path:
        with wrap_parse_errors(names_path):
            names = dict(enumerate(map(str.strip, read_bytes(names_path).decode("utf-8-sig").splitlines()), 1))
    else:
        distractor_classes = _MOT20_DISTRACTOR_CLASSES if sequence_name.startswith("MOT20") else _DISTRACTOR_CLASSES
    if requested:
        instances = [(key, True) for key in labels.classes.tolist()]
        return list(select_classes(instances, names, requested, labels_path)[0]), distractor_classes
    person_classes = [key for key, name in names.items() if name.lower() in ("person", "pedestrian")]
    return [NO_CLASS, *(person_classes or [_PEDESTRIAN_CLASS])], distractor_classes


def _read_sequence_info(path: Path) -> tuple[float | None, int | None, str]:
    """Return the frame rate, the frame count and the image directory's name from `path`, which may be absent."""
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read(path, encoding="utf-8-sig")
        frame_rate = parser.getfloat("Sequence", "frameRate", fallback=None)
        frame_count = parser.getint("Sequence", "seqLength", fallback=None)
    except (configparser.Error, ValueError) as error:
        raise InputError(
            f"{path} is malformed ({get_first_line(error)}); expected [Sequence] with numeric frameRate and seqLength"
        ) from error
    if frame_rate is not None and not 0 < frame_rate < math.inf:
        raise InputError(f"frameRate in {path} must be greater than 0, got {frame_rate:g}")
    return frame_rate, frame_count, parser.get("Sequence", "imDir", fallback="img1")
