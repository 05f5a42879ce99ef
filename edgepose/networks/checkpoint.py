"""Saving and loading networks."""

from __future__ import annotations

import io
import pickle
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import nn

from edgepose._system.files import write_bytes
from edgepose.core.networks import Networks
from edgepose.core.skeletons import load_skeleton
from edgepose.core.spec import ModelSpec
from edgepose.decoders.pose_network import MAPS_PER_KEYPOINT
from edgepose.errors import InputError, ModelError, get_first_line
from edgepose.model_files.paths import detect_model_kind, get_factory_hint
from edgepose.networks.registry import build_network
from edgepose.networks.state_dicts import extract_state, infer_keypoint_count, infer_spec, load_state_strictly

_SPEC_KEY = "edgepose_spec"
_OVERRIDABLE_FIELDS = ("size", "skeleton", "offset_scale", "tree", "refinement", "color", "box_padding", "threshold")
_STAGE_INDEX_PATTERN = re.compile(r"(?<=^hourglasses\.)\d+|(?<=^branches\.)\d+")
_PER_KEYPOINT_PATTERN = re.compile(r"\.predict\.|\.feedback_prediction\.weight|^(final_layer|heatmaps|offsets|maps)\.")
_OFFSET_BRANCH_PATTERN = re.compile(r"branches\.\d+\.1\.|offsets\.")


@dataclass(frozen=True)
class Checkpoint:
    network: nn.Module
    spec: ModelSpec
    refiner: Checkpoint | None = None  # a cascade's pose network, in which case `network` is the person detector

    @property
    def parts(self) -> Networks[Checkpoint]:
        return Networks(self, self.refiner)

    def with_thresholds(self, thresholds: Sequence[float]) -> Checkpoint:
        """Return the same networks, with one of `thresholds` as the default score threshold of each of `parts`."""
        specs = self.parts.map_pairs(lambda part, threshold: replace(part.spec, threshold=threshold), thresholds)
        parts = self.parts.map_pairs(lambda part, spec: Checkpoint(part.network, spec), specs)
        return replace(parts.first, refiner=parts.pose)

    def save(self, path: Path, half: bool = False, extras: Mapping[str, Any] | None = None) -> None:
        """Write the checkpoint and `extras` to `path`. `half` stores convolution weights as FP16, halving the size."""
        refiner = {"refiner": self.refiner._serialize_network(half)} if self.refiner else {}
        buffer = io.BytesIO()  # torch.save turns a file's OSError into a RuntimeError without the cause
        torch.save({**self._serialize_network(half), **refiner, **(extras or {})}, buffer)
        write_bytes(path, buffer.getvalue())

    def _serialize_network(self, half: bool) -> dict[str, Any]:
        state = {
            name: (tensor.half() if half and tensor.ndim == 4 else tensor).cpu().contiguous()
            for name, tensor in self.network.state_dict().items()
        }
        return {_SPEC_KEY: self.spec.to_json(), "state_dict": state}

    def truncate_stages(self, stages: int) -> Checkpoint:
        """Return the first `stages` hourglass stages. Each stage is supervised, so any can be the last."""
        if self.refiner is not None:
            raise InputError("`stages` requires DS-Hourglass, but the model is a cascade; remove `stages`")
        if not 1 <= stages <= self.spec.stages:
            raise InputError(f"`stages` must be from 1 to the model's {self.spec.stages}, got {stages}")
        spec = replace(self.spec, stages=stages)
        network = build_network(spec)
        state = self.network.state_dict()
        network.load_state_dict({name: state[name] for name in network.state_dict()})
        return Checkpoint(network.eval(), spec)

    def adapt_to_spec(self, spec: ModelSpec) -> Checkpoint:
        """Return a network for `spec`, initialized from these weights wherever their shapes match.

        Keypoints are matched by name. An added stage copies the last one and has zero feedback weights, so the longer
        stack initially predicts exactly what this one does.
        """
        network = build_network(spec)
        old_state = self.network.state_dict()
        state = network.state_dict()
        for name, tensor in state.items():
            source_name = _STAGE_INDEX_PATTERN.sub(lambda stage: str(min(int(stage[0]), self.spec.stages - 1)), name)
            if source_name not in old_state:
                if ".feedback_" in name:
                    tensor.zero_()
            elif _PER_KEYPOINT_PATTERN.search(name):
                axis = int("feedback_prediction" in name)
                if axis:
                    tensor.zero_()
                for new_channel, old_channel in _match_channels(
                    spec, self.spec, bool(_OFFSET_BRANCH_PATTERN.match(name))
                ):
                    tensor.select(axis, new_channel).copy_(old_state[source_name].select(axis, old_channel))
            elif tensor.shape == old_state[source_name].shape:
                tensor.copy_(old_state[source_name])
        refiner = self.refiner and self.refiner.adapt_to_spec(replace(self.refiner.spec, skeleton=spec.skeleton))
        return Checkpoint(network.eval(), spec, refiner)


