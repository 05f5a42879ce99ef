"""Count the multiply-accumulate operations (MACs) of each layer."""

from __future__ import annotations

import math

import numpy as np
from onnx import ModelProto, NodeProto

from edgepose.core.arrays import Array
from edgepose.graph import editing
from edgepose.graph.probes import probe_tensors

WEIGHTED_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def count_macs(model: ModelProto) -> dict[str, int]:
    """Return the MACs of each weighted layer, by name, for one input of the maximum size."""
    layers = [node for node in model.graph.node if node.op_type in WEIGHTED_OPERATORS]
    shapes = {name: values.shape for name, values in editing.get_constants(model).items()}
    spec = editing.read_spec(model)
    zero_inputs: list[Array] = [
        np.zeros(shape, np.float32 if spec.float_input else np.uint8) for shape in spec.input_shapes(1)
    ]
    shapes.update({graph_input.name: array.shape for graph_input, array in zip(model.graph.input, zero_inputs)})
    tensors = list({name: None for node in layers for name in (*node.input[:2], node.output[0]) if name not in shapes})
    (probed_shapes,) = probe_tensors(
        model, tensors, lambda name: [editing.make_node("Shape", [name], f"{name}/shape")], [zero_inputs]
    )
    shapes.update({name: tuple(shape.tolist()) for name, shape in zip(tensors, probed_shapes)})

    def count_layer_macs(node: NodeProto) -> int:
        data, weights, output = (shapes[name] for name in (*node.input[:2], node.output[0]))
        if node.op_type in ("Gemm", "MatMul"):
            return int(math.prod(output) * data[-1])
        return int(math.prod(output if node.op_type == "Conv" else data) * math.prod(weights[1:]))

    return {node.name: count_layer_macs(node) for node in layers}


def find_non_finite_layer(model: ModelProto) -> str | None:
    constants = editing.get_constants(model)
    layers = (node for node in model.graph.node if node.op_type in WEIGHTED_OPERATORS)
    return next(
        (node.name for node in layers if not all(np.isfinite(constants.get(name, 0)).all() for name in node.input)),
        None,
    )
