"""Read, annotate and clean up ONNX graphs."""

from __future__ import annotations

import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from edgepose._system.files import read_bytes
from edgepose.core.arrays import Array, Shape, Size
from edgepose.core.spec import ONNX_METADATA_KEY, ModelSpec
from edgepose.errors import ModelError, get_first_line

# The newest opset that TensorRT 8.5 (JetPack 5) can parse.
OPSET = 17
IR_VERSION = 8
RANDOM_OPERATORS = (
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Multinomial",
    "Bernoulli",
)


def read_onnx(path: Path) -> ModelProto:
    try:
        model = onnx.load_from_string(read_bytes(path, ModelError))
        onnx.load_external_data_for_model(model, str(path.parent))
        model.ir_version = min(model.ir_version, onnx.IR_VERSION)  # the checker still rejects unsupported content
        _sort_nodes(model)
        onnx.checker.check_model(model)
    except (DecodeError, onnx.checker.ValidationError, OSError, ValueError) as error:
        raise ModelError(f"{path} is truncated or not a valid ONNX file ({get_first_line(error)})") from error
    return model


def _sort_nodes(model: ModelProto) -> None:
    """Sort the nodes topologically. ONNX Runtime's FP16 converter appends its casts after their consumers."""
    pending = list(model.graph.node)
    nodes = []
    pending_outputs = {name for node in pending for name in node.output if name}
    while pending:
        blocked = []
        for node in pending:
            if pending_outputs.isdisjoint((*node.input, *get_subgraph_inputs(node))):
                nodes.append(node)
                pending_outputs.difference_update(node.output)
            else:
                blocked.append(node)
        if len(blocked) == len(pending):
            return  # a cycle, which the checker reports
        pending = blocked
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def copy_model(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def get_metadata(model: ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def set_metadata(model: ModelProto, key: str, value: str) -> None:
    helper.set_model_props(model, {**get_metadata(model), key: value})


def read_spec(model: ModelProto, source: object = "the model") -> ModelSpec:
    return ModelSpec.from_onnx_metadata(get_metadata(model), source)


def store_spec(model: ModelProto, spec: ModelSpec) -> None:
    set_metadata(model, ONNX_METADATA_KEY, spec.to_json())


def set_spec(model: ModelProto, spec: ModelSpec) -> None:
    """Store `spec` in the model, and declare the input shapes that it implies."""
    store_spec(model, spec)
    for value_info, shape in zip(model.graph.input, spec.input_shapes()):
        sizes = ("height", "width") if spec.fit_to_frame else shape[1:3]
        dimensions = ["batch" if spec.max_batch > 1 else 1, *sizes, shape[3]]
        value_info.CopyFrom(helper.make_tensor_value_info(value_info.name, TensorProto.UINT8, dimensions))
    infer_output_shapes(model)


def infer_output_shapes(model: ModelProto) -> None:
    del model.graph.value_info[:]
    for output in model.graph.output:
        for dimension in output.type.tensor_type.shape.dim:
            dimension.Clear()
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    for output, inferred_output in zip(model.graph.output, inferred.graph.output):
        output.CopyFrom(inferred_output)


def get_opset(model: ModelProto) -> int:
    return next(int(entry.version) for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def get_declared_shape(value: ValueInfoProto) -> Shape:
    """Return the shape of `value`, with 0 for each dynamic dimension."""
    return tuple(max(dimension.dim_value, 0) for dimension in value.type.tensor_type.shape.dim)


def get_fixed_input_size(model: ModelProto) -> Size | None:
    """Return the (height, width) of a third-party model's NCHW input, or None if it is dynamic."""
    height, width = get_declared_shape(model.graph.input[0])[2:]
    return (height, width) if height > 0 and width > 0 else None


def infer_tensor_types(model: ModelProto) -> dict[str, int]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    return {**types, **{tensor.name: tensor.data_type for tensor in graph.initializer}}


def infer_tensor_shapes(model: ModelProto) -> dict[str, list[int]]:
    """Return the shape of each tensor whose rank can be inferred, with 0 for each dynamic dimension."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    tensor_types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    return {
        name: [max(dimension.dim_value, 0) for dimension in tensor_type.shape.dim]
        for name, tensor_type in tensor_types.items()
        if tensor_type.HasField("shape")
    }


def get_constants(model: ModelProto) -> dict[str, Array]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def add_constant(model: ModelProto, name: str, value: Any, dtype: type = np.float32) -> str:
    add_constants(model, {name: np.asarray(value, dtype)})
    return name


def add_constants(model: ModelProto, values: Mapping[str, Array]) -> None:
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(values[name]), name) for name in sorted(values))


def make_node(operator: str, inputs: Iterable[str], output: str, **attributes: Any) -> NodeProto:
    """Create a single-output node whose name is `output`."""
    return helper.make_node(operator, list(inputs), [output], name=output, **attributes)


def get_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next(
        (helper.get_attribute_value(attribute) for attribute in node.attribute if attribute.name == name), default
    )


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    """Set the attribute `name` of `node` to `value`, or remove it if `value` is None."""
    other_attributes = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend(
        other_attributes if value is None else [*other_attributes, helper.make_attribute(name, value)]
    )


def get_producers(model: ModelProto) -> dict[str, NodeProto]:
    return {name: node for node in model.graph.node for name in node.output}


def get_subgraph_inputs(node: NodeProto) -> list[str]:
    """Return the tensors that the If branches or loop body of `node` read. `node.input` does not list them."""
    bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return [name for body in bodies for inner in body.node for name in (*inner.input, *get_subgraph_inputs(inner))]


def get_consumers(model: ModelProto) -> dict[str, list[NodeProto]]:
    consumers: dict[str, list[NodeProto]] = defaultdict(list)
    for node in model.graph.node:
        for name in (*node.input, *get_subgraph_inputs(node)):
            consumers[name].append(node)
    return consumers


def match_producer_chain(
    producers: Mapping[str, NodeProto], name: str, operators: Sequence[str], input_index: int = 0
) -> list[NodeProto]:
    """Return the producers of tensor `name`, last first, if their types are `operators`, otherwise [].

    The chain follows the input at `input_index` of each node.
    """
    chain: list[NodeProto] = []
    for operator in operators:
        name = chain[-1].input[input_index] if chain else name
        if name not in producers or producers[name].op_type != operator:
            return []
        chain.append(producers[name])
    return chain


def is_dense_convolution(node: NodeProto) -> bool:
    """Return whether `node` is a Conv with one group, stride 1, dilation 1 and explicit padding."""
    steps = {*get_attribute(node, "strides", [1]), *get_attribute(node, "dilations", [1])}
    has_explicit_padding = get_attribute(node, "auto_pad", b"NOTSET") == b"NOTSET"
    return node.op_type == "Conv" and get_attribute(node, "group", 1) == 1 and steps == {1} and has_explicit_padding


def is_global_pool(node: NodeProto) -> bool:
    has_spatial_axes = sorted(get_attribute(node, "axes", [])) in ([2, 3], [-2, -1])
    return node.op_type == "GlobalAveragePool" or (node.op_type == "ReduceMean" and has_spatial_axes)


def set_nodes(model: ModelProto, nodes: Iterable[NodeProto]) -> None:
    """Replace the graph's nodes with `nodes`, in topological order, and remove unused nodes and initializers."""
    graph = model.graph
    live_nodes = []
    live_tensors = {output.name for output in graph.output}
    for node in reversed(list(nodes)):
        if live_tensors.intersection(node.output):
            live_tensors.update(node.input, get_subgraph_inputs(node))
            live_nodes.append(NodeProto.FromString(node.SerializeToString()))
    del graph.node[:], graph.value_info[:]
    graph.node.extend(reversed(live_nodes))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in live_tensors:
            del graph.initializer[index]


def bypass_identities(model: ModelProto) -> None:
    renamed: dict[str, str] = {}
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        if node.op_type == "Identity":
            renamed[node.output[0]] = node.input[0]
    set_nodes(model, model.graph.node)


def name_nodes(model: ModelProto) -> None:
    """Give every node a unique name. FP32 pins and TensorRT layers refer to nodes by name."""
    seen: set[str] = set()
    counter = itertools.count()
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type}_{next(counter)}"  # scale tables store these names
        while node.name in seen:
            node.name = f"{node.name}_{index}"
        seen.add(node.name)


def convert_constants_to_initializers(model: ModelProto) -> ModelProto:
    """Convert Constant nodes, and the Identity nodes with which torch shares equal weights, to initializers."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = []
    for node in model.graph.node:
        value = get_attribute(node, "value") if node.op_type == "Constant" else None
        value = tensors.get(node.input[0]) if node.op_type == "Identity" else value
        if value is None:
            nodes.append(node)
        else:
            tensor = tensors[node.output[0]] = model.graph.initializer.add()
            tensor.CopyFrom(value)
            tensor.name = node.output[0]
    set_nodes(model, nodes)
    return model
