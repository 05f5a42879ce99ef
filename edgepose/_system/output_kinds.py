"""Overwrite protection: an output may replace only a file of the same kind."""

from __future__ import annotations

import json
import mmap
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from edgepose.errors import OutputError

SIGNATURE = "Drawn by edgepose"  # in the metadata of the images and videos that `run --save` writes
CSV_HEADER_START = "frame,time,source,"
_HEAD_BYTES = 4096
_MAX_REPORT_BYTES = 16 * 2**20
# Top-level keys of COCO annotations, engine metadata, calibration tables, skeletons and MMDeploy metadata.
_INPUT_KEYS = {"annotations", "categories", "plan_sha256", "edgepose_scales", "pipeline", "codebase_config"}


@dataclass(frozen=True)
class OutputKind:
    """The file type that an option writes. `recognize` tests a file by its path and first bytes."""

    name: str
    suffixes: tuple[str, ...]
    recognize: Callable[[Path, bytes], bool]
    marker: str | None = None  # text that the files which edgepose wrote contain


def _contains(path: Path, text: str) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(text.encode()) >= 0


def _starts_with(pattern: bytes) -> Callable[[Path, bytes], bool]:
    return lambda path, head: re.match(pattern, head, re.DOTALL | re.IGNORECASE) is not None


def _is_report(path: Path, head: bytes) -> bool:
    """Accept a JSON object, unless it is one that a command reads."""
    if path.stat().st_size > _MAX_REPORT_BYTES or _has_pose_lines(path, head):
        return False
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return False
    if not isinstance(document, dict):
        return False
    is_skeleton = isinstance(document.get("joints"), list) and all(isinstance(name, str) for name in document["joints"])
    return not is_skeleton and _INPUT_KEYS.isdisjoint(document)


def _is_engine(path: Path, head: bytes) -> bool:
    metadata_path = path.with_name(f"{path.name.replace('.refiner.', '.')}.json")
    return metadata_path.is_file() or head.startswith(b"ftrt")


_has_pose_lines = _starts_with(rb'\0*\{"frame":')
_has_image_signature = _starts_with(
    rb"\xff\xd8|\x89PNG|GIF8|BM|II[*+]\0|MM\0[*+]|RIFF....WEBP|P[1-7f]\s|....(jP  |ftypavi[fs])|#\?R|\x59\xa6"
)

POSES = OutputKind(
    "JSON lines", (".json", ".jsonl", ".ndjson"), lambda *file: _has_pose_lines(*file) or _is_report(*file)
)
REPORT = OutputKind("a JSON report", (".json", ".jsonl"), _is_report)
TABLE = OutputKind("a table of poses", (".csv",), lambda path, head: CSV_HEADER_START.encode() in head[:32])
# Labels are never replaced, since a person may have corrected them.
LABELS = OutputKind("training labels", (".json", ".yaml", ".yml"), lambda path, head: False)
PAGE = OutputKind("a web page", (".html", ".htm"), _starts_with(rb"\s*<(!doctype html|html)"))
IMAGE = OutputKind(
    "an image",
    (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif", ".heic", ".jp2", ".ppm", ".pgm"),
    _has_image_signature,
    SIGNATURE,
)
PLOT = OutputKind("a plot", (".png", ".svg", ".pdf"), lambda path, head: _contains(path, "Matplotlib"))
VIDEO = OutputKind(
    "a video",
    (".mp4", ".mov", ".mkv", ".avi", ".webm", ".ts"),
    _starts_with(rb"....(ftyp(?!hei|mif|avi)|moov|mdat|wide|free)|\x1a\x45\xdf\xa3|RIFF....AVI"),
    SIGNATURE,
)
ONNX = OutputKind(
    "an ONNX file that edgepose wrote",
    (".onnx",),
    lambda path, head: head.startswith(b"\x08") and _contains(path, "edgepose.spec"),
)
ENGINE = OutputKind("an engine", (".engine", ".plan", ".trt"), _is_engine)
_KNOWN_SUFFIXES = {
    *(suffix for kind in (POSES, TABLE, PAGE, IMAGE, VIDEO, ONNX, ENGINE) for suffix in kind.suffixes),
    *(".pt", ".pth", ".toml", ".yaml", ".yml", ".xlsx"),
}


def check_output_kind(path: Path, kind: OutputKind, option: str) -> None:
    """Raise `OutputError` unless `path`, the value of `option`, is new or holds an earlier output of `kind`."""
    suffix = path.suffix.lower()
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if kind.recognize(path, head) or (suffix in kind.suffixes and _is_placeholder(path, head)):
            return
        raise OutputError(
            f"{option} would replace {path}, which is not {kind.name}; "
            f"give {option} a new name, such as out{kind.suffixes[0]}, or delete that file first"
        )
    # The writers of images, videos and plots choose a format by the suffix, and refuse the others themselves.
    if kind not in (IMAGE, VIDEO, PLOT) and suffix in _KNOWN_SUFFIXES.difference(kind.suffixes):
        hint = "use --csv for a spreadsheet" if kind is POSES and suffix in (".csv", ".xlsx") else ""
        raise OutputError(
            f"{option} writes {kind.name}, but {path} ends in {suffix}; {hint or f'name it *{kind.suffixes[0]}'}"
        )


def _is_placeholder(path: Path, head: bytes) -> bool:
    """Return whether a file holds no data of any format: a few words, or the zeros that a power cut leaves."""
    return not head.strip(b"\0") or re.fullmatch(rb"[\w .'-]{1,80}\n?", head) is not None


def is_original(path: Path, kind: OutputKind) -> bool:
    """Return whether `path`, or any image in the directory `path`, is a file that edgepose did not draw."""
    if kind.marker is None:
        return False
    files = [file for file in path.iterdir() if file.suffix.lower() in kind.suffixes] if path.is_dir() else [path]
    return any(file.is_file() and file.stat().st_size and not _contains(file, kind.marker) for file in files)
