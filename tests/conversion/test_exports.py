"""Third-party exports, compared with their unmodified outputs in ONNX Runtime."""

import json

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from edgepose import convert
from edgepose.conversion.source import ShapeOptions, load_source
from edgepose.graph import editing
from edgepose.pipeline.top_down import build_pipeline
from tests.conversion.tensorrt_8_5 import find_parser_errors
from tests.support.exports import (
    INPUT_SIZE,
    load_pipeline,
    write_red_heatmap_model,
    write_red_simcc_model,
    write_rtmo_model,
    write_sdk_directory,
    write_yolo_model,
)
from tests.support.models import change_constant, make_node, make_red_spot_image, write_recipe

CELL_IMAGE = cv2.resize(
    np.random.default_rng(1).integers(0, 256, (4, 4, 3), np.uint8), (INPUT_SIZE, INPUT_SIZE), interpolation=0
)
SPOT = make_red_spot_image((200, 200), 90, 120, 3)
BOX = [[70, 85, 108, 136]]


def run_onnxruntime(path, image):
    session = onnxruntime.InferenceSession(str(path))
    return [output[0] for output in session.run(None, {"image": np.float32(image.transpose(2, 0, 1)[None])})]


def detects_red_spot(model):
    poses = model(SPOT, BOX)
    return np.abs(poses.keypoints - (90, 120)).max() < 1 and poses.scores[0] > 0.4


@pytest.mark.parametrize("end_to_end", [False, True])
@pytest.mark.parametrize(
    ("names", "keypoint_shape", "batch"),
    [(["person"], (17, 3), 4), (["a", "b", "c"], (4, 2), 1), (["a", "b"], (5, 3), 2)],
)
def test_ultralytics_layouts(tmp_path, names, keypoint_shape, batch, end_to_end):
    (rows,) = run_onnxruntime(
        write_yolo_model(tmp_path / "plain.onnx", names, keypoint_shape), CELL_IMAGE[..., ::-1] / 255
    )
    scores = rows[4 : 4 + len(names)]
    order = np.argsort(-scores.max(0))[: (scores.max(0) >= 0.5).sum()]
    source = load_source(
        write_yolo_model(tmp_path / "m.onnx", names, keypoint_shape, batch, end_to_end), ShapeOptions()
    )
    assert not {"Tile", "TopK"} & {node.op_type for node in source.graphs[0].graph.node}
    assert not find_parser_errors(source.graphs[0])
    poses = load_pipeline(tmp_path / "m.onnx")(CELL_IMAGE, None, 0.5)
    original = build_pipeline(source.open_runners())(CELL_IMAGE, None, 0.5)
    expected = rows[4 + len(names) :, order].T.reshape(-1, *keypoint_shape)
    assert len(order) > 2
    np.testing.assert_allclose(poses.keypoints, expected[..., :2], atol=1e-2)
    np.testing.assert_allclose(original.keypoints, poses.keypoints, atol=1e-2)
    np.testing.assert_allclose(poses.keypoint_scores, expected[..., 2] if keypoint_shape[1] == 3 else 1, atol=1e-2)
    np.testing.assert_allclose(poses.boxes[:, 2:] - poses.boxes[:, :2], 24, atol=3)
    labels = scores.argmax(0)[order].tolist() if names[1:] else [None] * len(order)
    assert [person.to_dict().get("class") for person in poses] == labels


@pytest.mark.parametrize("end_to_end", [False, True])
def test_ultralytics_detector_keeps_only_person_class(tmp_path, end_to_end):
    (rows,) = run_onnxruntime(
        write_yolo_model(tmp_path / "plain.onnx", ["dog", "person"], None), CELL_IMAGE[..., ::-1] / 255
    )
    poses = load_pipeline(write_yolo_model(tmp_path / "m.onnx", ["dog", "person"], None, 1, end_to_end))(
        CELL_IMAGE, None, 0.5
    )
    assert len(poses) > 2 and poses.classes is None
    np.testing.assert_allclose(poses.scores, np.sort(rows[5, rows[5] >= 0.5])[::-1], atol=1e-4)


def test_exported_max_detections_is_preserved(tmp_path):
    assert (
        len(
            load_pipeline(write_yolo_model(tmp_path / "m.onnx", end_to_end=True, max_detections=2))(
                CELL_IMAGE, None, 0.0
            )
        )
        == 2
    )


