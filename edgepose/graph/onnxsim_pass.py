"""Run the optional onnxsim package on a graph that `simplify_graph` could not reduce fully."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util

import numpy as np
from onnx import ModelProto, NodeProto, helper

from edgepose.errors import ModelError, get_first_line
from edgepose.graph import editing
from edgepose.graph.decompose import decompose_operators
from edgepose.graph.session import open_session
from edgepose.graph.simplify import simplify_graph

# Older releases run pip when they are imported, and the names of the optimizers change between releases.
_SUPPORTED_VERSION_PREFIX = "0.9."
INSTALL_HINT = "run `pip install 'onnxsim==0.9.*'` on a workstation with Python 3.11 or later, and convert it there"

# The operators of opset 17 that the parser of TensorRT 8.5 lacks, and that `decompose_operators` does not replace.
_UNSUPPORTED_OPERATORS = frozenset({
    "Bernoulli", "BitShift", "BlackmanWindow", "CastLike", "Compress", "ConcatFromSequence", "ConvInteger", "DFT",
    "Det", "DynamicQuantizeLinear", "HammingWindow", "HannWindow", "Hardmax", "IsInf", "MatMulInteger", "MaxRoiPool",
    "MaxUnpool", "MelWeightMatrix", "Multinomial", "NegativeLogLikelihoodLoss", "Optional", "OptionalGetElement",
    "OptionalHasElement", "QLinearConv", "QLinearMatMul", "STFT", "SequenceAt", "SequenceConstruct", "SequenceEmpty",
    "SequenceErase", "SequenceInsert", "SequenceLength", "SequenceMap", "SoftmaxCrossEntropyLoss", "SplitToSequence",
    "StringNormalizer", "TfIdfVectorizer", "Unique",
})  # fmt: skip
# Fusions would replace the layers that scale tables name, and TensorRT does its own.
_SKIPPED_OPTIMIZERS = [
    "eliminate_duplicate_initializer", "fuse_attention", "fuse_consecutive_mul", "fuse_mul_into_conv",
    "fuse_matmul_add_bias_into_gemm_batched", "fuse_preceding_mul_into_conv", "fuse_rms_norm", "rewrite_where",
]  # fmt: skip
_MAX_GROWTH_FRACTION = 0.1
_MAX_GROWTH_BYTES = 1 << 20  # for a small model, whose position codes can exceed that fraction
_RELATIVE_TOLERANCE = 1e-4


def is_onnxsim_available() -> bool:
    """Return whether a supported onnxsim is installed, without importing it."""
    if importlib.util.find_spec("onnxsim") is None:
        return False
    releases = importlib.metadata.distributions(name="onnxsim")
    return next((release.version for release in releases), "").startswith(_SUPPORTED_VERSION_PREFIX)


def find_unsupported_operators(model: ModelProto) -> list[str]:
    """Return the type of each node of `model` that TensorRT 8.5 cannot parse."""
    constant_names = {tensor.name for tensor in model.graph.initializer}
    return [
        node.op_type
        for node in model.graph.node
        if node.op_type in _UNSUPPORTED_OPERATORS
        or (node.op_type == "TopK" and node.input[1] not in constant_names)
        # The branches must have compatible shapes, and those that torch writes for `squeeze` differ in rank.
        or (node.op_type == "If" and _has_squeeze_branch(node))
    ]


def _has_squeeze_branch(node: NodeProto) -> bool:
    branches = [
        [inner.op_type for inner in attribute.g.node if inner.op_type != "Constant"] for attribute in node.attribute
    ]
    return sorted(branches) == [["Identity"], ["Squeeze"]]


def count_foldable_nodes(model: ModelProto) -> int:
    """Count the nodes of `model` that branch on a constant, or read a shape that its input size should determine."""
    constant_names = {tensor.name for tensor in model.graph.initializer}
    branch_count = sum(node.op_type == "If" and node.input[0] in constant_names for node in model.graph.node)
    input_shape = editing.get_declared_shape(model.graph.input[0])
    shape_nodes = [node for node in model.graph.node if node.op_type in ("Shape", "Size")]
    if not shape_nodes or not all(input_shape[1:]):
        return branch_count
    if input_shape[0]:
        return branch_count + len(shape_nodes)
    # A dynamic batch accounts for one unknown dimension of a tensor.
    shapes = editing.infer_tensor_shapes(model)
    return branch_count + sum(node.input[0] not in shapes or shapes[node.input[0]].count(0) > 1 for node in shape_nodes)


def run_onnxsim(source: ModelProto) -> ModelProto:
    """Return a copy of `source` after onnxsim's folding and elimination passes, or raise `ModelError`."""
    try:
        onnxsim = importlib.import_module("onnxsim")
        optimizers = onnxsim.onnxsim_cpp2py_export._list_optimizers()
        model, _ = onnxsim.simplify(
            editing.copy_model(source),
            skipped_optimizers=[*_SKIPPED_OPTIMIZERS, *(name for name in optimizers if name.startswith("fuse"))],
            attention_fusion_backend="none",
            tensor_size_threshold=f"{_get_max_growth_bytes(source) // 1024}KB",
            certify=False,
        )
    except Exception as error:  # its exceptions share no narrower base
        raise ModelError(f"it failed with {type(error).__name__}: {get_first_line(error)}") from error
    helper.set_model_props(model, editing.get_metadata(source))
    return simplify_graph(editing.convert_constants_to_initializers(model))


