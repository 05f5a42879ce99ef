"""`run --labels-out` writes labels that read back as the poses, and changes no existing file."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from edgepose import Poses, Skeleton, read_image
from edgepose.datasets.formats import read_labels
from edgepose.datasets.writing import LabelledImage, open_labels_sink
from tests.support.interrupts import interrupt_second_frame

pytest.importorskip("yaml")
parametrize_formats = pytest.mark.parametrize("name", ["labels.json", "data.yaml"])
EXIF_ORIENTATION = 274


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def create_image(skeleton, class_id=None):
    """Return a 100 x 200 image whose person has a labelled, an uncertain and an out-of-frame keypoint."""
    keypoints = [[(10.5, 20.25), (30, 40), (250, 40)]]
    classes = None if class_id is None else [class_id]
    poses = Poses(keypoints, [[0.9, 0.1, 0.9]], [0.8], [[-5, 10, 260, 90]], None, skeleton, classes)
    return LabelledImage("frame", (100, 200), poses, None, lambda: np.zeros((100, 200, 3), np.uint8))


@pytest.mark.parametrize("name", ["labels.json", "data.yaml", "out/deep/labels.json", "images/data.yaml"])
def test_labels_read_back_as_the_poses(cli, sample_path, name):
    Path("images/night").mkdir()
    Path("labels").mkdir()
    Path("labels/a.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    with Image.open(sample_path) as image:
        image.save("images/a.jpg")
        image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save("images/a.png")
        image.resize((240, 256)).save("images/night/a.jpg")
        image.resize((240, 256)).save("images/c:\\odd.tif")
        exif = Image.Exif()
        exif[EXIF_ORIENTATION] = 6
        image.resize((3360, 3584), Image.Resampling.NEAREST).rotate(90, expand=True).save("images/big.jpg", exif=exif)
    Image.new("RGB", (64, 48)).save("images/nobody.jpg")
    original = read_tree()
    output = cli.succeeds("run", "images", "images/night", "--labels-out", name, "--json", "-")

    assert original.items() <= read_tree().items()
    assert "Model-labelled" in Path(name).read_text()
    labels = read_labels(Path(name))
    records = [json.loads(line) for line in output.splitlines()]
    assert len(labels.images) == len(records) == 6
    images = {read_image(image.path)[::8, ::8].mean(): image for image in labels.images}
    for record in records:
        pixels = read_image(record["source"])
        image = images.pop(min(images, key=lambda mean: abs(mean - pixels[::8, ::8].mean())))
        poses = Poses.from_json(record)
        assert labels.skeleton == poses.skeleton
        assert image.size == pixels.shape[:2] == read_image(image.path).shape[:2]
        assert len(image.people) == len(poses) and bool(len(poses)) != ("nobody" in record["source"])
        for annotation, person in zip(image.people, poses):
            assert annotation.labelled[:7].all()
            np.testing.assert_allclose(
                annotation.joints[annotation.labelled, :2], person.keypoints[annotation.labelled], atol=0.02
            )


@parametrize_formats
def test_eval_scores_the_model_perfectly_on_its_own_labels(cli, sample_path, name):
    pytest.importorskip("pycocotools")
    shutil.copy(sample_path, "images")
    cli.succeeds("run", "images", "--labels-out", name)
    assert json.loads(cli.succeeds("eval", "--labels", name, "--json", "-"))["AP"] == pytest.approx(100)


@parametrize_formats
def test_training_reads_the_frames_of_a_video(cli, sample_path, name):
    data = pytest.importorskip("edgepose.training.data")
    frame = read_image(sample_path)
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter_fourcc(*"MJPG"), 30, frame.shape[1::-1])
    for image in (frame, frame[:, ::-1]):
        writer.write(image)
    writer.release()
    cli.succeeds("run", "clip.avi", "--labels-out", name)
    first, second = data.read_training_labels([Path(name)], None, "train", None).images
    assert [first.path.name, second.path.name] == ["clip_000000.jpg", "clip_000001.jpg"]
    assert cv2.PSNR(read_image(second.path), frame[:, ::-1].copy()) > 28
    assert first.people[0].joints[0, 0] + second.people[0].joints[0, 0] == pytest.approx(frame.shape[1], abs=10)


@parametrize_formats
def test_a_custom_skeleton_and_class_read_back(name):
    skeleton = Skeleton.from_dict({"joints": ["left_paw", "right_paw", "no"]})
    with open_labels_sink(Path(name), skeleton, ["cat", "dog: #1"]) as add_image:
        add_image(create_image(skeleton, class_id=1))
    labels = read_labels(Path(name), classes=["dog: #1"])
    (person,) = labels.images[0].people
    assert (labels.skeleton.joints, labels.skeleton.mirror_pairs) == (skeleton.joints, ((0, 1),))
    np.testing.assert_allclose(person.joints, [(10.5, 20.25, 2), (0, 0, 0), (0, 0, 0)], atol=1e-3)
    np.testing.assert_allclose(person.box, (0, 10, 200, 90), atol=1e-3)


@parametrize_formats
def test_existing_labels_are_never_replaced(cli, sample_path, name):
    cli.succeeds("run", sample_path, "--labels-out", name)
    original = read_tree()
    assert "--labels-out never replaces" in cli.refused("run", sample_path, "--labels-out", name)
    assert read_tree() == original
    Path(name).unlink()
    cli.succeeds("run", sample_path, "--labels-out", name)
    assert all(read_tree()[path] == content for path, content in original.items() if path != Path(name))
    read_labels(Path(name)).require_images()


@parametrize_formats
def test_a_failure_leaves_nothing_and_a_concurrent_file_is_kept(name):
    path = Path(name)
    skeleton = Skeleton.from_dict({"joints": ["a", "b", "c"]})
    with pytest.raises(RuntimeError), open_labels_sink(path, skeleton) as add_image:
        add_image(create_image(skeleton))
        raise RuntimeError
    assert os.listdir() == ["images"]
    with open_labels_sink(path, skeleton) as add_image:
        add_image(create_image(skeleton))
        path.write_text("other labels")
    assert path.read_text() == "other labels"
    read_labels(Path(f"{path.stem}-2{path.suffix}")).require_images()


@parametrize_formats
def test_an_interrupted_run_keeps_its_labels(cli, monkeypatch, sample_path, name):
    for index in range(4):
        shutil.copy(sample_path, f"images/{index}.jpg")
    interrupt_second_frame(monkeypatch)
    assert cli("run", "images", "--labels-out", name).status == 130
    labels = read_labels(Path(name))
    assert [image.path.name for image in labels.images] == ["0.jpg", "1.jpg"]
    labels.require_images()


@parametrize_formats
def test_blur_faces_applies_to_the_labelled_images(cli, sample_path, name):
    cli.succeeds("run", sample_path, "--labels-out", name, "--blur-faces")
    face = np.s_[90:160, 190:260]
    (image,) = read_labels(Path(name)).images
    assert cv2.PSNR(read_image(image.path)[face].copy(), read_image(sample_path)[face].copy()) < 20


def test_an_unknown_format_is_refused(cli, sample_path):
    assert ".yaml for YOLO" in cli.refused("run", sample_path, "--labels-out", "labels.txt")
    assert ".json for COCO" in cli.refused("run", sample_path, "--labels-out", "-")
