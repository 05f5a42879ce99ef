"""The trainer, which updates each network of a model on its task's batches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException

from edgepose.datasets.labels import Labels
from edgepose.errors import BackendError, get_first_line
from edgepose.networks.checkpoint import Checkpoint
from edgepose.networks.depthwise import DepthwiseConv
from edgepose.training.distributed import DistributedContext
from edgepose.training.image_cache import get_memory_budget
from edgepose.training.presets import Preset
from edgepose.training.random_sampler import RANDOM_VALUES_PER_ROW
from edgepose.training.state import TrainingState
from edgepose.training.tasks.base import Task
from edgepose.training.tasks.detector import DetectorTask
from edgepose.training.tasks.distillation import DistillationTask
from edgepose.training.tasks.hourglass import HourglassTask
from edgepose.training.tasks.pose import PoseTask
from edgepose.training.tasks.top_down import TopDownTask

_CROPS_PER_MOSAIC = 6  # divides the detector's batch size, so that each network takes about half of the time
_MAX_CHANNEL_COUNT = 4  # BGR and a fusion network's guide
_EAGER_STEPS = 3  # for cuDNN and the optimizers to initialize before CUDA graph capture
_COMPILE_BACKEND = "inductor"
# The augmentation strength decays to 0 between these two fractions of the run.
_AUGMENTATION_DECAY_START = 0.72
_AUGMENTATION_DECAY_END = 0.97
_AUGMENTATION_RAMP_EPOCHS = 20  # before this many epochs, augmentation only slows convergence


class _TaskRunner(TrainingState):
    """Runs the optimizer steps of one network."""

    def __init__(self, start: Checkpoint, task: Task, preset: Preset, context: DistributedContext) -> None:
        super().__init__(start, preset, context)
        device = context.device
        self.task = task
        self._random_values = torch.zeros(0, device=device)
        self._strength = torch.ones((), device=device)
        self._generator = torch.Generator(device)
        channel_order, mean, std = self.spec.normalisation(_MAX_CHANNEL_COUNT)
        self._channel_order = torch.tensor(channel_order, device=device)
        self._mean = torch.tensor(mean, device=device).view(-1, 1, 1)
        self._std = torch.tensor(std, device=device).view(-1, 1, 1)
        self._uses_graph = task.is_capturable and device.type == "cuda" and context.size == 1
        self._graph: torch.cuda.CUDAGraph | None = None
        self._step_count = 0
        self._step_functions = (_TaskRunner._create_batch, task.run_network, task.compute_losses)

    def compile_step(self) -> None:
        """Compile sampling, the network and the losses in the first step. The CUDA graph then captures the result."""
        self._set_eval_mode(DepthwiseConv)  # selects torch's convolution, as the CPU's Numba kernel cannot be traced
        self._step_functions = tuple(  # type: ignore[assignment]
            torch.compile(function, dynamic=False, backend=_COMPILE_BACKEND) for function in self._step_functions
        )

    def run_step(self, step: int, progress: float, seed: int, metric_prefix: str) -> dict[str, float]:
        learning_rate = self.set_learning_rate(step, progress)
        self.task.prepare_step(step, self._preset.batch)
        # A capturable task's row count is constant, so the tensor keeps its address.
        self._random_values.resize_(self.task.get_random_row_count(self._preset.batch), RANDOM_VALUES_PER_ROW)
        self._random_values.uniform_(generator=self._generator.manual_seed(seed))
        ramp = min(
            1.0, step * len(self._random_values) * self._context.size / len(self.task) / _AUGMENTATION_RAMP_EPOCHS
        )
        self._strength.fill_(
            ramp * float(np.interp(progress, (_AUGMENTATION_DECAY_START, _AUGMENTATION_DECAY_END), (1, 0)))
        )
        # A step has thousands of small kernels, whose launch overhead exceeds their run time.
        if self._uses_graph and self._step_count == _EAGER_STEPS:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._train_batch()
        try:
            (self._train_batch if self._graph is None else self._graph.replay)()
        except TorchDynamoException as error:
            reason = get_first_line(getattr(error, "inner_exception", error))
            raise BackendError(f"torch.compile failed ({reason}); remove `compile`") from error
        self._step_count += 1
        self.update_ema(step)
        losses = zip(self.task.loss_names, self._losses.tolist())
        return {**{metric_prefix + name: loss for name, loss in losses}, "rate": learning_rate}

    def _train_batch(self) -> None:
        create_batch, run_network, compute_losses = self._step_functions
        images, targets, inputs = create_batch(self, self._random_values, self._strength)
        with self.autocast():
            outputs = run_network(self.network, inputs)
        losses = compute_losses(outputs, targets)
        self.step_optimizers(losses)
        self._losses = losses.detach()
        self.last_batch = (images, targets, [values.detach() for values in outputs])

    def _create_batch(self, random_values: Tensor, strength: Tensor) -> tuple[Tensor, Sequence[Tensor], list[Tensor]]:
        """Return the task's images and targets, and the network's normalized inputs."""
        images, targets = self.task.create_batch(random_values, strength)
        return images, targets, [self._normalize_images(batch) for batch in self.task.create_inputs(images, targets)]

    def _normalize_images(self, images: Tensor) -> Tensor:
        channels = slice(images.shape[3])
        planes = images.permute(0, 3, 1, 2).index_select(1, self._channel_order[channels])
        return ((planes - self._mean[channels]) / self._std[channels]).contiguous(memory_format=torch.channels_last)


def _create_runners(
    start: Checkpoint, labels: Labels, preset: Preset, context: DistributedContext, teacher: Checkpoint | None
) -> dict[str, _TaskRunner]:
    """Return a runner for each network of `start` that is trained, by its architecture's name, in step order."""
    device = context.device
    memory_budget = get_memory_budget(device)
    if start.refiner is None:
        task_class = HourglassTask if start.spec.multi_person else TopDownTask
        task = task_class(labels, start.spec, preset, memory_budget, device)
        return {start.spec.architecture: _TaskRunner(start, task, preset, context)}

    # Unannotated people would train the detector to miss them.
    names = ["refiner", "finder"] if labels.is_exhaustively_annotated else ["refiner"]
    names = [preset.only] if preset.only else names
    memory_budget //= len(names)
    runners = {}
    if "refiner" in names:
        spec = start.refiner.spec
        if teacher is None:
            pose_task = PoseTask(labels, spec.input_size, spec.box_padding, memory_budget, device)
        else:
            pose_task = DistillationTask(labels, spec, teacher, memory_budget, device)
        runners["refiner"] = _TaskRunner(start.refiner, pose_task, preset, context)
    if "finder" in names:
        detector_task = DetectorTask(labels, preset.crop, max(start.spec.input_size), memory_budget, device)
        detector_preset = preset if preset.only else replace(preset, batch=max(2, preset.batch // _CROPS_PER_MOSAIC))
        runners["finder"] = _TaskRunner(start, detector_task, detector_preset, context)
    return runners


class Trainer:
    """Trains the networks of `start`. A batch depends only on `seed`, the rank and the step, so resuming is exact."""

    def __init__(
        self,
        start: Checkpoint,
        labels: Labels,
        preset: Preset,
        context: DistributedContext,
        seed: int,
        teacher: Checkpoint | None = None,
    ) -> None:
        self._start = start
        self._is_cascade = start.refiner is not None
        self._seed = (seed, context.rank)
        self._runners = _create_runners(start, labels, preset, context, teacher)

    def compile_steps(self) -> None:
        """Run each network's step through `torch.compile`. The tasks must have fixed shapes."""
        for runner in self._runners.values():
            runner.compile_step()

    def run_step(self, step: int, progress: float) -> dict[str, float]:
        """Train each network on one batch, and return the losses and the learning rate. `progress` is from 0 to 1."""
        seeds = np.random.default_rng([*self._seed, step]).integers(2**62, size=len(self._runners)).tolist()
        metrics = {}
        for (name, runner), seed in zip(self._runners.items(), seeds):
            metrics.update(runner.run_step(step, progress, seed, f"{name} " if self._is_cascade else ""))
        return metrics

    def get_last_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the first runner's last NHWC BGR images, and their target and predicted NCHW heatmaps."""
        runner = next(iter(self._runners.values()))
        images, targets, outputs = runner.last_batch
        return (images, *runner.task.get_heatmaps(outputs, targets))

    def get_checkpoint(self) -> Checkpoint:
        """Return the EMA weights of the trained networks, and the initial weights of any other."""
        checkpoints = {name: runner.get_checkpoint() for name, runner in self._runners.items()}
        first = checkpoints.get(self._start.spec.architecture, self._start)
        return replace(first, refiner=checkpoints.get("refiner", self._start.refiner))

    def get_state(self) -> dict[str, Any]:
        """Return the weights and optimizer states. A cascade's are nested under each network's name."""
        states = {name: runner.get_state() for name, runner in self._runners.items()}
        return states if self._is_cascade else states[self._start.spec.architecture]

    def load_state(self, state: Mapping[str, Any]) -> None:
        for name, runner in self._runners.items():
            runner.load_state(state[name] if self._is_cascade else state)

    def close(self) -> None:
        self._runners.clear()
