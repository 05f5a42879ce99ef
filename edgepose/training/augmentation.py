"""Geometric and photometric augmentation of a batch."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from edgepose.training.random_sampler import RandomSampler

_BLUR_OFFSETS = ((0, 2), (1, 1), (1, 3), (2, 0), (2, 4), (3, 1), (3, 3), (4, 2))


class RandomAffine(NamedTuple):
    """A per-sample horizontal flip, slight anisotropic scaling and rotation, in that order."""

    cos: Tensor
    sin: Tensor
    stretch: Tensor
    is_flipped: Tensor

    @classmethod
    def sample(
        cls,
        sampler: RandomSampler,
        rotation_probability: float | Tensor,
        quarter_turn_probability: float,
        can_flip: bool,
        inversion_probability: float = 0.0,
    ) -> RandomAffine:
        angle = sampler.normal() * torch.where(sampler.bernoulli(rotation_probability), 0.42, 0.04)
        angle = angle + sampler.bernoulli(quarter_turn_probability) * torch.where(
            sampler.bernoulli(0.5), math.pi / 2, -math.pi / 2
        )
        # The product of two uniform values peaks at 180 degrees, and also covers the diagonals.
        inverted_angle = math.pi * (1 + sampler.uniform(-0.8, 0.8) * sampler.uniform())
        angle = torch.where(sampler.bernoulli(inversion_probability), inverted_angle, angle)
        return cls(angle.cos(), angle.sin(), (0.06 * sampler.normal()).exp(), sampler.bernoulli(0.5 * can_flip))

    @classmethod
    def sample_uniform(
        cls, sampler: RandomSampler, max_degrees: float, rotation_probability: float, can_flip: bool
    ) -> RandomAffine:
        """Sample a flip and a rotation that is uniform within `max_degrees`, with no anisotropic scaling."""
        angle = math.radians(max_degrees) * sampler.uniform(-1, 1) * sampler.bernoulli(rotation_probability)
        return cls(angle.cos(), angle.sin(), torch.ones_like(angle), sampler.bernoulli(0.5 * can_flip))

    def get_matrix(self, scale: Tensor) -> Tensor:
        """Return the (N, 2, 2) matrices from source to output pixels, for the (N,) `scale`."""
        scale_x = scale * self.stretch * torch.where(self.is_flipped, -1, 1)
        scale_y = scale / self.stretch
        return torch.stack([self.cos * scale_x, -self.sin * scale_y, self.sin * scale_x, self.cos * scale_y], 1).view(
            -1, 2, 2
        )

    def get_inverse_matrix(self, scale: Tensor) -> Tensor:
        scale_x = scale * self.stretch * torch.where(self.is_flipped, -1, 1)
        scale_y = scale / self.stretch
        return torch.stack([self.cos / scale_x, self.sin / scale_x, -self.sin / scale_y, self.cos / scale_y], 1).view(
            -1, 2, 2
        )


def transform_points(matrices: Tensor, points: Tensor) -> Tensor:
    """Multiply the (N, ..., 2) `points` by the (N, 2, 2) `matrices`.

    This is elementwise, because a GPU may round a matrix product to 10 mantissa bits.
    """
    return (matrices.view(-1, *[1] * (points.ndim - 2), 2, 2) * points[..., None, :]).sum(-1)


def transform_box_sizes(matrices: Tensor, sizes: Tensor) -> Tensor:
    """Return the (width, height) of the ellipses inscribed in boxes of `sizes`, after applying `matrices`.

    The ellipse approximates a rotated body better than the rotated box does.
    """
    return transform_points(matrices.square(), sizes.square()).sqrt()


def apply_color_jitter(images: Tensor, sampler: RandomSampler, strength: Tensor) -> Tensor:
    """Randomize the sharpness, saturation, contrast, color balance and gamma of NHWC BGR `images` (0 to 255)."""
    planes = images.permute(0, 3, 1, 2)
    sharpened = torch.lerp(planes, _blur_images(planes), -sampler.uniform(-0.8, 1.6).view(-1, 1, 1, 1))

    # Saturation, contrast and balance combine into one affine color transform, with outputs from 0 to 1.
    identity = torch.eye(3, device=planes.device)
    gray = 0.114 * identity[0] + 0.587 * identity[1] + 0.299 * identity[2]
    saturation = (sampler.uniform(0.4, 1.5) * ~sampler.bernoulli(0.07)).view(-1, 1, 1)
    balance = torch.stack([sampler.uniform(0.88, 1.12) for _ in range(3)], 1) * sampler.uniform(0.65, 1.3)[:, None]
    contrast = sampler.uniform(0.65, 1.35).view(-1, 1, 1)
    gain = balance[..., None] / 255
    color_matrix = gain * contrast * (gray + saturation * (identity - gray))
    colors = torch.baddbmm(gain * 115 * (1 - contrast), color_matrix, sharpened.flatten(2))

    gamma = (0.15 * sampler.normal()).exp().view(-1, 1, 1)
    colors = colors.clamp_(1e-4, 1).log_().mul_(gamma).exp_().mul_(255)  # pow takes three times as long
    return colors.view_as(planes).lerp_(planes, 0.5 - 0.4 * strength).permute(0, 2, 3, 1)


def _blur_images(planes: Tensor) -> Tensor:
    """Return the mean of the eight neighbors at `_BLUR_OFFSETS`, for every pixel of the NCHW `planes`."""
    height, width = planes.shape[2:]
    padded = functional.pad(planes, (2, 2, 2, 2), mode="replicate")
    first, second, *rest = (padded[..., y : y + height, x : x + width] for y, x in _BLUR_OFFSETS)
    total = first + second
    for neighbor in rest:
        total += neighbor
    return total.div_(len(_BLUR_OFFSETS))


def add_gaussian_noise(images: Tensor, sampler: RandomSampler) -> Tensor:
    """Add noise with a standard deviation of up to 5 levels to half of the NHWC `images`, in place."""
    generator = torch.Generator(images.device).manual_seed(int(sampler.uniform(0, 2**24)[0]))
    noise = torch.randn(3, *images.shape[1:3], generator=generator, device=images.device).permute(1, 2, 0)
    return images.addcmul_(noise, sampler.uniform(-5, 5).clamp(min=0).view(-1, 1, 1, 1)).clamp_(0, 255)


def reduce_resolution(images: Tensor, factors: Tensor, is_cubic: bool) -> Tensor:
    """Downscale each of the NHWC `images` by its entry in `factors`, if below 1, and upscale it again in place."""
    size = images.shape[1:3]
    for planes, factor in zip(images.permute(0, 3, 1, 2).split(1), factors.tolist()):
        if factor < 1:
            reduced_size = [max(1, round(dimension * factor)) for dimension in size]
            reduced = functional.interpolate(planes, reduced_size, mode="bilinear", antialias=True)
            restored = functional.interpolate(reduced, size, mode="bicubic" if is_cubic else "bilinear")
            planes.copy_(restored.clamp_(0, 255))
    return images


def subsample_images(images: Tensor, step: int, needs_low_pass: Tensor) -> Tensor:
    """Return every `step`th pixel of the NHWC `images`, after a box filter where the (N,) `needs_low_pass` is set.

    `step` is even, so the filter is the mean of four boxes, which centers it on the sampled pixel.
    """
    padded = functional.pad(images.permute(0, 3, 1, 2), (step // 2,) * 4, mode="replicate")
    filtered = functional.avg_pool2d(functional.avg_pool2d(padded, 2, 1), step).permute(0, 2, 3, 1)
    return torch.where(needs_low_pass.view(-1, 1, 1, 1), filtered, images[:, ::step, ::step])


def fill_masked_pixels(images: Tensor, mask: Tensor, fill_values: Tensor) -> Tensor:
    """Write `fill_values` into NHWC `images` where the NHW `mask` is set. torch.where is 3x slower on a CPU."""
    return images.lerp_(fill_values, mask[..., None].float())


def create_pixel_grid(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the x and y coordinates, which broadcast to (`height`, `width`)."""
    return torch.arange(width, device=device).float(), torch.arange(height, device=device).float()[:, None]
