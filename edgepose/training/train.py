"""`edgepose train` as a function: validate the annotations, set up the run, and start the training loop."""

from __future__ import annotations

import copy
import functools
import hashlib
import json
import logging
import math
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

import torch

from edgepose._system.files import check_output, check_outputs_not_inputs
from edgepose.core.skeletons import load_skeleton
from edgepose.core.spec import ModelSpec
from edgepose.datasets.labels import Labels
from edgepose.errors import InputError, OutputError, TrainingError
from edgepose.networks.checkpoint import Checkpoint, load_checkpoint, read_checkpoint_file
from edgepose.training import weight_interpolation
from edgepose.training.data import read_training_labels, split_train_validation
from edgepose.training.distributed import open_distributed_context
from edgepose.training.loop import (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    RUN_KEY,
    TrainingLimits,
    TrainingLoop,
    TrainingProgress,
)
from edgepose.training.presets import Preset, get_preset
from edgepose.training.start import NetworkOptions, is_fully_trained
from edgepose.training.tasks.distillation import load_teacher
from edgepose.training.threads import limit_thread_pools
from edgepose.training.trainer import Trainer
from edgepose.training.validation import Validator

log = logging.getLogger(__name__)

_MIN_USEFUL_AP = 0.5


@dataclass(frozen=True)
class TrainingOptions:
    """The options of `edgepose train`. None selects the preset's value."""

    labels: Sequence[Path]
    output: Path
    images: Path | None = None
    val_labels: Path | None = None
    val_images: Path | None = None
    classes: Sequence[str] = ()
    skeleton: str | None = None
    network: NetworkOptions = field(default_factory=NetworkOptions)
    preset: str = "fast"
    epochs: int | None = None
    steps: int | None = None
    minutes: float | None = None
    batch: int | None = None
    crop: int | None = None
    learning_rate: float | None = None
    freeze_stem: bool = False
    freeze_batch_norm: bool = False
    teacher: str | None = None  # the path or name of a cascade whose pose network is distilled
    compile: bool = False
    only: str | None = None
    shrink_chance: float | None = None
    validations: int = 10
    save_seconds: float = 60.0
    seed: int | None = None
    device: str = "auto"
    resume: bool = False


