"""Long jobs survive invalid files and interruptions, no output overwrites an input, and no password is shown."""

import json
import os
import shutil
import signal

import cv2
import numpy as np
import pytest

from edgepose import EdgePoseError, PoseEstimator, convert
from edgepose._system.redaction import redact_secrets
from edgepose.media import drawing
from tests.support.files import HOURGLASS_ONNX
from tests.support.people import build_coco_document, create_standing_poses, write_yolo_dataset

BACKEND_OPTIONS = ("--backend", "onnxruntime")


@pytest.fixture
def image_directory(tmp_path):
    (tmp_path / "images").mkdir()
    for index in range(1, 5):
        cv2.imwrite(str(tmp_path / f"images/{index}.jpg"), np.full((18, 96, 3), 40 * index, np.uint8))
    return tmp_path / "images"


def test_an_invalid_file_does_not_affect_other_results(cli, tmp_path, image_directory):
    (image_directory / "2.jpg").write_bytes(b"")
    result = cli("run", image_directory, *BACKEND_OPTIONS, "--json", tmp_path / "out.jsonl", "--save", tmp_path / "out")
    assert result.status == 2 and "2.jpg is empty" in result.err
    assert sorted(os.listdir(tmp_path / "out")) == ["1.jpg", "3.jpg", "4.jpg"]
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 3


def test_several_paths_are_all_read(cli, image_directory):
    lines = cli.succeeds(
        "run", image_directory / "3.jpg", image_directory / "1.jpg", *BACKEND_OPTIONS, "--json", "-"
    ).splitlines()
    assert [json.loads(line)["source"] for line in lines] == [
        str(image_directory / "3.jpg"),
        str(image_directory / "1.jpg"),
    ]


def test_sigint_keeps_completed_images_in_an_existing_directory(cli, monkeypatch, tmp_path, image_directory):
    def draw(frame, poses):
        if frame.mean() > 60:
            signal.raise_signal(signal.SIGINT)
        return frame

    monkeypatch.setattr(drawing, "draw", draw)
    (tmp_path / "out").mkdir()
    assert cli("run", image_directory, *BACKEND_OPTIONS, "--save", tmp_path / "out").status == 130
    assert sorted(os.listdir(tmp_path / "out")) == ["1.jpg", "2.jpg"]


@pytest.fixture
def external_data_model(tmp_path):
    """Return an ONNX model whose weights are in the external file e.onnx.data."""
    onnx = pytest.importorskip("onnx")
    model = onnx.load(str(HOURGLASS_ONNX))
    del model.metadata_props[:]
    onnx.save(model, str(tmp_path / "e.onnx"), save_as_external_data=True, location="e.onnx.data")
    return tmp_path / "e.onnx"


def test_no_output_overwrites_an_indirect_input(cli, tmp_path, image_directory, external_data_model):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/1.jpg").symlink_to(image_directory / "1.jpg")
    labels = tmp_path / "labels.json"
    yolo_config = write_yolo_dataset(tmp_path / "yolo")
    labels.write_text(json.dumps(build_coco_document({"1.jpg": ((18, 96), create_standing_poses((9, 9)).keypoints)})))
    output = ("-o", tmp_path / "m.onnx")
    weights = tmp_path / "e.onnx.data"
    first_image = image_directory / "1.jpg"
    for arguments in (
        ("run", image_directory, "--model", external_data_model, "--json", weights),
        ("run", tmp_path / "links", "--save", image_directory),
        ("convert", external_data_model, *output, "--json", weights),
        ("convert", *output, "--check-images", image_directory, "--json", first_image),
        ("convert", *output, "--calib", labels, "--images", image_directory, "--report", first_image),
        ("bench", image_directory, "--json", first_image),
        ("eval", "--labels", labels, "--images", image_directory, "--json", first_image),
        ("eval", "--labels", yolo_config, "--json", tmp_path / "yolo/labels/val/0.txt"),
    ):
        assert "would be lost" in cli.refused(*arguments)


@pytest.mark.integration
def test_truncated_weights_deep_nesting_and_a_misspelt_option_give_one_line_errors(cli, tmp_path, external_data_model):
    os.truncate(tmp_path / "e.onnx.data", 5000)
    assert "truncated" in cli.refused("convert", external_data_model, "-o", tmp_path / "m.onnx")
    (tmp_path / "deep.toml").write_text("a = " + "[" * 5000 + "]" * 5000)
    assert "deep.toml" in cli.refused("convert", "-o", tmp_path / "m.onnx", "--recipe", tmp_path / "deep.toml")
    for name in ("deep.yaml", "deep.json"):
        (tmp_path / name).write_text("[" * 1500 + "]" * 1500)
        assert name in cli.refused("eval", "--labels", tmp_path / name)
    with pytest.raises(EdgePoseError, match="precison"):
        convert(shutil.copy(HOURGLASS_ONNX, tmp_path), tmp_path / "m.onnx", precison="fp16")


@pytest.mark.parametrize("url", ["rtsp://me:SECRET@127.0.0.1:9/a.mp4", "http://127.0.0.1:9/a?loginuse=a&x=SECRET"])
def test_a_url_passed_to_any_option_has_its_password_redacted(cli, monkeypatch, tmp_path, sample_path, url):
    monkeypatch.chdir(tmp_path)
    for arguments in (
        ("bench", url),
        ("info", url),
        ("eval", "--labels", url),
        (url,),
        *(("convert", "-o", "m.onnx", option, url) for option in ("--calib", "--check-images", "--recipe")),
        *(("run", sample_path, option, url) for option in ("--model", "--save", "--json", "--threshold", "--backend")),
    ):
        assert "SECRET" not in cli.refused(*arguments)
    with pytest.raises(EdgePoseError) as error:
        PoseEstimator(url)
    assert "SECRET" not in str(error.value) and not os.listdir(tmp_path)


def test_every_query_value_is_redacted():
    assert (
        redact_secrets("lost http://cam/v.cgi?loginuse=a&loginpas=b")
        == "lost http://cam/v.cgi?loginuse=***&loginpas=***"
    )
