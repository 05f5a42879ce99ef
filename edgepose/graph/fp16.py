"""Convert a graph to FP16, and emulate FP16 rounding on a CPU."""

from __future__ import annotations

import json
import math
from typing import AbstractSet, Mapping

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from edgepose.core.arrays import Array
from edgepose.graph import editing
from edgepose.graph.macs import WEIGHTED_OPERATORS
from edgepose.graph.opsets import convert_opset
from edgepose.graph.probes import get_running_sum_name

FP32_NODES_KEY = "edgepose.fp32_nodes"

_FP16_QDQ_OPSET = 19
_FP16 = TensorProto.FLOAT16
_FP32 = TensorProto.FLOAT
FP16_MAX = 65504.0
_HEADROOM = 8.0  # the measured frames are only a sample
# The running sum of these can overflow even if the input and output are both small.
_ACCUMULATING_OPERATORS = {
    "ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2",
    "LayerNormalization", "InstanceNormalization", "LpNormalization",
}  # fmt: skip
_MAX_FIXED_FILTER_SIZE = 32  # a convolution this small is post-processing, such as YOLO's box expectation
_FP32_ONLY_OPERATORS = {"Range", "ConstantOfShape", "Constant", "NonMaxSuppression"}
_FP32_ONLY_INPUTS = {"Resize": (1, 2)}  # region and scales
QDQ_OPERATORS = ("QuantizeLinear", "DequantizeLinear")


def fits_fp16(magnitude: float) -> bool:
    return magnitude * _HEADROOM < FP16_MAX


def find_fp16_unsafe_nodes(model: ModelProto, magnitudes: Mapping[str, float]) -> set[str]:
    """Return the nodes that could overflow or lose precision in FP16, given each tensor's maximum in `magnitudes`."""
    return _find_postprocessing_nodes(model) | _find_overflow_nodes(model, magnitudes)


def find_overflow_pins(model: ModelProto, magnitudes: Mapping[str, float]) -> set[str]:
    """Return the FP32 nodes of `model` that prevent overflow, without those that only keep coordinate precision."""
    return get_fp32_nodes(model) - (_find_postprocessing_nodes(model) - _find_overflow_nodes(model, magnitudes))


def _find_overflow_nodes(model: ModelProto, magnitudes: Mapping[str, float]) -> set[str]:
    out_of_range = {name for name, value in magnitudes.items() if not fits_fp16(value)}
    for name, values in editing.get_constants(model).items():
        if values.dtype == np.float32 and values.size:
            max_magnitude = np.abs(values).max()
            # A constant that underflows, such as a normalisation epsilon, is also unsafe.
            if max_magnitude > FP16_MAX or 0 < max_magnitude < np.finfo(np.float16).tiny:
                out_of_range.add(name)

    def can_overflow(node: NodeProto) -> bool:
        if editing.is_global_pool(node):  # a pin casts a whole feature map, so its sum is measured
            return get_running_sum_name(node) in out_of_range or get_running_sum_name(node) not in magnitudes
        return node.op_type in _ACCUMULATING_OPERATORS

    unsafe_nodes = (
        node
        for node in model.graph.node
        if can_overflow(node) or out_of_range.intersection([*node.input, *node.output])
    )
    return (
        _find_normalisation_nodes(model) | _find_subgraph_boundary_nodes(model) | {node.name for node in unsafe_nodes}
    )


def _find_subgraph_boundary_nodes(model: ModelProto) -> set[str]:
    """Return the nodes that have subgraphs, which stay in FP32, and the producers of the tensors that those read."""
    producers = editing.get_producers(model)
    control_flow_nodes = [
        node for node in model.graph.node if any(attribute.HasField("g") for attribute in node.attribute)
    ]
    input_producers = [
        producers[name]
        for node in control_flow_nodes
        for name in editing.get_subgraph_inputs(node)
        if name in producers
    ]
    return {node.name for node in (*control_flow_nodes, *input_producers)}


def _find_normalisation_nodes(model: ModelProto) -> set[str]:
    """Return the nodes of each decomposed normalisation, from Sub to Div. Small squares underflow in FP16."""
    producers = editing.get_producers(model)
    consumers = editing.get_consumers(model)
    names: set[str] = set()
    for root in (node for node in model.graph.node if node.op_type == "Sqrt"):
        for square in ("Pow", "Mul"):
            chain = editing.match_producer_chain(producers, root.input[0], ("Add", "ReduceMean", square))
            centring = editing.match_producer_chain(producers, chain[-1].input[0], ("Sub",)) if chain else []
            names.update(node.name for node in (root, *chain, *centring, *consumers[root.output[0]]) if chain)
    return names


def _find_postprocessing_nodes(model: ModelProto) -> set[str]:
    """Return the nodes after the last weighted layers. They compute pixel coordinates, which need FP32 precision."""
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in model.graph.initializer}
    upstream: set[str] = set()
    postprocessing_nodes = set()
    for node in reversed(model.graph.node):
        is_layer = node.op_type in WEIGHTED_OPERATORS and sizes.get(node.input[1], math.inf) > _MAX_FIXED_FILTER_SIZE
        if is_layer or upstream.intersection(node.output):
            upstream.update(node.input)
        else:
            postprocessing_nodes.add(node.name)
    return postprocessing_nodes


