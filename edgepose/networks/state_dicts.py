"""Inferring a network's architecture from its state dict, whichever tool saved it."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, Dict, Mapping

import torch
from torch import Tensor, nn

from edgepose.core.skeletons import BUILT_IN_SKELETONS, PAF_SKELETONS, Skeleton
from edgepose.core.spec import ModelSpec
from edgepose.decoders.pose_network import MAPS_PER_KEYPOINT
from edgepose.errors import ModelError
from edgepose.model_files.paths import get_factory_hint
from edgepose.networks import trt_pose
from edgepose.networks.registry import add_fusion_inputs, create_hourglass_spec, create_hrnet_spec

StateDict = Dict[str, Tensor]

_CONTAINER_KEYS = ("best_state_dict", "state_dict", "state", "model", "model_state_dict")
# DataParallel's and torch.compile's wrappers, then MMPose's split into backbone and head.
_PREFIX_PATTERN = re.compile(r"^(?:(?:module|_orig_mod)\.)*(?:backbone\.|(?:keypoint_)?head\.(?=final_layer\.))?")
_UNUSED_PREFIXES = ("data_preprocessor.", trt_pose.CLASSIFIER_PREFIX)


def _extract_tensors(stored: Mapping[str, Any]) -> StateDict:
    nested = next((stored[key] for key in _CONTAINER_KEYS if isinstance(stored.get(key), Mapping)), stored)
    return {str(name): value for name, value in nested.items() if torch.is_tensor(value)}


def extract_matching_state(stored: Mapping[str, Any], expected: Mapping[str, Any]) -> StateDict:
    """Return the tensors in `stored`, without the wrapper prefixes that the keys of `expected` lack.

    This works for any network, and for wrappers such as DataParallel or a Lightning module.
    """
    state = _extract_tensors(stored)
    while state.keys().isdisjoint(expected) and len({name.partition(".")[0] for name in state}) == 1:
        if not all("." in name for name in state):
            return _extract_tensors(stored)
        state = {name.partition(".")[2]: value for name, value in state.items()}
    return state


def extract_state(stored: Mapping[str, Any]) -> StateDict:
    state = {_PREFIX_PATTERN.sub("", name): value for name, value in _extract_tensors(stored).items()}
    return {name: value for name, value in state.items() if not name.startswith(_UNUSED_PREFIXES)}


def _has_offsets(state: StateDict) -> bool:
    return any(name.startswith("branches.0.1.") for name in state)


def infer_keypoint_count(state: StateDict, path: Path) -> int:
    if trt_pose.has_layout(state):
        return len(state[trt_pose.HEATMAP_WEIGHT])
    for name in ("branches.0.0.predict.weight", "final_layer.weight"):
        if name in state:
            return math.prod(state[name].shape[:1]) - _has_offsets(state)
    if "sides.weight" in state and "heatmaps.weight" in state:
        return len(state["heatmaps.weight"]) - 1
    if "maps.weight" in state:
        return len(state["maps.weight"]) // MAPS_PER_KEYPOINT
    if "transition1.0.0.weight" in state:
        raise ModelError(f"{path} is an HRNet with no pose head; it is only valid for `edgepose train --init`")
    raise ModelError(f"{path} has no prediction layer of DS-Hourglass or HRNet; {get_factory_hint(path)}")


def infer_spec(state: StateDict, path: Path, skeleton: Skeleton | None, overrides: Mapping[str, Any]) -> ModelSpec:
    """Infer a spec from the tensors in `state`.

    `overrides` must have the fields that tensors do not imply and whose defaults would silently give wrong poses.
    """
    if trt_pose.has_layout(state):
        return trt_pose.infer_trt_pose_spec(state, path, skeleton)
    keypoint_count = infer_keypoint_count(state, path)
    built_ins = (built_in for built_in in BUILT_IN_SKELETONS.values() if built_in not in PAF_SKELETONS)
    skeleton = skeleton or next((built_in for built_in in built_ins if len(built_in) == keypoint_count), None)
    if skeleton is None:
        cause = (
            "is a UDP regression model, which is not supported"
            if keypoint_count == 51
            else f"predicts {keypoint_count} keypoints"
        )
        raise ModelError(f"{path} {cause}; for a skeleton that is not built in, pass `skeleton`")
    if "transition1.0.0.weight" in state:
        if not {"size", "refinement"} <= overrides.keys():
            raise ModelError(
                f"{path} does not record its input size or decoding; pass `size` (256x192 or 384x288) and "
                "`refinement` (plain for the official weights; plain, dark or udp as MMPose's config says)"
            )
        spec = create_hrnet_spec(skeleton, len(state["transition1.0.0.weight"]), overrides["size"])
        stems = {2**branch: state.get(f"small_stems.{branch}.0.0.weight") for branch in (1, 2)}
        has_guide = any(weights is not None and weights.shape[1] == 4 for weights in stems.values())
        return add_fusion_inputs(
            spec, tuple(divisor for divisor, weights in stems.items() if weights is not None), has_guide
        )

    if _has_offsets(state) and "offset_scale" not in overrides:
        raise ModelError(
            f"{path} does not record how its offsets were scaled; "
            "pass `offset_scale` with half the side of the training crop, such as 96 or 128"
        )

    def has_submodule(submodule: str) -> bool:
        return any(name.startswith(f"hourglasses.0.bottom.{submodule}.") for name in state)

    variant_matches = {
        "bottleneck": has_submodule("narrow"),
        "mix": has_submodule("first.0.small"),
        "single": not has_submodule("second"),
        "ds": has_submodule("se"),
    }
    variant = next((name for name, is_match in variant_matches.items() if is_match), "no_se")
    stages = len({name.split(".")[1] for name in state if name.startswith("branches.")})
    return create_hourglass_spec(skeleton, variant, stages, _has_offsets(state))


def load_state_strictly(network: nn.Module, state: StateDict, path: Path, network_name: str | None = None) -> None:
    expected = network.state_dict()
    missing = [name for name in expected if name not in state and not name.endswith("num_batches_tracked")]
    unexpected = [name for name in state if name not in expected]
    for names, problem in ((missing, "lacks the"), (unexpected, "has the unexpected")):
        if names:
            count_suffix = f" and {len(names) - 1} more" if len(names) > 1 else ""
            expected_description = (
                f"the weights of {network_name}" if network_name else "a complete network of a supported architecture"
            )
            raise ModelError(f"{path} {problem} tensor {names[0]!r}{count_suffix}; it is not {expected_description}")
    for name, tensor in state.items():
        if tensor.shape != expected[name].shape:
            raise ModelError(
                f"{name!r} in {path} has shape {tuple(tensor.shape)}, expected {tuple(expected[name].shape)}"
            )
        if not torch.isfinite(tensor).all():
            raise ModelError(f"{name!r} in {path} holds NaN or infinity; use a checkpoint from before it diverged")
    network.load_state_dict(state, strict=False)
