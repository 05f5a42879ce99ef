"""An end-to-end file, whose outputs are final poses in frame pixels. Unused rows have a score of 0."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from edgepose.core.arrays import Floats, Shape
from edgepose.core.letterbox import Letterbox
from edgepose.core.poses import Poses
from edgepose.decoders.base import Family


class EndToEnd(Family):
    def fits(self, shapes: Sequence[Shape]) -> bool:
        rows = (1, self.spec.max_detections)
        class_shapes = [rows] if len(self.spec.classes) > 1 else []
        return list(shapes) == [(*rows, self.joints, 2), (*rows, self.joints), rows, (*rows, 4), *class_shapes]

    def decode(self, outputs: Sequence[Floats], placement: Letterbox, threshold: float) -> Poses:
        all_scores = outputs[2][0]
        is_kept = (all_scores > 0) & (all_scores >= threshold)
        keypoints, keypoint_scores, scores, boxes, *class_outputs = (output[0, is_kept] for output in outputs)
        classes = class_outputs[0].round().astype(np.int64) if class_outputs else None
        return Poses(keypoints, keypoint_scores, scores, boxes, None, self.spec.skeleton, classes)