def get_fp32_nodes(model: ModelProto) -> set[str]:
    """Return the names of the nodes that the metadata of `model` pins to FP32."""
    return set(json.loads(editing.get_metadata(model).get(FP32_NODES_KEY, "[]")))


def record_fp32_nodes(model: ModelProto, names: AbstractSet[str]) -> None:
    editing.set_metadata(model, FP32_NODES_KEY, json.dumps(sorted(names)))


def convert_to_fp16(source: ModelProto, fp32_nodes: AbstractSet[str]) -> ModelProto:
    """Return a copy of `source` that computes in FP16, except for `fp32_nodes`. Its outputs stay FP32."""
    model = editing.copy_model(source)
    float_tensors = {name for name, element_type in editing.infer_tensor_types(model).items() if element_type == _FP32}
    constants = editing.get_constants(model)
    outputs = {output.name for output in model.graph.output}
    # Maps each float tensor to its name in each element type.
    source_tensors = [*constants, *(graph_input.name for graph_input in model.graph.input)]
    typed_names: dict[str, dict[int, str]] = {name: {_FP32: name} for name in source_tensors if name in float_tensors}
    nodes: list[NodeProto] = []
    fp16_constants: dict[str, Array] = {}

    def cast_tensor(name: str, element_type: int) -> str:
        if element_type not in typed_names[name]:
            cast_name = (
                name
                if name in outputs and element_type == _FP32
                else f"{name}/{'fp16' if element_type == _FP16 else 'fp32'}"
            )
            if name in constants:
                fp16_constants[cast_name] = constants[name].astype(np.float16)
            else:
                nodes.append(editing.make_node("Cast", typed_names[name].values(), cast_name, to=element_type))
                nodes[-1].name = f"{cast_name}/cast"
            typed_names[name][element_type] = cast_name
        return typed_names[name][element_type]

    for node in list(model.graph.node):
        # Integers other than pixels are coordinates or sizes, which FP16 cannot represent exactly.
        is_integer_cast = node.op_type == "Cast" and node.input[0] not in {
            graph_input.name for graph_input in model.graph.input
        }
        element_type = (
            _FP32 if node.name in fp32_nodes or node.op_type in _FP32_ONLY_OPERATORS or is_integer_cast else _FP16
        )
        for input_index, name in enumerate(node.input):
            if name in float_tensors:
                requires_fp32 = input_index in _FP32_ONLY_INPUTS.get(node.op_type, ())
                node.input[input_index] = cast_tensor(name, _FP32 if requires_fp32 else element_type)
        if node.op_type == "Cast" and node.output[0] in float_tensors:
            editing.set_attribute(node, "to", element_type)
        nodes.append(node)
        for input_index, name in enumerate(node.output):
            if name in float_tensors:
                node.output[input_index] = f"{name}/fp16" if name in outputs and element_type == _FP16 else name
                typed_names[name] = {element_type: node.output[input_index]}
                if name in outputs:
                    cast_tensor(name, _FP32)
    editing.add_constants(model, fp16_constants)
    editing.set_nodes(model, nodes)
    record_fp32_nodes(model, fp32_nodes)
    return model


def convert_to_strongly_typed(model: ModelProto) -> ModelProto:
    """Return `model` with explicit types. A stored INT8 graph leaves FP16 implicit, since FP16 Q/DQ needs opset 19."""
    if editing.read_spec(model).precision != "int8":
        return model
    upgraded = editing.convert_constants_to_initializers(convert_opset(editing.copy_model(model), _FP16_QDQ_OPSET))
    return convert_to_fp16(upgraded, get_fp32_nodes(model))


def convert_to_fp32(source: ModelProto, keep_rounding: bool = False) -> ModelProto:
    """Return a copy of `source` with its FP16 tensors converted to FP32.

    A CPU computes FP16 graphs in FP32, which hides overflow and rounding. With `keep_rounding`, each FP16 node's output
    is cast to FP16 and back, so that the copy reproduces a GPU's results.
    """
    model = editing.copy_model(source)
    types = editing.infer_tensor_types(model)
    for tensor in model.graph.initializer:
        if tensor.data_type == _FP16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    outputs = {output.name for output in model.graph.output}
    nodes: list[NodeProto] = []
    renamed: dict[str, str] = {}
    for node in model.graph.node:
        is_float_cast = node.op_type == "Cast" and types.get(node.input[0]) in (_FP16, _FP32)
        node.input[:] = [renamed.get(name, name) for name in node.input]
        fp16_outputs = [name for name in node.output if types.get(name) == _FP16]
        if node.op_type == "Cast" and fp16_outputs:
            editing.set_attribute(node, "to", _FP32)
        if is_float_cast and editing.get_attribute(node, "to") == _FP32:
            node.op_type = "Identity"
            editing.set_attribute(node, "to", None)
            if node.output[0] not in outputs:
                renamed[node.output[0]] = node.input[0]
        nodes.append(node)
        for name in fp16_outputs if keep_rounding and node.op_type not in QDQ_OPERATORS else ():
            nodes.append(editing.make_node("Cast", [renamed.get(name, name)], f"{name}/narrow", to=_FP16))
            nodes.append(editing.make_node("Cast", nodes[-1].output, f"{name}/rounded", to=_FP32))
            renamed[name] = nodes[-1].output[0]
    editing.set_nodes(model, nodes)
    return model
