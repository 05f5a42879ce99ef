"""The Triton model's logic, without a server."""

import importlib
import shutil
import subprocess
from contextlib import closing

import cv2
import numpy as np
import pytest

from edgepose import InputError, ModelError, PoseEstimator, Poses, convert
from edgepose.backends.onnxruntime import runner
from tests.support.triton import MODEL_DIRECTORY, copy_deployment

pose_service = importlib.import_module("deploy.triton.models.pose.1.pose_service")  # `1` is not an identifier


def build_config(instance_counts=(1,), **parameters):
    return {
        "instance_group": [{"count": count} for count in instance_counts],
        "parameters": {name: {"string_value": text} for name, text in parameters.items()},
    }


@pytest.fixture
def version_directory(tmp_path, tiny_cascade):
    shutil.copy(tiny_cascade, tmp_path / "model.onnx")
    return tmp_path


@pytest.fixture(autouse=True)
def opencv_thread_counts(monkeypatch):
    """Record the calls of `cv2.setNumThreads`, which would affect the other tests."""
    thread_counts = []
    monkeypatch.setattr(cv2, "setNumThreads", thread_counts.append)
    return thread_counts


@pytest.mark.parametrize(("instance_counts", "expected_thread_count"), [([2], 3), ([1, 3], 1), ([8], 1)])
def test_instances_divide_the_cores(
    version_directory, monkeypatch, caplog, opencv_thread_counts, instance_counts, expected_thread_count
):
    used_thread_counts = set()
    run = runner.OnnxRuntimeRunner.run

    def run_recorded(self):
        used_thread_counts.add(self._session.get_session_options().intra_op_num_threads)
        return run(self)

    monkeypatch.setattr(pose_service, "get_usable_core_count", lambda: 6)
    config = build_config(instance_counts, backend="onnxruntime")
    with closing(pose_service.PoseService(version_directory, config)) as service:
        monkeypatch.setattr(runner.OnnxRuntimeRunner, "run", run_recorded)
        service.estimate_poses({"frame": np.zeros((1, 64, 64, 3), np.uint8)})
    assert used_thread_counts == {expected_thread_count}
    assert opencv_thread_counts == [expected_thread_count]
    assert ("exceeds the core count 6" in caplog.text) == (sum(instance_counts) > 6)


@pytest.mark.integration
def test_engine_is_served(tmp_path, tiny_cascade, dla_board, person_frame):
    convert(tiny_cascade, tmp_path / "model.engine", precision="fp32", verify=False)
    with PoseEstimator(tmp_path / "model.engine", threshold=0) as estimator:
        expected = estimator(person_frame)
    with closing(pose_service.PoseService(tmp_path, build_config([2], threshold="0"))) as service:
        outputs = service.estimate_poses({"frame": person_frame[np.newaxis]})
    assert len(expected) > 0
    np.testing.assert_array_equal(outputs["keypoints"][0], expected.keypoints)


def test_parameters_become_typed_arguments(version_directory):
    config = build_config(threshold="0.3", tile="640", detector="model.onnx", recipe="rtmpose", EXECUTION_ENV_PATH="e")
    assert pose_service.parse_parameters(config["parameters"], version_directory) == {
        "threshold": 0.3,
        "tile": 640,
        "detector": version_directory / "model.onnx",
        "recipe": "rtmpose",
    }


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"treshold": "0.3"}, "'treshold' in config.pbtxt is unknown"), ({"threshold": "high"}, "'high'; .* float")],
)
def test_invalid_parameter_is_refused(version_directory, parameters, message):
    with pytest.raises(InputError, match=message):
        pose_service.PoseService(version_directory, build_config(**parameters))


def test_two_model_files_are_refused(version_directory):
    (version_directory / "model.engine").touch()
    with pytest.raises(ModelError, match=r"both model\.onnx and model\.engine"):
        pose_service.find_model_file(version_directory)


def test_outputs_are_padded_and_include_classes():
    poses = Poses(np.ones((2, 17, 2)), np.ones((2, 17)), [0.5, 0.25], np.ones((2, 4)), classes=[2, 1])
    outputs = pose_service.build_outputs(poses, min_row_count=3)
    assert outputs["scores"].tolist() == [[0.5, 0.25, 0]]
    assert outputs["classes"].tolist() == [[2, 1, 0]]
    assert {array.dtype for array in outputs.values()} == {np.dtype(np.float32)}


def test_git_ignores_converted_files_only(tmp_path):
    copy_deployment(tmp_path)
    for name in ("model.onnx", "model.scales.json", "model.engine", "model.engine.json", "model.refiner.engine"):
        (tmp_path / MODEL_DIRECTORY / "1" / name).touch()
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    command = ["git", "ls-files", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=tmp_path / MODEL_DIRECTORY / "1", text=True).split()
    assert names == ["model.py", "pose_service.py"]
