import json

import cv2
import numpy as np
import pytest

from edgepose import InputError, ModelSpec
from edgepose.datasets.formats import read_labels
from edgepose.evaluation.lowres import compute_lowres_scores, plot_lowres
from edgepose.pipeline.single_network import Pipeline
from tests.support.models import RedSpotRunner, make_red_spot_image
from tests.support.people import build_coco_document, create_standing_poses


@pytest.mark.parametrize(
    ("directory", "suffix", "metric", "expected"),
    [
        ("coco", "json", "coco", {"AP": 37.85, "AP50": 59.29, "AP75": 39.47, "AR": 42.28}),
        ("mpii-pckh", "mat", "pckh", {"PCKh@0.5": 89.09, "mean_of_joints": 88.64, "head_top": 96.79, "wrist": 85.32}),
        ("mpii-multi", "mat", "mpii-map", {"mAP": 79.31346}),
    ],
)
def test_scorers_reproduce_published_results(cli, data, directory, suffix, metric, expected):
    truth, predictions = (data / "data/scorers" / directory / f"{name}.{suffix}" for name in ("truth", "predictions"))
    scores = json.loads(
        cli.succeeds("eval", "--labels", truth, "--predictions", predictions, "--metric", metric, "--json", "-")
    )
    scores.update(scores.get("by_part", {}))
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize(
    ("name", "keypoint_count", "person_count", "first_keypoint"),
    [
        ("mmpose/test_coco.json", 17, 14, (367, 81)),
        ("mmpose/test_ochuman.json", 17, 5, (371.57, 188.87)),
        ("mmpose/test_crowdpose.json", 14, 5, (0, 0)),
        ("mmpose/test_aic.json", 14, 9, (313, 201)),
        ("mmpose/test_mpii.json", 16, 5, (803, 710)),
        ("cvat/person_keypoints_default.json", 13, 2, (440.1, 347.25)),
        ("datumaro/coco_person_keypoints/annotations/person_keypoints_train.json", 3, 1, (0, 0)),
        ("datumaro/coco_person_keypoints/annotations/person_keypoints_val.json", 3, 2, None),
        ("datumaro/mpii_dataset/mpii_human_pose_v1_u12_1.mat", 16, 4, (619, 393)),
        ("datumaro/mpii_json_dataset/dataset_with_numpy_files/mpii_annotations.json", 16, 3, (619, 393)),
        ("datumaro/mpii_json_dataset/dataset_wo_numpy_files/mpii_annotations.json", 16, 3, (619, 393)),
        ("cvat-datumaro/yolov8_pose/data.yaml", 3, 1, (1.5, 2)),
        ("cvat-datumaro/yolov8_pose_two_values_per_point/data.yaml", 3, 1, (1.5, 2)),
        ("../lsp/joints.mat", 14, 2000, None),
    ],
)
def test_other_tools_label_files_load(data, name, keypoint_count, person_count, first_keypoint):
    labels = read_labels(data / "data/formats" / name)
    people = [person for image in labels.images for person in image.people]
    assert (len(labels.skeleton), len(people)) == (keypoint_count, person_count)
    assert first_keypoint is None or people[0].joints[0, :2] == pytest.approx(first_keypoint, abs=0.01)
    if "datumaro" in name or "lsp" in name:
        labels.require_images()


def test_detections_file_is_rejected_as_labels(data):
    with pytest.raises(InputError, match="`boxes`"):
        read_labels(data / "data/formats/mmpose/test_coco_det_AP_H_56.json")


@pytest.fixture
def two_people(tmp_path):
    truth = create_standing_poses((150, 200), (450, 200)).keypoints
    (tmp_path / "labels.json").write_text(json.dumps(build_coco_document({"a.png": ((400, 600), truth)})), "utf-8-sig")

    def build_arguments(points, image_id=1):
        rows = [np.column_stack([keypoints, np.ones(len(keypoints))]).ravel().tolist() for keypoints in points]
        (tmp_path / "predictions.json").write_text(
            json.dumps([{"image_id": image_id, "keypoints": row, "score": 0.9} for row in rows])
        )
        return (
            "eval",
            "--labels",
            tmp_path / "labels.json",
            "--predictions",
            tmp_path / "predictions.json",
            "--json",
            "-",
        )

    return truth, build_arguments


