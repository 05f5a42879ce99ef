import json
import os
import shutil
import signal
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support.files import HOURGLASS_CHECKPOINT, HOURGLASS_ONNX
from tests.support.people import write_video

EDGEPOSE = [sys.executable, "-m", "edgepose"]


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def count_frames(path):
    capture = cv2.VideoCapture(str(path))
    count = 0
    while capture.read()[0]:
        count += 1
    return count


@pytest.fixture
def video_path(tmp_path, person_frame):
    return write_video(tmp_path / "clip.mp4", [np.roll(person_frame, 4 * index, 1) for index in range(12)])


@pytest.fixture
def long_video_path(shared_files, person_frame):
    return shared_files.get_or_create("long.mp4", lambda path: write_video(path, [person_frame[::4, ::4]] * 3000))


def test_an_image_is_drawn_and_listed(cli, tmp_path, sample_path):
    (line,) = parse_json_lines(cli.succeeds("run", sample_path, "--json", "-", "--save", tmp_path / "new/out.png"))
    (person,) = line["people"]
    assert (line["width"], np.shape(person["keypoints"]), "id" in person) == (480, (17, 2), False)
    assert (cv2.imread(str(tmp_path / "new/out.png")) != cv2.imread(str(sample_path))).any()


def test_a_video_gives_a_json_line_and_an_output_frame_per_input_frame(cli, tmp_path, video_path):
    cli.succeeds("run", video_path, "--track", "--json", tmp_path / "out.jsonl", "--save", tmp_path / "out.mp4")
    lines = parse_json_lines((tmp_path / "out.jsonl").read_text())
    assert [(line["frame"], line["time"], line["people"][0]["id"]) for line in lines] == [
        (n, n / 10, 1) for n in range(12)
    ]
    assert count_frames(tmp_path / "out.mp4") == 12


def test_a_directory_is_read_in_natural_order_and_other_files_are_skipped(cli, tmp_path, sample_path):
    for name in ("f10.JPG", "f9.jpg", "fötö 1.jpeg"):
        shutil.copy(sample_path, tmp_path / name)
    for name in ("._f9.jpg", "notes.txt"):
        (tmp_path / name).write_text("clutter")
    lines = parse_json_lines(cli.succeeds("run", tmp_path, "--json", "-", "--save", tmp_path / "out"))
    assert [os.path.basename(line["source"]) for line in lines] == ["f9.jpg", "f10.JPG", "fötö 1.jpeg"]
    assert len(list((tmp_path / "out").iterdir())) == 3


def write_exif_rotated(path, bgr):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(bgr[..., ::-1])).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("grey.png", lambda path, bgr: cv2.imwrite(path, bgr[..., 0])),
        ("grey16.png", lambda path, bgr: cv2.imwrite(path, bgr[..., 0].astype(np.uint16) * 257)),
        ("grey16.tif", lambda path, bgr: cv2.imwrite(path, bgr[..., 0].astype(np.uint16) * 257)),
        ("grey16.pgm", lambda path, bgr: cv2.imwrite(path, bgr[..., 0].astype(np.uint16) * 257)),
        ("colour16.png", lambda path, bgr: cv2.imwrite(path, bgr.astype(np.uint16) * 257)),
        ("colour16.tif", lambda path, bgr: cv2.imwrite(path, bgr.astype(np.uint16) * 257)),
        ("alpha.png", lambda path, bgr: cv2.imwrite(path, cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA))),
        ("rotated.png", write_exif_rotated),
        ("png-named.jpg", lambda path, bgr: Image.fromarray(bgr[..., ::-1]).save(path, "PNG")),
        ("no-suffix", lambda path, bgr: Image.fromarray(bgr[..., ::-1]).save(path, "PNG")),
    ],
)
def test_every_image_format_gives_the_same_poses_as_the_array(cli, tmp_path, person_frame, estimator, name, write):
    bgr = np.repeat(person_frame[..., 1:2], 3, 2) if "grey" in name else person_frame
    write(str(tmp_path / name), bgr)
    (line,) = parse_json_lines(cli.succeeds("run", tmp_path / name, "--json", "-", "--backend", "onnxruntime"))
    assert line["people"] and line["people"] == estimator(bgr).to_dict()["people"]


