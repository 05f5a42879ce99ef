"""Connect the frame input, the networks and their decoders, and the outputs."""

from __future__ import annotations

from onnx import ModelProto, TensorProto, helper

from edgepose.core.letterbox import Letterbox
from edgepose.core.scoring import ScoringRule
from edgepose.graph import editing
from edgepose.graph.builder import Builder
from edgepose.graph.end_to_end.candidates import Candidates, suppress_similar_poses
from edgepose.graph.end_to_end.detectors import decode_detections
from edgepose.graph.end_to_end.embedding import embed_network, share_equal_initializers
from edgepose.graph.end_to_end.options import EndToEndOptions, check_end_to_end_support, create_end_to_end_spec
from edgepose.graph.end_to_end.sampling import apply_letterbox
from edgepose.graph.end_to_end.tensor import Tensor
from edgepose.graph.end_to_end.top_down import estimate_poses, get_crop_count
from edgepose.graph.fp16 import get_fp32_nodes, record_fp32_nodes
from edgepose.graph.models import Graphs

_PREFIX = "end_to_end"


def build_end_to_end_graph(graphs: Graphs, options: EndToEndOptions) -> ModelProto:
    """Return one static graph that runs `graphs`, which are in their final precision, from a frame to final poses.

    All arithmetic outside the networks is FP32, and its nodes are listed in the metadata as FP32 nodes.
    """
    specs = graphs.map(editing.read_spec)
    check_end_to_end_support(specs)
    model = helper.make_model(
        helper.make_graph([], _PREFIX, [], []),
        opset_imports=[helper.make_opsetid("", editing.OPSET)],
        ir_version=editing.IR_VERSION,
        producer_name="edgepose",
    )
    builder = Builder(model, _PREFIX)
    frame = _add_input(builder, options)
    if graphs.pose is None:
        threshold = specs.first.threshold if options.threshold is None else options.threshold
        people = _detect_people(frame, graphs.first, "network", threshold, options.max_people)
    else:
        rule = ScoringRule.from_specs(specs.first, specs.last)
        threshold = rule.default_threshold if options.threshold is None else options.threshold
        detections = _detect_people(
            frame, graphs.first, "detector", rule.get_detector_threshold(threshold), get_crop_count(options.max_people)
        )
        people = estimate_poses(frame, detections, graphs.pose, options.max_people, rule.box_score_power)
        people = suppress_similar_poses(people.select_best(len(people)), specs.last)
        people = people.filter(people.scores.is_at_least(threshold))
    _add_outputs(builder, people.select_best(options.max_people), options.max_people)

    editing.set_nodes(model, builder.nodes)
    share_equal_initializers(model)
    network_fp32_nodes = get_fp32_nodes(model)
    node_names = (node.name for node in model.graph.node)
    record_fp32_nodes(model, {name for name in node_names if name.startswith(_PREFIX) or name in network_fp32_nodes})
    editing.store_spec(model, create_end_to_end_spec(specs, options, threshold))
    return model


def _add_input(builder: Builder, options: EndToEndOptions) -> Tensor:
    """Declare the graph's input, and return it as float (1, 3, H, W)."""
    shape = (1, 3, *options.frame_size) if options.float_input else (1, *options.frame_size, 3)
    element_type = TensorProto.FLOAT if options.float_input else TensorProto.UINT8
    builder.model.graph.input.append(helper.make_tensor_value_info("frame", element_type, shape))
    if options.float_input:
        return Tensor(builder, "frame", shape)
    # Cast is the only operator that TensorRT 8.5 accepts on uint8. It is exact in any precision, so it is not pinned.
    builder.nodes.append(editing.make_node("Cast", ["frame"], "frame/float", to=TensorProto.FLOAT))
    return Tensor(builder, "frame/float", shape).transpose(0, 3, 1, 2)


def _detect_people(frame: Tensor, network: ModelProto, prefix: str, threshold: float, person_count: int) -> Candidates:
    spec = editing.read_spec(network)
    letterbox = Letterbox.fit((frame.shape[2], frame.shape[3]), spec)
    outputs = embed_network(network, apply_letterbox(frame, letterbox), prefix)
    return decode_detections(outputs, spec, letterbox, threshold, person_count)


def _add_outputs(builder: Builder, people: Candidates, row_count: int) -> None:
    """Declare the graph's outputs: `people`, with zeros for rejected candidates and up to `row_count` rows."""
    tensors = people.get_tensors()
    is_person = people.scores.is_positive()
    for name in ("keypoints", "keypoint_scores", "scores", "boxes", "classes"):
        if name in tensors:
            row_shape = () if name in ("scores", "classes") else tensors[name].shape[1:]
            rows = (tensors[name].reshape(len(people), -1) * is_person).pad((0, 0), (row_count - len(people), 0))
            shape = (1, row_count, *row_shape)
            builder("Reshape", rows.name, shape)
            builder.nodes[-1].output[0] = name
            builder.model.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
