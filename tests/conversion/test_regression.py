"""MoveNet, DETRPose and RF-DETR: the real MoveNet file, and synthetic graphs with each exporter's interface."""

import cv2
import numpy as np
import pytest

from edgepose import ModelError, PoseEstimator, convert

onnx = pytest.importorskip("onnx")

from edgepose.graph import editing
from edgepose.graph.builder import Builder
from edgepose.graph.dequantise import dequantise
from edgepose.graph.session import open_session
from tests.conversion.tensorrt_8_5 import find_parser_errors

FLOAT = onnx.TensorProto.FLOAT
INT64 = onnx.TensorProto.INT64
RED_FRAME = np.full((200, 400, 3), (0, 0, 255), np.uint8)
POINTS = np.random.default_rng(0).uniform(0.3, 0.7, (17, 2))


@pytest.fixture
def movenet_path(data):
    return data / "models/exports/movenet-lightning-int8.onnx"


def open_estimator(path, recipe):
    return PoseEstimator(path, recipe=recipe, backend="onnxruntime", precision="fp32")


def write_graph(path, inputs, outputs, red_value):
    """Write a graph that returns the constant `outputs` only if its input's maximum red value is `red_value`."""
    values = [onnx.helper.make_tensor_value_info(name, *declaration) for name, declaration in inputs.items()]
    graph = onnx.helper.make_graph([], "synthetic", values, [])
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 16)], ir_version=8)
    builder = Builder(model, "test")
    image_name, (_, shape) = next(iter(inputs.items()))
    red = builder("Gather", builder.cast_to_float(image_name), [0], axis=shape.index(3))
    gain = builder("Div", builder("ReduceMax", red, keepdims=0), float(red_value))
    for name, value in outputs.items():
        tensor = builder("Mul", gain, np.float32(value))
        if "orig_target_sizes" in inputs and name == "keypoints":
            tensor = builder("Mul", tensor, builder.cast_to_float(builder("Unsqueeze", "orig_target_sizes", [1, 2])))
        element_type = INT64 if value.dtype.kind == "i" else FLOAT
        builder.nodes.append(editing.make_node("Cast", [tensor], name, to=element_type))
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, element_type, value.shape))
    model.graph.node.extend(builder.nodes)
    onnx.save(model, path)
    return path


def write_multi_pose(path, element_type=FLOAT, scale=1):
    rows = np.zeros((1, 6, 56))
    rows[0, 2] = [*np.c_[POINTS[:, ::-1], np.full(17, 0.6)].ravel(), 0.1, 0.2, 0.7, 0.9, 0.8]
    return write_graph(path, {"input": (element_type, [1, "height", "width", 3])}, {"output_0": rows * scale}, 255)


def write_detrpose(path):
    inputs = {"images": (FLOAT, ["N", 3, 64, 64]), "orig_target_sizes": (INT64, ["N", 2])}
    scores = np.array([[0.9, 0.1]])
    keypoints = np.array([[POINTS, POINTS / 2]])
    return write_graph(path, inputs, {"scores": scores, "labels": np.ones((1, 2), int), "keypoints": keypoints}, 1)


def write_rfdetr(path, class_index=0):
    logits = np.full((1, 3, 2), -9.0)
    logits[0, 1, class_index] = 2
    slots = np.zeros((1, 3, 17 * (class_index + 1), 8))
    slots[0, 1, -17:, :2] = POINTS
    slots[0, 1, -17:, 2:] = (1, 0, 3, 5, 2, 0)
    outputs = {"dets": np.tile([0.5, 0.5, 0.4, 0.2], (1, 3, 1)), "labels": logits, "keypoints": slots}
    return write_graph(path, {"input": (FLOAT, [1, 3, 72, 72])}, outputs, (1 - 0.485) / 0.229)


@pytest.mark.parametrize(("element_type", "size"), [("UINT8", 192), ("INT32", 256), ("FLOAT", 256)])
def test_single_pose_coordinates_exclude_padding(tmp_path, element_type, size):
    inputs = {"input": (getattr(onnx.TensorProto, element_type), [1, size, size, 3])}
    rows = np.c_[POINTS[:, ::-1], np.full(17, 0.6)][None, None]
    poses = open_estimator(write_graph(tmp_path / "m.onnx", inputs, {"output_0": rows}, 255), "movenet")(RED_FRAME)
    np.testing.assert_allclose(poses.keypoints, [POINTS * 400 - (0, 100)], atol=0.01)
    np.testing.assert_allclose(poses.scores, [0.6], atol=1e-5)


