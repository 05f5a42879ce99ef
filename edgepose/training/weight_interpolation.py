"""Averaging a cascade's initial and fine-tuned weights (WiSE-FT, Wortsman et al., 2022).

Fine-tuning on a few hundred people causes catastrophic forgetting. The average retains more accuracy on both domains.
"""

from __future__ import annotations

import copy

import torch

from edgepose.networks.checkpoint import Checkpoint

MAX_PERSON_COUNT = 2000  # on a larger dataset the gain is smaller, and a second validation pass is slow
_INTERPOLATED_PREFIXES = ("trunk.", "mix.")  # excludes the heads, whose initial weights are untrained for new keypoints


@torch.no_grad()
def interpolate_weights(start: Checkpoint, trained: Checkpoint) -> Checkpoint:
    interpolated = copy.deepcopy(trained)
    for initial_part, interpolated_part in zip(start.parts, interpolated.parts):
        initial_state = initial_part.network.state_dict()
        for name, tensor in interpolated_part.network.state_dict().items():
            if name.startswith(_INTERPOLATED_PREFIXES) and tensor.is_floating_point():
                tensor.lerp_(initial_state[name].to(tensor.device), 0.5)
    return interpolated