def verify_simplified_graph(source: ModelProto, model: ModelProto) -> None:
    """Raise `ModelError` unless `model` computes the outputs of `source`, and is no larger or harder to parse."""
    if model.graph.input != source.graph.input:
        raise ModelError("it changed the input shape")
    new_operators = _list_operators(model) - _list_operators(source)
    if new_operators or model.opset_import != source.opset_import:
        raise ModelError(f"it added {', '.join(sorted(new_operators)) or 'an opset'}")
    growth_bytes = model.ByteSize() - source.ByteSize()
    if growth_bytes > _get_max_growth_bytes(source):
        raise ModelError(f"it added {growth_bytes} bytes")
    _compare_outputs(source, decompose_operators(model))


def _get_max_growth_bytes(model: ModelProto) -> int:
    return max(_MAX_GROWTH_BYTES, int(_MAX_GROWTH_FRACTION * model.ByteSize()))


def _list_operators(model: ModelProto) -> set[str]:
    """Return the operator types of `model` and of its subgraphs, which onnxsim may inline."""
    nodes = list(model.graph.node)
    for node in nodes:
        nodes.extend(inner for attribute in node.attribute for inner in attribute.g.node)
    return {node.op_type for node in nodes} - {"Identity"}


def _compare_outputs(source: ModelProto, model: ModelProto) -> None:
    """Compare the graphs on random frames, at two values of each dynamic input dimension."""
    spec = editing.read_spec(source)
    batch, height, width, channels = editing.get_declared_shape(source.graph.input[0])
    shapes = {
        (batch or 1, *spec.input_size, channels),
        (batch or 2, height or 4 * spec.size_multiple, width or 6 * spec.size_multiple, channels),
    }
    sessions = [open_session(graph.SerializeToString(), "its result") for graph in (source, model)]
    for shape in sorted(shapes):
        inputs = {source.graph.input[0].name: np.random.default_rng(0).integers(0, 256, shape, np.uint8)}
        try:
            expected_outputs, actual_outputs = (session.run(None, inputs) for session in sessions)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base
            raise ModelError(f"the check failed on input of shape {shape}: {get_first_line(error)}") from error
        for expected, actual in zip(expected_outputs, actual_outputs):
            if actual.shape != expected.shape or not np.allclose(
                actual, expected, _RELATIVE_TOLERANCE, _RELATIVE_TOLERANCE
            ):
                raise ModelError(f"it changed the outputs for input of shape {shape}")
