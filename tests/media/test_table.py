import csv
import io

import numpy as np
import pytest

from edgepose import Poses, joint_angles
from edgepose.media.sinks import table


def parse_rows(text, delimiter=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))


def create_record(source, person_count=1):
    shape = (person_count, 17)
    poses = Poses(np.full((*shape, 2), -3), np.ones(shape), np.ones(person_count), np.zeros((person_count, 4)))
    return {"frame": 0, "time": 0.0, "source": source, **poses.to_dict()}


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "\tx", " =1", "\n=1"])
def test_a_name_that_starts_a_formula_stays_text(name):
    (header,) = parse_rows(table.format_header([name], [name]))
    (row,) = parse_rows(table.format_rows(create_record(name), {}))
    assert header[-4:] == [f"'{name}_{field}" for field in ("x", "y", "score", "angle")]
    assert row[2] == f"'{name}"
    assert row[10] == "-3.0"


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_another_delimiter_exposes_no_formula(delimiter):
    (row,) = parse_rows(table.format_rows(create_record(f"a{delimiter}=1+1{delimiter}.jpg"), {}), delimiter)
    assert row[1] == "'=1+1"


def test_an_ordinary_name_is_unchanged_in_each_row():
    rows = parse_rows(table.format_rows(create_record("day-1/a=b;c.jpg", 3), {}))
    assert [row[2] for row in rows] == ["day-1/a=b;c.jpg"] * 3


def test_an_unknown_angle_is_an_empty_cell():
    rows = parse_rows(table.format_rows(create_record("a.jpg", 2), {"left_knee": np.array([90.04, np.nan])}))
    assert [row[-1] for row in rows] == ["90.0", ""]


def test_run_writes_the_angles_of_the_keypoints(cli, sample_path, tmp_path):
    json_path = tmp_path / "out.json"
    cli.succeeds("run", sample_path, "--csv", tmp_path / "out.csv", "--angles", "--json", json_path)
    header, row = parse_rows((tmp_path / "out.csv").read_text("utf-8-sig"))
    expected = joint_angles(Poses.from_json(json_path.read_text())[0])
    assert header[-8:] == [f"{name}_angle" for name in expected]
    assert np.isfinite(list(expected.values())).any()
    np.testing.assert_allclose([float(cell or "nan") for cell in row[-8:]], list(expected.values()), atol=0.1)
    assert "--csv" in cli.refused("run", sample_path, "--angles")
