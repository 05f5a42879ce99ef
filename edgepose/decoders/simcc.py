"""SimCC, as in RTMPose: (people, K, bins) scores along x, and then along y."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from edgepose.core.arrays import Floats, Shape
from edgepose.core.crops import Crops
from edgepose.core.poses import Poses
from edgepose.decoders.base import TOP_DOWN_DEFAULTS, Family


class SimCC(Family):
    defaults = TOP_DOWN_DEFAULTS

    @classmethod
    def joints_in(cls, shapes: Sequence[Shape]) -> int | None:
        return shapes[0][1] if [*map(len, shapes)] == [3, 3] else None

    def fits(self, shapes: Sequence[Shape]) -> bool:
        return [shape[1:-1] for shape in shapes] == [(self.joints,)] * 2

    def order_axes(self, outputs: Sequence[Floats]) -> Sequence[Floats]:
        """Return `outputs` with x first. Both axes have equal bins per pixel, which identifies a y-first network."""
        height, width = self.spec.input_size
        first_bin_count, second_bin_count = (output.shape[2] for output in outputs)
        return outputs[::-1] if height != width and first_bin_count * width == second_bin_count * height else outputs

    def decode(self, outputs: Sequence[Floats], placement: Crops, threshold: float) -> Poses:
        outputs = self.order_axes(outputs)
        points = [bins.argmax(2) * length / bins.shape[2] for bins, length in zip(outputs, self.spec.input_size[::-1])]
        return placement.poses(np.stack(points, 2), np.minimum(outputs[0].max(2), outputs[1].max(2)))

    def unflip(self, outputs: Sequence[Floats]) -> Sequence[Floats]:
        flip_indices = list(self.spec.skeleton.mirrored())
        outputs = self.order_axes(outputs)
        return outputs[0][:, flip_indices, ::-1], outputs[1][:, flip_indices]
