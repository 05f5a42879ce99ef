"""A state dict with trt_pose's key names, and its forward pass, both independent of edgepose's network."""

import torch
from torch.nn import functional


def make_trt_pose_state(keypoint_count=18, limb_count=21, width=256):
    """Return random weights of `resnet18_baseline_att`, including ImageNet's unused classifier."""
    generator = torch.Generator().manual_seed(0)
    state = {"0.resnet.fc.weight": torch.zeros(1000, 512), "0.resnet.fc.bias": torch.zeros(1000)}

    def add_conv(name, shape, bias_count=0):
        state[f"{name}.weight"] = torch.randn(shape, generator=generator) / (shape[1] * shape[2] * shape[3]) ** 0.5
        if bias_count:
            state[f"{name}.bias"] = 0.1 * torch.randn(bias_count, generator=generator)

    def add_norm(name, channel_count):
        for field, mean in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            state[f"{name}.{field}"] = mean + 0.1 * torch.randn(channel_count, generator=generator)
        state[f"{name}.num_batches_tracked"] = torch.tensor(1)

    add_conv("0.resnet.conv1", (64, 3, 7, 7))
    add_norm("0.resnet.bn1", 64)
    for layer, channel_count in enumerate((64, 128, 256, 512), 1):
        for block in (0, 1):
            prefix = f"0.resnet.layer{layer}.{block}"
            is_strided = layer > 1 and block == 0
            add_conv(f"{prefix}.conv1", (channel_count, channel_count // (1 + is_strided), 3, 3))
            add_conv(f"{prefix}.conv2", (channel_count, channel_count, 3, 3))
            add_norm(f"{prefix}.bn1", channel_count)
            add_norm(f"{prefix}.bn2", channel_count)
            if is_strided:
                add_conv(f"{prefix}.downsample.0", (channel_count, channel_count // 2, 1, 1))
                add_norm(f"{prefix}.downsample.1", channel_count)
    for branch, output_count in (("cmap", keypoint_count), ("paf", 2 * limb_count)):
        for index in (0, 3, 6):
            add_conv(f"1.{branch}_up.{index}", (width if index else 512, width, 4, 4), width)
            add_norm(f"1.{branch}_up.{index + 1}", width)
        add_conv(f"1.{branch}_att", (width, width, 3, 3), width)
        add_conv(f"1.{branch}_conv", (output_count, width, 1, 1), output_count)
    return state


def run_trt_pose_state(state, bgr_image):
    """Return the heatmaps and fields of the uint8 (H, W, 3) `bgr_image`."""

    def apply_conv(x, name, stride=1):
        weight = state[f"{name}.weight"]
        return functional.conv2d(x, weight, state.get(f"{name}.bias"), stride, weight.shape[-1] // 2)

    def apply_norm(x, name):
        fields = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(state[f"{name}.{field}"] for field in fields))

    x = torch.from_numpy(bgr_image).flip(2) / 255
    x = ((x - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(2, 0, 1)[None]
    x = functional.max_pool2d(apply_norm(apply_conv(x, "0.resnet.conv1", 2), "0.resnet.bn1").relu(), 3, 2, 1)
    for layer in (1, 2, 3, 4):
        for block in (0, 1):
            prefix = f"0.resnet.layer{layer}.{block}"
            stride = 2 if layer > 1 and block == 0 else 1
            residual = apply_norm(apply_conv(x, f"{prefix}.conv1", stride), f"{prefix}.bn1").relu()
            residual = apply_norm(apply_conv(residual, f"{prefix}.conv2"), f"{prefix}.bn2")
            if stride == 2:
                x = apply_norm(apply_conv(x, f"{prefix}.downsample.0", 2), f"{prefix}.downsample.1")
            x = (x + residual).relu()
    outputs = []
    for branch, gate in (("cmap", torch.sigmoid), ("paf", torch.tanh)):
        features = x
        for index in (0, 3, 6):
            name = f"1.{branch}_up.{index}"
            features = functional.conv_transpose2d(features, state[f"{name}.weight"], state[f"{name}.bias"], 2, 1)
            features = apply_norm(features, f"1.{branch}_up.{index + 1}").relu()
        outputs.append(apply_conv(features * gate(apply_conv(features, f"1.{branch}_att")), f"1.{branch}_conv").numpy())
    return outputs
