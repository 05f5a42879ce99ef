"""YOLOX: (1, anchors, 5 + classes), with its grid undecoded. Person is class 0."""

from __future__ import annotations

from typing import Any, ClassVar, Mapping, Sequence

import numpy as np

from edgepose.core.arrays import Floats, Shape
from edgepose.core.letterbox import Letterbox
from edgepose.core.poses import Poses
from edgepose.core.skeletons import BOX_CORNERS
from edgepose.decoders.anchors import DETECTOR_DEFAULTS, LABEL_ORIGIN, compute_box_corners, get_anchor_grid
from edgepose.decoders.base import Family, Signature
from edgepose.decoders.nms import apply_box_nms
from edgepose.errors import ModelError

MAX_LOG_SIZE = 8.0
_COCO_ROW_LENGTH = 85


class Yolox(Family):
    defaults: ClassVar = {
        **DETECTOR_DEFAULTS, "std": (1 / 255,) * 3, "color": "bgr", "threshold": 0.3, "skeleton": BOX_CORNERS,
        "letterbox_margin": 48, "nms_iou": 0.45,
    }  # fmt: skip
    resizing_rewrite = "yolox_any_size"
    import_rewrites = ("yolox_people_only", "yolox_focus")

    @classmethod
    def recognise(cls, file: Signature) -> Mapping[str, Any] | None:
        if file.input_size is None or "Exp" in file.operators:
            return None
        return {} if file.output_shapes[0] == (1, len(get_anchor_grid(file.input_size)), _COCO_ROW_LENGTH) else None

    def fits(self, shapes: Sequence[Shape]) -> bool:
        return len(shapes[0]) == 3 and shapes[0][2] >= 6

    def decode(self, outputs: Sequence[Floats], placement: Letterbox, threshold: float) -> Poses:
        rows = outputs[0][0]
        grid = get_anchor_grid(placement.input_size)
        if len(rows) != len(grid):
            raise ModelError(f"the model gave {len(rows)} anchors, not YOLOX's {len(grid)}; check the recipe's decoder")
        scores = rows[:, 4] * rows[:, 5]
        anchors = np.flatnonzero(scores >= max(threshold, self.spec.candidate_threshold))
        cells = grid[anchors, :2]
        strides = grid[anchors, 2:]
        corners = compute_box_corners(
            (rows[anchors, :2] + cells) * strides, np.exp(rows[anchors, 2:4].clip(max=MAX_LOG_SIZE)) * strides
        )
        kept_indices = apply_box_nms(corners, scores[anchors], self.spec.nms_iou)
        corners = placement.to_frame(corners[kept_indices], LABEL_ORIGIN)
        scores = scores[anchors[kept_indices]]
        return Poses(
            corners, np.repeat(scores[:, None], 2, 1), scores, corners.reshape(-1, 4), None, self.spec.skeleton
        )