@pytest.mark.parametrize("corruption", ["missing", "empty", "half", "text"])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.mp4", "a.avi", "a.mkv", "a.onnx", "a.pt", "a.engine"])
def test_an_invalid_file_gives_a_one_line_error_and_keeps_existing_output(
    cli, tmp_path, person_frame, sample_path, name, corruption
):
    path = tmp_path / name
    existing_json = tmp_path / "earlier.jsonl"
    existing_model = tmp_path / "earlier.onnx"
    is_model = path.suffix in (".onnx", ".pt", ".engine")
    if is_model:
        shutil.copy(HOURGLASS_CHECKPOINT if path.suffix == ".pt" else HOURGLASS_ONNX, path)
    elif path.suffix in (".jpg", ".png"):
        cv2.imwrite(str(path), person_frame)
    else:
        write_video(path, [np.roll(person_frame, 9 * index, 1) for index in range(8)])
    content = path.read_bytes()
    path.unlink()
    if corruption != "missing":
        path.write_bytes({"empty": b"", "half": content[: len(content) // 2], "text": b"not found\n" * 999}[corruption])
    existing_json.write_text("earlier")
    existing_model.write_text("earlier")
    commands = [("run", path, "--json", existing_json)]
    if is_model:
        commands = [
            ("run", sample_path, "--model", path, "--json", existing_json),
            ("info", path),
            ("convert", path, "-o", existing_model),
        ]
    for command in commands:
        error = cli.refused(*command)
        assert name in error or "torch" in error
    assert existing_json.read_text() == existing_model.read_text() == "earlier"
    assert set(tmp_path.iterdir()) <= {path, existing_json, existing_model}


@pytest.mark.parametrize("size", ["0x0", "100x100", "-64", "64x", "big", "99968x64"])
def test_an_invalid_size_gives_a_one_line_error(cli, tmp_path, size):
    assert "size" in cli.refused("convert", "-o", tmp_path / "m.onnx", "--size", size)


def test_wrong_file_types_and_invalid_options_give_one_line_errors(cli, tmp_path, sample_path, video_path):
    (tmp_path / "notes.txt").write_text("some words\n" * 999)
    for arguments in (
        ("run", HOURGLASS_ONNX),
        ("run", tmp_path / "notes.txt"),
        ("run", sample_path, "--model", sample_path),
        ("run", sample_path, "--model", tmp_path),
        ("run", sample_path, "--save", tmp_path / "out.mp4"),
        ("run", sample_path, "--json", tmp_path),
        ("run", sample_path, "--threshold", "high"),
        ("run", video_path, "--save", tmp_path / "out.jpg"),
        ("run", video_path, "--save", video_path / "out.mp4"),
        ("convert", "-o", tmp_path / "m.txt"),
        ("convert", "ds-hourglass", "-o", tmp_path / "m.onnx", "--batch", 4),
        ("convert", "-o", tmp_path / "m.onnx", "--stages", 9),
        ("eval", "--labels", sample_path),
        ("fly",),
    ):
        cli.refused(*arguments)


def test_no_input_is_ever_overwritten(cli, tmp_path, sample_path, video_path):
    image = shutil.copy(sample_path, tmp_path / "a.jpg")
    model = shutil.copy(HOURGLASS_ONNX, tmp_path / "m.onnx")
    (tmp_path / "link.mp4").symlink_to(video_path)
    for arguments in (
        ("run", image, "--save", image),
        ("run", tmp_path, "--save", tmp_path),
        ("run", video_path, "--save", tmp_path / "link.mp4"),
        ("run", image, "--model", model, "--json", model),
        ("convert", model, "-o", model),
    ):
        assert "would be lost" in cli.refused(*arguments)


def test_an_oversized_image_is_rejected_from_its_header(cli, tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 12000 12000 255 ")
    assert "exceeds the maximum" in cli.refused("run", tmp_path / "huge.pgm")


def start_edgepose(*arguments, is_ready):
    process = subprocess.Popen(
        [*EDGEPOSE, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    while not is_ready():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    return process


@pytest.mark.integration
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("has_existing_output", [False, True])
def test_a_signal_leaves_valid_output_and_keeps_existing_files(
    tmp_path, long_video_path, signal_number, has_existing_output
):
    output_video = tmp_path / "out.mp4"
    json_path = tmp_path / "out.jsonl"
    if has_existing_output:
        json_path.write_text("earlier")
    process = start_edgepose(
        "run", long_video_path, "--save", output_video, "--json", json_path,
        is_ready=lambda: any(path.stat().st_size > 3000 for path in tmp_path.glob(".edgepose-*.jsonl")),
    )  # fmt: skip
    process.send_signal(signal_number)
    assert process.wait() == 130 and not list(tmp_path.glob(".edgepose*"))
    if has_existing_output:
        assert json_path.read_text() == "earlier"
    else:
        assert 0 < len(parse_json_lines(json_path.read_text())) == count_frames(output_video) < 3000


@pytest.mark.integration
def test_a_closed_pipe_gives_a_one_line_error(long_video_path):
    process = start_edgepose("run", long_video_path, "--json", "-", is_ready=lambda: True)
    json.loads(process.stdout.readline())
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (2, "edgepose: cannot write the output: Broken pipe\n")


@pytest.mark.integration
@pytest.mark.parametrize("option", [("--save", "out.mp4"), ("--save", "out.avi"), ("--json", "out.jsonl")])
def test_a_full_disk_gives_a_one_line_error_and_leaves_no_files(cli, tmp_path, video_path, option):
    size_limited_script = (
        "from resource import *; setrlimit(RLIMIT_FSIZE, (3000, 3000)); from edgepose.cli import main; main()"
    )
    # Write Numba's cache before the file size is limited.
    cli.succeeds("run", video_path, "--frames", 1)
    result = subprocess.run(
        [sys.executable, "-c", size_limited_script, "run", video_path, *option],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (
        result.returncode == 2 and result.stderr.startswith("edgepose: cannot write") and result.stderr.count("\n") == 1
    )
    assert [path.name for path in tmp_path.iterdir()] == ["clip.mp4"]


def test_boxes_come_from_a_coco_detections_file(cli, data, tmp_path, person_frame):
    cv2.imwrite(str(tmp_path / "000000000139.jpg"), person_frame)
    entries = [
        {"image_id": 139, "category_id": category_id, "bbox": [220, 80, 340, 490], "score": 0.9}
        for category_id in (1, 18)
    ]
    (tmp_path / "boxes.json").write_text(json.dumps(entries))
    model = ("--model", data / "models/tinypose-256x192.onnx", "--recipe", "conversion/tinypose.toml")
    (line,) = parse_json_lines(cli.succeeds("run", tmp_path, *model, "--boxes", tmp_path / "boxes.json", "--json", "-"))
    (person,) = line["people"]
    assert person["box"] == [220, 80, 560, 570] and person["keypoints"][0] == pytest.approx([425, 189], abs=12)
    (line,) = parse_json_lines(cli.succeeds("run", tmp_path, *model, "--json", "-"))
    assert [person["keypoints"][0] for person in line["people"]] == [pytest.approx([425, 189], abs=12)]


@pytest.mark.integration
def test_bench_step_times_sum_to_the_total(cli):
    result = json.loads(cli.succeeds("bench", "--frame", "480p", "--runs", 1, "--json", "-"))
    *steps, total = (latency["median_ms"] for latency in result["steps"].values())
    assert list(result["steps"]) == ["pre-processing", "copies", "network", "decoding", "total"]
    assert sum(steps) == pytest.approx(total) and result["people_a_frame"] == 1 and result["peak_memory_mb"] > 50
