"""`edgepose train`."""

from __future__ import annotations

import ctypes
import os
import platform
from dataclasses import fields
from typing import Any

import click

from edgepose._system.stopping import exit_on_second_interrupt
from edgepose.cli.options import PATH, classes_option, images_option

_POSITIVE_FLOAT = click.FloatRange(0, 1e9, min_open=True)
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
# By default an idle OpenMP thread spins for milliseconds, on a core that a preempted thread of its team needs.
_SPIN_COUNT = "1000"
_INTERRUPTED_MESSAGE = "interrupted; the same command with --resume continues the run"


@click.command()
@click.option(
    "--labels", type=PATH, multiple=True, required=True, help="COCO, YOLO-pose, MPII or LSP. May be repeated."
)
@images_option
@classes_option
@click.option(
    "-o", "--output", type=PATH, required=True, metavar="DIRECTORY", help="For checkpoints and training curves."
)
@click.option("--val-labels", type=PATH, help="Validate on these. The default is a split of the training images.")
@click.option("--val-images", type=PATH, help="The image directory of --val-labels.")
@click.option("--skeleton", help="coco17, mpii16, lsp14 or a JSON file. The default comes from the labels.")
@click.option(
    "--network",
    "name",
    help="cascade (the default), ds, single, no_se, mix, bottleneck, hrnet-w32, hrnet-w32-fusion...",
)
@click.option(
    "--init",
    help="A checkpoint, timm's ImageNet weights, 'bundled' (a cascade's default), 'ds-hourglass' or 'none'.",
)
@click.option("--stages", type=int, help="The number of stacked hourglasses.")
@click.option("--size", metavar="HxW|N", help="The network's input size.")
@click.option("--pose-width", type=float, help="The width multiplier of a cascade's pose network, from 0.5 to 4.")
@click.option("--pose-size", metavar="HxW", help="The crop size of a cascade's pose network.")
@click.option("--teacher", metavar="CHECKPOINT", help="A cascade whose pose network is distilled into this one's.")
@click.option("--single-person", is_flag=True, help="Train a top-down DS-Hourglass.")
@click.option("--tree", metavar="hierarchical|flat", help="The keypoint tree that defines the offset targets.")
@click.option("--refinement", metavar="plain|dark|udp", help="For --init with a third-party HRNet.")
@click.option("--preset", default="fast", metavar="fast|paper", help="The optimiser, augmentation and loss.")
@click.option("--epochs", type=click.IntRange(1), help="An epoch is one crop for each labelled person.")
@click.option("--steps", type=click.IntRange(1), help="The training length in optimiser steps.")
@click.option("--minutes", type=_POSITIVE_FLOAT, help="The training time. The learning rate schedule is scaled to it.")
@click.option("--batch", type=click.IntRange(2, 4096), help="Crops per step and process; in a cascade, pose crops.")
@click.option("--crop", type=int, help="The size of a multi-person training crop, in pixels.")
@click.option("--learning-rate", type=_POSITIVE_FLOAT)
@click.option("--freeze-stem", is_flag=True, help="Freeze the first layers, which makes fine-tuning faster.")
@click.option("--freeze-batch-norm", is_flag=True, help="Keep the running statistics, to fine-tune with small batches.")
@click.option("--only", type=click.Choice(["finder", "refiner"]), help="Train one network of a cascade.")
@click.option("--shrink-chance", type=click.FloatRange(0, 1), help="The probability of downscaling a top-down crop.")
@click.option("--validations", type=click.IntRange(1), default=10, help="The number of validation passes in the run.")
@click.option("--save-seconds", type=click.FloatRange(0), default=60.0, help="The interval between saves of last.pt.")
@click.option("--seed", type=click.IntRange(0, 2**32), help="The default is derived from the starting weights.")
@click.option("--device", default="auto", metavar="auto|cpu|cuda")
@click.option("--compile", is_flag=True, help="Compile a cascade's training step with torch.compile, for a GPU.")
@click.option("--resume", is_flag=True, help="Resume the run in the output directory, if there is one.")
def train(**options: Any) -> None:
    """Train or fine-tune a network. For several GPUs, start it with `torchrun -m edgepose train`."""
    os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)  # OpenMP reads it when torch loads
    from edgepose.training.start import NetworkOptions
    from edgepose.training.train import TrainingOptions
    from edgepose.training.train import train as train_network

    _disable_malloc_trimming()
    network = NetworkOptions(**{field.name: options.pop(field.name) for field in fields(NetworkOptions)})
    try:
        with exit_on_second_interrupt(f"edgepose: {_INTERRUPTED_MESSAGE}"):
            best_checkpoint_path = train_network(TrainingOptions(network=network, **options))
    except KeyboardInterrupt:
        raise KeyboardInterrupt(_INTERRUPTED_MESSAGE) from None
    if os.getenv("RANK", "0") == "0":
        click.echo(f"wrote {best_checkpoint_path}")


def _disable_malloc_trimming() -> None:
    """Keep freed memory in the process. glibc unmaps large tensors, and the page faults slow CPU training."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
