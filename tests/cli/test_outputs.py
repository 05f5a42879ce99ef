"""No output option destroys a file, and one output's failure does not discard another's results."""

import csv
import json
import shutil
import signal
import subprocess
import sys
import time

import click
import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import edgepose
from edgepose.cli import cli as command_group
from edgepose.model_files.paths import MODELS_DIRECTORY, RECIPES_DIRECTORY
from tests.support.files import HOURGLASS_CHECKPOINT, HOURGLASS_ONNX
from tests.support.interrupts import interrupt_second_frame
from tests.support.media import run_ffmpeg

EDGEPOSE = [sys.executable, "-m", "edgepose"]
# Each output option, in a command that ends with it. `run` and `convert` also take it before their sources.
COMMANDS = {
    ("run", "--json"): ["b.jpg"],
    ("run", "--csv"): ["b.jpg"],
    ("run", "--labels-out"): ["b.jpg"],
    ("run", "--save"): ["b.jpg"],
    ("serve", "--record"): ["b.mp4"],
    ("convert", "--output"): ["ours.onnx", "--precision", "fp32"],
    ("convert", "--json"): ["-o", "new.onnx"],
    ("convert", "--report"): ["-o", "new.onnx"],
    ("convert", "--scales"): ["tiny.onnx", "-o", "new.onnx", "--precision", "int8", "--size", "64"],
    ("eval", "--json"): ["--labels", "other-labels.json"],
    ("eval", "--plot"): ["--labels", "other-labels.json", "--metric", "lowres"],
    ("train", "--output"): ["--labels", "other-labels.json"],
    ("bench", "--json"): [],
    ("info", "--json"): [],
    ("pull", "--json"): [],
    ("doctor", "--json"): [],
}


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.fixture
def input_files(tmp_path, monkeypatch, sample_path, tiny_cascade):
    """Fill the working directory with one file of each kind that a command reads, and return their names."""
    monkeypatch.chdir(tmp_path)
    for name in ("a.jpg", "b.jpg"):
        shutil.copy(sample_path, name)
    cv2.imwrite("a.png", edgepose.read_image(sample_path)[:64])
    run_ffmpeg("-f lavfi -i testsrc=size=64x64:rate=5:duration=1 -pix_fmt yuv420p", tmp_path / "a.mp4")
    shutil.copy("a.mp4", "b.mp4")
    shutil.copy(HOURGLASS_CHECKPOINT, "a.pt")
    shutil.copy(HOURGLASS_ONNX, "ours.onnx")
    shutil.copy(tiny_cascade, "tiny.onnx")
    (tmp_path / "a.onnx").write_bytes(HOURGLASS_ONNX.read_bytes().replace(b"edgepose.spec", b"somebody.else"))
    shutil.copy(RECIPES_DIRECTORY / "tinypose.toml", "a.toml")
    shutil.copy(MODELS_DIRECTORY / "ds-hourglass-coco.scales.json", "a.scales.json")
    person = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [9, 9, 99, 99], "keypoints": [50, 50, 2] * 17}
    labels = {"images": [{"id": 1, "file_name": "b.jpg"}], "annotations": [person], "categories": [{"id": 1}]}
    texts = {
        "labels.json": json.dumps(labels),
        "other-labels.json": json.dumps(labels),
        "boxes.json": json.dumps([{**person, "score": 1}]),
        "skeleton.json": json.dumps({"joints": ["head", "tail"]}),
        "data.yaml": "kpt_shape: [17, 3]\n",
        "a.txt": "0 0.5 0.5 0.1 0.1\n",
        "a.csv": "name,age\nAda,36\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    return sorted(set(read_directory(tmp_path)) - {"b.jpg", "b.mp4", "ours.onnx", "tiny.onnx", "other-labels.json"})


def test_every_output_option_is_listed():
    options = {
        (name, max(parameter.opts, key=len))
        for name, command in command_group.commands.items()
        for parameter in command.params
        if isinstance(parameter, click.Option) and "OUT" in (parameter.metavar or "")
    }
    assert len(options) > 8 and options <= set(COMMANDS)


@pytest.mark.parametrize(("command", "option"), COMMANDS)
def test_no_output_option_changes_an_input_file(cli, tmp_path, input_files, command, option):
    if command == "train":
        pytest.importorskip("torch")
    original = read_directory(tmp_path)

    @settings(max_examples=3, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(["{}", "./{}", f"{tmp_path}/{{}}"]))
    def check_inputs_unchanged(path_template):
        for name in input_files:
            result = cli(command, option, path_template.format(name), *COMMANDS[command, option])
            assert (result.status, result.err.count("\n")) == (2, 1), (name, result.err)
        assert read_directory(tmp_path) == original

    check_inputs_unchanged()


def test_a_wildcard_after_an_output_option_overwrites_nothing(cli, tmp_path, input_files):
    for directory in ("day", "night"):
        (tmp_path / directory).mkdir()
        shutil.copy("a.jpg", directory)
    original = read_directory(tmp_path)
    assert "not JSON" in cli.refused("run", "--json", "a.mp4", "b.mp4")
    assert "wildcard" in cli.refused("run", "--save", "a.mp4", "b.mp4")
    assert "wildcard" in cli.refused("run", "--save", "day/", "night/")
    assert read_directory(tmp_path) == original and read_directory(tmp_path / "day") == {"a.jpg": original["a.jpg"]}


@pytest.mark.parametrize(
    "arguments",
    [
        ("run", "--save", "a-out.jpg", "b.jpg"),
        ("run", "--save", "a-out.png", "b.jpg"),
        ("run", "--save", "a-out.mp4", "b.mp4"),
        ("run", "--save", "a-out.avi", "b.mp4"),
        ("run", "--save", "drawn", "a.jpg", "b.jpg"),
        ("run", "b.jpg", "--save", "out.webp", "--json", "out.txt", "--csv", "out.csv"),
        ("info", "--json", "out.json"),
        ("pull", "--json", "out.json"),
        ("eval", "--labels", "labels.json", "--json", "out.json"),
    ],
    ids=" ".join,
)
def test_a_command_overwrites_its_previous_output(cli, input_files, arguments):
    cli.succeeds(*arguments)
    cli.succeeds(*arguments)


def test_the_library_does_not_overwrite_a_third_party_model(tmp_path, input_files):
    with pytest.raises(edgepose.OutputError, match="not an ONNX file that edgepose wrote"):
        edgepose.convert("ds-hourglass", "a.onnx", verify=False)


def test_json_is_not_written_under_another_formats_name(cli, tmp_path, sample_path):
    assert "--csv" in cli.refused("run", sample_path, "--json", tmp_path / "out.csv")
    assert ".jpg" in cli.refused("run", sample_path, "--json", tmp_path / "out.jpg")
    assert not list(tmp_path.iterdir())


def test_csv_has_one_row_per_person_and_escapes_formulas(cli, tmp_path, monkeypatch, person_frame):
    monkeypatch.chdir(tmp_path)
    cv2.imwrite('=1+"é",.png', np.hstack([person_frame[:, 150:750]] * 2))
    cli.succeeds("run", '=1+"é",.png', "--csv", "out.csv", "--json", "out.json")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    people = json.loads((tmp_path / "out.json").read_text())["people"]
    assert [row["source"] for row in rows] == ["'" + '=1+"é",.png'] * 2
    assert [float(row["left_wrist_y"]) for row in rows] == [person["keypoints"][9][1] for person in people]
    assert [float(row["x2"]) for row in rows] == [person["box"][2] for person in people]


def test_an_interrupted_run_keeps_both_new_and_existing_images(cli, tmp_path, monkeypatch, sample_path):
    for directory in ("images", "out"):
        (tmp_path / directory).mkdir()
        for index in range(4):
            shutil.copy(sample_path, tmp_path / directory / f"{index}.jpg")
    existing_files = read_directory(tmp_path / "out")
    interrupt_second_frame(monkeypatch)
    assert cli("run", tmp_path / "images", "--save", tmp_path / "out").status == 130
    files = read_directory(tmp_path / "out")
    assert sorted(files.keys() - existing_files.keys()) == ["0.partial.jpg", "1.partial.jpg"]
    assert existing_files.items() <= files.items() and files["0.partial.jpg"] != existing_files["0.jpg"]


@pytest.mark.integration
@pytest.mark.parametrize("duration", [0.4, 6], ids=["on closing", "while writing"])
def test_a_full_disk_during_video_output_keeps_the_json(tmp_path, duration):
    source = f"-f lavfi -i color=size=320x240:rate=5:duration={duration},noise=alls=100:allf=t -pix_fmt yuv420p"
    run_ffmpeg(source, tmp_path / "noise.mp4")
    size_limited_script = (
        "from resource import *; setrlimit(RLIMIT_FSIZE, (20000, 20000)); from edgepose.cli import main; main()"
    )
    command = [
        sys.executable,
        "-c",
        size_limited_script,
        "run",
        "noise.mp4",
        "--save",
        "out.mp4",
        "--json",
        "out.jsonl",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and "cannot write out.mp4" in result.stderr
    assert sorted(read_directory(tmp_path)) == ["noise.mp4", "out.jsonl"]
    frames = [json.loads(line)["frame"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert frames == list(range(len(frames))) and len(frames) >= 2


@pytest.mark.integration
def test_a_later_run_removes_a_killed_runs_temporary_files_and_no_others(cli, tmp_path, sample_path):
    run_ffmpeg("-f lavfi -i testsrc=size=64x64:rate=30:duration=300 -preset ultrafast", tmp_path / "long.mp4")
    (tmp_path / ".edgepose-settings").write_text("the user's own")
    command = [*EDGEPOSE, "run", "long.mp4", "--json", "out.jsonl", "--save", "out.mp4"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            while len(list(tmp_path.glob(".edgepose-*.*"))) < 2:
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(signal.SIGSTOP)
            cli.succeeds("run", sample_path, "--json", tmp_path / "other.jsonl")
            assert len(list(tmp_path.glob(".edgepose-*.*"))) == 2  # their process is alive
        finally:
            process.kill()
    cli.succeeds("run", sample_path, "--json", tmp_path / "out.jsonl")
    assert [path.name for path in tmp_path.glob(".*")] == [".edgepose-settings"]
