"""Result-preserving graph rewrites. Decoders and backends select them by key, and each may modify its argument."""

from __future__ import annotations

from typing import Callable

from onnx import ModelProto

from edgepose.graph.rewrites.detrpose import remove_labels_output
from edgepose.graph.rewrites.openvino import make_activations_unsigned
from edgepose.graph.rewrites.rows import convert_mmdeploy_to_rows, convert_yolo_to_rows
from edgepose.graph.rewrites.selection import remove_mmdet_nms, remove_yolo_selection, replace_nms_with_fixed_size
from edgepose.graph.rewrites.shuffles import fuse_shuffles
from edgepose.graph.rewrites.yolox import fold_focus_layer, keep_person_class, make_input_size_dynamic

REWRITES: dict[str, Callable[[ModelProto], ModelProto]] = {
    "unsigned_activations": make_activations_unsigned,
    "no_shuffles": fuse_shuffles,
    "fixed_size_nms": replace_nms_with_fixed_size,
    "mmdet_without_nms": remove_mmdet_nms,
    "detrpose_without_labels": remove_labels_output,
    "mmdeploy_rows": convert_mmdeploy_to_rows,
    "yolo_without_selection": remove_yolo_selection,
    "yolo_rows": convert_yolo_to_rows,
    "yolox_any_size": make_input_size_dynamic,
    "yolox_people_only": keep_person_class,
    "yolox_focus": fold_focus_layer,
}
