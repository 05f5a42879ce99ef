import json
import shutil

import cv2
import numpy as np
import pytest

from edgepose import InputError, Skeleton
from edgepose.core.skeletons import COCO17
from edgepose.datasets.formats import read_labels
from edgepose.datasets.labels import build_skeleton
from tests.support.people import build_coco_document, create_standing_poses, write_yolo_dataset

GROUND_TRUTH = create_standing_poses((150, 200), (450, 200)).keypoints


def count_people_per_image(labels):
    return [len(image.people) for image in labels.images]


@pytest.fixture
def score(cli, tmp_path):
    """Return a function that evaluates `GROUND_TRUTH` against a COCO document and returns the AP and stderr."""

    def run_eval(document):
        rows = [np.column_stack([keypoints, np.ones(17)]).ravel().tolist() for keypoints in GROUND_TRUTH]
        (tmp_path / "predictions.json").write_text(
            json.dumps([{"image_id": 1, "keypoints": row, "score": 1} for row in rows])
        )
        (tmp_path / "labels.json").write_text(json.dumps(document))
        result = cli(
            "eval", "--labels", tmp_path / "labels.json", "--predictions", tmp_path / "predictions.json", "--json=-"
        )
        assert result.status == 0 and result.err.count("\n") == 1, result.err
        return round(json.loads(result.out)["AP"]), result.err

    return run_eval


@pytest.fixture
def document():
    return build_coco_document({"a.png": ((400, 600), GROUND_TRUTH)})


