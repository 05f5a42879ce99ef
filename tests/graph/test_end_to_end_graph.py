"""Whole end-to-end graphs in ONNX Runtime, against the pipeline that runs the same networks."""

from dataclasses import replace

import cv2
import numpy as np
import onnx
import pytest
from onnx import TensorProto

from edgepose import read_image
from edgepose.calibration.images import create_cpu_runners
from edgepose.calibration.qdq import find_int8_layers, find_quantisable_layers, insert_qdq
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.conversion.source import ShapeOptions, load_source
from edgepose.core.networks import Networks
from edgepose.errors import ModelError
from edgepose.graph import editing
from edgepose.graph.end_to_end import EndToEndOptions, build_end_to_end_graph
from edgepose.graph.fp16 import convert_to_fp16, convert_to_strongly_typed, get_fp32_nodes
from edgepose.graph.onnxsim_pass import find_unsupported_operators
from edgepose.graph.session import open_session
from edgepose.model_files.paths import resolve_model_path
from edgepose.pipeline.top_down import build_pipeline
from tests.support.exports import write_red_heatmap_model, write_red_simcc_model, write_yolo_model
from tests.support.tiny_cascade import make_tiny_cascade, measure_tiny_scales

FRAME_SIZE = (256, 768)
OUTPUT_NAMES = ["keypoints", "keypoint_scores", "scores", "boxes"]


def load_graphs(path, **description):
    return load_source(path, ShapeOptions(description=description)).graphs


def open_graph(model):
    """Return a function from a frame to the outputs of `model`, by name and without the batch axis."""
    session = open_session(model.SerializeToString(), "the graph")
    names = [output.name for output in model.graph.output]
    return lambda frame: {name: value[0] for name, value in zip(names, session.run(None, {"frame": frame[None]}))}


def run_pipeline(graphs, frame, threshold=None):
    pipeline = build_pipeline(create_cpu_runners(graphs))
    return pipeline(frame, None, pipeline.threshold if threshold is None else threshold)


def assert_rows_match(outputs, expected, max_distance, max_score_error):
    """Assert that each of the `expected` poses has a row, and that the remaining rows are zero."""
    count = len(expected)
    assert count > 0
    assert np.all(np.diff(outputs["scores"]) <= 0)
    assert not any(values[count:].any() for values in outputs.values())
    # People with nearly equal scores may swap rows.
    rows = np.abs(outputs["boxes"][:count] - expected.boxes[:, None]).sum(2).argmin(1)
    np.testing.assert_allclose(outputs["boxes"][rows], expected.boxes, atol=max_distance)
    np.testing.assert_allclose(outputs["scores"][rows], expected.scores, atol=max_score_error)
    assert np.abs(outputs["keypoint_scores"][rows] - expected.keypoint_scores).mean() < max_score_error
    distances = np.linalg.norm(outputs["keypoints"][rows] - expected.keypoints, axis=2)
    assert np.quantile(distances, 0.75, axis=1).max() < max_distance


@pytest.fixture(scope="module")
def cascade():
    return load_graphs(resolve_model_path(None))


@pytest.fixture(scope="module")
def cascade_graph(cascade):
    return build_end_to_end_graph(cascade, EndToEndOptions(FRAME_SIZE, 4))


@pytest.fixture(scope="module")
def run_cascade(cascade_graph):
    return open_graph(cascade_graph)


@pytest.fixture(scope="module")
def three_people(sample_path):
    image = cv2.resize(read_image(sample_path), (256, 256), interpolation=cv2.INTER_AREA)
    return np.hstack([image, image[:, ::-1], cv2.blur(image, (7, 7))])


@pytest.fixture(scope="module")
def tiny_graphs():
    """The tiny cascade in each precision."""
    graphs = make_tiny_cascade()
    table = measure_tiny_scales(graphs)
    fp16_graphs = graphs.map(lambda graph: convert_to_fp16(graph, {graph.graph.output[0].name}))
    for graph in fp16_graphs:
        editing.store_spec(graph, replace(editing.read_spec(graph), precision="fp16"))
    int8_graphs = graphs.map_pairs(
        lambda graph, scales: insert_qdq(graph, scales, find_quantisable_layers(graph)), [table, table.refiner]
    )
    return {"fp32": graphs, "fp16": fp16_graphs, "int8": int8_graphs}


