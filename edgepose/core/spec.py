"""The metadata that is stored with a model's weights."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass, fields, replace
from typing import Any, Mapping

from edgepose.core.arrays import Shape, Size
from edgepose.core.skeletons import COCO17, Skeleton, is_human_body
from edgepose.errors import EdgePoseError, InputError, ModelError

FORMAT_VERSION = 3
_NETWORK_FORMAT_VERSION = 2  # only end-to-end files need format 3, so earlier releases can read the others
END_TO_END_DECODER = "end_to_end"
ONNX_METADATA_KEY = "edgepose.spec"
MAX_INPUT_DIMENSION = 2048
MAX_END_TO_END_DIMENSION = 4096  # the graph holds the whole frame in float32
MAX_STAGES = 16
MAX_BATCH = 128
DEFAULT_BATCH = 32  # for a top-down model: enough for all the people in most frames

PRECISIONS = ("fp32", "fp16", "int8")
TREES = ("hierarchical", "flat")
VARIANTS = ("single", "no_se", "ds", "mix", "bottleneck")
REFINEMENTS = ("parabola", "plain", "dark", "udp")
_CHOICES = {
    "architecture": ("hourglass", "hrnet", "finder", "refiner", "trt_pose", "foreign"),
    "variant": VARIANTS,
    "letterbox_align": ("top_left", "centre", "stretch"),
    "refinement": REFINEMENTS,
    "interpolation": ("linear", "cubic"),
    "tree": TREES,
    "color": ("rgb", "bgr"),
    "precision": PRECISIONS,
}
_UNIT_INTERVAL_FIELDS = ("threshold", "candidate_threshold", "joint_threshold", "nms_iou", "nms_oks", "box_score_power")
# Values that format 1 did not store.
_FORMAT_1_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "centroid": {},
    "yolo": {"letterbox_align": "centre", "letterbox_margin": 24, "candidate_threshold": 0.001},
    "yolox": {"letterbox_margin": 48, "candidate_threshold": 0.001, "nms_iou": 0.45},
    "heatmap": {"multi_person": False},
    "simcc": {"multi_person": False},
}


def parse_size(size: int | str | Size) -> tuple[int, int | None]:
    """Parse `size` as (height, width), or as (long side, None) for a single number."""
    text = "x".join(map(str, size)) if isinstance(size, (tuple, list)) else str(size)
    match = re.fullmatch(r"(\d{1,9})(?:\s*[xX]\s*(\d{1,9}))?", text.strip())
    if match is None:
        raise InputError(f"size {text!r} is not a size; expected HxW such as 256x448, or a long side such as 448")
    return int(match[1]), None if match[2] is None else int(match[2])


@dataclass(frozen=True)
class ModelSpec:
    """Everything but the weights that the runtime needs to run one network. docs/formats.md describes each field.

    Sizes are (height, width) in input pixels, and thresholds run from 0 to 1. An invalid value raises `InputError`.
    For an end-to-end file, `input_size` is the frame size and `max_detections` is the number of output rows.
    """

    skeleton: Skeleton = COCO17
    architecture: str = "hourglass"
    variant: str = "ds"
    stages: int = 1
    width: int = 32

    multi_person: bool = True
    input_size: Size = (448, 448)
    fit_to_frame: bool = True
    size_multiple: int = 64
    letterbox_align: str = "top_left"
    letterbox_margin: int = 0
    color: str = "rgb"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    pad_value: int = 128
    interpolation: str = "linear"
    box_padding: float = 1.25
    max_batch: int = 1
    small_inputs: tuple[int, ...] = ()
    guide_limits: tuple[float, ...] = ()

    decoder: str = "centroid"
    stride: int = 4
    cell_origin: float = 1.5
    offset_scale: float = 96.0
    tree: str = "hierarchical"
    refinement: str = "parabola"
    threshold: float = 0.2
    candidate_threshold: float = 0.1
    joint_threshold: float = 0.05
    nms_iou: float = 0.7
    nms_oks: float = 1.0
    box_score_power: float = 1.0
    classes: tuple[str, ...] = ()
    agnostic_nms: bool = False
    max_detections: int = 0

    precision: str = "fp32"
    fp16_on_load: bool = False
    float_input: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} {getattr(self, name)!r} is unknown; use one of {', '.join(choices)}")
        for name in _UNIT_INTERVAL_FIELDS:
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"{name} must be from 0 to 1, got {getattr(self, name)}")
        if self.max_detections < 0:
            raise InputError(f"max_detections must be positive, or 0 for no limit, got {self.max_detections}")
        if not 1 <= self.stages <= MAX_STAGES:
            raise InputError(f"a model has 1 to {MAX_STAGES} stages, not {self.stages}")
        height, width = self.input_size
        step = self.size_multiple
        if step < 1 or self.stride < 1 or self.letterbox_margin < 0 or not 0 <= self.pad_value <= 255:
            raise InputError(
                "size_multiple and stride must be positive, letterbox_margin at least 0 and pad_value from 0 to 255, "
                f"got {step}, {self.stride}, {self.letterbox_margin} and {self.pad_value}"
            )
        max_length = MAX_END_TO_END_DIMENSION if self.is_end_to_end else MAX_INPUT_DIMENSION
        if any(length % step or not step <= length <= max_length for length in (height, width)):
            raise InputError(
                f"input size {height}x{width} is invalid; each side must be a multiple of {step}, "
                f"from {step} to {max_length}"
            )
        if self.float_input and not self.is_end_to_end:
            raise InputError(f"float_input requires an end-to-end model, got decoder {self.decoder!r}")
        if not 1 <= self.max_batch <= (1 if self.multi_person else MAX_BATCH):
            raise InputError(
                f"batch {self.max_batch} is out of range; a top-down model takes 1 to {MAX_BATCH} crops per batch, "
                "and a multi-person model one frame"
            )
        for name in ("offset_scale", "box_padding"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"the {name.replace('_', ' ')} must be a positive number, not {getattr(self, name)}")
        if self.small_inputs not in ((), (2,), (4,), (2, 4)) or len(self.guide_limits) not in (
            0,
            len(self.small_inputs),
        ):
            raise InputError(
                "small_inputs may hold 2 and 4, and guide_limits needs one size for each, or none; "
                f"got {self.small_inputs} and {self.guide_limits}"
            )
        if len(self.mean) != 3 or len(self.std) != 3 or not all(0 < value < math.inf for value in self.std):
            raise InputError(
                f"mean and std need three values each, and std must be positive; got {self.mean} and {self.std}"
            )

    @property
    def is_end_to_end(self) -> bool:
        """Whether the graph takes a whole frame and outputs final poses."""
        return self.decoder == END_TO_END_DECODER

    @property
    def uses_default_detector(self) -> bool:
        """Whether it is a top-down model of people, which gets the bundled detector unless it is given another."""
        return not self.multi_person and is_human_body(self.skeleton)

    @property
    def offset_parents(self) -> tuple[int, ...]:
        """The index of the node that each keypoint's offset points to. The centroid is `len(skeleton)`."""
        count = len(self.skeleton)
        return self.skeleton.parents if self.tree == "hierarchical" else (count,) * count

    def input_shapes(self, batch: int | None = None, size: Size | None = None) -> tuple[Shape, ...]:
        """Return the shapes of the uint8 NHWC inputs, by default at `max_batch` and `input_size`.

        The fourth channel of a low-resolution input is its guide. With `float_input`, the input is float32 NCHW.
        """
        batch = batch or self.max_batch
        height, width = size or self.input_size
        if self.float_input:
            return ((batch, 3, height, width),)
        channels = 4 if self.guide_limits else 3
        low_resolution_shapes = (
            (batch, height // divisor, width // divisor, channels) for divisor in self.small_inputs
        )
        return ((batch, height, width, 3), *low_resolution_shapes)

    def normalisation(self, channels: int = 3) -> tuple[list[int], list[float], list[float]]:
        """Return `order`, `mean` and `deviation` for an input of `channels` channels.

        Network channel i is (BGR channel order[i] - mean[i]) / deviation[i]. The guide channel is unchanged.
        """
        order = [2, 1, 0, 3] if self.color == "rgb" else [0, 1, 2, 3]
        mean = [*(255 * value for value in self.mean), 0.0]
        deviation = [*(255 * value for value in self.std), 1.0]
        return order[:channels], mean[:channels], deviation[:channels]

    def resized(self, size: int | str | Size) -> ModelSpec:
        """Return a copy with input `size`: HxW is fixed, and one number is the long side, fitted per frame."""
        height, width = parse_size(size)
        fit = width is None and self.multi_person
        return replace(self, input_size=(height, height if width is None else width), fit_to_frame=fit)

    def to_dict(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        version = FORMAT_VERSION
        if not self.is_end_to_end:
            version = _NETWORK_FORMAT_VERSION
            del values["float_input"]
        return {"format_version": version, **values, "skeleton": self.skeleton.to_dict()}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_stored(cls, stored: Any, source: object) -> ModelSpec:
        """Read what `to_dict` or `to_json` wrote. `source` names the file in errors."""
        try:
            values = dict(json.loads(stored) if isinstance(stored, str) else stored)
            version = values.pop("format_version")
            if version <= FORMAT_VERSION:
                values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
                values["skeleton"] = Skeleton.from_dict(values["skeleton"])
                return cls(**values, **(_FORMAT_1_DEFAULTS[values["decoder"]] if version == 1 else {}))
        except (EdgePoseError, KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise ModelError(f"{source} has corrupt model metadata ({error}); convert it again") from error
        raise ModelError(f"{source} has format {version}, and this edgepose reads up to {FORMAT_VERSION}; upgrade it")

    @classmethod
    def from_onnx_metadata(cls, metadata: Mapping[str, str], source: object) -> ModelSpec:
        if ONNX_METADATA_KEY not in metadata:
            raise ModelError(f"{source} has no edgepose metadata; create it with `edgepose convert`")
        return cls.from_stored(metadata[ONNX_METADATA_KEY], source)
