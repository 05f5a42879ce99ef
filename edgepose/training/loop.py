"""The training loop: steps, checkpoints and validation, until a limit is reached."""

from __future__ import annotations

import logging
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

from edgepose._system.stopping import handle_stop_signals
from edgepose.errors import EdgePoseError, TrainingError
from edgepose.networks.checkpoint import Checkpoint, load_checkpoint, read_checkpoint_file
from edgepose.training.distributed import DistributedContext
from edgepose.training.monitor import Monitor
from edgepose.training.trainer import Trainer
from edgepose.training.validation import ValidationResult

log = logging.getLogger(__name__)

LAST_CHECKPOINT = "last.pt"
BEST_CHECKPOINT = "best.pt"
RUN_KEY = "edgepose_run"
_VALIDATION_KEY = "edgepose_validation"


@dataclass(frozen=True)
class TrainingLimits:
    """A run ends at the first limit that it reaches, and the learning rate schedule follows that limit."""

    steps: int | None
    seconds: float | None
    save_seconds: float = 60.0
    validations: int = 10


@dataclass
class TrainingProgress:
    step: int = 0
    seconds: float = 0.0
    validations: int = 0
    best_score: float = -1.0
    validated_step: int | None = None
    startup_seconds: float = 0.0  # the part of `seconds` in each process's first step, which loads images and compiles

    def get_fraction(self, limits: TrainingLimits) -> float:
        """Return the completed fraction. Startup uses up the time limit, but skips no part of the schedule."""
        step_fraction = self.step / limits.steps if limits.steps else 0.0
        if not limits.seconds:
            return step_fraction
        if self.seconds >= limits.seconds:
            return max(step_fraction, 1.0)
        return max(step_fraction, (self.seconds - self.startup_seconds) / (limits.seconds - self.startup_seconds))


@dataclass
class TrainingLoop:
    trainer: Trainer
    limits: TrainingLimits
    context: DistributedContext
    output_directory: Path
    validate: Callable[[Checkpoint], ValidationResult]
    settings: Mapping[str, Any]  # saved, so that a resumed run can verify that they are unchanged
    position: TrainingProgress
    interpolate: Callable[[Checkpoint], Checkpoint] | None = None  # creates a second candidate for `BEST_CHECKPOINT`
    best_summary: str = field(default="", init=False)  # the best checkpoint's threshold, precision and recall
    _thresholds: Sequence[float] | None = field(default=None, init=False)  # from the latest validation

    def run(self) -> None:
        """Train until a limit is reached.

        A signal or an error saves the run first. A signal then raises KeyboardInterrupt.
        """
        position = self.position
        with ExitStack() as stack:
            stop_event = stack.enter_context(handle_stop_signals())
            stack.callback(self.trainer.close)
            monitor = None
            if self.context.is_rank_0:
                self._save_last()
                self._restore_best()
                progress = position.get_fraction(self.limits)
                monitor = stack.enter_context(
                    closing(Monitor(self.output_directory / "tensorboard", position.step, progress))
                )
            try:
                self._run_steps(stop_event, monitor)
            except Exception as error:
                if monitor is not None and not isinstance(error, TrainingError):  # never save diverged weights
                    with suppress(EdgePoseError):  # report the original error
                        self._save_last()
                raise

    def _run_steps(self, stop_event: threading.Event, monitor: Monitor | None) -> None:
        position = self.position
        progress = position.get_fraction(self.limits)
        if monitor is not None and progress >= 1 and position.validated_step != position.step:
            self._validate(monitor, self.limits.validations)  # the run ended during its last validation
        start_time = time.monotonic() - position.seconds
        last_save_seconds = position.seconds
        first_step = position.step + 1
        while progress < 1:
            metrics = self.trainer.run_step(position.step, progress)
            position.step += 1
            position.seconds, is_stopping = self.context.all_reduce_max(
                time.monotonic() - start_time, stop_event.is_set()
            )
            if position.step == first_step:
                position.startup_seconds += position.seconds - last_save_seconds
            progress = position.get_fraction(self.limits)

            if monitor is not None:
                monitor.record_step(position.step, progress, metrics)
                due_validation_count = int(min(progress, 1.0) * self.limits.validations)
                should_validate = progress >= 1 or (due_validation_count > position.validations and not is_stopping)
                if should_validate or is_stopping or position.seconds - last_save_seconds >= self.limits.save_seconds:
                    self._save_last()  # before validation, during which the process may be killed
                    last_save_seconds = position.seconds
                if should_validate:
                    monitor.write_images(position.step, *self.trainer.get_last_batch())
                    self._validate(monitor, due_validation_count)
            if is_stopping and progress < 1:
                raise KeyboardInterrupt

    def _restore_best(self) -> None:
        """Read the best score from `BEST_CHECKPOINT`, which can be newer than `LAST_CHECKPOINT` after a kill."""
        path = self.output_directory / BEST_CHECKPOINT
        if not path.exists():
            self.position.best_score = -1.0
            self.position.validated_step = None
            return
        record = read_checkpoint_file(path).get(_VALIDATION_KEY)
        if record is None:  # it has no validated threshold yet
            checkpoint = load_checkpoint(path)
            for part in checkpoint.parts:
                part.network.to(self.context.device)
            self._save_best(checkpoint, self.validate(checkpoint))
        else:
            self.position.best_score = record["score"]
            self.best_summary = record["summary"]

    def _validate(self, monitor: Monitor, validation_count: int) -> None:
        checkpoint = self.trainer.get_checkpoint()
        result = self.validate(checkpoint)
        self._thresholds = result.thresholds
        self._save_if_best(checkpoint, result, "")
        if self.interpolate is not None:
            interpolated = self.interpolate(checkpoint)
            self._save_if_best(interpolated, self.validate(interpolated), ", averaged with the initial weights")
        self.position.validations = validation_count
        self.position.validated_step = self.position.step
        self._save_last()
        monitor.write_scalars("validation", self.position.step, result.scores)

    def _save_if_best(self, checkpoint: Checkpoint, result: ValidationResult, message_suffix: str) -> None:
        log.info("step %d: validation AP %.2f%s", self.position.step, result.ap, message_suffix)
        if result.ap >= self.position.best_score:
            self._save_best(checkpoint, result)

    def _save_best(self, checkpoint: Checkpoint, result: ValidationResult) -> None:
        record = {"score": result.ap, "summary": result.summary}
        checkpoint.with_thresholds(result.thresholds).save(
            self.output_directory / BEST_CHECKPOINT, extras={_VALIDATION_KEY: record}
        )
        self.position.best_score = result.ap
        self.best_summary = result.summary

    def _save_last(self) -> None:
        run = {"settings": dict(self.settings), "position": asdict(self.position), **self.trainer.get_state()}
        checkpoint = self.trainer.get_checkpoint()
        if self._thresholds is not None:
            checkpoint = checkpoint.with_thresholds(self._thresholds)
        checkpoint.save(self.output_directory / LAST_CHECKPOINT, extras={RUN_KEY: run})