@pytest.fixture(scope="module")
def colour_blocks():
    return cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8), (160, 120))


def test_the_cascade_matches_the_pipeline(cascade, run_cascade, three_people):
    expected = run_pipeline(cascade, three_people)
    assert len(expected) == 3
    assert_rows_match(run_cascade(three_people), expected, 1.0, 0.01)


def test_lying_and_head_down_people_get_a_rotated_crop(cascade, run_cascade, upright_people):
    frame = np.hstack([np.rot90(image, turns) for image, turns in zip(upright_people, (1, 2, 3))])
    assert_rows_match(run_cascade(frame), run_pipeline(cascade, frame), 1.0, 0.01)


def test_the_best_people_by_final_score_are_kept(tiny_graphs):
    # The first block is the brightest, so it has the best box, but its crop holds only the dark part.
    frame = np.zeros((96, 96, 3), np.uint8)
    frame[:32, :32] = 255
    frame[:24, :24] = 50
    frame[32:, 32:] = 125
    graphs = tiny_graphs["fp32"]
    expected = run_pipeline(graphs, frame, 0.1)
    assert len(expected) == 5 and expected.boxes[0, 0] > 16
    outputs = open_graph(build_end_to_end_graph(graphs, EndToEndOptions((96, 96), 1, threshold=0.1)))(frame)
    assert_rows_match(outputs, expected[:1], 0.05, 1e-3)


@pytest.mark.parametrize("value", [0, 128, 255])
def test_an_empty_frame_gives_zeros(run_cascade, value):
    outputs = run_cascade(np.full((*FRAME_SIZE, 3), value, np.uint8))
    assert not any(values.any() for values in outputs.values())


def test_the_two_passes_share_their_weights(cascade, cascade_graph):
    assert cascade_graph.ByteSize() < 1.05 * sum(graph.ByteSize() for graph in cascade)


def test_a_float_input_gives_the_same_outputs(tiny_graphs, colour_blocks):
    uint8_graph, float_graph = (
        build_end_to_end_graph(tiny_graphs["fp32"], EndToEndOptions((120, 160), 4, float_input))
        for float_input in (False, True)
    )
    expected = open_graph(uint8_graph)(colour_blocks)
    assert expected["scores"].any()
    np.testing.assert_equal(open_graph(float_graph)(colour_blocks.transpose(2, 0, 1).astype(np.float32)), expected)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_each_precision_matches_the_pipeline_with_more_rows_than_cells(tiny_graphs, colour_blocks, precision):
    frame = cv2.resize(colour_blocks, (96, 32))
    model = build_end_to_end_graph(tiny_graphs[precision], EndToEndOptions((32, 96), 100))
    onnx.checker.check_model(model, full_check=True)
    assert [output.name for output in model.graph.output] == OUTPUT_NAMES
    assert [*map(editing.get_declared_shape, model.graph.output)] == [
        (1, 100, 17, 2), (1, 100, 17), (1, 100), (1, 100, 4),
    ]  # fmt: skip
    assert editing.read_spec(model).precision == precision
    assert bool(find_int8_layers(model)) == (precision == "int8")
    assert_rows_match(open_graph(model)(frame), run_pipeline(tiny_graphs[precision], frame), 0.1, 0.01)