def test_rtmo_directory_matches_original_nms_with_static_shapes(tmp_path):
    steps = [
        {"type": "BottomupResize", "input_size": [INPUT_SIZE, INPUT_SIZE], "pad_val": [114] * 3},
        {"type": "Normalize", "mean": [0] * 3, "std": [1] * 3, "to_rgb": False},
    ]
    network = write_rtmo_model(write_sdk_directory(tmp_path / "rtmo", steps, "UNKNOWN"))
    dets, keypoints = run_onnxruntime(network, CELL_IMAGE)
    convert(tmp_path / "rtmo", tmp_path / "m.onnx", verify=False)
    assert not find_parser_errors(editing.read_onnx(tmp_path / "m.onnx"))
    poses = load_pipeline(tmp_path / "m.onnx")(CELL_IMAGE, None, 0.0)
    assert 2 < len(dets) < 12
    np.testing.assert_allclose(poses.keypoints, keypoints[..., :2], atol=0.1)


@pytest.mark.parametrize(
    ("keypoint_count", "config", "name"), [(26, "body8", "halpe26"), (17, "rtmpose-m_ap10k-256", "ap10k")]
)
def test_rtmpose_directory_provides_spec(tmp_path, keypoint_count, config, name):
    steps = [
        {"type": "TopDownGetBboxCenterScale", "padding": 1.5},
        {"type": "TopDownAffine", "image_size": [48, 64]},
        {"type": "Normalize", "mean": [127.5] * 3, "std": [51] * 3, "to_rgb": True},
    ]
    network = write_red_simcc_model(
        write_sdk_directory(tmp_path / "sdk", steps, "SimCCLabelDecode"), keypoint_count, (64, 48)
    )
    (tmp_path / "sdk/detail.json").write_text(json.dumps({"codebase": {"config": f"configs/{config}.py"}}))
    model = load_pipeline(network)
    assert detects_red_spot(model) and (model.spec.skeleton.name, model.spec.box_padding) == (name, 1.5)
    assert model.spec.std == pytest.approx([0.2] * 3)


def test_simcc_accepts_y_output_first(tmp_path):
    assert detects_red_spot(
        load_pipeline(write_red_simcc_model(tmp_path / "m.onnx", 5, (64, 48), ["y", "x"]), decoder="simcc")
    )


def test_unsupported_sdk_directory_reports_cause(cli, tmp_path):
    write_red_simcc_model(write_sdk_directory(tmp_path / "sdk", [], "DeepposeRegressionHeadDecode"))
    assert "DeepposeRegressionHeadDecode" in cli.refused("info", tmp_path / "sdk")
    (tmp_path / "sdk/pipeline.json").write_text("{}")
    assert "pipeline.json is not as MMDeploy writes it" in cli.refused("info", tmp_path / "sdk")


def test_nhwc_input_and_output_are_imported(tmp_path):
    model = onnx.load(str(write_red_heatmap_model(tmp_path / "m.onnx", shape=(1, 64, 48, 3))))
    convolution, relu = model.graph.node
    convolution.input[0] = "planar"
    relu.output[0] = "maps"
    relu.name = "maps"
    transposes = (
        make_node("Transpose", ["image"], "planar", perm=[0, 3, 1, 2]),
        make_node("Transpose", ["maps"], "heatmaps", perm=[0, 2, 3, 1]),
    )
    editing.set_nodes(model, [transposes[0], convolution, relu, transposes[1]])
    onnx.save(model, str(tmp_path / "m.onnx"))
    assert detects_red_spot(load_pipeline(tmp_path / "m.onnx", decoder="heatmap"))


