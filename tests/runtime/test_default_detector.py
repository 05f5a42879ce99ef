"""A top-down person model gets the bundled detector, and only when it is called without boxes."""

import json

import numpy as np
import pytest

from edgepose import InputError, PoseEstimator
from edgepose.runtime import estimator as estimator_module
from tests.support.exports import write_red_simcc_model
from tests.support.models import write_recipe

BOX = [200, 80, 600, 560]


def write_model(directory, keypoint_count=17, **recipe):
    return {
        "model": write_red_simcc_model(directory / "pose.onnx", keypoint_count, (64, 48)),
        "recipe": write_recipe(directory / "pose.toml", decoder="simcc", **recipe),
        "backend": "onnxruntime",
    }


@pytest.fixture
def loaded_paths(monkeypatch):
    paths = []
    open_runners = estimator_module.open_runners

    def record_load(path, **options):
        paths.append(path)
        return open_runners(path, **options)

    monkeypatch.setattr(estimator_module, "open_runners", record_load)
    return paths


def test_detector_loads_once_at_first_call_without_boxes(tmp_path, person_frame, loaded_paths):
    options = write_model(tmp_path)
    with PoseEstimator(**options) as estimator:
        estimator.warm_up(person_frame.shape[:2])
        in_box = estimator(person_frame, [BOX])
        estimator.batch([person_frame], [[BOX]])
        assert loaded_paths == [options["model"]] and estimator.needs_boxes
        poses = estimator(person_frame)
        assert np.array_equal(estimator(person_frame, [BOX]).keypoints, in_box.keypoints)
        assert len(estimator.batch([person_frame])[0]) == len(poses) == 1
        assert loaded_paths == [options["model"], None]
    with pytest.raises(InputError, match="closed"):
        estimator.model.stages.first.check_open()
    with PoseEstimator(detector="bundled", **options) as explicit:
        assert explicit.threshold == estimator.threshold
        assert explicit(person_frame).to_dict() == poses.to_dict()


@pytest.mark.parametrize("find_every", [1, 2])
def test_stream_loads_detector(tmp_path, person_frame, find_every):
    with PoseEstimator(**write_model(tmp_path)) as estimator:
        assert [len(result.poses) for result in estimator.stream([person_frame] * 2, find_every=find_every)] == [1, 1]


def test_closed_estimator_loads_no_detector(tmp_path, person_frame, loaded_paths):
    estimator = PoseEstimator(**write_model(tmp_path))
    estimator.close()
    with pytest.raises(InputError, match="closed"):
        estimator(person_frame)
    assert None not in loaded_paths


def test_people_at_the_threshold_are_kept(tmp_path, person_frame):
    with PoseEstimator(**write_model(tmp_path)) as estimator:
        estimator.threshold = float(estimator(person_frame).scores[0])
        assert len(estimator(person_frame)) == 1
    with PoseEstimator(refine=0, **write_model(tmp_path)) as estimator:
        assert len(estimator(person_frame)) == 1


@pytest.mark.parametrize(("keypoint_count", "recipe"), [(21, {}), (68, {}), (17, {"skeleton": "ap10k"})])
def test_hand_face_and_animal_models_get_no_detector(tmp_path, person_frame, keypoint_count, recipe):
    with PoseEstimator(**write_model(tmp_path, keypoint_count, **recipe)) as estimator:
        assert estimator.needs_boxes and len(estimator(person_frame, [BOX])) == 1
        with pytest.raises(InputError, match="not a known human body"):
            estimator(person_frame)


def test_run_refuses_hand_model_without_detector(cli, tmp_path, sample_path):
    flags = [f"--{name}={value}" for name, value in write_model(tmp_path, 21).items()]
    assert "--detector, or --boxes" in cli.refused("run", sample_path, *flags)


def test_run_needs_no_detector_option(cli, tmp_path, sample_path):
    flags = [f"--{name}={value}" for name, value in write_model(tmp_path).items()]
    assert len(json.loads(cli.succeeds("run", sample_path, *flags, "--json", "-"))["people"]) == 1
