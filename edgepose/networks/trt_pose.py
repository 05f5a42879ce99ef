"""trt_pose's `resnet18_baseline_att`: a ResNet-18 with one gated branch for heatmaps and one for part affinity fields.

Modules are named as in that project's state dicts, so that those load as they are.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Mapping

import torch
from torch import Tensor, nn

from edgepose.core.skeletons import TRTPOSE18, Skeleton
from edgepose.core.spec import ModelSpec
from edgepose.decoders import create_spec
from edgepose.errors import ModelError
from edgepose.networks.blocks import build_conv_bn

CLASSIFIER_PREFIX = "0.resnet.fc."  # ImageNet's classifier, which is stored but never run
HEATMAP_WEIGHT = "1.cmap_conv.weight"
_FIELD_WEIGHT = "1.paf_conv.weight"
_INPUT_SIZE = (224, 224)  # of the published weights
_STAGE_WIDTHS = (64, 128, 256, 512)
_UPSAMPLING_COUNT = 3  # from stride 32 to stride 4


class _ResidualBlock(nn.Module):
    """A basic block, which halves the resolution if it changes the channel count."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = 1 if in_channels == out_channels else 2
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = nn.Identity() if stride == 1 else build_conv_bn(in_channels, out_channels, stride=stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


def _build_backbone() -> nn.Module:
    in_channels = _STAGE_WIDTHS[0]
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, in_channels, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(in_channels),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for index, width in enumerate(_STAGE_WIDTHS, 1):
        layers[f"layer{index}"] = nn.Sequential(_ResidualBlock(in_channels, width), _ResidualBlock(width, width))
        in_channels = width
    return nn.Sequential(OrderedDict(resnet=nn.Sequential(layers)))


def _build_upsampler(width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels in (_STAGE_WIDTHS[-1], *[width] * (_UPSAMPLING_COUNT - 1)):
        layers += [nn.ConvTranspose2d(in_channels, width, 4, 2, 1), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers)


class _GatedHead(nn.Module):
    def __init__(self, width: int, keypoint_count: int, limb_count: int) -> None:
        super().__init__()
        self.cmap_up = _build_upsampler(width)
        self.cmap_att = nn.Conv2d(width, width, 3, padding=1)
        self.cmap_conv = nn.Conv2d(width, keypoint_count, 1)
        self.paf_up = _build_upsampler(width)
        self.paf_att = nn.Conv2d(width, width, 3, padding=1)
        self.paf_conv = nn.Conv2d(width, 2 * limb_count, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        heatmap_features = self.cmap_up(features)
        field_features = self.paf_up(features)
        heatmaps = self.cmap_conv(heatmap_features * self.cmap_att(heatmap_features).sigmoid())
        fields = self.paf_conv(field_features * self.paf_att(field_features).tanh())
        return heatmaps, fields


class TrtPoseNetwork(nn.Sequential):
    """Maps normalised (N, 3, H, W) images to (N, K, H/4, W/4) heatmaps and (N, 2L, H/4, W/4) fields."""

    output_names = ("heatmaps", "fields")

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(_build_backbone(), _GatedHead(spec.width, len(spec.skeleton), len(spec.skeleton.limbs)))


def has_layout(state: Mapping[str, Tensor]) -> bool:
    """Return whether `state` has this network's prediction layers, and a ResNet of exactly its depth."""
    has_weights = all(
        name in state and state[name].ndim == 4
        for name in (HEATMAP_WEIGHT, _FIELD_WEIGHT, "1.cmap_att.weight", "0.resnet.conv1.weight")
    )
    return has_weights and "0.resnet.layer1.2.conv1.weight" not in state


def infer_trt_pose_spec(state: Mapping[str, Tensor], path: object, skeleton: Skeleton | None) -> ModelSpec:
    """Return the spec of `state`, from the file `path`. `skeleton` defaults to trt_pose's human skeleton."""
    skeleton = skeleton or TRTPOSE18
    keypoint_count, width = state[HEATMAP_WEIGHT].shape[:2]
    field_count = len(state[_FIELD_WEIGHT])
    if (keypoint_count, field_count) != (len(skeleton), 2 * len(skeleton.limbs)):
        raise ModelError(
            f"{path} predicts {keypoint_count} keypoints and {field_count // 2} limbs, but skeleton {skeleton.name} "
            f"has {len(skeleton)} and {len(skeleton.limbs)}; pass `skeleton` with the keypoints and limbs of its "
            "topology file, in the same order"
        )
    return create_spec(
        "trt_pose", architecture="trt_pose", skeleton=skeleton, width=width, input_size=_INPUT_SIZE, fit_to_frame=False
    )
