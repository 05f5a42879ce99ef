"""Read MOT-format box files, which hold the labelled or the predicted tracks of one sequence."""

from __future__ import annotations

import math
import re
import reprlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgepose._system.files import read_bytes
from edgepose.core.arrays import Array
from edgepose.errors import InputError

NO_CLASS = -1
_COLUMNS = "frame, id, left, top, width and height"
_REQUIRED_COLUMN_COUNT = 6
# MOT16 and later have 9 columns. In MOT15's 10, the last three are world coordinates.
_COLUMN_COUNTS_WITH_CLASS = (8, 9)
# A header that names other columns, such as x2 and y2, is refused like any other text.
_HEADER = re.compile(r"frame[^,]*,[^,]*id,[^,]*,[^,]*,(w|[^,]*width),(h|[^,]*height)(,|$)", re.IGNORECASE)
_MAX_MAGNITUDE = 2**31


@dataclass(frozen=True, eq=False)
class TrackBoxes:
    """N rows of a MOT file.

    Attributes:
        frames: (N,) frame numbers, from 1.
        ids: (N,) track ids.
        boxes: (N, 4) left, top, width and height, in pixels from 0.
        flags: (N,) 0 for a label that is not scored. In predictions it is the confidence.
        classes: (N,) class ids, or `NO_CLASS`.
    """

    frames: Array
    ids: Array
    boxes: Array
    flags: Array
    classes: Array

    @classmethod
    def from_rows(cls, rows: list[list[float]]) -> TrackBoxes:
        """Build the boxes from `rows` of frame, id, left, top, width, height, flag and class."""
        table = np.array(rows, float).reshape(-1, 8)
        frames, ids, classes = table[:, [0, 1, 7]].astype(np.int64).T
        return cls(frames, ids, table[:, 2:6], table[:, 6], classes)


def read_track_boxes(path: Path) -> TrackBoxes:
    """Read the MOT file `path`. Negative ids, which mark boxes without a track, are kept. An empty file has no rows."""
    is_empty = path.is_file() and not path.stat().st_size
    try:
        text = "" if is_empty else read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8, with rows of {_COLUMNS}") from error
    rows: list[list[float]] = []
    line_numbers: dict[tuple[float, float], int] = {}
    for line_number, line in enumerate(text.splitlines(), 1):
        fields = _split_fields(line)
        is_header = not rows and _HEADER.match(",".join(fields))
        if not fields or fields[0].startswith("#") or is_header:
            continue
        location = f"{path}, line {line_number}"
        row = _parse_row(fields, location)
        first_line_number = line_numbers.setdefault((row[0], row[1]), line_number)
        if row[1] >= 0 and first_line_number != line_number:
            raise InputError(
                f"{location}: id {row[1]:.0f} is already in frame {row[0]:.0f}, on line {first_line_number}; "
                "an id has one box per frame"
            )
        rows.append(row)
    return TrackBoxes.from_rows(rows)


def _split_fields(line: str) -> list[str]:
    """Split `line`. Where semicolons or tabs separate the fields, a comma is a decimal separator."""
    line = re.sub(r"""["']""", "", line).lstrip(" ").rstrip(",; \t\xa0")
    if re.search(r"[^,\s] *[;\t]", line):
        return [field.strip().replace(",", ".") for field in re.split(r"[;\t]", line)]
    return re.split(r"\s*,\s*|\s+", line.strip()) if line else []


def _parse_row(fields: list[str], location: str) -> list[float]:
    """Return frame, id, left, top, width, height, flag and class, with the box's origin moved from 1 to 0."""
    has_class = len(fields) in _COLUMN_COUNTS_WITH_CLASS
    values = []
    for column, field in enumerate(fields[: 8 if has_class else 7], 1):
        try:
            value = float(field)
        except ValueError:
            value = math.nan
        if not abs(value) < _MAX_MAGNITUDE:
            raise InputError(f"{location}: column {column} is {reprlib.repr(field)}; expected numbers for {_COLUMNS}")
        values.append(value)
    if len(values) < _REQUIRED_COLUMN_COUNT:
        raise InputError(f"{location} has {len(values)} columns; expected at least {_COLUMNS}")
    frame, track_id, left, top, width, height = values[:_REQUIRED_COLUMN_COUNT]
    if frame < 1 or not (frame.is_integer() and track_id.is_integer()):
        raise InputError(
            f"{location}: the frame is {frame:g} and the id is {track_id:g}; "
            "MOT files have integers there, and count frames from 1"
        )
    if min(width, height) < 0:
        raise InputError(f"{location}: the box is {width:g}x{height:g}; width and height must be at least 0")
    if has_class and not values[7].is_integer():
        raise InputError(f"{location}: column 8 of {len(fields)} is the class, and must be an integer, got {fields[7]}")
    flag = values[6] if len(values) > _REQUIRED_COLUMN_COUNT else 1
    return [frame, track_id, left - 1, top - 1, width, height, flag, values[7] if has_class else NO_CLASS]
