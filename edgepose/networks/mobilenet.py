"""MobileNetV4-Conv-Small (Qin et al., 2024), with a light decoder back up to stride 8."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from torch import Tensor, nn
from torch.nn import functional

from edgepose.networks.depthwise import DepthwiseConv

FEATURE_CHANNELS = 64
BASE_WIDTH = 32  # `ModelSpec.width` at a width multiplier of 1


class _BlockConfig(NamedTuple):
    out_channels: int
    expanded_channels: int
    first_kernel: int  # size of the depthwise kernel before the expansion; 0 for none
    middle_kernel: int  # size of the depthwise kernel after the expansion; 0 for none
    stride: int = 1


_ENCODER_STRIDE_16 = [_BlockConfig(96, 192, 5, 5, 2), *[_BlockConfig(96, 192, 0, 3)] * 4, _BlockConfig(96, 384, 3, 0)]
_ENCODER_STRIDE_32 = [
    _BlockConfig(128, 576, 3, 3, 2), _BlockConfig(128, 512, 5, 5), _BlockConfig(128, 512, 0, 5),
    _BlockConfig(128, 384, 0, 5), *[_BlockConfig(128, 512, 0, 3)] * 2,
]  # fmt: skip
_DECODER_STRIDE_16 = [_BlockConfig(96, 384, 5, 0)] * 4
_DECODER_STRIDE_8 = [_BlockConfig(FEATURE_CHANNELS, 192, 5, 0), _BlockConfig(FEATURE_CHANNELS, 128, 3, 0)]


class ConvNorm(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        depthwise: bool = False,
        relu: bool = True,
    ) -> None:
        super().__init__()
        self.conv = (
            DepthwiseConv(in_channels, kernel_size, stride)
            if depthwise
            else nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        )
        self.bn = nn.BatchNorm2d(out_channels)
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn(self.conv(x))
        return functional.relu(x, inplace=True) if self.relu else x


class InvertedBottleneck(nn.Module):
    def __init__(self, in_channels: int, config: _BlockConfig) -> None:
        super().__init__()
        out_channels, expanded_channels, first_kernel, middle_kernel, stride = config
        self.dw_start = (
            ConvNorm(in_channels, in_channels, first_kernel, depthwise=True, relu=False)
            if first_kernel
            else nn.Identity()
        )
        self.pw_exp = ConvNorm(in_channels, expanded_channels)
        self.dw_mid = (
            ConvNorm(expanded_channels, expanded_channels, middle_kernel, stride, depthwise=True)
            if middle_kernel
            else nn.Identity()
        )
        self.pw_proj = ConvNorm(expanded_channels, out_channels, relu=False)
        self.residual = stride == 1 and in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.pw_proj(self.dw_mid(self.pw_exp(self.dw_start(x))))
        return x + branch if self.residual else branch


def scale_channels(channels: int, width: int) -> int:
    """Return the channel count at `width` of a layer that has `channels` at `BASE_WIDTH`."""
    return channels * width // BASE_WIDTH


def _build_stage(in_channels: int, configs: Sequence[_BlockConfig], width: int) -> nn.Sequential:
    configs = [
        config._replace(
            out_channels=scale_channels(config.out_channels, width),
            expanded_channels=scale_channels(config.expanded_channels, width),
        )
        for config in configs
    ]
    widths = [scale_channels(in_channels, width), *(config.out_channels for config in configs)]
    return nn.Sequential(*map(InvertedBottleneck, widths, configs))


class MobileNetBackbone(nn.Module):
    """Maps an image to `FEATURE_CHANNELS` features at stride 8, and the encoder's maps at strides 16 and 32.

    `width` scales every layer from stride 8 on. The earlier layers keep theirs, because they dominate memory traffic.
    """

    def __init__(self, width: int = BASE_WIDTH) -> None:
        super().__init__()
        channels_8 = scale_channels(FEATURE_CHANNELS, width)
        channels_16 = scale_channels(96, width)
        channels_32 = scale_channels(128, width)
        self.stem = ConvNorm(3, 32, 3, 2)
        to_4 = nn.Sequential(ConvNorm(32, 32, 3, 2), ConvNorm(32, 32))
        to_8 = nn.Sequential(ConvNorm(32, channels_16, 3, 2), ConvNorm(channels_16, channels_8))
        to_16 = _build_stage(FEATURE_CHANNELS, _ENCODER_STRIDE_16, width)
        to_32 = _build_stage(96, _ENCODER_STRIDE_32, width)
        self.blocks = nn.ModuleList([to_4, to_8, to_16, to_32])
        self.from_32 = ConvNorm(channels_32, channels_16, relu=False)
        self.from_16 = ConvNorm(channels_16, channels_8, relu=False)
        self.up_16 = _build_stage(96, _DECODER_STRIDE_16, width)
        self.up_8 = _build_stage(FEATURE_CHANNELS, _DECODER_STRIDE_8, width)

    def freeze_stem(self) -> None:
        """Freeze the layers at strides 2 and 4, which cost a third of a training step."""
        for module in (self.stem, self.blocks[0]):
            module.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        features_8 = self.blocks[1](self.blocks[0](self.stem(x)))
        features_16 = self.blocks[2](features_8)
        features_32 = self.blocks[3](features_16)
        merged = self.up_16(features_16 + _upsample_2x(self.from_32(features_32)))
        return self.up_8(features_8 + _upsample_2x(self.from_16(merged))), features_16, features_32


def _upsample_2x(features: Tensor) -> Tensor:
    # CUDA autocast interpolates in FP32, which would promote every later residual sum to FP32.
    upsampled: Tensor = functional.interpolate(features, scale_factor=2.0)
    return upsampled if upsampled.dtype == features.dtype else upsampled.to(features.dtype)
