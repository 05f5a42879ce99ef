"""Copy a network's nodes into the end-to-end graph, with static shapes and a float NCHW input."""

from __future__ import annotations

import itertools

import onnx.compose
from onnx import ModelProto, TensorProto, helper

from edgepose.core.arrays import Shape
from edgepose.errors import ModelError
from edgepose.graph import editing
from edgepose.graph.constant_folding import fold_constants
from edgepose.graph.decompose import decompose_operators
from edgepose.graph.end_to_end.tensor import Tensor, concatenate
from edgepose.graph.fp16 import QDQ_OPERATORS, get_fp32_nodes, record_fp32_nodes

_DYNAMIC_OPERATORS = frozenset({"If", "Loop", "Scan", "NonZero", "NonMaxSuppression"})
_TO_NCHW = [0, 3, 1, 2]
_TO_NHWC = [0, 2, 3, 1]
_MAX_UNROLLED_BYTES = 2**29  # a cascade has two passes, and protobuf's limit is 2 GiB


def embed_network(network: ModelProto, images: Tensor, prefix: str) -> list[Tensor]:
    """Run `network` on (N, 3, H, W) BGR `images`, and return its outputs. `prefix` starts the copied names."""
    spec = editing.read_spec(network)
    # A third-party network with a batch size of 1 may have that size in its constants, so each image gets a copy.
    batch_size = 1 if spec.architecture == "foreign" and spec.max_batch == 1 else len(images)
    static_network = _fix_input_shape(network, (batch_size, *images.shape[1:]))
    if batch_size == len(images):
        return _copy_network(static_network, images, f"{prefix}/")
    if len(images) * static_network.ByteSize() > _MAX_UNROLLED_BYTES:
        raise ModelError(
            f"the top-down model has a batch size of 1, and {len(images)} copies of it exceed "
            f"{_MAX_UNROLLED_BYTES >> 20} MB; export it with a dynamic batch, or lower `max_people`"
        )
    outputs = [
        _copy_network(static_network, images[index : index + 1], f"{prefix}_{index}/") for index in range(len(images))
    ]
    return [concatenate(parts) for parts in zip(*outputs)]


def _fix_input_shape(network: ModelProto, shape: Shape) -> ModelProto:
    """Return a copy of `network` that takes float NCHW of `shape`, with all that depends on the shape precomputed."""
    model = editing.copy_model(decompose_operators(network))
    _replace_uint8_input(model, shape)
    previous_node_count = 0
    while len(model.graph.node) != previous_node_count:  # each folded shape can make further shapes known
        previous_node_count = len(model.graph.node)
        editing.infer_output_shapes(model)
        fold_constants(model)
    editing.name_nodes(model)
    dynamic_operators = _DYNAMIC_OPERATORS.intersection(node.op_type for node in model.graph.node)
    if dynamic_operators or not all(all(editing.get_declared_shape(output)) for output in model.graph.output):
        cause = ", ".join(sorted(dynamic_operators)) or "outputs of unknown shape"
        raise ModelError(f"`end_to_end` requires static shapes, but the model has {cause}; export it without those")
    return model


def _replace_uint8_input(model: ModelProto, shape: Shape) -> None:
    """Undo the transposition that `prepend_preprocessing` added. Its Cast remains, and sets the network's type."""
    graph_input = model.graph.input[0]
    consumers = editing.get_consumers(model)
    transposes = [node for cast in consumers[graph_input.name] for node in consumers[cast.output[0]]]
    nodes = list(model.graph.node)
    input_name = graph_input.name
    if all(node.op_type == "Transpose" and editing.get_attribute(node, "perm") == _TO_NCHW for node in transposes):
        renamed = {node.output[0]: node.input[0] for node in transposes}
        for node in nodes:
            node.input[:] = [renamed.get(name, name) for name in node.input]
    else:  # an NHWC network, from which a simplifier removed that node
        input_name = f"{graph_input.name}/nchw"
        nodes.insert(0, editing.make_node("Transpose", [input_name], graph_input.name, perm=_TO_NHWC))
    graph_input.CopyFrom(helper.make_tensor_value_info(input_name, TensorProto.FLOAT, shape))
    editing.set_nodes(model, nodes)


def _copy_network(network: ModelProto, images: Tensor, prefix: str) -> list[Tensor]:
    builder = images.builder
    graph = onnx.compose.add_prefix_graph(network.graph, prefix)
    for node in graph.node:
        node.input[:] = [images.name if name == graph.input[0].name else name for name in node.input]
    builder.nodes.extend(graph.node)
    builder.model.graph.initializer.extend(graph.initializer)
    fp32_nodes = {node.name for node in network.graph.node}
    if editing.read_spec(network).precision != "fp32":
        fp32_nodes &= get_fp32_nodes(network)
    record_fp32_nodes(builder.model, get_fp32_nodes(builder.model) | {prefix + name for name in fp32_nodes})
    return [Tensor(builder, output.name, editing.get_declared_shape(output)) for output in graph.output]


def share_equal_initializers(model: ModelProto) -> None:
    """Store equal initializers of `model` once, such as the weights of a network that runs twice.

    The inputs of Q/DQ nodes stay separate, because TensorRT must fuse each weight's nodes into one convolution.
    """
    quantisation_inputs = set(
        itertools.chain.from_iterable(node.input for node in model.graph.node if node.op_type in QDQ_OPERATORS)
    )
    first_names: dict[object, str] = {}
    renamed = {
        name: first_names.setdefault((values.dtype, values.shape, values.tobytes()), name)
        for name, values in editing.get_constants(model).items()
        if name not in quantisation_inputs
    }
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    editing.set_nodes(model, model.graph.node)
