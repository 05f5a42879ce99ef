"""The initial network of a run: randomly initialized, or adapted from a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Mapping

import torch

from edgepose.core.keypoint_names import are_placeholders, match_names, respell_names
from edgepose.core.skeletons import Skeleton
from edgepose.core.spec import ModelSpec
from edgepose.datasets.labels import find_flip_conflict
from edgepose.errors import InputError
from edgepose.model_files.paths import ModelKind, resolve_model_path
from edgepose.networks.cascade import POSE_WIDTHS
from edgepose.networks.checkpoint import Checkpoint, load_checkpoint
from edgepose.networks.mobilenet import BASE_WIDTH
from edgepose.networks.registry import build_network, create_cascade_specs, create_hourglass_spec, create_named_spec
from edgepose.networks.state_dicts import load_state_strictly
from edgepose.training.data import report_matched_keypoints
from edgepose.training.imagenet import is_mobilenet, load_mobilenet_encoder, read_state
from edgepose.training.presets import Preset
from edgepose.training.widening import widen_network


@dataclass(frozen=True)
class NetworkOptions:
    """The network options of `edgepose train`. None selects the `init` checkpoint's value, or else the default."""

    name: str | None = None
    init: str | None = None  # a checkpoint's path, a shipped model's name, or "none"
    stages: int | None = None
    size: str | None = None
    single_person: bool = False
    tree: str | None = None
    refinement: str | None = None  # for an HRNet checkpoint that does not record it
    pose_width: float | None = None  # the width multiplier of a cascade's pose network
    pose_size: str | None = None  # its crop size, as HxW

    def build(self, skeleton: Skeleton, crop: int | None, is_paper_preset: bool = False) -> Checkpoint:
        """Return the initial networks for `skeleton`. `crop` is the training crop's size in pixels, if it was given."""
        if self.pose_width is not None and self.pose_width * BASE_WIDTH not in POSE_WIDTHS:
            raise InputError(f"`pose_width` must be a multiple of 0.25 from 0.5 to 4, got {self.pose_width:g}")
        start = self._build_networks(skeleton, crop, is_paper_preset)
        if self.pose_width is None and self.pose_size is None:
            return start
        if start.refiner is None:
            raise InputError(
                f"`pose_width` and `pose_size` require a cascade, but the network is {start.spec.architecture}; "
                "remove them"
            )
        return replace(start, refiner=self._resize_pose_network(start.refiner))

    def _resize_pose_network(self, pose: Checkpoint) -> Checkpoint:
        spec = pose.spec
        try:
            spec = spec if self.pose_size is None else spec.resized(self.pose_size)
        except InputError as error:
            raise InputError(f"`pose_size`: {error}") from error
        if self.pose_width is not None:
            spec = replace(spec, width=round(self.pose_width * BASE_WIDTH))
        if self.init == "none":
            return Checkpoint(build_network(spec), spec)
        if spec.width < pose.spec.width:
            raise InputError(
                f"`pose_width` must be at least the initial network's {pose.spec.width / BASE_WIDTH:g}, got "
                f"{self.pose_width:g}; pass a narrower `init`, or `init='none'`, with the wide one as `teacher`"
            )
        return widen_network(pose, spec)

    def _build_networks(self, skeleton: Skeleton, crop: int | None, is_paper_preset: bool) -> Checkpoint:
        has_architecture_options = (
            self.name not in (None, "cascade") or self.stages is not None or self.tree or self.single_person
        )
        if self.name == "cascade" and (has_architecture_options or is_paper_preset):
            raise InputError(
                "`stages`, `tree`, `single_person` and `preset='paper'` do not apply to a cascade; remove them"
            )
        if has_architecture_options or is_paper_preset:  # these describe DS-Hourglass and HRNet only
            init = {"none": None, "bundled": "ds-hourglass"}.get(self.init or "", self.init)
        elif self.init == "none":
            return self._build_random_cascade(skeleton)
        else:
            init = self.init or "bundled"
        path = None if init is None else resolve_model_path(init, ModelKind.CHECKPOINT)
        state = {} if path is None else read_state(path)
        if path is not None and is_mobilenet(state):
            if has_architecture_options:
                raise InputError(
                    f"{path} is a MobileNet, which starts a cascade; remove `network`, `stages`, `tree` and "
                    "`single_person`, or change `init`"
                )
            cascade = self._build_random_cascade(skeleton)
            for part in cascade.parts:
                load_mobilenet_encoder(part.network, state, path)
            return cascade
        if path is not None and "classifier.weight" in state:
            return self._load_imagenet_backbone(state, path, skeleton)
        if path is None:
            spec = self._apply_architecture_options(
                create_named_spec(self.name or "ds", skeleton, self.size, self.single_person)
            )
            spec = replace(spec, offset_scale=(crop or Preset.crop) / 2)
            return Checkpoint(build_network(spec), spec)

        checkpoint = load_checkpoint(path, size=self.size, refinement=self.refinement)
        if checkpoint.spec.architecture == "trt_pose":
            raise InputError(
                f"`init` {path} is a trt_pose network, which edgepose runs but cannot train; change `init`"
            )
        if has_architecture_options if checkpoint.refiner else self.name == "cascade":
            flags = "`network`, `stages`, `tree` and `single_person`" if checkpoint.refiner else "`network`"
            raise InputError(
                f"{path} is {'a' if checkpoint.refiner else 'not a'} cascade; remove {flags}, or change `init`"
            )
        spec = replace(checkpoint.spec, skeleton=_select_skeleton(skeleton, checkpoint.spec.skeleton))
        checkpoint = _respell_keypoints(checkpoint, spec.skeleton)
        if self.single_person and spec.multi_person:
            spec = create_hourglass_spec(spec.skeleton, spec.variant, spec.stages, multi_person=False)
            spec = spec if self.size is None else spec.resized(self.size)
        if self.name is not None and checkpoint.refiner is None:
            requested_spec = create_named_spec(self.name, spec.skeleton, spec.input_size, not spec.multi_person)
            if (requested_spec.architecture, requested_spec.variant, requested_spec.width) != (
                spec.architecture,
                spec.variant,
                spec.width,
            ):
                raise InputError(f"{path} is not a {self.name} network; remove `network`, or change `init`")
            spec = replace(spec, small_inputs=requested_spec.small_inputs, guide_limits=requested_spec.guide_limits)
        report_matched_keypoints(checkpoint.spec.skeleton, spec.skeleton)
        return checkpoint.adapt_to_spec(self._apply_architecture_options(spec))

    def _build_random_cascade(self, skeleton: Skeleton) -> Checkpoint:
        detector_spec, pose_spec = create_cascade_specs(skeleton)
        detector_spec = detector_spec if self.size is None else detector_spec.resized(self.size)
        return Checkpoint(build_network(detector_spec), detector_spec, Checkpoint(build_network(pose_spec), pose_spec))

    def _apply_architecture_options(self, spec: ModelSpec) -> ModelSpec:
        if spec.architecture == "hrnet" and self.stages is not None:
            raise InputError(
                f"`stages` {self.stages} requires DS-Hourglass, but the network is an HRNet; remove `stages`"
            )
        return replace(spec, stages=spec.stages if self.stages is None else self.stages, tree=self.tree or spec.tree)

    def _load_imagenet_backbone(self, state: Mapping[str, torch.Tensor], path: Path, skeleton: Skeleton) -> Checkpoint:
        """Build an HRNet from the `state` of a timm classifier.

        Its backbone has the same tensor names as ours, but its `final_layer` is not a pose head.
        """
        if "transition1.0.0.weight" not in state:
            raise InputError(
                f"{path} is a classifier, but not an HRNet or MobileNetV4; pass another checkpoint as `init`"
            )
        spec = create_named_spec(self.name or f"hrnet-w{len(state['transition1.0.0.weight'])}", skeleton, self.size)
        network = build_network(self._apply_architecture_options(spec))
        initial_state: dict[str, torch.Tensor] = network.state_dict()
        new_layers = {
            name: tensor for name, tensor in initial_state.items() if name.startswith(("final_layer.", "small_stems."))
        }
        load_state_strictly(
            network, {**{name: state[name] for name in initial_state if name in state}, **new_layers}, path
        )
        return Checkpoint(network, spec)


