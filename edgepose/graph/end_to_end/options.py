"""The options of an end-to-end file, the models that it supports, and its spec."""

from __future__ import annotations

import numbers
from dataclasses import dataclass

from edgepose.core.arrays import Size
from edgepose.core.networks import Networks
from edgepose.core.poses import MAX_PEOPLE
from edgepose.core.skeletons import BOX_CORNERS
from edgepose.core.spec import END_TO_END_DECODER, MAX_END_TO_END_DIMENSION, PRECISIONS, ModelSpec
from edgepose.errors import InputError, ModelError

MIN_FRAME_DIMENSION = 32
_DETECTORS = ("finder", "yolox", "mmdet", "yolo")
_POSE_NETWORKS = ("refiner", "heatmap", "simcc")
_SUPPORTED_MODELS = (
    "the cascade, YOLO-pose, and a heatmap or SimCC top-down model with a detector (bundled, YOLOX, RTMDet or YOLO)"
)


@dataclass(frozen=True)
class EndToEndOptions:
    """What an end-to-end file fixes at conversion. An invalid value raises `InputError`.

    Attributes:
        frame_size: The (height, width) of every frame, in pixels.
        max_people: The number of output rows.
        float_input: Whether the input is float32 NCHW instead of uint8 NHWC. Both are BGR, from 0 to 255.
        threshold: The lowest person score that gets a row. None is the model's default.
    """

    frame_size: Size
    max_people: int
    float_input: bool = False
    threshold: float | None = None

    def __post_init__(self) -> None:
        lengths = self.frame_size if isinstance(self.frame_size, (tuple, list)) else (self.frame_size,)
        if len(lengths) != 2 or not all(
            _is_integer_in_range(length, MIN_FRAME_DIMENSION, MAX_END_TO_END_DIMENSION) for length in lengths
        ):
            raise InputError(
                f"`frame` must be HxW with each side from {MIN_FRAME_DIMENSION} to {MAX_END_TO_END_DIMENSION} pixels, "
                f"got {'x'.join(map(repr, lengths))}"
            )
        if not _is_integer_in_range(self.max_people, 1, MAX_PEOPLE):
            raise InputError(f"`max_people` must be an integer from 1 to {MAX_PEOPLE}, got {self.max_people!r}")
        if self.threshold is not None and not (isinstance(self.threshold, numbers.Real) and 0 <= self.threshold <= 1):
            raise InputError(f"`threshold` must be from 0 to 1, got {self.threshold!r}")
        # NumPy integers cannot be stored as JSON.
        object.__setattr__(self, "frame_size", tuple(map(int, lengths)))
        object.__setattr__(self, "max_people", int(self.max_people))


def _is_integer_in_range(value: object, minimum: int, maximum: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and minimum <= int(value) <= maximum


def check_end_to_end_support(specs: Networks[ModelSpec]) -> None:
    """Raise `ModelError` unless the networks that `specs` describe can form an end-to-end graph."""
    problem = _describe_unsupported_model(specs)
    if problem is not None:
        raise ModelError(f"`end_to_end` does not support {problem}; it supports {_SUPPORTED_MODELS}")


def _describe_unsupported_model(specs: Networks[ModelSpec]) -> str | None:
    first = specs.first
    pose = specs.pose
    if any(spec.is_end_to_end for spec in specs):
        return "a model that is already end-to-end"
    if pose is None:
        if not first.multi_person:
            return "a top-down model without a `detector`"
        if first.skeleton == BOX_CORNERS or first.decoder == "finder":
            return "a detector without a top-down model"
        return None if first.decoder == "yolo" else f"a model with decoder {first.decoder!r}"
    if first.decoder not in _DETECTORS:
        return f"a detector with decoder {first.decoder!r}"
    if pose.decoder not in _POSE_NETWORKS:
        return f"a detector before a model with decoder {pose.decoder!r}"
    if pose.small_inputs or pose.interpolation != "linear":
        return "a top-down model with cubic interpolation or low-resolution inputs"
    return None


def create_end_to_end_spec(specs: Networks[ModelSpec], options: EndToEndOptions, threshold: float) -> ModelSpec:
    """Return the spec of the file that wraps the networks of `specs`, and that applies the score `threshold`."""
    return ModelSpec(
        skeleton=specs.last.skeleton,
        architecture=specs.first.architecture,
        decoder=END_TO_END_DECODER,
        input_size=options.frame_size,
        fit_to_frame=False,
        size_multiple=1,
        color="bgr",
        mean=(0.0,) * 3,
        std=(1 / 255,) * 3,
        threshold=float(threshold),
        classes=specs.first.classes,
        max_detections=options.max_people,
        precision=max((spec.precision for spec in specs), key=PRECISIONS.index),
        float_input=bool(options.float_input),
    )
