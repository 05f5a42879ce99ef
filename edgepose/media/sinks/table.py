"""Poses as CSV rows, for a spreadsheet."""

from __future__ import annotations

import csv
import io
import math
import re
from typing import Any, Iterable, Mapping, Sequence

from edgepose.core.arrays import Array

_FORMULA_START = re.compile(r"\s*[=+\-@\t\r]")
# In many locales a spreadsheet splits cells at semicolons, and some split at tabs too.
_FORMULA_AFTER_DELIMITER = re.compile(r'(?:(?<=;)|(?<=.[\t\r\n]))(?=[ "]*[=+\-@])', re.DOTALL)
_COLUMNS = ("frame", "time", "source", "id", "class", "score", "x1", "y1", "x2", "y2")


def format_header(keypoint_names: Sequence[str], angle_names: Sequence[str]) -> str:
    """Return the first line. Its byte order mark makes Excel read the file as UTF-8."""
    keypoint_columns = [f"{name}_{field}" for name in keypoint_names for field in ("x", "y", "score")]
    columns = [*_COLUMNS, *keypoint_columns, *(f"{name}_angle" for name in angle_names)]
    return "\ufeff" + _format_lines([list(map(_escape_formulas, columns))])


def format_rows(record: Mapping[str, Any], angles: Mapping[str, Array]) -> str:
    """Return a line for each person in `record`, a frame's JSON object. `angles` has (N,) degrees per column."""
    source = _escape_formulas(record["source"])
    rows = []
    for index, person in enumerate(record["people"]):
        row = [record["frame"], record["time"], source, person.get("id"), person.get("class")]
        row += [person["score"], *person["box"]]
        for (x, y), score in zip(person["keypoints"], person["keypoint_scores"]):
            row += [x, y, score]
        row += [None if math.isnan(values[index]) else round(float(values[index]), 1) for values in angles.values()]
        rows.append(row)
    return _format_lines(rows)


def _escape_formulas(text: str) -> str:
    """Insert an apostrophe wherever a spreadsheet could start a formula in `text`."""
    escaped = _FORMULA_AFTER_DELIMITER.sub("'", text)
    return f"'{escaped}" if _FORMULA_START.match(text) else escaped


def _format_lines(rows: Iterable[Sequence[object]]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()
