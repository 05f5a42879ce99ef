"""Random numbers generated before a step, so that the step is a pure function that a CUDA graph can capture."""

from __future__ import annotations

import math

import torch
from torch import Tensor

RANDOM_VALUES_PER_ROW = 72


class RandomSampler:
    """Consumes the columns of a table of uniform values. Each method samples its distribution once per row."""

    def __init__(self, random_values: Tensor) -> None:
        self._random_values = random_values
        self._used_column_count = 0

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        self._used_column_count += 1
        return low + (high - low) * self._random_values[:, self._used_column_count - 1]

    def uniform_pair(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.stack([self.uniform(low, high), self.uniform(low, high)], 1)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def normal(self) -> Tensor:
        return math.sqrt(2) * torch.erfinv(self.uniform(-0.998, 0.998))

    def bernoulli(self, probability: float | Tensor) -> Tensor:
        return self.uniform() < probability