def train(options: TrainingOptions) -> Path:
    """Train with `options`, and return the path of the checkpoint with the best validation AP."""
    last_path = options.output / LAST_CHECKPOINT
    _check_output_directory(options, is_resuming=options.resume and last_path.exists())
    limit_thread_pools()
    run = _read_run_state(last_path) if last_path.exists() else None
    skeleton = None if options.skeleton is None else load_skeleton(options.skeleton)
    labels = read_training_labels(options.labels, options.images, "train", skeleton, options.classes)

    torch.manual_seed(options.seed or 0)
    start = options.network.build(labels.skeleton, options.crop, options.preset == "paper")
    labels = labels.remap_to_skeleton(start.spec.skeleton, "the network")
    if start.spec.multi_person and start.refiner is None and not labels.is_exhaustively_annotated:
        raise InputError(
            f"{labels.source} annotates one person per sample, but the network is multi-person; "
            "pass `single_person`, or use exhaustively annotated images"
        )
    preset = _resolve_preset(options, start)
    teacher = None if options.teacher is None else load_teacher(options.teacher, start)
    seed = _get_default_seed(start, run) if options.seed is None else options.seed
    if preset.only == "finder" and not labels.is_exhaustively_annotated:
        raise InputError(
            f"`only='finder'` requires exhaustively annotated images, but {labels.source} annotates one person "
            "per sample; remove `only`"
        )
    summaries = [labels.format_summary()]
    val_labels = [options.val_labels] if options.val_labels else labels.validation_sources
    if val_labels:
        val_images = options.val_images or options.images
        validation = read_training_labels(val_labels, val_images, "val", labels.skeleton, options.classes)
        summaries.append(f"to validate, {validation.format_summary()}")
    else:
        labels, validation = split_train_validation(labels)
    person_count = sum(len(image.scored_people) for image in labels.images)
    interpolate = None
    if (
        start.refiner
        and is_fully_trained(start)
        and person_count <= weight_interpolation.MAX_PERSON_COUNT
        and validation is not labels
    ):
        # Copy `start`, because training modifies it in place.
        interpolate = functools.partial(weight_interpolation.interpolate_weights, copy.deepcopy(start))

    with open_distributed_context(options.device) as context:
        settings = _collect_settings(start, preset, labels, seed, context.size, teacher)
        if run:
            _check_same_settings(run, settings, last_path)
        trainer = Trainer(load_checkpoint(last_path) if run else start, labels, preset, context, seed, teacher)
        if options.compile:
            trainer.compile_steps()
        if run:
            trainer.load_state(run)
        limits = _resolve_limits(options, preset, person_count / (preset.batch * context.size))
        if context.is_rank_0:
            log.info(
                "training on %d people in %d images, validating on %d images, with %d process(es) on %s",
                person_count, len(labels.images), len(validation.images), context.size, context.device.type,
            )  # fmt: skip
            for summary in summaries:
                log.info("%s", summary)
            if start.refiner and not labels.is_exhaustively_annotated:
                log.info("%s annotates one person per sample, so the person detector is not trained", labels.source)
            if validation is labels:
                log.warning(
                    "too few images for a validation split, so validation uses the training images; see `val_labels`"
                )
        position = TrainingProgress(**run["position"]) if run else TrainingProgress()
        validate = Validator(validation, labels, start).validate
        loop = TrainingLoop(trainer, limits, context, options.output, validate, settings, position, interpolate)
        if context.is_rank_0:  # again, because another run may have started during the image check
            _check_output_directory(options, is_resuming=run is not None)
        try:
            loop.run()
        except TrainingError as error:
            raise TrainingError(f"{error}; {last_path} is the last good checkpoint; lower `learning_rate`") from error
        if context.is_rank_0:
            log.info("%s has %s", BEST_CHECKPOINT, loop.best_summary)
        if context.is_rank_0 and position.best_score < _MIN_USEFUL_AP:
            log.warning(
                "nothing was learned: the best validation AP is %.1f; check the labels, train longer, or use `init`",
                position.best_score,
            )
    return options.output / BEST_CHECKPOINT


def _check_output_directory(options: TrainingOptions, is_resuming: bool) -> None:
    """Refuse to replace an input, or a checkpoint of any run but the one that is resumed."""
    best_path = options.output / BEST_CHECKPOINT
    last_path = options.output / LAST_CHECKPOINT
    for path in (last_path, best_path):
        check_output(path)
    if last_path.exists() and not is_resuming:
        raise OutputError(f"{options.output} already holds a run; pass `resume`, or choose another `output`")
    if best_path.exists() and not is_resuming:
        raise OutputError(f"{best_path} exists and would be replaced; choose another `output`")
    inputs = [*options.labels, options.val_labels, options.skeleton, options.network.init, options.teacher]
    check_outputs_not_inputs([last_path, best_path], [Path(path).expanduser() for path in inputs if path])


