"""Top-down heatmaps, as in HRNet, ViTPose and TinyPose: (people, K, H, W)."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from edgepose.core.arrays import Floats, Shape
from edgepose.core.crops import Crops
from edgepose.core.poses import Poses
from edgepose.core.spec import REFINEMENTS
from edgepose.decoders.base import TOP_DOWN_DEFAULTS, Family
from edgepose.decoders.extracts import PeakWindows

_MAX_CELL_ASPECT = 2.0
_NEAR_ZERO = 0.05
_BACKGROUND_LEVEL = 0.8
_VECTOR_LEVEL = 0.5  # a unit vector's component reaches this, but a heatmap's undershoot does not
_PAF_HINT = "use the recipe tf-pose, openpose or trt-pose"


class Heatmap(Family):
    defaults = TOP_DOWN_DEFAULTS
    extraction = "windows"
    checks_values = True

    @classmethod
    def joints_in(cls, shapes: Sequence[Shape]) -> int | None:
        return shapes[0][1] if [*map(len, shapes)] == [4] else None

    def fits(self, shapes: Sequence[Shape]) -> bool:
        return [shape[1:-2] for shape in shapes] == [(self.joints,)]

    def describe_misfit(self, outputs: Sequence[Floats]) -> str | None:
        maps = outputs[0][0]
        cell_sizes = np.divide(self.spec.input_size, maps.shape[1:])
        if min(maps.shape[1:]) < 2 or cell_sizes.max() > _MAX_CELL_ASPECT * cell_sizes.min():
            return (
                f"its {maps.shape[1]}x{maps.shape[2]} values are no map of the input, and may be coordinates "
                "(for MoveNet, use the recipe movenet)"
            )
        if np.median(np.abs(maps)) > _NEAR_ZERO * max(min(np.abs(maps).max(), 1), 1e-9):
            return None  # logits or an untrained network, so the checks below do not apply
        values = maps.reshape(len(maps), -1)
        medians = np.median(values, axis=1)
        if np.count_nonzero((np.abs(medians) < _NEAR_ZERO) & (values.min(1) < -_VECTOR_LEVEL)) > 1:
            return f"some of its maps are signed, as part affinity fields are ({_PAF_HINT})"
        if np.count_nonzero(medians > _BACKGROUND_LEVEL) == 1:
            return f"map {medians.argmax()} is a background map, as a part affinity network has ({_PAF_HINT})"
        return None

    def decode(self, outputs: Sequence[Floats] | PeakWindows, placement: Crops, threshold: float) -> Poses:
        from edgepose.decoders.subpixel import locate_keypoints

        spec = self.spec
        keypoints = np.empty((len(placement), self.joints, 3), np.float32)
        if not isinstance(outputs, PeakWindows):
            outputs = PeakWindows(outputs[0], np.zeros(keypoints[..., :2].shape, np.int32), outputs[0].shape[2:])
        windows = outputs.windows.reshape(-1, *outputs.windows.shape[2:])
        refinement = REFINEMENTS.index(spec.refinement)
        locate_keypoints(
            windows, outputs.corners.reshape(-1, 2), outputs.map_size, refinement, keypoints.reshape(-1, 3)
        )
        input_size, map_size = np.array([spec.input_size[::-1], outputs.map_size[::-1]], np.float32)
        if spec.refinement == "udp":
            return placement.poses(keypoints[..., :2] * ((input_size - 1) / (map_size - 1)), keypoints[..., 2])
        return placement.poses(keypoints[..., :2] * (input_size / map_size) + spec.cell_origin, keypoints[..., 2])

    def unflip(self, outputs: Sequence[Floats]) -> Sequence[Floats]:
        heatmaps = outputs[0][:, list(self.spec.skeleton.mirrored()), :, ::-1]
        if self.spec.cell_origin == 0 and self.spec.refinement != "udp":  # that grid is not symmetric
            heatmaps[..., 1:] = heatmaps[..., :-1].copy()
        return (heatmaps,)