def is_fully_trained(start: Checkpoint) -> bool:
    """Return whether every batch norm layer of `start` has left its initial statistics."""
    return not any(
        bool((variance == 1).all())
        for part in start.parts
        for name, variance in part.network.named_buffers()
        if name.endswith("running_var")
    )


def _select_skeleton(label_skeleton: Skeleton, checkpoint_skeleton: Skeleton) -> Skeleton:
    """Return the skeleton to train. Unnamed keypoints are the checkpoint's, if their count and flip pairs agree."""
    order = match_names(label_skeleton.joints, checkpoint_skeleton.joints)
    if order is None or not are_placeholders(label_skeleton.joints):
        return label_skeleton
    if find_flip_conflict(label_skeleton, checkpoint_skeleton, order) is not None:
        return label_skeleton
    pairs = tuple((order.index(first), order.index(second)) for first, second in label_skeleton.mirror_pairs)
    return replace(checkpoint_skeleton, mirror_pairs=checkpoint_skeleton.mirror_pairs or pairs)


def _respell_keypoints(checkpoint: Checkpoint, skeleton: Skeleton) -> Checkpoint:
    """Return `checkpoint` with its keypoint names spelled as in `skeleton`, as weights are matched by name."""
    names = respell_names(checkpoint.spec.skeleton.joints, skeleton.joints)
    spec = replace(checkpoint.spec, skeleton=replace(checkpoint.spec.skeleton, joints=names))
    refiner = checkpoint.refiner and _respell_keypoints(checkpoint.refiner, skeleton)
    return Checkpoint(checkpoint.network, spec, refiner)
