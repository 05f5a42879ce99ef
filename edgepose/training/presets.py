"""The settings of a training run."""

from __future__ import annotations

from dataclasses import dataclass, replace

from edgepose.core.spec import ModelSpec
from edgepose.errors import InputError


@dataclass(frozen=True)
class Preset:
    """The defaults are the fast preset for a multi-person network. docs/training.md explains the choices."""

    optimizer: str = "muon"  # muon, rmsprop or adam
    learning_rate: float = 0.003
    warm_up_steps: int = 200
    drops: tuple[float, ...] = ()  # learning rate milestones, as fractions of the run; empty gives a linear decay
    drop_factor: float = 0.5
    epochs: int = 30  # an epoch is one crop per annotated person
    batch: int = 12
    freeze_stem: bool = False
    freeze_batch_norm: bool = False
    only: str | None = None  # the only network of a cascade to train: finder or refiner

    crop: int = 256  # pixels, for a multi-person network; a top-down one trains at its input size
    crop_jitter: int = 64  # varies the crop size, so that squeeze-and-excitation does not overfit to one
    mosaic: bool = True
    zoom: tuple[float, float] = (0.6, 1.45)
    rotation: float = 35.0
    rotation_chance: float = 0.4
    shift: float = 0.2  # as a fraction of the tile size
    half_body_chance: float = 0.0
    shrink_chance: float = 0.0  # probability of first downscaling a top-down crop's person
    photometric: bool = True

    sigma: float | None = None  # in input pixels; None scales it with each person's size
    overlap: str = "nearest"  # or the paper's "average"
    balanced_loss: bool = True


_PPN = Preset(
    optimizer="rmsprop", learning_rate=0.0025, warm_up_steps=0, drops=(0.6, 0.68, 0.8, 0.92), epochs=250, batch=24,
    crop_jitter=0, mosaic=False, zoom=(0.7, 1.3), rotation=40.0, rotation_chance=1.0, shift=40 / 256,
    photometric=False, sigma=7.0, overlap="average", balanced_loss=False,
)  # fmt: skip
_FAST_TOP_DOWN = Preset(epochs=100, batch=16, zoom=(0.75, 1.3), rotation_chance=0.6, shift=0.08)
_HRNET = Preset(
    optimizer="adam", learning_rate=0.001, warm_up_steps=0, drops=(170 / 210, 200 / 210), drop_factor=0.1, epochs=210,
    batch=32, zoom=(0.74, 1.54), rotation=45.0, rotation_chance=0.6, shift=0.0, half_body_chance=0.3,
    photometric=False, balanced_loss=False,
)  # fmt: skip


_CASCADE = Preset(learning_rate=0.001, warm_up_steps=100, epochs=60, batch=36, crop=320)


def get_preset(name: str, spec: ModelSpec) -> Preset:
    sigma = max(4.0, spec.input_size[0] / 32)  # two cells at 256, and three at 384
    if name == "paper":
        if spec.architecture == "finder":
            raise InputError(
                "preset 'paper' requires DS-Hourglass or HRNet, but the network is a cascade; remove `preset`"
            )
        return replace(_HRNET, sigma=sigma) if spec.architecture == "hrnet" else _PPN
    if name != "fast":
        raise InputError(f"preset must be 'fast' or 'paper', got {name!r}")
    if spec.multi_person:
        return _CASCADE if spec.architecture == "finder" else Preset()
    return replace(_FAST_TOP_DOWN, sigma=sigma)


def get_lr_multiplier(preset: Preset, step: int, progress: float) -> float:
    """Return the learning rate multiplier at `step`, when `progress` (0 to 1) of the run is complete."""
    warm_up = min(1.0, max((step + 1) / (preset.warm_up_steps + 1), 10 * progress))
    if preset.drops:
        return warm_up * preset.drop_factor ** sum(progress >= milestone for milestone in preset.drops)
    return warm_up * max(0.0, min(1.0, (1 - progress) / 0.75))
