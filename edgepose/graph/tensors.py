"""Describe a graph's inputs and outputs with ONNX Runtime's shape inference, which needs no onnx package."""

from __future__ import annotations

from typing import Any

import onnxruntime

from edgepose.core.arrays import Shape
from edgepose.core.shape_profile import compute_shape_profile
from edgepose.core.spec import ModelSpec
from edgepose.decoders import FAMILIES
from edgepose.errors import ModelError, get_first_line
from edgepose.model_files.tensors import DYNAMIC, NetworkTensors, TensorInfo

_INPUT_DIMENSION_NAMES = ("batch", "height", "width")  # as `editing.set_spec` declares them
_LOG_SEVERITY_FATAL = 4
_NUMPY_TYPE_NAMES = {"float": "float32", "double": "float64"}
_END_TO_END_LAYOUTS = {
    "keypoints": "batch,person,keypoint,xy",
    "keypoint_scores": "batch,person,keypoint",
    "scores": "batch,person",
    "boxes": "batch,person,xyxy",
    "classes": "batch,person",
}


def describe_tensors(graph: bytes, spec: ModelSpec, source: object = "the model") -> NetworkTensors:
    """Describe the tensors of the serialised `graph`, whose spec is `spec`. `source` names it in errors."""
    input_shapes = [shapes[0] for shapes in compute_shape_profile(spec)]
    arguments = {shape: _infer_arguments(graph, shape, source) for shape in set(input_shapes)}
    inputs, outputs = zip(*(arguments[shape] for shape in input_shapes))
    input_layout = "NCHW" if spec.float_input else "NHWC"
    return NetworkTensors(
        [_create_tensor_info(variants, input_layout) for variants in zip(*inputs)],
        [_create_tensor_info(variants, _get_output_layout(variants[0], spec)) for variants in zip(*outputs)],
    )


def _infer_arguments(graph: bytes, input_shape: Shape, source: object) -> tuple[list[Any], list[Any]]:
    """Return the inputs and the outputs of `graph`, as `NodeArg`, with its first input fixed to `input_shape`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_FATAL
    options.intra_op_num_threads = 1
    # This level folds constants, which resolves shapes that the graph computes.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    for name, length in zip(_INPUT_DIMENSION_NAMES, input_shape):
        options.add_free_dimension_override_by_name(name, length)
    try:
        session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its exceptions share no narrower base
        raise ModelError(f"{source} is not valid for input shape {input_shape} ({get_first_line(error)})") from error
    return session.get_inputs(), session.get_outputs()


def _create_tensor_info(variants: tuple[Any, ...], layout: str) -> TensorInfo:
    """Combine `variants`, one tensor's `NodeArg` at the minimum, optimum and maximum input shapes."""
    type_name = variants[0].type[len("tensor(") : -1]
    shapes = (tuple(length if isinstance(length, int) else DYNAMIC for length in item.shape) for item in variants)
    return TensorInfo(variants[0].name, _NUMPY_TYPE_NAMES.get(type_name, type_name), layout, *shapes)


def _get_output_layout(output: Any, spec: ModelSpec) -> str:
    if spec.is_end_to_end:
        return _END_TO_END_LAYOUTS.get(output.name, "row-major")
    has_maps = spec.decoder in FAMILIES and FAMILIES[spec.decoder].has_map_outputs
    return "NCHW" if has_maps and len(output.shape) == 4 else "row-major"
