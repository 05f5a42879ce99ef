"""The abstract base class of the families."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import AbstractSet, Any, ClassVar, Mapping, Sequence

import numpy as np

from edgepose.core.arrays import Array, Floats, Shape, Size
from edgepose.core.poses import Poses
from edgepose.core.skeletons import Skeleton, get_default_skeleton
from edgepose.core.spec import ModelSpec
from edgepose.errors import InputError

TOP_DOWN_DEFAULTS: Mapping[str, Any] = {
    "multi_person": False, "fit_to_frame": False, "size_multiple": 4, "pad_value": 0, "cell_origin": 0.0,
    "refinement": "plain",
}  # fmt: skip


@dataclass(frozen=True)
class Signature:
    """The static properties of a third-party ONNX file. 0 denotes a dynamic dimension."""

    source: object
    metadata: Mapping[str, str]
    input_size: Size | None  # None if the input size is dynamic
    output_shapes: Sequence[Shape]
    operators: AbstractSet[str]
    output_names: Sequence[str] = ()


class Family(ABC):
    """A decoder from one network output format to poses.

    To add one, subclass this with `fits` and `decode`, register it in `edgepose.FAMILIES` under a new name, and set
    that name as a recipe's `decoder`. An instance decodes one network and is not thread-safe.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}  # fields of `ModelSpec`; a top-down family sets multi_person to False
    # Keys of graph.rewrites.REWRITES: one that makes a fixed input size dynamic, and those applied on import.
    resizing_rewrite: ClassVar[str | None] = None
    import_rewrites: ClassVar[Sequence[str]] = ()
    layout_rewrite: ClassVar[str | None] = None  # applied last, to convert the outputs to `decode`'s layout
    default_size: ClassVar[int | None] = None  # the long side of a dynamic input whose recipe has no size
    has_map_outputs: ClassVar[bool] = True  # whether an NHWC network's 4D outputs may need transposing to NCHW
    has_sparse_head: ClassVar[bool] = False  # whether a CPU may run the head at high-scoring anchors only
    extraction: ClassVar[str | None] = None  # the key of the GPU post-processor that selects what `decode` reads
    checks_values: ClassVar[bool] = False  # whether an import runs a sample image for `describe_misfit`
    groups_by_offsets: ClassVar[bool] = False  # whether its first outputs are a centroid network's

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self.joints = len(spec.skeleton)

    @classmethod
    def recognise(cls, file: Signature) -> Mapping[str, Any] | None:
        """Return the recipe's `[model]` values if `file` is identifiable as this family's without one, else None."""
        return None

    @classmethod
    def joints_in(cls, shapes: Sequence[Shape]) -> int | None:
        """Return the keypoint count that the output `shapes` imply, or None. With one, a recipe needs no skeleton."""
        return None

    @classmethod
    def select_skeleton(cls, keypoint_count: int, origin: str) -> Skeleton:
        """Return the skeleton for the `keypoint_count` from `joints_in`. `origin` is the file's or config's name."""
        return get_default_skeleton(keypoint_count, origin)

    @abstractmethod
    def fits(self, shapes: Sequence[Shape]) -> bool:
        """Return whether outputs of `shapes` can be decoded. `decode` receives only such outputs."""

    def describe_misfit(self, outputs: Sequence[Floats]) -> str | None:
        """Return why `outputs`, for an image of a person, are not this family's, or None. It needs `checks_values`."""
        return None

    @abstractmethod
    def decode(self, outputs: Any, placement: Any, threshold: float) -> Poses:
        """Decode float32 `outputs`, which the next run overwrites, into poses in frame pixels.

        For a multi-person network `placement` is a `Letterbox`, and the result holds every person whose score reaches
        `threshold`, by descending score. For a top-down network it is `Crops`, whose `poses` method builds the result,
        with one pose per crop.
        """

    def detect(self, outputs: Any, placement: Any, threshold: float, max_crop_count: int) -> Poses:
        """Decode as a cascade's detector. With at most `max_crop_count` people, the keypoints may be zero."""
        return self.decode(outputs, placement, threshold)

    def person_boxes(self, poses: Poses) -> Array:
        """Return (N, 4) full-body boxes for `poses`, as input to a top-down network."""
        return poses.boxes

    def select_quarter_turns(self, poses: Poses) -> Array:
        """Return, for each of a top-down network's `poses`, the quarter turns of `Crops` for a second pass, or 0."""
        return np.zeros(len(poses), int)

    def unflip(self, outputs: Sequence[Floats]) -> Sequence[Floats]:
        """Map the `outputs` for a horizontally flipped input to those for the original input."""
        raise InputError(f"`flip` does not work with a {self.spec.decoder} model; remove `flip`")

    def unscale(self, maps: Sequence[Floats], ratio: float) -> Sequence[tuple[Array, Array | float]]:
        """Convert `maps` of an input scaled by `ratio` to the original units, each paired with its averaging weight."""
        raise InputError(f"`test_scales` does not work with a {self.spec.decoder} model; remove `test_scales`")
