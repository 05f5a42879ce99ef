"""The state that a training step updates: a network, its optimizers and its EMA weights."""

from __future__ import annotations

import copy
from typing import Any, Mapping, cast

import torch
from torch import Tensor, distributed, nn

from edgepose.errors import TrainingError
from edgepose.networks.checkpoint import Checkpoint
from edgepose.training.distributed import DistributedContext
from edgepose.training.optimizers import create_optimizers
from edgepose.training.presets import Preset, get_lr_multiplier

_EMA_WINDOW_FRACTION = 0.02  # the EMA window, as a fraction of the steps so far
_MAX_GRADIENT_NORM = 5.0


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


class TrainingState:
    """A step calls `set_learning_rate`, a forward pass under `autocast`, `step_optimizers` and `update_ema`.

    A CUDA graph can capture the forward pass and `step_optimizers`.
    """

    def __init__(self, start: Checkpoint, preset: Preset, context: DistributedContext) -> None:
        self.spec = start.spec
        self._preset = preset
        self._context = context
        self.network = cast(Any, start.network).to(context.device, memory_format=torch.channels_last).train()
        if preset.freeze_stem:
            self.network.freeze_stem()
        if preset.freeze_batch_norm:
            self._set_eval_mode(nn.BatchNorm2d)
        self.ema_network = copy.deepcopy(self.network).eval()
        self._uses_bfloat16 = _has_fast_bfloat16(context.device)
        self._learning_rate = torch.zeros((), device=context.device)
        self._gradient_norm = torch.zeros((), device=context.device)
        dtype = torch.bfloat16 if self._uses_bfloat16 else torch.float32
        self._optimizers = create_optimizers(self.network, preset, self._learning_rate, dtype)
        self._current_tensors, self._ema_tensors = (
            [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
            for network in (self.network, self.ema_network)
        )

    def _set_eval_mode(self, layer_type: type[nn.Module]) -> None:
        for layer in self.network.modules():
            if isinstance(layer, layer_type):
                layer.eval()

    def set_learning_rate(self, step: int, progress: float) -> float:
        learning_rate = self._preset.learning_rate * get_lr_multiplier(self._preset, step, progress)
        self._learning_rate.fill_(learning_rate)
        return learning_rate

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._context.device.type, torch.bfloat16, self._uses_bfloat16, cache_enabled=False)

    def step_optimizers(self, losses: Tensor) -> None:
        torch.autograd.backward(losses.sum())
        if self._context.size > 1:
            self._all_reduce_gradients()
        self._gradient_norm.copy_(nn.utils.clip_grad_norm_(self.network.parameters(), _MAX_GRADIENT_NORM, foreach=True))
        for optimizer in self._optimizers:
            optimizer.step()
        self.network.zero_grad()

    def _all_reduce_gradients(self) -> None:
        gradients = [weight.grad for weight in self.network.parameters() if weight.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / self._context.size
        distributed.all_reduce(flat)
        for gradient, mean in zip(gradients, flat.split([gradient.numel() for gradient in gradients])):
            gradient.copy_(mean.view(gradient.shape))

    def update_ema(self, step: int) -> None:
        if not torch.isfinite(self._gradient_norm):  # the norm is identical in all processes, so they all raise
            raise TrainingError(f"the loss became NaN or infinite at step {step + 1}")
        torch._foreach_lerp_(self._ema_tensors, self._current_tensors, 1 / (1 + _EMA_WINDOW_FRACTION * step))

    def get_checkpoint(self) -> Checkpoint:
        if not all(bool(tensor.isfinite().all()) for tensor in self._current_tensors):
            raise TrainingError("the weights became NaN or infinite")
        return Checkpoint(self.ema_network, self.spec)

    def get_state(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Restore the network and the optimizers from `state`. The EMA weights come from the `start` checkpoint."""
        self.network.load_state_dict(state["network"])
        for optimizer, stored in zip(self._optimizers, state["optimizers"]):
            settings = dict(optimizer.param_groups[0])  # keep this run's learning rate and device options
            optimizer.load_state_dict({**stored, "param_groups": optimizer.state_dict()["param_groups"]})
            optimizer.param_groups[0].update(settings)
