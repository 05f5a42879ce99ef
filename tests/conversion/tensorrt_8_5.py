"""What the ONNX parser of TensorRT 8.5 supports, according to the 8.5-GA branch of onnx/onnx-tensorrt.

The operators are those of docs/operators.md that a pose network might use. The attributes are those that their
importers read: the parser silently ignores any other.
"""

from onnx import TensorProto, defs, helper

from edgepose.graph import editing

_WINDOW_ATTRIBUTES = "auto_pad dilations kernel_shape pads strides"
_ATTRIBUTES_BY_OPERATORS = {
    "Abs Add And Ceil Clip Cos Div Equal Erf Exp Expand Floor GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual "
    "HardSwish Identity Less LessOrEqual Log MatMul Max Min Mul Neg Not Or Pow PRelu Range Reciprocal Relu Round Shape "
    "Sigmoid Sign Sin Slice Softplus Sqrt Squeeze Sub Sum Tanh Tile Unsqueeze Where": "",
    "Concat DequantizeLinear Flatten Gather GatherElements QuantizeLinear Softmax Split": "axis",
    "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare": "axes keepdims",
    "ArgMax ArgMin": "axis keepdims select_last_index",
    "AveragePool MaxPool": f"{_WINDOW_ATTRIBUTES} ceil_mode count_include_pad",
    "BatchNormalization": "epsilon training_mode",
    "Cast": "to",
    "Constant ConstantOfShape": "value",
    "Conv": f"{_WINDOW_ATTRIBUTES} group",
    "ConvTranspose": f"{_WINDOW_ATTRIBUTES} group output_padding output_shape",
    "DepthToSpace": "blocksize mode",
    "Elu LeakyRelu": "alpha",
    "Gemm": "alpha beta transA transB",
    "GatherND": "batch_dims",
    "GridSample": "align_corners mode padding_mode",
    "HardSigmoid": "alpha beta",
    "InstanceNormalization": "epsilon",
    "Pad": "mode",
    "Reshape": "allowzero",
    "Resize": "coordinate_transformation_mode cubic_coeff_a exclude_outside mode nearest_mode",
    "SpaceToDepth": "blocksize",
    "TopK": "axis largest",
    "Transpose": "perm",
}
ATTRIBUTES = {
    operator: names.split() for operators, names in _ATTRIBUTES_BY_OPERATORS.items() for operator in operators.split()
}
_SUPPORTED_VALUES = {
    ("Resize", "mode"): [b"nearest", b"linear"],
    ("Resize", "coordinate_transformation_mode"): b"half_pixel pytorch_half_pixel asymmetric align_corners".split(),
    ("MaxPool", "dilations"): [[1, 1]],
}  # fmt: skip
_CONSTANT_INPUTS = {
    "DequantizeLinear": (1, 2), "QuantizeLinear": (1, 2), "InstanceNormalization": (1, 2),
    "Slice": (3,), "Squeeze": (1,), "TopK": (1,), "Unsqueeze": (1,),
}  # fmt: skip


def find_parser_errors(model):
    """List everything in `model` that the TensorRT 8.5 parser would reject or misinterpret."""
    errors = [f"opset {editing.get_opset(model)}"] * (editing.get_opset(model) > 17)
    values = editing.get_constants(model)
    types = editing.infer_tensor_types(model)
    for node in model.graph.node:
        if node.domain or node.op_type not in ATTRIBUTES:
            errors.append(node.op_type)
        else:
            errors += [f"{node.op_type}: {error}" for error in _find_node_errors(node, values, types)]
    return sorted(set(errors))


def _find_node_errors(node, values, types):
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        is_ignored = attribute.name not in ATTRIBUTES[node.op_type] and value != _get_attribute_default(
            node, attribute.name
        )
        if is_ignored or value not in _SUPPORTED_VALUES.get((node.op_type, attribute.name), [value]):
            yield attribute.name
    for index, name in enumerate(node.input):
        if name and index in _CONSTANT_INPUTS.get(node.op_type, ()) and name not in values:
            yield f"input {index} is not constant"
        # A uint8 input is supported only if it is cast to float.
        to_float = node.op_type == "Cast" and editing.get_attribute(node, "to") in (
            TensorProto.FLOAT,
            TensorProto.FLOAT16,
        )
        if types.get(name) == TensorProto.UINT8 and not to_float:
            yield "uint8"
    if node.op_type.endswith("Linear") and node.input[2] in values and values[node.input[2]].any():
        yield "zero point"
    if node.op_type == "MaxPool" and len(node.output) > 1:
        yield "indices"


def _get_attribute_default(node, name):
    """Return the opset 17 default of the attribute `name`. An ignored attribute is harmless at its default."""
    declared = defs.get_schema(node.op_type, 17).attributes.get(name)
    return helper.get_attribute_value(declared.default_value) if declared and declared.default_value.type else None
