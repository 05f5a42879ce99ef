"""A graph tensor with a static shape, whose NumPy-style operators add ONNX nodes.

Conditions are float masks of 0 and 1, and indices are never cast to or from float. TensorRT keeps a layer in FP32 by
its node's name and its float outputs, so a comparison or an index cast could still run in FP16.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Sequence

import numpy as np

from edgepose.core.arrays import Shape
from edgepose.graph.builder import Builder


@dataclass(frozen=True)
class Tensor:
    """A float32 tensor, or an int64 one if `is_index`. An operand that is not a `Tensor` becomes a constant."""

    builder: Builder
    name: str
    shape: Shape
    is_index: bool = False

    def apply(self, operator: str, *inputs: Any, shape: Sequence[int] | None = None, **attributes: Any) -> Tensor:
        """Add a node that reads this tensor and then `inputs`. Its output has `shape`, by default this tensor's."""
        names = [value.name if isinstance(value, Tensor) else value for value in inputs]
        name = self.builder(operator, self.name, *names, **attributes)
        return replace(self, name=name, shape=self.shape if shape is None else tuple(shape))

    def create_constant(self, values: Any, is_index: bool = False) -> Tensor:
        array = np.asarray(values, np.int64 if is_index else np.float32)
        return Tensor(self.builder, self.builder.add_constant(array), array.shape, is_index)

    def _to_operand(self, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        # With equal ranks, TensorRT's parser adds no unnamed layer for the broadcast.
        return self.create_constant(np.array(value, ndmin=len(self.shape)), self.is_index)

    def _combine(self, operator: str, other: Any) -> Tensor:
        operand = self._to_operand(other)
        return self.apply(operator, operand, shape=np.broadcast_shapes(self.shape, operand.shape))

    def __add__(self, other: Any) -> Tensor:
        return self._combine("Add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self._combine("Sub", other)

    def __rsub__(self, other: Any) -> Tensor:
        return self._to_operand(other)._combine("Sub", self)

    def __mul__(self, other: Any) -> Tensor:
        return self._combine("Mul", other)

    def __truediv__(self, other: Any) -> Tensor:
        return self._combine("Div", other)

    def __pow__(self, exponent: float) -> Tensor:
        return self._combine("Pow", exponent)

    def __abs__(self) -> Tensor:
        return self.apply("Abs")

    def __matmul__(self, other: Tensor) -> Tensor:
        """Multiply matrices. TensorRT may round the operands to TF32, so they must not be coordinates."""
        return self.apply("MatMul", other, shape=(*self.shape[:-1], other.shape[-1]))

    def __divmod__(self, divisor: int) -> tuple[Tensor, Tensor]:
        quotient = self / divisor  # Div truncates integers
        return quotient, self - quotient * divisor

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Tensor:
        """Slice the leading axes, with a step of 1."""
        slices = key if isinstance(key, tuple) else (key,)
        ranges = [range(length)[axis_slice] for length, axis_slice in zip(self.shape, slices)]
        starts = [axis_range.start for axis_range in ranges]
        ends = [axis_range.stop for axis_range in ranges]
        shape = (*map(len, ranges), *self.shape[len(ranges) :])
        return self if shape == self.shape else self.apply("Slice", starts, ends, list(range(len(ranges))), shape=shape)

    def __len__(self) -> int:
        return self.shape[0]

    def maximum(self, other: Any) -> Tensor:
        return self._combine("Max", other)

    def minimum(self, other: Any) -> Tensor:
        return self._combine("Min", other)

    def clip(self, minimum: Any, maximum: Any) -> Tensor:
        return self.maximum(minimum).minimum(maximum)

    def is_positive(self) -> Tensor:
        return self.apply("Sign").apply("Relu")

    def is_above(self, other: Any) -> Tensor:
        return self._combine("Sub", other).is_positive()

    def is_below(self, other: Any) -> Tensor:
        return self._to_operand(other).is_above(self)

    def is_at_least(self, other: Any) -> Tensor:
        return 1 - self.is_below(other)

    def reshape(self, *shape: int) -> Tensor:
        inferred_length = math.prod(self.shape) // abs(math.prod(shape))
        shape = tuple(inferred_length if length == -1 else length for length in shape)
        return self if shape == self.shape else self.apply("Reshape", shape, shape=shape)

    def transpose(self, *axes: int) -> Tensor:
        return self.apply("Transpose", shape=[self.shape[axis] for axis in axes], perm=axes)

    def pad(self, before: Sequence[int], after: Sequence[int], value: float = 0.0) -> Tensor:
        """Add `before` and `after` elements of `value`, with one count per axis."""
        shape = tuple(map(sum, zip(before, self.shape, after)))
        return self if shape == self.shape else self.apply("Pad", [*before, *after], float(value), shape=shape)

    def take(self, indices: Tensor, axis: int = 0) -> Tensor:
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        return self.apply("Gather", indices, shape=shape, axis=axis)

    def look_up(self, table: Any, is_index: bool = False) -> Tensor:
        """Return the rows of the constant `table` at these indices."""
        return self.create_constant(table, is_index).take(self)

    def _get_resized_shape(self, axis: int, length: int) -> Shape:
        return (*self.shape[:axis], length, *self.shape[axis + 1 :])

    def sum(self, axis: int) -> Tensor:
        """Sum over `axis`, which keeps a length of 1."""
        return self.apply("ReduceSum", [axis], shape=self._get_resized_shape(axis, 1))

    def reduce(self, operator: str, axis: int) -> Tensor:
        """Apply an `operator` such as ReduceMax over `axis`, which keeps a length of 1."""
        return self.apply(operator, shape=self._get_resized_shape(axis, 1), axes=[axis])

    def select_top(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the (rows, count) largest values in each row, in descending order, and their indices."""
        values, indices = self.builder.add_node("TopK", self.name, [count], output_count=2, axis=1)
        shape = self._get_resized_shape(1, count)
        return Tensor(self.builder, values, shape), Tensor(self.builder, indices, shape, is_index=True)


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    first, *others = tensors
    shape = list(first.shape)
    shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
    return first.apply("Concat", *others, shape=shape, axis=axis) if others else first