def test_multi_pose_input_follows_the_frame(tmp_path):
    poses = open_estimator(write_multi_pose(tmp_path / "m.onnx", onnx.TensorProto.INT32), "movenet")(RED_FRAME)
    np.testing.assert_allclose(poses.keypoints, [POINTS * (400, 200)], atol=0.01)
    np.testing.assert_allclose(poses.boxes, [[80, 20, 360, 140]], atol=0.01)
    np.testing.assert_allclose(poses.scores, [0.8], atol=1e-5)


def test_detrpose_coordinates_span_the_stretched_frame(tmp_path):
    poses = open_estimator(write_detrpose(tmp_path / "m.onnx"), "detrpose")(RED_FRAME)
    np.testing.assert_allclose(poses.keypoints, [POINTS * (400, 200)], atol=0.01)
    np.testing.assert_allclose(poses.scores, [0.9], atol=1e-5)


@pytest.mark.parametrize("class_index", [0, 1])
def test_rfdetr_score_includes_keypoint_uncertainty(tmp_path, class_index):
    poses = open_estimator(write_rfdetr(tmp_path / "m.onnx", class_index), "rf-detr")(RED_FRAME)
    factor = np.array([[np.exp(3), 0], [5, np.exp(2)]])
    odds = np.trace(np.linalg.inv(factor @ factor.T)) ** -0.2 / (1 + np.exp(-2))
    np.testing.assert_allclose(poses.scores, [odds / (1 + odds)], atol=1e-5)
    np.testing.assert_allclose(poses.keypoints, [POINTS * (400, 200)], atol=0.01)
    np.testing.assert_allclose(poses.boxes, [[120, 80, 280, 120]], atol=0.01)


@pytest.mark.parametrize(
    ("write_model", "recipe", "message"),
    [
        (write_detrpose, "movenet", '"detrpose" would fit'),
        (write_rfdetr, "detrpose", '"rfdetr" would fit'),
        (write_multi_pose, "yolo-pose", '"movenet" would fit'),
        (lambda path: write_multi_pose(path, scale=256), "movenet", "from 0 to 1"),
    ],
)
def test_wrong_recipe_is_rejected(tmp_path, write_model, recipe, message):
    with pytest.raises(ModelError, match=message):
        open_estimator(write_model(tmp_path / "m.onnx"), recipe)


def test_movenet_matches_onnx_runtime_on_dequantised_weights(movenet_path, sample_path):
    frame = cv2.resize(cv2.imread(str(sample_path)), (192, 192))
    model = editing.read_onnx(movenet_path)
    dequantise(model)
    session = open_session(model.SerializeToString(), "the model")
    rows = session.run(None, {model.graph.input[0].name: frame[None, ..., ::-1].copy()})[0][0]
    estimator = open_estimator(movenet_path, "movenet")
    np.testing.assert_allclose(estimator(frame).keypoints, rows[..., 1::-1] * 192, atol=0.1)
    assert [len(estimator(np.full((360, 640, 3), level, np.uint8))) for level in (0, 128, 255)] == [0, 0, 0]


@pytest.mark.slow
def test_movenet_converts_to_fp16_with_fp32_coordinates(movenet_path, real_builder, tmp_path):
    assert convert(movenet_path, tmp_path / "m.onnx", recipe="movenet").passed
    model = editing.read_onnx(tmp_path / "m.onnx")
    assert find_parser_errors(model) == []
    types = editing.infer_tensor_types(model)
    input_types = {
        operator: {types[node.input[0]] for node in model.graph.node if node.op_type == operator}
        for operator in ("Conv", "ArgMax", "GatherND", "Sqrt")
    }
    assert input_types == {"Conv": {onnx.TensorProto.FLOAT16}, "ArgMax": {FLOAT}, "GatherND": {FLOAT}, "Sqrt": {FLOAT}}
    convert(tmp_path / "m.onnx", tmp_path / "m.engine", verify=False)
    assert (tmp_path / "m.engine").stat().st_size > 1_000_000