def test_label_summary_is_one_line(score, document):
    assert "read 2 people with 17 keypoints in 1 images" in score(document)[1]
    document["annotations"].append({"id": 3, "image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "iscrowd": 1})
    document["annotations"].append({"id": 4, "image_id": 1, "category_id": 18, "bbox": [0, 0, 9, 9]})
    assert "excluded 1 of class 18; 1 crowds" in score(document)[1]


def test_confidences_in_the_visibility_column(score, document):
    for entry in document["annotations"]:
        entry["keypoints"][2::3] = [0.93] * 17
        entry["keypoints"][:24] = [5, 5, 0.01] * 8
    ap, stderr = score(document)
    assert ap == 100 and "16 keypoints with a confidence under 0.5" in stderr


@pytest.mark.parametrize("empty_box", [{"bbox": [0, 0, 0, 0], "area": 0}, {"bbox": [9, 9, -1, -1], "area": -1}])
def test_empty_box_is_derived_from_keypoints(score, document, empty_box):
    for entry in document["annotations"]:
        entry.update(empty_box, keypoints=(np.reshape(entry["keypoints"], (17, 3)) + (0.5, 0, 0)).ravel().tolist())
    ap, stderr = score(document)
    assert ap == 100 and "2 empty boxes" in stderr


def test_numbered_keypoints_in_lexicographic_order(tmp_path, document):
    order = sorted(range(17), key=lambda index: str(index + 1))
    document["categories"][0]["keypoints"] = [str(index + 1) for index in order]
    for entry in document["annotations"]:
        entry["keypoints"] = np.reshape(entry["keypoints"], (17, 3))[order].ravel().tolist()
    (tmp_path / "labels.json").write_text(json.dumps(document))
    for skeleton in (COCO17, build_skeleton([], 17)):
        labels = read_labels(tmp_path / "labels.json").remap_to_skeleton(skeleton, "the model")
        np.testing.assert_allclose(labels.images[0].people[0].joints[:, :2], GROUND_TRUTH[0])


@pytest.mark.parametrize("original_root", ["{}/old", "/home/else/data", "C:\\Users\\else\\data"])
def test_image_directory_overrides_absolute_paths(tmp_path, original_root):
    names = [f"{original_root.format(tmp_path)}/{camera}/a.png" for camera in ("left", "right")]
    (tmp_path / "l.json").write_text(
        json.dumps(build_coco_document({name: ((400, 600), GROUND_TRUTH) for name in names}))
    )
    for directory in ("old/left", "old/right", "new/left", "new/right"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "a.png").touch()
    paths = [image.path for image in read_labels(tmp_path / "l.json", tmp_path / "new").images]
    assert paths == [tmp_path / "new/left/a.png", tmp_path / "new/right/a.png"]
    with pytest.raises(InputError, match="both"):
        read_labels(tmp_path / "l.json", tmp_path / "new/left")


def test_hidden_directories_are_skipped(tmp_path):
    settings = write_yolo_dataset(tmp_path / ".hidden-root")
    for subdirectory in ("images", "labels"):
        shutil.copytree(
            settings.parent / subdirectory / "train", settings.parent / subdirectory / "val/.ipynb_checkpoints"
        )
    assert count_people_per_image(read_labels(settings, split="val")) == [1, 1]


def test_missing_label_files_are_counted(tmp_path):
    settings = write_yolo_dataset(tmp_path)
    for name in ("0.txt", "1.txt"):
        (tmp_path / "labels/train" / name).unlink()
    assert "2 images have no label file" in read_labels(settings).format_summary()


@pytest.mark.parametrize(
    ("names", "has_keypoints", "classes", "expected_counts", "expected_note"),
    [
        ("[person, dog]", True, [], [1, 1], "excluded 1 of class dog"),
        ("{0: player, 1: ball}", False, [], [1, 1], "excluded 1 of class ball"),
        ("[cat, dog]", True, [], [2, 1], "2 of class cat, 1 of class dog are taken as one"),
        ("[person, dog]", True, ["Dog"], [1, 0], "excluded 2 of class person"),
        ("[person, dog]", True, ["0", "dog"], [2, 1], "taken as one"),
    ],
)
def test_classes_are_selected_and_reported(tmp_path, names, has_keypoints, classes, expected_counts, expected_note):
    settings = write_yolo_dataset(tmp_path, f"names: {names}")
    label_path = tmp_path / "labels/val/0.txt"
    other_values = label_path.read_text().split()[1:] if has_keypoints else [".5"] * 4 + ["0"] * 27
    label_path.write_text(f"{label_path.read_text()}1 {' '.join(other_values)}")
    labels = read_labels(settings, None, "val", classes)
    assert count_people_per_image(labels) == expected_counts and expected_note in labels.format_summary()
    with pytest.raises(InputError, match="no class 'horse'"):
        read_labels(settings, None, "val", ["horse"])


def test_image_list_from_another_machine_is_resolved(tmp_path):
    settings = write_yolo_dataset(tmp_path, "train: list.txt")
    (tmp_path / "list.txt").write_text("/content/set/images/train/0.png\n.\\images\\train\\1.png\n")
    assert count_people_per_image(read_labels(settings)) == [1, 1]
    assert cv2.imread(str(read_labels(settings).images[0].path)) is not None


def test_coco_keypoint_subset_inherits_edges_parents_and_sigmas():
    names = ["nose", *(f"{side}_{part}" for part in ("shoulder", "wrist", "hip", "knee") for side in ("left", "right"))]
    for skeleton in (Skeleton.from_dict({"joints": names}), build_skeleton(names, 9)):
        fields = skeleton.to_dict()
        assert fields["parents"]["left_wrist"] == "left_shoulder" and fields["parents"]["right_knee"] == "right_hip"
        assert len(fields["limbs"]) == 8 and ["left_shoulder", "left_hip"] in fields["limbs"]
        assert skeleton.sigmas[:2] == (0.026, 0.079)
    assert Skeleton.from_dict({"joints": names, "parents": {}}).limbs == ()


@pytest.mark.integration
def test_training_validates_on_val_and_reports_matches_and_progress(cli, tmp_path):
    pytest.importorskip("torch")
    options = ("--init", "ds-hourglass", "--stages", 1, "--size", 64, "--crop", 64, "--batch", 2, "--steps", 1)
    result = cli("train", "--labels", write_yolo_dataset(tmp_path), "-o", tmp_path / "run", *options)
    assert result.status == 0 and "4 people in 4 images, validating on 2 images" in result.err
    assert "read 4 people with 9 keypoints" in result.err and "to validate, read 2 people" in result.err
    assert "0 of 9 keypoints matched" in result.err and "kpt_names" in result.err
    assert "nothing was learned" in result.err
