"""The cascade's two networks: a person detector for frames, and a pose network for person crops."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from edgepose.decoders.pose_network import MAPS_PER_KEYPOINT
from edgepose.errors import ModelError
from edgepose.networks.mobilenet import BASE_WIDTH, FEATURE_CHANNELS, ConvNorm, MobileNetBackbone, scale_channels

POSE_WIDTHS = range(BASE_WIDTH // 2, 4 * BASE_WIDTH + 1, BASE_WIDTH // 4)  # every layer has a multiple of 8 channels
_HEAD_CHANNELS = 128
_BACKGROUND_LOGIT = -4.0


def _build_head(out_channels: int, bias: float = 0.0, width: int = BASE_WIDTH) -> nn.Conv2d:
    head = nn.Conv2d(scale_channels(_HEAD_CHANNELS, width), out_channels, 1)
    assert head.bias is not None
    nn.init.normal_(head.weight, std=0.01)
    nn.init.constant_(head.bias, bias)
    return head


class _MobileNetModel(nn.Module):
    """The shared backbone. A subclass's `compute_logits` returns pre-sigmoid outputs, then the encoder's maps."""

    def __init__(self, width: int = BASE_WIDTH) -> None:
        super().__init__()
        self.trunk = MobileNetBackbone(width)
        self.mix = ConvNorm(scale_channels(FEATURE_CHANNELS, width), scale_channels(_HEAD_CHANNELS, width))

    def freeze_stem(self) -> None:
        self.trunk.freeze_stem()


class PersonDetectorNetwork(_MobileNetModel):
    """Predicts keypoint and centroid heatmaps, parent offsets, and log distances to the four box edges."""

    output_names = ("heatmaps", "offsets", "sides")

    def __init__(self, keypoint_count: int) -> None:
        super().__init__()
        self.heatmaps = _build_head(keypoint_count + 1, _BACKGROUND_LOGIT)
        self.offsets = _build_head(2 * keypoint_count)
        self.sides = _build_head(4)

    def compute_logits(self, frames: Tensor) -> tuple[Tensor, ...]:
        features, *encoder_maps = self.trunk(frames)
        features = self.mix(features)
        return (self.heatmaps(features), self.offsets(features), self.sides(features), *encoder_maps)

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        heatmaps, offsets, box_distances = self.compute_logits(frames)[:3]
        return torch.sigmoid(heatmaps), offsets, box_distances


class PoseNetwork(_MobileNetModel):
    """Predicts `MAPS_PER_KEYPOINT` blocks of keypoint maps, and a last map whose mean is the person logit."""

    output_names = ("maps",)

    def __init__(self, keypoint_count: int, width: int = BASE_WIDTH) -> None:
        if width not in POSE_WIDTHS:
            raise ModelError(
                f"a pose network's width must be a multiple of {POSE_WIDTHS.step} from {POSE_WIDTHS[0]} to "
                f"{POSE_WIDTHS[-1]}, got {width}"
            )
        super().__init__(width)
        self.maps = _build_head(MAPS_PER_KEYPOINT * keypoint_count + 1, width=width)

    def compute_logits(self, crops: Tensor) -> tuple[Tensor, ...]:
        features, *encoder_maps = self.trunk(crops)
        return (self.maps(self.mix(features)), *encoder_maps)

    def forward(self, crops: Tensor) -> tuple[Tensor, ...]:
        return self.compute_logits(crops)[:1]
