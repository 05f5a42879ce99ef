"""Reduce DETRPose's export to one image input and float outputs."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, helper

from edgepose.graph import editing


def bind_target_sizes(model: ModelProto) -> None:
    """Replace the `orig_target_sizes` input of `model`, if any, with ones, so that its coordinates stay normalised."""
    for value_info in list(model.graph.input):
        if value_info.name == "orig_target_sizes":
            dtype = helper.tensor_dtype_to_np_dtype(value_info.type.tensor_type.elem_type)
            editing.add_constants(model, {value_info.name: np.ones((1, 2), dtype)})
            model.graph.input.remove(value_info)


def remove_labels_output(model: ModelProto) -> ModelProto:
    """Remove the integer `labels` from `scores`, `labels` and `keypoints`. Person is the only trained class."""
    if len(model.graph.output) == 3:
        del model.graph.output[1]
        editing.set_nodes(model, model.graph.node)
    return model