def _match_channels(new_spec: ModelSpec, old_spec: ModelSpec, is_offset_head: bool) -> list[tuple[int, int]]:
    """Return the (new, old) index pairs of the prediction channels that have the same meaning."""
    new_names, old_names = ([*spec.skeleton.joints, *[None] * spec.multi_person] for spec in (new_spec, old_spec))
    pairs = [(index, old_names.index(name)) for index, name in enumerate(new_names) if name in old_names]
    if new_spec.architecture == "refiner":
        blocks = [(field * len(new_names), field * len(old_names)) for field in range(MAPS_PER_KEYPOINT)]
        return [
            (-1, -1),
            *(
                (new_index + new_start, old_index + old_start)
                for new_index, old_index in pairs
                for new_start, old_start in blocks
            ),
        ]
    if not is_offset_head:
        return pairs
    return [
        (2 * new_index + axis, 2 * old_index + axis)
        for new_index, old_index in pairs
        if new_index < len(new_spec.skeleton)
        for axis in (0, 1)
    ]


class _IgnoredRecord:
    """A placeholder for the training records that MMPose stores with its weights."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _list_safe_globals() -> list[Any]:
    """Return the globals that MMPose's metadata needs: NumPy data types, which cannot run code from the file."""
    constructors = {"_reconstruct": np.zeros(0).__reduce__()[0], "scalar": np.float64(0).__reduce__()[0]}
    return [
        np.ndarray,
        np.dtype,
        *(type(np.dtype(code)) for code in "?bBhHiIlLefd"),
        *(
            (constructor, f"numpy.{core}.multiarray.{name}")
            for name, constructor in constructors.items()
            for core in ("core", "_core")
        ),
        (_IgnoredRecord, "mmengine.logging.history_buffer.HistoryBuffer"),
        (_IgnoredRecord, "builtins.getattr"),
    ]


def read_checkpoint_file(path: Path) -> Mapping[str, Any]:
    detect_model_kind(path)
    try:
        with warnings.catch_warnings(), torch.serialization.safe_globals(_list_safe_globals()):
            warnings.simplefilter("ignore")
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises many exception types for a corrupt file
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise ModelError(
                f"{path} holds pickled Python objects, which could run code; where its classes are installed, run "
                "`torch.save(model.state_dict(), 'weights.pt')`, and " + get_factory_hint("weights.pt")
            ) from error
        raise ModelError(f"{path} is truncated or not a PyTorch checkpoint ({get_first_line(error)[:90]})") from error
    if not isinstance(stored, Mapping):
        raise ModelError(f"{path} holds a {type(stored).__name__}, expected a mapping; save `model.state_dict()`")
    return stored


def load_checkpoint(path: Path, **description: Any) -> Checkpoint:
    """Load an edgepose checkpoint or a plain state dict. `description` sets spec fields that tensors do not imply."""
    overrides = {name: value for name, value in description.items() if value is not None}
    decoder = overrides.pop("decoder", None)
    unknown_names = overrides.keys() - set(_OVERRIDABLE_FIELDS)
    if unknown_names:
        raise InputError(f"{min(unknown_names)} does not apply to a checkpoint; use {', '.join(_OVERRIDABLE_FIELDS)}")
    if "skeleton" in overrides:
        overrides["skeleton"] = load_skeleton(overrides["skeleton"])
    stored = read_checkpoint_file(path)
    checkpoint = _load_network(stored, path, overrides, decoder)
    if _SPEC_KEY not in stored or "refiner" not in stored:
        return checkpoint
    shared_overrides = {name: value for name, value in overrides.items() if name in ("skeleton", "color")}
    return replace(checkpoint, refiner=_load_network(stored["refiner"], path, shared_overrides))


def _load_network(
    stored: Mapping[str, Any], path: Path, overrides: dict[str, Any], decoder: str | None = None
) -> Checkpoint:
    state = extract_state(stored)
    if _SPEC_KEY in stored:
        spec = ModelSpec.from_stored(stored[_SPEC_KEY], path)
    else:
        spec = infer_spec(state, path, overrides.get("skeleton"), overrides)
    if decoder not in (None, spec.decoder):
        raise InputError(f"{path} needs decoder {spec.decoder}, but the recipe's is {decoder}; remove `recipe`")
    size = overrides.pop("size", None)
    spec = replace(spec if size is None else spec.resized(size), **overrides)

    keypoint_count = infer_keypoint_count(state, path)
    if keypoint_count != len(spec.skeleton):
        raise ModelError(
            f"{path} predicts {keypoint_count} keypoints, but skeleton {spec.skeleton.name} has {len(spec.skeleton)}; "
            f"pass `skeleton` with {keypoint_count} keypoints"
        )
    network = build_network(spec)
    load_state_strictly(network, state, path)
    return Checkpoint(network.eval(), spec)
