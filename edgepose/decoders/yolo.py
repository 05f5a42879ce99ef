"""Ultralytics' pose models and detectors: YOLOv8, YOLO11 and YOLO26."""

from __future__ import annotations

import ast
from typing import Any, ClassVar, Mapping, Sequence

import numpy as np

from edgepose.core.arrays import Array, Floats
from edgepose.core.skeletons import (
    BOX_CORNERS,
    BUILT_IN_SKELETONS,
    COCO17,
    Skeleton,
    create_numbered_skeleton,
    get_default_skeleton,
)
from edgepose.decoders.anchors import DETECTOR_DEFAULTS
from edgepose.decoders.base import Signature
from edgepose.decoders.rows import AnchorRows
from edgepose.errors import ModelError

_HUMAN_CLASSES = {"person", "people", "human", "hand"}


class YoloPose(AnchorRows):
    # It is trained on padded squares, and loses accuracy with no padding at all.
    defaults: ClassVar = {
        **DETECTOR_DEFAULTS, "std": (1.0,) * 3, "threshold": 0.25, "letterbox_align": "centre", "letterbox_margin": 24,
    }  # fmt: skip
    has_sparse_head = True
    import_rewrites = ("yolo_without_selection",)
    layout_rewrite = "yolo_rows"

    @classmethod
    def recognise(cls, file: Signature) -> Mapping[str, Any] | None:
        metadata = file.metadata
        source = file.source
        if "task" not in metadata or "imgsz" not in metadata:
            return None
        if metadata["task"] not in ("pose", "detect"):
            raise ModelError(f"{source} is an Ultralytics {metadata['task']} model; use a -pose one, or a detector")
        if metadata.get("head") == "RTDETRDecoder" or "GridSample" in file.operators:
            raise ModelError(f"{source} is an RT-DETR model, which edgepose cannot decode; use a YOLO one")
        try:
            names, keypoint_names = (ast.literal_eval(metadata.get(key, "{}")) or {} for key in ("names", "kpt_names"))
            classes = tuple(str(name) for name in names.values())
            keypoint_count = ast.literal_eval(metadata["kpt_shape"])[0] if metadata["task"] == "pose" else None
            return {
                "size": file.input_size or max(ast.literal_eval(metadata["imgsz"])),
                "size_multiple": int(metadata["stride"]),
                "classes": classes,
                "max_detections": file.output_shapes[0][1] if {"NonMaxSuppression", "TopK"} & file.operators else 0,
                "skeleton": BOX_CORNERS
                if keypoint_count is None
                else _infer_skeleton(keypoint_count, classes, [*keypoint_names.values()]),
            }
        except (LookupError, ValueError, SyntaxError, TypeError, AttributeError) as error:
            raise ModelError(f"{source} has corrupt Ultralytics metadata ({error}); export it again") from error


def _infer_skeleton(keypoint_count: int, classes: Sequence[str], names_by_class: Sequence[Sequence[str]]) -> Skeleton:
    is_human = keypoint_count == len(COCO17) or _HUMAN_CLASSES.intersection(name.lower() for name in classes)
    default = get_default_skeleton(keypoint_count) if is_human else create_numbered_skeleton(keypoint_count)
    names, *other_names = [tuple(map(str, class_keypoint_names)) for class_keypoint_names in names_by_class] or [()]
    if (
        len(set(names)) != keypoint_count
        or any(class_keypoint_names != names for class_keypoint_names in other_names)
        or all(map(str.isdigit, names))
    ):
        return default
    # The same keypoints, perhaps spelt differently.
    if default.name in BUILT_IN_SKELETONS and names[0] == default.joints[0]:
        return default
    return Skeleton.from_dict({"joints": names})


def decode_anchor_rows(boxes: Floats, keypoints: Floats, scores: Floats, cells: Array, strides: Array) -> Floats:
    """Return YOLO-pose's (N, 5 + 3K) output rows from the branch outputs at the anchors in `cells` (x, y)."""
    # Each edge distance is the expectation of a softmax over integer distances in cells.
    logits = boxes.reshape(len(boxes), 2, 2, boxes.shape[1] // 4)
    weights = np.exp(logits - logits.max(3, keepdims=True))
    left_top, right_bottom = ((weights * np.arange(logits.shape[3])).sum(3) / weights.sum(3)).transpose(1, 0, 2)
    rows = np.empty((len(boxes), 5 + keypoints.shape[1]), np.float32)
    rows[:, :2] = (cells + 0.5 + (right_bottom - left_top) / 2) * strides
    rows[:, 2:4] = (left_top + right_bottom) * strides
    for axis in (0, 1):
        rows[:, 5 + axis :: 3] = (2 * keypoints[:, axis::3] + cells[:, axis, None]) * strides
    rows[:, 4] = scores
    rows[:, 7::3] = 0.5 + 0.5 * np.tanh(keypoints[:, 2::3] / 2)
    return rows
