"""Distilling a trained pose network into another, which may have a different width and crop size."""

from __future__ import annotations

import copy
from typing import Any, Sequence, cast

import torch
from torch import Tensor
from torch.nn import functional

from edgepose.core.spec import ModelSpec
from edgepose.datasets.labels import Labels
from edgepose.decoders.pose_network import MAPS_PER_KEYPOINT
from edgepose.errors import InputError
from edgepose.model_files.paths import ModelKind, resolve_model_path
from edgepose.networks.checkpoint import Checkpoint, load_checkpoint
from edgepose.training.augmentation import create_pixel_grid
from edgepose.training.tasks.pose import PoseTask

_TEMPERATURE = 1.5
_LABEL_LOCATION_WEIGHT = 0.5  # the teacher's maps replace the rest of the location loss


def load_teacher(model: str, student: Checkpoint) -> Checkpoint:
    """Return the pose network of the cascade `model`, a path or a name, if it can teach that of `student`."""
    if student.refiner is None:
        raise InputError(f"`teacher` requires a cascade, but the network is {student.spec.architecture}; remove it")
    teacher = load_checkpoint(resolve_model_path(model, ModelKind.CHECKPOINT)).refiner
    if teacher is None:
        raise InputError(f"`teacher` must be a cascade's checkpoint, but {model} has one network")
    spec = student.refiner.spec
    if teacher.spec.skeleton.joints != spec.skeleton.joints:
        raise InputError(
            f"`teacher` {model} has the keypoints {', '.join(teacher.spec.skeleton.joints)}, expected "
            f"{', '.join(spec.skeleton.joints)}; fine-tune it on these labels first"
        )
    if teacher.spec.normalisation() != spec.normalisation():
        raise InputError(f"`teacher` {model} must have the color order, mean and std of the network that it teaches")
    return teacher


class DistillationTask(PoseTask):
    """Adds a loss against a frozen teacher, which sees the same samples at its own crop size."""

    loss_names = (*PoseTask.loss_names, "distillation")

    def __init__(
        self, labels: Labels, spec: ModelSpec, teacher: Checkpoint, memory_budget: int, device: torch.device
    ) -> None:
        larger_size = max(spec.input_size, teacher.spec.input_size)  # sets the resolution of the cached images
        super().__init__(labels, larger_size, spec.box_padding, memory_budget, device)
        self.set_crop_geometry(spec.input_size, spec.box_padding)
        self._teacher_view = copy.copy(self)  # shares the image cache and the sampling weights
        self._teacher_view.set_crop_geometry(teacher.spec.input_size, teacher.spec.box_padding)
        self._teacher = cast(Any, teacher.network).to(device, memory_format=torch.channels_last)
        self._teacher.eval().requires_grad_(False)

    def create_batch(self, random_values: Tensor, strength: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the crops, and `PoseTask`'s targets followed by the teacher's crops and their relative scales."""
        crops, (points, labelled, areas) = super().create_batch(random_values, strength)
        teacher_crops, (_, _, teacher_areas) = PoseTask.create_batch(self._teacher_view, random_values, strength)
        scales = ((teacher_areas + 1e-3) / (areas + 1e-3)).sqrt()
        return crops, (points, labelled, areas, teacher_crops, scales)

    def create_inputs(self, images: Tensor, targets: Sequence[Tensor]) -> list[Tensor]:
        return [images, targets[3]]

    def run_network(self, network: Any, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return (*network.compute_logits(inputs[0]), *self._teacher(inputs[1]))

    def get_heatmaps(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return super().get_heatmaps(outputs, targets[:3])

    def compute_losses(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
        _, labelled, _, _, scales = targets
        losses = super().compute_losses(outputs[:-1], targets[:3])
        distillation = compute_distillation_loss(outputs[0], outputs[-1], scales, labelled.any(1))
        return torch.cat([_LABEL_LOCATION_WEIGHT * losses[:1], losses[1:], distillation[None]])


def compute_distillation_loss(maps: Tensor, teacher_maps: Tensor, scales: Tensor, has_person: Tensor) -> Tensor:
    """Return the KL divergence between the keypoint locations in two pose networks' NCHW maps.

    Each pair of crops shares a center, and the (N,) `scales` are teacher pixels per student pixel. A keypoint is
    weighted by the teacher's probability that it is present and inside the student's crop, where `has_person` is set.
    """
    keypoint_count = maps.shape[1] // MAPS_PER_KEYPOINT
    rows, columns = maps.shape[2:]
    teacher_rows, teacher_columns = teacher_maps.shape[2:]
    teacher_maps = teacher_maps.float()
    location = (teacher_maps[:, :keypoint_count].flatten(2) / _TEMPERATURE).softmax(-1)
    presence = (location * teacher_maps[:, -1 - keypoint_count : -1].flatten(2).sigmoid()).sum(-1)

    column, row = create_pixel_grid(rows, columns, maps.device)
    x = (2 * column + 1 - columns) / teacher_columns
    y = (2 * row + 1 - rows) / teacher_rows
    grid = torch.stack([x.expand(rows, columns), y.expand(rows, columns)], -1) * scales.view(-1, 1, 1, 1)
    location = location.unflatten(2, (teacher_rows, teacher_columns))
    target = functional.grid_sample(location, grid, align_corners=False).flatten(2)
    masses = target.sum(-1)
    target = target / masses[..., None].clamp(min=1e-6)

    log_probabilities = (maps[:, :keypoint_count].float().flatten(2) / _TEMPERATURE).log_softmax(-1)
    divergence = (torch.xlogy(target, target) - target * log_probabilities).sum(-1)
    weights = presence * (masses * scales[:, None].square()).clamp(max=1) * has_person[:, None]
    return _TEMPERATURE**2 * (divergence * weights).sum() / weights.sum().clamp(min=1)
