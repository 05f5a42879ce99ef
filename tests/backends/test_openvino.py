import importlib.util
import subprocess
import sys

import numpy as np
import pytest

from edgepose import NonFiniteOutputError, PoseEstimator
from edgepose.core.oks import compute_keypoint_similarities
from tests.support.models import (
    change_constant,
    make_node,
    make_red_spot_image,
    write_edited_hourglass,
    write_recipe,
    write_third_party_onnx,
)
from tests.support.people import write_video

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs the openvino extra")


@pytest.mark.integration
def test_openvino_matches_onnx_runtime_across_frame_shapes(estimator, person_frame):
    with PoseEstimator(backend="openvino", precision="fp32") as exact, PoseEstimator(backend="openvino") as fastest:
        for frame in (person_frame, person_frame[:, 100:800], np.roll(person_frame, 80, 1)):
            expected = estimator(frame)[:1]
            is_confident = expected.keypoint_scores[0] > 0.4
            assert is_confident.sum() >= 4
            assert np.abs(exact(frame).keypoints[0] - expected.keypoints[0])[is_confident].max() < 0.1
            # bfloat16 rounds differently on each kind of CPU, so it is held to OKS, as the check on loading is.
            # Each network is checked alone, since a box that moves one pixel can switch an occluded keypoint's peak.
            in_same_box = fastest(frame, expected.boxes)
            assert compute_keypoint_similarities(expected, in_same_box)[0, 0, is_confident].mean() > 0.99
            box_size = np.ptp(expected.boxes[0].reshape(2, 2), axis=0).max()
            assert np.abs(fastest(frame).boxes[0] - expected.boxes[0]).max() < 0.02 * box_size


@pytest.mark.integration
def test_no_telemetry_code_is_loaded():
    script = (
        "import os, sys, edgepose; edgepose.PoseEstimator(backend='openvino');"
        "assert not [name for name in sys.modules if 'telemetry' in name];"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_concurrent_requests_return_poses_in_box_order(tmp_path):
    weights = {"red": np.repeat(np.array([0.2, 0, -0.2], "f").reshape(1, 3, 1, 1), 17, 0)}
    path = write_third_party_onnx(
        tmp_path / "m.onnx", [make_node("Conv", ["image", "red"], "maps")], weights, {"maps": 4}
    )
    xs = 60.0 + 120 * np.random.default_rng(0).permutation(37)
    frame = np.max([make_red_spot_image((200, 4500), x, 100, 6) for x in xs], 0)
    recipe = write_recipe(tmp_path / "r.toml", decoder="heatmap", refinement="dark")
    with PoseEstimator(path, recipe=recipe, backend="openvino") as estimator:
        for count in (1, 2, 3, 37, 0, 5):
            xs = np.roll(xs, 1)
            poses = estimator(frame, [(x - 30, 60, x + 40, 140) for x in xs[:count]])
            np.testing.assert_allclose(poses.keypoints[:, 0, 0], xs[:count], atol=0.5)


@pytest.mark.integration
def test_corrupt_or_unwritable_cache_does_not_change_results(tmp_path, monkeypatch, person_frame):
    def estimate_keypoints():
        with PoseEstimator(backend="openvino") as estimator:
            return estimator(person_frame).keypoints

    monkeypatch.setenv("EDGEPOSE_CACHE", str(tmp_path))
    expected = estimate_keypoints()
    cache_entry = max(tmp_path.glob("graphs/*"), key=lambda path: path.stat().st_size)
    original_bytes = cache_entry.read_bytes()
    for corrupt_bytes in (
        b"",
        original_bytes[:-1000],
        original_bytes[:500000] + bytes(50000) + original_bytes[550000:],
    ):
        cache_entry.write_bytes(corrupt_bytes)
        np.testing.assert_array_equal(estimate_keypoints(), expected)
    monkeypatch.setenv("EDGEPOSE_CACHE", str(cache_entry))
    np.testing.assert_array_equal(estimate_keypoints(), expected)


def test_nan_in_early_layer_raises(tmp_path):
    def corrupt_weights(model, layers):
        change_constant(model, layers[5].input[1], lambda weights: weights * np.nan)

    with pytest.raises(NonFiniteOutputError, match="weights"):
        PoseEstimator(write_edited_hourglass(tmp_path / "m.onnx", corrupt_weights), backend="openvino")


@pytest.fixture
def loaded_shapes(monkeypatch):
    """Record the input shapes of each compiled model, in order."""
    from edgepose.backends.openvino.runner import OpenVINORunner

    shapes = []
    compile_model = OpenVINORunner._compile_model
    monkeypatch.setattr(
        OpenVINORunner, "_compile_model", lambda *arguments: shapes.append(arguments[1]) or compile_model(*arguments)
    )
    return shapes


@pytest.mark.integration
def test_warm_size_needs_no_compilation_and_stream_warms_up(tmp_path, loaded_shapes):
    with PoseEstimator("ds-hourglass", backend="openvino") as estimator:
        estimator.warm_up((480, 640))
        loaded_shapes.clear()
        estimator(np.zeros((480, 640, 3), np.uint8))
        assert not loaded_shapes
        frames = estimator.stream(write_video(tmp_path / "a.mp4", [np.zeros((16, 128, 3), np.uint8)] * 2))
        assert len(loaded_shapes) == 1
        assert len(list(frames)) == 2 and len(loaded_shapes) == 1


@pytest.mark.integration
def test_changing_shapes_share_dynamic_graph_until_shape_is_stable(monkeypatch, loaded_shapes, person_frame):
    monkeypatch.setattr("edgepose.backends.openvino.runner._STABLE_SHAPE_RUN_COUNT", 3)
    with PoseEstimator("ds-hourglass", backend="openvino", precision="fp32") as estimator:
        for shape in [(16, 128, 3), (128, 16, 3)] * 2:
            estimator(np.zeros(shape, np.uint8))
        results = [estimator(person_frame).keypoints for _ in range(5)]
    assert [shapes[0][1] for shapes in loaded_shapes] == [256, 64, -1, 256] and len(results[0]) == 1
    np.testing.assert_allclose(results, [results[0]] * 5, atol=0.05)


@pytest.mark.slow
def test_images_of_many_shapes_fit_in_500_mb():
    script = (
        "import os, re, numpy, edgepose; estimator = edgepose.PoseEstimator(backend='openvino');"
        "shapes = numpy.random.default_rng(0).integers(150, 900, (int(os.getenv('EDGEPOSE_IMAGE_SHAPES', 8)), 2));"
        "[estimator(numpy.zeros((*shape, 3), 'uint8')) for shape in shapes];"
        "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script])) * 1024 < 500e6
