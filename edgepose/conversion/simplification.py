"""Apply onnxsim to an imported graph where it helps, and keep the graph's scale tables valid."""

from __future__ import annotations

import logging

from onnx import ModelProto

from edgepose.calibration.equalisation import find_equalisation_groups
from edgepose.calibration.qdq import find_quantisable_layers
from edgepose.calibration.qdq_outputs import find_outputs_to_quantise
from edgepose.calibration.table import inherit_weights_keys
from edgepose.errors import ModelError
from edgepose.graph import editing, onnxsim_pass
from edgepose.graph.decompose import decompose_operators

log = logging.getLogger(__name__)


def simplify_imported_graph(graph: ModelProto) -> ModelProto:
    """Return the FP32 `graph` after onnxsim, or `graph` itself if onnxsim is absent, not needed or of no benefit."""
    is_available = onnxsim_pass.is_onnxsim_available()
    if is_available and any(_count_defects(graph)):
        try:
            graph = _apply_onnxsim(graph)
        except ModelError as error:
            log.warning("the result of onnxsim is not used, because %s", error)
    operators = sorted(set(onnxsim_pass.find_unsupported_operators(graph)))
    if operators:
        log.warning(
            "TensorRT 8.5 (JetPack 5) cannot parse this model's %s nodes; %s",
            ", ".join(operators),
            "export it without them" if is_available else f"onnxsim may remove them: {onnxsim_pass.INSTALL_HINT}",
        )
    return graph


def _count_defects(graph: ModelProto) -> tuple[int, int]:
    """Return the numbers of unsupported and of foldable nodes, in order of importance."""
    return len(onnxsim_pass.find_unsupported_operators(graph)), onnxsim_pass.count_foldable_nodes(graph)


def _apply_onnxsim(source: ModelProto) -> ModelProto:
    model = onnxsim_pass.run_onnxsim(source)
    if _count_defects(model) >= _count_defects(source):
        return source
    _restore_layer_input_names(source, model)
    onnxsim_pass.verify_simplified_graph(source, model)
    if _describe_quantisation(model) != _describe_quantisation(source):
        raise ModelError("it changed the layers that a scale table names")
    # Tables are keyed by the decomposed graph, and those of version 0.1.0 by the graph before decomposition.
    inherit_weights_keys(model, [(source, model), (decompose_operators(source), decompose_operators(model))])
    log.info("onnxsim reduced the graph from %d to %d nodes", len(source.graph.node), len(model.graph.node))
    return model


def _restore_layer_input_names(source: ModelProto, model: ModelProto) -> None:
    """Give the inputs of the quantisable layers of `model` their names in `source`, since scales are keyed by name."""
    layers = find_quantisable_layers(source)
    source_nodes = {node.name: node for node in source.graph.node}
    tensor_names = set(editing.get_producers(model))
    nodes = []
    for node in model.graph.node:
        for index, name in enumerate(source_nodes[node.name].input if node.name in layers else ()):
            if name in layers[node.name]:
                if name not in tensor_names:
                    nodes.append(editing.make_node("Identity", [node.input[index]], name))
                    tensor_names.add(name)
                node.input[index] = name
        nodes.append(node)
    editing.set_nodes(model, nodes)
    editing.name_nodes(model)


def _describe_quantisation(graph: ModelProto) -> tuple[object, ...]:
    """Return the layers and tensors of `graph` for which a scale table holds values."""
    layers = find_quantisable_layers(graph)
    groups = {name: set(group.tensors) for name, group in find_equalisation_groups(graph).items()}
    return layers, set(find_outputs_to_quantise(graph, layers, layers, set())), groups
