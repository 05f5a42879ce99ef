"""The interface that the single-network and the top-down pipelines share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Sequence

from edgepose.core.networks import Networks
from edgepose.core.poses import Poses
from edgepose.core.spec import ModelSpec

if TYPE_CHECKING:
    from edgepose.pipeline.single_network import Pipeline


class PosePipeline(ABC):
    """Convert frames to poses with one model, whose networks are already loaded.

    Attributes:
        spec: The spec of the first network.
        threshold: The model's default person score threshold.
    """

    spec: ModelSpec
    threshold: float

    @property
    @abstractmethod
    def stages(self) -> Networks[Pipeline]:
        """The pipeline of each network."""

    @property
    def all_stages(self) -> Sequence[Pipeline]:
        """`stages`, followed by the hand network's pipeline if there is one."""
        return self.stages

    def __call__(self, frame: Any, boxes: Any = None, threshold: float = 0.0, color: str = "bgr") -> Poses:
        """Return the people in `frame` who reach `threshold`, or one pose per row of `boxes` (N, 4)."""
        return self.batch([frame], None if boxes is None else [boxes], threshold, color)[0]

    @abstractmethod
    def batch(
        self, frames: Sequence[Any], boxes: Sequence[Any] | None = None, threshold: float = 0.0, color: str = "bgr"
    ) -> list[Poses]:
        """Return the poses of each of `frames`. `boxes` has one array per frame."""

    @abstractmethod
    def copy(self, threads: int, many_shapes: bool) -> PosePipeline:
        """Return a pipeline that can run concurrently with this one. Every runner must have `has_copies`."""

    @abstractmethod
    def close(self) -> None:
        """Close the runner of each network."""
