"""Build a sequence of nodes with generated tensor names."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from edgepose.core.arrays import Array
from edgepose.graph import editing


class Builder:
    """`builder("Add", a, b)` adds a node and returns its output name. Non-string inputs become constants."""

    def __init__(self, model: ModelProto, prefix: str) -> None:
        self.model = model
        self.prefix = prefix
        self.nodes: list[NodeProto] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        return self.add_node(operator, *inputs, **attributes)[0]

    def add_node(self, operator: str, *inputs: Any, output_count: int = 1, **attributes: Any) -> list[str]:
        """Add a node, and return its `output_count` output names. The first is also the node's name."""
        name = f"{self.prefix}/{operator}_{len(self.nodes)}"
        input_names = [self._resolve_input(value, f"{name}/input_{index}") for index, value in enumerate(inputs)]
        node = editing.make_node(operator, input_names, name, **attributes)
        node.output.extend(f"{name}/output_{index}" for index in range(1, output_count))
        self.nodes.append(node)
        return list(node.output)

    def add_constant(self, values: Array) -> str:
        return self._resolve_input(values, f"{self.prefix}/constant_{len(self.model.graph.initializer)}")

    def _resolve_input(self, value: Any, name: str) -> str:
        if isinstance(value, str):
            return value
        return editing.add_constant(
            self.model, name, value, np.int64 if np.asarray(value).dtype.kind == "i" else np.float32
        )

    def slice_axis(self, tensor: str, start: int, end: int, axis: int) -> str:
        return self("Slice", tensor, [start], [end], [axis])

    def compute_centres_and_sizes(self, rows: str) -> tuple[str, str]:
        """Return the box centres and sizes of `rows`, shaped (1, values, boxes), whose first four rows are corners."""
        start = self.slice_axis(rows, 0, 2, 1)
        end = self.slice_axis(rows, 2, 4, 1)
        return self("Mul", self("Add", start, end), 0.5), self("Sub", end, start)

    def cast_to_float(self, tensor: str) -> str:
        return self("Cast", tensor, to=TensorProto.FLOAT)

    def select_top_indices(self, values: str, count: str) -> str:
        self.nodes.append(helper.make_node("TopK", [values, count], [f"{values}/top", f"{values}/top_indices"], axis=0))
        return str(self.nodes[-1].output[1])

    def finalize_graph(self, outputs: Sequence[str], ranks: Sequence[int]) -> ModelProto:
        """Append the nodes, and make the float tensors `outputs`, of `ranks`, the graph's only outputs."""
        graph = self.model.graph
        del graph.output[:]
        for name, rank in zip(outputs, ranks):
            graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank))
        editing.set_nodes(self.model, [*graph.node, *self.nodes])
        return self.model