@pytest.mark.parametrize("float_input", [False, True])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_only_the_networks_leave_fp32(tiny_graphs, precision, float_input):
    stored = build_end_to_end_graph(tiny_graphs[precision], EndToEndOptions((2160, 3840), 4, float_input))
    model = convert_to_strongly_typed(stored)
    types = editing.infer_tensor_types(model)
    own_nodes = {node.name for node in stored.graph.node if node.name.startswith("end_to_end/")}
    assert own_nodes <= get_fp32_nodes(stored)
    own_types = {types[name] for node in model.graph.node if node.name in own_nodes for name in node.output}
    assert own_types == {TensorProto.FLOAT, TensorProto.INT64}
    assert TensorProto.FLOAT16 in types.values()
    if precision == "fp16":
        assert {"detector/heatmaps", "pose/maps", "rotated_pose/maps"} <= get_fp32_nodes(stored)


def test_tensorrt_8_5_has_every_operator_for_its_types(cascade_graph):
    assert find_unsupported_operators(cascade_graph) == []
    types = editing.infer_tensor_types(cascade_graph)
    operators = {
        element_type: {node.op_type for node in cascade_graph.graph.node if types[node.input[0]] == element_type}
        for element_type in (TensorProto.UINT8, TensorProto.INT64)
    }
    assert operators[TensorProto.UINT8] == {"Cast"}
    assert operators[TensorProto.INT64] <= {"Div", "Mul", "Sub", "Reshape", "Gather"}
    assert all(all(shape) for shape in editing.infer_tensor_shapes(cascade_graph).values())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_nvidias_builder_accepts_the_graph(real_builder, tiny_graphs, precision):
    model = build_end_to_end_graph(tiny_graphs[precision], EndToEndOptions((120, 160), 2))
    assert list(EngineBuilder().build(model).outputs) == OUTPUT_NAMES


@pytest.mark.parametrize(
    "export_options", [{}, {"end_to_end": True, "max_detections": 3}, {"names": ("cat", "dog")}], ids=str
)
def test_yolo_pose_matches_the_pipeline(tmp_path, colour_blocks, export_options):
    graphs = load_graphs(write_yolo_model(tmp_path / "yolo.onnx", **export_options))
    frame = cv2.resize(colour_blocks, editing.read_spec(graphs.first).input_size)
    outputs = open_graph(build_end_to_end_graph(graphs, EndToEndOptions(frame.shape[:2], 5)))(frame)
    expected = run_pipeline(graphs, frame)[:5]
    assert_rows_match(outputs, expected, 1e-3, 1e-5)
    assert list(outputs) == OUTPUT_NAMES + ["classes"] * ("names" in export_options)
    if "names" in export_options:
        assert outputs["classes"].tolist() == expected.classes.tolist()


@pytest.mark.parametrize("decoder", ["heatmap", "simcc"])
def test_a_detector_with_a_top_down_model_matches_the_pipeline(tmp_path, tiny_graphs, decoder):
    if decoder == "heatmap":  # a fixed batch size, so that each crop gets a copy of the network
        path = write_red_heatmap_model(tmp_path / "pose.onnx", shape=(1, 3, 64, 48))
    else:
        path = write_red_simcc_model(tmp_path / "pose.onnx", size=(64, 48))
    graphs = Networks(tiny_graphs["fp32"].first, load_graphs(path, decoder=decoder).first)
    frame = np.zeros((96, 96, 3), np.uint8)
    for top, left in ((0, 0), (64, 64)):
        frame[top : top + 32, left : left + 32] = 120
        frame[top + 6 : top + 9, left + 3 : left + 6] = 0, 120, 200
        frame[top + 7, left + 4] = 0, 120, 255
    outputs = open_graph(build_end_to_end_graph(graphs, EndToEndOptions((96, 96), 3)))(frame)
    assert_rows_match(outputs, run_pipeline(graphs, frame), 0.1, 0.01)


def test_a_network_with_data_dependent_shapes_is_rejected():
    graphs = make_tiny_cascade()
    graph = graphs.first.graph
    graph.node.append(editing.make_node("NonZero", ["heatmaps"], "cells_in_use"))
    graph.output.append(onnx.helper.make_tensor_value_info("cells_in_use", TensorProto.INT64, [4, None]))
    with pytest.raises(ModelError, match="requires static shapes, but the model has NonZero"):
        build_end_to_end_graph(graphs, EndToEndOptions((96, 96), 1))