def _resolve_preset(options: TrainingOptions, start: Checkpoint) -> Preset:
    names = ("epochs", "batch", "crop", "learning_rate", "freeze_stem", "freeze_batch_norm", "only", "shrink_chance")
    overrides = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    preset = replace(get_preset(options.preset, start.spec), **overrides)
    spec = start.spec
    if preset.crop % spec.size_multiple or not 0 < preset.crop <= 1024:
        raise InputError(
            f"crop must be a multiple of {spec.size_multiple} from {spec.size_multiple} to 1024, got {preset.crop}"
        )
    if preset.freeze_stem and (
        spec.architecture == "hrnet" or options.network.init == "none" or not (options.network.init or start.refiner)
    ):
        raise InputError(
            "`freeze_stem` requires a pretrained cascade or DS-Hourglass; pass `init`, or remove `freeze_stem`"
        )
    if preset.freeze_batch_norm and not is_fully_trained(start):
        raise InputError(
            "`freeze_batch_norm` requires trained statistics in every layer, but the network has untrained layers; "
            "pass a trained checkpoint as `init`, or remove `freeze_batch_norm`"
        )
    if options.compile and start.refiner is None:
        raise InputError(f"`compile` requires a cascade, but the network is {spec.architecture}; remove `compile`")
    if options.teacher is not None and preset.only == "finder":
        raise InputError("`teacher` applies to the pose network, which `only='finder'` does not train; remove one")
    if preset.only and (start.refiner is None or not is_fully_trained(start)):
        raise InputError(f"`only` {preset.only} requires a pretrained cascade; remove `only`")
    if preset.shrink_chance and spec.multi_person:
        raise InputError(f"`shrink_chance` {preset.shrink_chance} requires a top-down network; remove `shrink_chance`")
    return preset


def _resolve_limits(options: TrainingOptions, preset: Preset, steps_per_epoch: float) -> TrainingLimits:
    steps = options.steps
    if steps is None and (options.minutes is None or options.epochs is not None):
        steps = math.ceil(preset.epochs * steps_per_epoch)
    return TrainingLimits(steps, options.minutes and 60 * options.minutes, options.save_seconds, options.validations)


def _get_default_seed(start: Checkpoint, run: Mapping[str, Any] | None) -> int:
    """Return the seed of the resumed `run`, or else a checksum of the batch norm statistics in `start`.

    These differ between trained checkpoints, so a run initialized from another run samples new crops.
    """
    if run:
        return int(run["settings"]["seed"])
    return _compute_checksum(buffer for part in start.parts for buffer in part.network.buffers())


def _compute_checksum(tensors: Iterable[torch.Tensor]) -> int:
    return zlib.crc32(b"".join(tensor.numpy().tobytes() for tensor in tensors))


def _collect_settings(
    start: Checkpoint, preset: Preset, labels: Labels, seed: int, process_count: int, teacher: Checkpoint | None
) -> dict[str, str]:
    """Return the settings that must be unchanged to resume a run. The limits and the learning rate may change."""
    digest = hashlib.sha256()
    for image in labels.images:
        digest.update(image.path.name.encode() + b"".join(person.joints.tobytes() for person in image.people))
    return {
        "network": start.spec.to_json(),
        "recipe": json.dumps(asdict(replace(preset, epochs=0, learning_rate=0.0))),
        "labels": digest.hexdigest(),
        "seed": str(seed),
        "number of processes": str(process_count),
        "pose network": _describe_pose_network(start),
        "teacher": str(teacher and _compute_checksum(teacher.network.state_dict().values())),
    }


def _describe_pose_network(checkpoint: Checkpoint) -> str:
    return str(checkpoint.refiner and (checkpoint.refiner.spec.width, checkpoint.refiner.spec.input_size))


def _read_run_state(last_path: Path) -> Mapping[str, Any]:
    run: Mapping[str, Any] | None = read_checkpoint_file(last_path).get(RUN_KEY)
    if run is None:
        raise InputError(f"{last_path} has weights but no training state; pass it as `init`, with another `output`")
    return run


def _check_same_settings(run: Mapping[str, Any], settings: Mapping[str, str], last_path: Path) -> None:
    stored = {**run["settings"], "network": ModelSpec.from_stored(run["settings"]["network"], last_path).to_json()}
    stored["recipe"] = json.dumps({**asdict(Preset()), **json.loads(stored["recipe"])})  # defaults for newer fields
    stored.setdefault("teacher", str(None))
    if "pose network" not in stored:
        stored["pose network"] = _describe_pose_network(load_checkpoint(last_path))
    changed_names = [name.replace("recipe", "preset") for name, value in settings.items() if stored.get(name) != value]
    if changed_names:
        raise InputError(
            f"the run in {last_path} used a different {changed_names[0]}; "
            "repeat its options, or start a new run with `init`"
        )
