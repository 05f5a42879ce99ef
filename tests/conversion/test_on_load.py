"""Conversions at load time are verified, and only once."""

import numpy as np
import pytest

from edgepose import InputError, PoseEstimator, convert
from edgepose.backends import BACKENDS
from edgepose.backends.onnxruntime import OnnxRuntime
from edgepose.conversion import on_load
from edgepose.graph import editing
from tests.support.models import change_constant, make_node, write_recipe, write_third_party_onnx


@pytest.fixture(autouse=True)
def isolated_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("EDGEPOSE_CACHE", str(tmp_path / "cache"))


def write_blur_model(tmp_path, bias=0.0, offset=0.0):
    """Write a model whose keypoints are at the brightest point. bfloat16 cannot add and subtract `offset` exactly."""
    nodes = [
        make_node("Conv", ["image", "blur", "raise"], "raised", strides=[4, 4], pads=[2] * 4),
        make_node("Relu", ["raised"], "lit"),
        make_node("Conv", ["lit", "head", "lower"], "heatmaps"),
    ]
    weights = {"blur": np.full((16, 3, 5, 5), 0.006), "head": np.full((17, 16, 1, 1), 1 / 16)}
    weights = {**weights, "raise": [offset] * 16, "lower": [bias - offset] * 17}
    path = write_third_party_onnx(
        tmp_path / "m.onnx", nodes, {name: np.float32(value) for name, value in weights.items()}, {"heatmaps": 4}
    )
    return {"model": path, "recipe": write_recipe(tmp_path / "m.toml", decoder="heatmap")}


@pytest.mark.parametrize("bias", [0, -50], ids=["by poses", "by outputs"])
def test_incorrect_rewrite_is_detected_once_and_not_used(monkeypatch, tmp_path, person_frame, caplog, bias):
    def negate_weights(model):
        for name in model.graph.node[-1].input[1:]:
            change_constant(model, name, np.negative)
        return model

    source = write_blur_model(tmp_path, bias)
    box = [[200, 60, 560, 570]]
    expected = PoseEstimator(**source, backend="onnxruntime", precision="fp32")(person_frame, box)
    monkeypatch.setitem(on_load.REWRITES, "negated", negate_weights)
    monkeypatch.setattr(OnnxRuntime, "rewrites", ["negated"])
    for _ in range(2):
        actual = PoseEstimator(**source, backend="onnxruntime")(person_frame, box)
        assert np.array_equal(actual.keypoints, expected.keypoints) and np.array_equal(actual.scores, expected.scores)
    assert caplog.text.count("runs in a slower form, because the rewritten graph") == 1


@pytest.mark.integration
def test_bfloat16_is_used_only_where_it_passes_and_is_allowed(tmp_path, cli):
    if BACKENDS["openvino"].get_availability_error() or not BACKENDS["openvino"].has_bfloat16():
        pytest.skip("needs OpenVINO on a CPU with bfloat16")
    assert PoseEstimator(**write_blur_model(tmp_path, offset=900), backend="openvino").precision == "fp32"
    assert PoseEstimator(backend="openvino", precision="fp32").precision == "fp32"
    assert "openvino in bf16" in cli.succeeds("bench", "--model", "ds-hourglass", "--backend", "openvino", "--runs", 1)


def test_fp32_precision_dequantises_int8_model(tiny_cascade, tiny_scales, tmp_path):
    convert(tiny_cascade, tmp_path / "m.onnx", scales=tiny_scales, verify=False)
    estimators = [
        PoseEstimator(tmp_path / "m.onnx", backend="onnxruntime", precision=name) for name in ("auto", "fp32")
    ]
    assert [estimator.precision for estimator in estimators] == ["int8", "fp32"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "no-such.toml"}, "no recipe 'no-such.toml'.*tinypose"),
        ({"recipe": "tinypose"}, "already has edgepose metadata"),
        ({"detector_recipe": "yolox"}, "no detector"),
        ({"precision": "int8"}, "auto or fp32"),
    ],
)
def test_inapplicable_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        PoseEstimator(**options)


def test_invalid_recipe_threshold_is_rejected(tmp_path):
    source = write_blur_model(tmp_path)
    with pytest.raises(InputError, match="threshold must be from 0 to 1, got 5"):
        PoseEstimator(source["model"], recipe=write_recipe(source["recipe"], decoder="heatmap", threshold=5))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_graph_with_if_node_converts(tmp_path, precision):
    from onnx import TensorProto, helper

    def make_branch(operator):
        result = helper.make_tensor_value_info(operator, TensorProto.FLOAT, None)
        return helper.make_graph([make_node(operator, ["lit", "gain"], operator)], operator, [], [result])

    nodes = [
        make_node("Conv", ["image", "blur"], "bright", strides=[4, 4], pads=[2] * 4),
        make_node("Relu", ["bright"], "lit"),
        make_node("ReduceMax", ["bright"], "maximum", keepdims=0),
        make_node("Greater", ["maximum", "zero"], "any"),
        make_node("If", ["any"], "chosen", then_branch=make_branch("Mul"), else_branch=make_branch("Add")),
        make_node("Conv", ["chosen", "head"], "heatmaps"),
    ]
    weights = {"blur": np.full((4, 3, 5, 5), 0.02), "head": np.full((17, 4, 1, 1), 0.25), "gain": 0.5, "zero": 0}
    path = write_third_party_onnx(
        tmp_path / "m.onnx", nodes, {name: np.float32(value) for name, value in weights.items()}, {"heatmaps": 4}
    )
    assert convert(path, tmp_path / "out.onnx", precision=precision, decoder="heatmap", tolerance=5).passed
    assert "If" in {node.op_type for node in editing.read_onnx(tmp_path / "out.onnx").graph.node}


@pytest.mark.slow
def test_detector_accepts_recipe_and_follows_estimator_threshold(data, tmp_path, person_frame):
    detector = editing.read_onnx(data / "models/yolo11n-pose.onnx")
    del detector.metadata_props[:]
    (tmp_path / "bare.onnx").write_bytes(detector.SerializeToString())
    options = {"recipe": "tinypose", "detector": tmp_path / "bare.onnx", "detector_recipe": "yolo-pose"}
    crowd = np.tile(person_frame[64:, 200:680], (4, 6, 1)) // 3
    counts = [
        len(
            PoseEstimator(data / "models/tinypose-256x192.onnx", backend="onnxruntime", threshold=threshold, **options)(
                crowd
            )
        )
        for threshold in (None, 0)
    ]
    all_detections = PoseEstimator(tmp_path / "bare.onnx", recipe="yolo-pose", backend="onnxruntime", threshold=0)(
        crowd
    )
    assert counts[0] < counts[1] == len(all_detections)
