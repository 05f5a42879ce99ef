"""The model registry: network builders and specs by name."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Callable

from torch import nn

from edgepose.core.arrays import Size
from edgepose.core.skeletons import COCO17, Skeleton
from edgepose.core.spec import DEFAULT_BATCH, VARIANTS, ModelSpec
from edgepose.decoders import create_spec
from edgepose.errors import InputError
from edgepose.networks.cascade import PersonDetectorNetwork, PoseNetwork
from edgepose.networks.hourglass import StackedHourglass
from edgepose.networks.hrnet import HRNet
from edgepose.networks.trt_pose import TrtPoseNetwork

_NETWORK_BUILDERS: dict[str, Callable[[ModelSpec], nn.Module]] = {
    "hourglass": StackedHourglass,
    "hrnet": HRNet,
    "trt_pose": TrtPoseNetwork,
    "finder": lambda spec: PersonDetectorNetwork(len(spec.skeleton)),
    "refiner": lambda spec: PoseNetwork(len(spec.skeleton), spec.width),
}
_FUSION_INPUTS = {None: (), "a": (2,), "b": (4,), "c": (2, 4)}
_HRNET_NAME = re.compile(r"hrnet-w([1-9]\d?)(?:-fusion(?:-([abc]))?(-no-guide)?)?")


def build_network(spec: ModelSpec) -> nn.Module:
    return _NETWORK_BUILDERS[spec.architecture](spec)


def create_hourglass_spec(skeleton: Skeleton, variant: str, stages: int, multi_person: bool) -> ModelSpec:
    spec = ModelSpec(skeleton, variant=variant, stages=stages)
    if multi_person:
        return spec
    return replace(
        spec, decoder="heatmap", multi_person=False, input_size=(256, 256), fit_to_frame=False, max_batch=DEFAULT_BATCH
    )


def create_cascade_specs(skeleton: Skeleton) -> tuple[ModelSpec, ModelSpec]:
    pose_spec = create_spec(
        "refiner", skeleton=skeleton, architecture="refiner", max_batch=DEFAULT_BATCH, box_score_power=0.15
    )
    return create_spec("finder", skeleton=skeleton, architecture="finder"), pose_spec


def create_hrnet_spec(skeleton: Skeleton, width: int, size: int | str | Size, refinement: str = "plain") -> ModelSpec:
    """Return an HRNet spec with the official pre-processing: zero padding, and cell g at input pixel 4g."""
    return ModelSpec(
        skeleton, "hrnet", width=width, size_multiple=32, pad_value=0, max_batch=DEFAULT_BATCH,
        multi_person=False, decoder="heatmap", cell_origin=0.0, refinement=refinement,
    ).resized(size)  # fmt: skip


def add_fusion_inputs(spec: ModelSpec, small_inputs: tuple[int, ...], has_guide: bool) -> ModelSpec:
    """Return `spec` with one low-resolution input per divisor in `small_inputs`.

    With `has_guide`, an input's guide channel is set when it is the smallest input that loses none of the person's
    pixels.
    """
    limits = tuple(spec.input_size[0] / divisor for divisor in small_inputs) if has_guide else ()
    return replace(spec, small_inputs=small_inputs, guide_limits=limits)


def create_named_spec(
    name: str, skeleton: Skeleton = COCO17, size: int | str | Size | None = None, single_person: bool = False
) -> ModelSpec:
    """Return the spec for `name`: a DS-Hourglass variant, or an HRNet such as hrnet-w32-fusion-a-no-guide."""
    if name in VARIANTS:
        spec = create_hourglass_spec(skeleton, name, 2, not single_person)
        return spec if size is None else spec.resized(size)
    match = _HRNET_NAME.fullmatch(name)
    if match is None:
        raise InputError(
            f"network {name!r} is unknown; use cascade, {', '.join(VARIANTS)}, hrnet-w32 or hrnet-w48, "
            "the last two optionally with -fusion, -fusion-a or -fusion-b, and then -no-guide"
        )
    width = int(match[1])
    fusion_variant = match[2] or ("c" if "fusion" in name else None)
    spec = create_hrnet_spec(skeleton, width, size or ((384, 288) if width == 48 else (256, 192)), "parabola")
    return add_fusion_inputs(
        replace(spec, interpolation="cubic"), _FUSION_INPUTS[fusion_variant], has_guide=not match[3]
    )
