"""Widening a trained network without changing its function (Net2WiderNet, Chen et al., 2016)."""

from __future__ import annotations

import torch
from torch import Tensor

from edgepose.core.spec import ModelSpec
from edgepose.networks.checkpoint import Checkpoint
from edgepose.networks.registry import build_network

_NOISE_SCALE = 0.4  # relative to the standard deviation of each filter's weights


def widen_network(source: Checkpoint, spec: ModelSpec) -> Checkpoint:
    """Return a network for `spec` that computes what `source` does. No layer of it may be narrower than `source`'s.

    Channel i of a layer is a copy of the source's channel i modulo its channel count, so residual sums stay aligned.
    """
    network = build_network(spec)
    source_state = source.network.state_dict()
    for name, target in network.state_dict().items():
        tensor = source_state[name]
        if tensor.ndim:
            tensor = tensor[torch.arange(len(target)) % len(tensor)]
        if tensor.shape != target.shape:
            tensor = _split_input_channels(tensor, target.shape[1])
        target.copy_(tensor)
    return Checkpoint(network.eval(), spec)


def _split_input_channels(weights: Tensor, channel_count: int) -> Tensor:
    """Return the OIHW `weights` for `channel_count` inputs, with each weight divided among its input's copies.

    Noise that sums to zero over the copies gives them different gradients. Without it, they would stay identical.
    """
    source_indices = torch.arange(channel_count) % weights.shape[1]
    copy_counts = source_indices.bincount().view(-1, 1, 1)
    noise = _NOISE_SCALE * weights.std((1, 2, 3), keepdim=True) * torch.randn_like(weights[:, source_indices])
    noise_sums = torch.zeros_like(weights).index_add_(1, source_indices, noise)
    return (weights / copy_counts)[:, source_indices] + (noise - (noise_sums / copy_counts)[:, source_indices])
