"""Files that users stored open in every later release. Never regenerate these; add one for each new format."""

from pathlib import Path

import numpy as np
import pytest

from edgepose import PoseEstimator, convert, read_image

STORED_DIRECTORY = Path(__file__).parent / "stored"


def estimate_nose(model, person_frame):
    return PoseEstimator(model, backend="onnxruntime")(person_frame)[0]["nose"][:2]


@pytest.mark.integration
def test_format_1_checkpoint(person_frame):
    pytest.importorskip("torch")
    np.testing.assert_allclose(estimate_nose(STORED_DIRECTORY / "format-1.pt", person_frame), (425, 189), atol=12)


@pytest.mark.integration
def test_format_1_onnx_file_and_scale_table(person_frame, tmp_path):
    convert(
        STORED_DIRECTORY / "format-1.onnx",
        tmp_path / "int8.onnx",
        scales=STORED_DIRECTORY / "format-1.scales.json",
        verify=False,
    )
    for model in (STORED_DIRECTORY / "format-1.onnx", tmp_path / "int8.onnx"):
        np.testing.assert_allclose(estimate_nose(model, person_frame), (425, 189), atol=12)


@pytest.mark.parametrize(
    ("family", "person_count", "expected_keypoints"),
    [
        ("yolo", 8, [[190.54, 122.96], [179.9, 113.05]]),
        ("yolox", 28, [[39.48, 170.62], [151.06, 267.93]]),
        ("heatmap", 1, [[166.41, 101.09], [174.22, 171.41]]),
        ("simcc", 1, [[303.12, 3.44], [178.12, -20.0]]),
    ],
)
def test_format_1_files_give_the_poses_that_release_0_1_gave(sample_path, family, person_count, expected_keypoints):
    """Their weights are random, so that the letterbox and NMS decide the result."""
    estimator = PoseEstimator(STORED_DIRECTORY / f"format-1-{family}.onnx", backend="onnxruntime")
    poses = estimator(read_image(sample_path)[:200], [[150, 20, 300, 190]] if estimator.needs_boxes else None)
    assert len(poses) == person_count
    np.testing.assert_allclose(poses.keypoints[0, :2], expected_keypoints, atol=0.05)


def test_format_3_end_to_end_file_gives_the_poses_of_its_source(sample_path):
    frame = read_image(sample_path)[200:296, 200:328]
    poses = PoseEstimator(STORED_DIRECTORY / "format-3-end-to-end.onnx")(frame)
    expected = PoseEstimator(STORED_DIRECTORY / "format-1-yolo.onnx", backend="onnxruntime")(frame)
    assert len(poses) == 2
    np.testing.assert_allclose(poses.keypoints, expected.keypoints[:2], atol=0.5)