def test_per_keypoint_metrics_on_worked_example(cli, two_people):
    truth, build_arguments = two_people
    predictions = truth[::-1].copy()
    predictions[0, 9] += 300
    pck = json.loads(cli.succeeds(*build_arguments(predictions), "--metric", "pck"))
    assert (pck["PCK@0.2"], pck["by_joint"]["left_wrist"], pck["by_part"]["wrist"]) == (
        pytest.approx(3300 / 34),
        50,
        75,
    )
    coco = json.loads(cli.succeeds(*build_arguments(predictions)))
    assert (coco["AP50"], coco["by_joint"]["left_wrist"]) == pytest.approx((100, 50))
    assert json.loads(cli.succeeds(*build_arguments([])))["AP"] == 0


def test_predictions_that_mismatch_labels_are_rejected(cli, two_people):
    truth, build_arguments = two_people
    assert "image 7" in cli.refused(*build_arguments(truth, image_id=7))
    assert "14 keypoints" in cli.refused(*build_arguments(truth[:, :14]))
    assert "head boxes" in cli.refused(*build_arguments(truth), "--metric", "pckh")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 .5 .5 .2 .2 .1 .1 2", "2 keypoints need 11"),
        ("0 50 50 20 20 9 9 2 8 8 2", "not normalised"),
        ("0,5", "numbers"),
    ],
)
def test_invalid_yolo_line_is_reported_with_line_number(tmp_path, line, message):
    for directory in ("images", "labels"):
        (tmp_path / directory).mkdir()
    cv2.imwrite(str(tmp_path / "images/a.png"), np.zeros((50, 100, 3), np.uint8))
    (tmp_path / "data.yaml").write_text(
        "path: /on/another/machine\ntrain: images\nkpt_shape: [2, 3]\nflip_idx: [1, 0]\n"
    )
    valid_line = "0 .5 .5 .2 .2 .4 .4 2 .6 .6 1\r\n\r\n"
    (tmp_path / "labels/a.txt").write_text(valid_line, "utf-8-sig")
    labels = read_labels(tmp_path / "data.yaml")
    assert labels.images[0].people[0].joints.tolist() == [[40, 20, 2], [60, 30, 1]] and labels.skeleton.mirrored() == (
        1,
        0,
    )
    (tmp_path / "labels/a.txt").write_text(valid_line + line)
    with pytest.raises(InputError, match=f"line 3.*{message}"):
        read_labels(tmp_path / "data.yaml")


@pytest.mark.integration
def test_the_lowres_protocol_maps_back_exactly_and_sets_the_guide(tmp_path):
    document = build_coco_document({"a.png": ((401, 603), np.full((2, 17, 2), (310.0, 190.0)))})
    document["annotations"][0].update(bbox=[240, 60, 130, 290], area=9000)
    document["annotations"][1].update(bbox=[300, 180, 30, 30], area=900)
    (tmp_path / "labels.json").write_text(json.dumps(document))
    cv2.imwrite(str(tmp_path / "a.png"), make_red_spot_image((401, 603), 310, 190, 30))
    fusion = {"small_inputs": (2, 4), "guide_limits": (128.0, 64.0), "interpolation": "cubic"}
    runner = RedSpotRunner(
        ModelSpec(decoder="heatmap", multi_person=False, input_size=(64, 64), fit_to_frame=False, **fusion)
    )
    scores = compute_lowres_scores(read_labels(tmp_path / "labels.json"), Pipeline(runner))
    assert scores == pytest.approx({"AP_24x18": 100, "AP_32x24": 100, "AP_48x36": 100, "AP_64x48": 100, "people": 1})
    assert all(smallest[..., 3].all() for _, _, smallest in runner.batches)
    plot_lowres({"a $model": scores}, tmp_path / "plot.png")
    assert cv2.imread(str(tmp_path / "plot.png")).std() > 5


@pytest.mark.slow
def test_bundled_model_reaches_model_card_ap(cli, data):
    assert (
        json.loads(cli.succeeds("eval", "--labels", data / "data/coco-dev/annotations.json", "--json", "-"))["AP"]
        >= 50.4
    )
