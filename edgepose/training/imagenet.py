"""Reading timm's ImageNet weights into the cascade's encoders."""

from __future__ import annotations

import re
from pathlib import Path

from torch import nn

from edgepose._system.files import read_bytes
from edgepose.errors import ModelError, get_first_line
from edgepose.networks.checkpoint import read_checkpoint_file
from edgepose.networks.state_dicts import StateDict, extract_state, load_state_strictly

_ENCODER_PREFIXES = ("trunk.stem.", "trunk.blocks.")
# From timm's tensor names to ours. Its last stage and its head have no counterpart.
_RENAMING_RULES = (
    (r"^conv_stem\.", "trunk.stem.conv."),
    (r"^bn1\.", "trunk.stem.bn."),
    (r"^(blocks\.[01]\.\d+)\.bn1\.", r"\1.bn."),
    (r"^(blocks\.[0-3]\.)", r"trunk.\1"),
)


def read_state(path: Path) -> StateDict:
    """Return the tensors of the PyTorch checkpoint at `path`, or of a classifier's safetensors file."""
    if path.suffix.lower() != ".safetensors":
        return extract_state(read_checkpoint_file(path))
    import safetensors.torch

    try:
        state = safetensors.torch.load(read_bytes(path, ModelError))
    except safetensors.SafetensorError as error:
        raise ModelError(f"{path} is truncated or not a safetensors file ({get_first_line(error)})") from error
    if "classifier.weight" not in state:
        raise ModelError(f"{path} has no tensor 'classifier.weight'; expected timm's MobileNetV4-Conv-Small or HRNet")
    return state


def is_mobilenet(state: StateDict) -> bool:
    return "conv_stem.weight" in state


def load_mobilenet_encoder(network: nn.Module, state: StateDict, path: Path) -> None:
    """Load timm's MobileNetV4-Conv-Small `state`, read from `path`, into the encoder of a cascade's `network`."""
    merged = {name: tensor for name, tensor in network.state_dict().items() if not name.startswith(_ENCODER_PREFIXES)}
    for name, tensor in state.items():
        for pattern, replacement in _RENAMING_RULES:
            name = re.sub(pattern, replacement, name)
        if name.startswith(_ENCODER_PREFIXES):
            merged[name] = tensor
    load_state_strictly(network, merged, path, "timm's mobilenetv4_conv_small")
