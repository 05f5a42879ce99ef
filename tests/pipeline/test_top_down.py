"""The default model: a person detector and a pose network."""

import json
import shutil

import cv2
import numpy as np
import pytest

from edgepose import InputError, ModelError, PoseEstimator, convert, read_image
from edgepose.model_files.engine_file import load_engines
from edgepose.model_files.onnx_file import parse_networks
from edgepose.model_files.paths import SAMPLES_DIRECTORY, resolve_model_path

TORSO = [5, 6, 11, 12]


@pytest.fixture(scope="module")
def crowd():
    person_frame = cv2.resize(read_image(SAMPLES_DIRECTORY / "cameraman.jpg"), (360, 360), interpolation=cv2.INTER_AREA)
    return np.tile(person_frame, (2, 3, 1))


def create_cpu_estimator(model=None, **options):
    return PoseEstimator(model, backend="onnxruntime", **options)


def test_people_beyond_refine_keep_detector_keypoints(estimator, crowd):
    expected = estimator(crowd)
    limited_estimator = create_cpu_estimator(refine=2)
    crop_counts = []
    pose_runner = limited_estimator.model.stages[1].runner
    pose_runner.set_batched_input_crops = lambda parts, rgb, set_crops=pose_runner.set_batched_input_crops: (
        crop_counts.append(len(parts[0][1])),
        set_crops(parts, rgb),
    )
    poses = limited_estimator(crowd)
    detector = estimator.model.detector
    assert len(poses) == len(detector(crowd, None, detector.threshold))  # no pose network rejects the uncropped boxes
    assert len(expected) == 6 and crop_counts == [2] and poses.scores.min() >= limited_estimator.threshold
    errors = np.linalg.norm(poses.keypoints[:6, None, 5:7] - expected.keypoints[None, :, 5:7], axis=3).max(2).min(1)
    assert (errors[:2] < 0.01).all() and (errors[2:] > 0.01).all() and errors.max() < 40


def test_boxes_skip_detector_and_keep_their_order(estimator, crowd):
    expected = estimator(crowd)[::-1]
    poses = estimator(crowd, [*expected.boxes, (330, 0, 400, 30)])
    np.testing.assert_allclose(poses.keypoints[:-1], expected.keypoints, atol=0.01)
    assert poses.scores[-1] < 0.1


def test_out_of_frame_ankles_score_zero(estimator):
    (person,) = estimator(read_image(SAMPLES_DIRECTORY / "admiral.jpg"))
    assert person["nose"].score > 0.5 and person["left_ankle"].score == person["right_ankle"].score == 0


def test_majority_of_lying_people_are_detected(estimator, upright_people):
    """DS-Hourglass detects under 10% of them."""
    is_detected = []
    for frame in upright_people:
        x, y = estimator(frame).keypoints[0, TORSO].T
        max_index = len(frame) - 1
        for quarter_turns, torso in ((1, (y, max_index - x)), (3, (max_index - y, x))):
            keypoints = estimator(np.rot90(frame, quarter_turns).copy()).keypoints[:, TORSO]
            is_detected.append((np.linalg.norm(keypoints - np.transpose(torso), axis=2) < 20).all(1).any())
    assert np.mean(is_detected) > 2 / 3


def test_majority_of_head_down_people_keep_their_left_and_right(estimator, upright_people):
    is_detected = []
    for frame in upright_people:
        expected = np.array(frame.shape[1::-1]) - 1 - estimator(frame).keypoints[0, TORSO]
        keypoints = estimator(np.rot90(frame, 2).copy()).keypoints[:, TORSO]
        is_detected.append((np.linalg.norm(keypoints - expected, axis=2) < 20).all(1).any())
    assert np.mean(is_detected) > 2 / 3


@pytest.mark.integration
def test_batched_rotation_retry_matches_single_calls(estimator, upright_people, monkeypatch):
    frames = [np.rot90(frame, quarter_turns).copy() for frame in upright_people for quarter_turns in (1, 0, 2, 3)]
    batched_keypoints = np.concatenate([poses.keypoints for poses in estimator.batch(frames)])
    np.testing.assert_allclose(
        batched_keypoints, np.concatenate([estimator(frame).keypoints for frame in frames]), atol=0.1
    )
    monkeypatch.setattr(
        estimator.model.stages[1].family, "select_quarter_turns", lambda poses: np.zeros(len(poses), int)
    )
    assert not np.array_equal(batched_keypoints, np.concatenate([poses.keypoints for poses in estimator.batch(frames)]))


def test_detector_argument_replaces_bundled_detector(estimator, person_frame):
    np.testing.assert_allclose(
        create_cpu_estimator(detector="ds-hourglass")(person_frame)[0]["nose"][:2],
        estimator(person_frame)[0]["nose"][:2],
        atol=8,
    )


@pytest.mark.parametrize(("model", "refine"), [("ds-hourglass", 4), (None, -1), (None, 1.5)])
def test_invalid_refine_is_rejected(model, refine):
    with pytest.raises(InputError, match="refine"):
        create_cpu_estimator(model, refine=refine)


@pytest.mark.integration
def test_one_onnx_file_holds_both_networks_and_options_reach_the_right_one(cli, tmp_path, person_frame):
    convert(None, tmp_path / "m.onnx", size="192x320", batch=2, precision="fp32", verify=False)
    detector_spec, pose_spec = (network.spec for network in parse_networks((tmp_path / "m.onnx").read_bytes(), ""))
    assert (detector_spec.input_size, detector_spec.max_batch, pose_spec.input_size, pose_spec.max_batch) == (
        (192, 320),
        1,
        (192, 128),
        2,
    )
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"] and len(
        create_cpu_estimator(tmp_path / "m.onnx")(person_frame)
    ) == 1
    assert json.loads(cli.succeeds("info", tmp_path / "m.onnx", "--json", "-"))["refiner_spec"]["max_batch"] == 2


@pytest.mark.integration
def test_engine_has_two_plans_and_only_detector_uses_dla(install_fake, tmp_path, person_frame):
    install_fake("fake-jetpack-5")
    convert(None, tmp_path / "a/pose.engine", size="192x320", dla=0, verify=False)
    assert [engine.dla_core for engine in load_engines(tmp_path / "a/pose.engine")] == [0, None]
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert len(PoseEstimator(tmp_path / "b/pose.engine")(person_frame)) == 1
    (tmp_path / "b/pose.refiner.engine").unlink()
    with pytest.raises(ModelError, match=r"pose\.refiner\.engine"):
        PoseEstimator(tmp_path / "b/pose.engine")


@pytest.mark.integration
def test_corrupt_pose_network_fails_verification(tmp_path):
    from edgepose.calibration.images import create_cpu_runners
    from edgepose.conversion.verification.reference import Reference
    from edgepose.conversion.verification.samples import generate_wide_samples
    from edgepose.graph import editing
    from edgepose.graph.models import read_graphs
    from tests.support.models import change_constant

    graphs = read_graphs(resolve_model_path(None).read_bytes(), "")
    reference = Reference(create_cpu_runners(graphs), generate_wide_samples(editing.read_spec(graphs[0]))[:2])
    assert reference.compare(create_cpu_runners(graphs), "it", 1).passed
    change_constant(graphs[1], graphs[1].graph.node[-1].input[2], lambda bias: bias + 0.5 * (np.arange(86) // 17 == 1))
    assert not reference.compare(create_cpu_runners(graphs), "it", 1).passed
