"""Descriptions of a network's input and output tensors, for programs that run it without edgepose."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Mapping, Sequence

from edgepose.core.arrays import Shape

DYNAMIC = -1
INPUT_FORMAT = "raw BGR pixels from 0 to 255; channel order and normalisation are inside the graph"


@dataclass(frozen=True)
class TensorInfo:
    """One tensor, and its shape at each of the profile's input shapes. A data-dependent dimension is `DYNAMIC`."""

    name: str
    type: str  # as NumPy names it
    layout: str
    min_shape: Shape
    opt_shape: Shape
    max_shape: Shape

    @property
    def shape(self) -> Shape:
        """The shape with `DYNAMIC` for each dimension that varies."""
        return tuple(low if low == high else DYNAMIC for low, high in zip(self.min_shape, self.max_shape))

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "shape": self.shape}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> TensorInfo:
        shapes = {key: tuple(map(int, stored[key])) for key in ("min_shape", "opt_shape", "max_shape")}
        return cls(str(stored["name"]), str(stored["type"]), str(stored["layout"]), **shapes)


@dataclass(frozen=True)
class NetworkTensors:
    """A network's inputs and outputs, in the graph's order."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]

    def to_dict(self) -> dict[str, Any]:
        return {
            "input_format": INPUT_FORMAT,
            "inputs": [tensor.to_dict() for tensor in self.inputs],
            "outputs": [tensor.to_dict() for tensor in self.outputs],
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> NetworkTensors:
        return cls([*map(TensorInfo.from_dict, stored["inputs"])], [*map(TensorInfo.from_dict, stored["outputs"])])
