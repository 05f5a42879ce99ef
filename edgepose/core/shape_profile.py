"""The range of input shapes that a network runs on, which is also its engine's optimisation profile."""

from __future__ import annotations

from typing import NamedTuple

from edgepose.core.arrays import Shape
from edgepose.core.letterbox import Letterbox
from edgepose.core.spec import MAX_INPUT_DIMENSION, ModelSpec

_TYPICAL_FRAME_SIZE = (1080, 1920)
_TYPICAL_PERSON_COUNT = 4


class ShapeProfile(NamedTuple):
    """Each field has one shape per input. TensorRT selects its kernels for `opt_shapes`."""

    min_shapes: tuple[Shape, ...]
    opt_shapes: tuple[Shape, ...]
    max_shapes: tuple[Shape, ...]


def compute_shape_profile(spec: ModelSpec) -> ShapeProfile:
    """Return the narrowest range of input shapes that covers every letterbox and batch of `spec`."""
    min_height = Letterbox.fit((1, MAX_INPUT_DIMENSION), spec).input_size[0]
    min_width = Letterbox.fit((MAX_INPUT_DIMENSION, 1), spec).input_size[1]
    typical_size = Letterbox.fit(_TYPICAL_FRAME_SIZE, spec).input_size
    return ShapeProfile(
        spec.input_shapes(1, (min_height, min_width)),
        spec.input_shapes(min(spec.max_batch, _TYPICAL_PERSON_COUNT), typical_size),
        spec.input_shapes(),
    )