def test_legacy_mxnet_file_is_imported(tmp_path):
    model = onnx.load(str(write_red_heatmap_model(tmp_path / "m.onnx", shape=(1, 3, 64, 48))))
    editing.add_constants(model, {"ones": np.ones(17, np.float32), "zeros": np.zeros(17, np.float32)})
    model.graph.node[-1].CopyFrom(
        make_node("BatchNormalization", ["redness", "ones", "zeros", "zeros", "ones"], "heatmaps", spatial=0)
    )
    weights = model.graph.initializer
    model.graph.input.extend(
        helper.make_tensor_value_info(tensor.name, TensorProto.FLOAT, tensor.dims) for tensor in weights
    )
    model.ir_version = 3
    model.opset_import[0].version = 8
    onnx.save(model, str(tmp_path / "m.onnx"))
    assert detects_red_spot(load_pipeline(tmp_path / "m.onnx", decoder="heatmap"))


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_graph_quantised_by_onnx_runtime_is_imported(tmp_path, form):
    quantization = pytest.importorskip("onnxruntime.quantization")
    paths = str(write_red_heatmap_model(tmp_path / "float.onnx")), str(tmp_path / "m.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QUInt8)
    else:
        feeds = iter([{"image": np.random.default_rng(0).uniform(-2.6, 2.6, (1, 3, 64, 48)).astype(np.float32)}])
        reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
        quantization.quantize_static(*paths, reader, quant_format=quantization.QuantFormat[form], per_channel=True)
    source = load_source(tmp_path / "m.onnx", ShapeOptions(description={"decoder": "heatmap"}))
    assert source.stored_precision == "int8" and not find_parser_errors(source.graphs[0])
    scores = [load_pipeline(tmp_path / name, decoder="heatmap")(SPOT, BOX).scores for name in ("m.onnx", "float.onnx")]
    np.testing.assert_allclose(*scores, rtol=0.02)


@pytest.mark.parametrize(
    ("write_model", "recipe", "cause"),
    [
        (write_red_heatmap_model, {"decoder": "simcc"}, 'decoder = "heatmap" would fit, with 17 keypoints'),
        (write_red_heatmap_model, {"decoder": "heatmap", "skeleton": "hand21"}, "not heatmap outputs for 21 keypoints"),
        (write_red_heatmap_model, {"decoder": "mesh"}, "decoder 'mesh' is unknown"),
        (write_red_heatmap_model, {"decoder": "heatmap", "outputs": ["maps"]}, "has no output 'maps'"),
        (write_red_heatmap_model, {"decoder": "heatmap", "mean": [124, 116, 104]}, "divide mean and std by 255"),
        (write_yolo_model, {"decoder": "heatmap"}, "identify a yolo model"),
    ],
)
def test_invalid_recipe_reports_cause(cli, tmp_path, write_model, recipe, cause):
    arguments = write_model(tmp_path / "m.onnx"), "--recipe", write_recipe(tmp_path / "r.toml", **recipe)
    assert cause in cli.refused("convert", *arguments, "-o", tmp_path / "out.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "r.toml"]


@pytest.mark.parametrize(
    ("weights", "recipe", "cause"),
    [
        ([1, -1, -1], {"color": "bgr", "mean": [0] * 3, "std": [1] * 3, "threshold": 0.3}, 'color = "rgb"'),
        ([0.0003, 0.0003, 0.0003], {"mean": [0] * 3, "std": [1] * 3}, "values from 0 to 255"),
        ([0, 0, 0], {}, "best score on the sample images is 0"),
    ],
)
def test_model_without_detections_is_diagnosed(cli, tmp_path, few_scenes, weights, recipe, cause):
    model = onnx.load(str(write_red_heatmap_model(tmp_path / "m.onnx")))
    change_constant(model, "red", lambda red: 0 * red + np.reshape(weights, (3, 1, 1)))
    onnx.save(model, str(tmp_path / "m.onnx"))
    arguments = tmp_path / "m.onnx", "--recipe", write_recipe(tmp_path / "r.toml", decoder="heatmap", **recipe)
    assert cause in cli.succeeds("info", *arguments)
    assert cause in cli.refused("convert", *arguments, "-o", tmp_path / "out.onnx")


def test_model_with_detections_is_not_diagnosed(cli, tmp_path):
    recipe = write_recipe(tmp_path / "r.toml", decoder="heatmap", std=[0.001] * 3)  # scores far above 1, as logits are
    assert "\ndiagnosis" not in cli.succeeds("info", write_red_heatmap_model(tmp_path / "m.onnx"), "--recipe", recipe)


@pytest.fixture(scope="module")
def exports(data):
    return data / "models/exports"


@pytest.mark.integration
@pytest.mark.parametrize("name", ["yolo11n-pose-half.onnx", "yolo11n-pose-nms.onnx", "yolov8n-detect-int8.onnx"])
def test_real_exports_detect_person_in_sample_image(exports, person_frame, name):
    model = load_pipeline(exports / name)
    (person,) = model(person_frame, None, model.threshold)
    np.testing.assert_allclose(person.box, [222, 80, 565, 572], atol=25)


def test_collapsed_int8_scores_are_reported(cli, exports):
    output = cli.succeeds("info", exports / "yolo11n-pose-int8-broken.onnx")
    assert "precision   int8" in output and "collapsed" in output


def test_sdk_directory_without_weights_is_described_but_not_run(cli, exports, sample_path):
    spec = json.loads(cli.succeeds("info", exports / "rtmpose-m", "--json", "-"))["spec"]
    assert (spec["decoder"], spec["input_size"], spec["color"]) == ("simcc", [256, 192], "rgb")
    assert "end2end.onnx is missing" in cli.refused("run", sample_path, "--model", exports / "rtmpose-m")
