"""onnxsim on imported graphs: when it runs, which results are rejected, and which scale tables fit."""

import sys

import pytest
from onnx import numpy_helper

from edgepose.calibration.calibrate import convert_to_int8
from edgepose.calibration.table import ScaleTable, compute_preprocessing_key, compute_weights_key
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.conversion.simplification import simplify_imported_graph
from edgepose.conversion.source import ShapeOptions, load_network_source, load_source
from edgepose.core.networks import Networks
from edgepose.graph import editing, onnxsim_pass
from edgepose.graph.decompose import decompose_operators
from edgepose.graph.models import serialise_graphs
from edgepose.graph.probes import list_float_tensors
from tests.conversion import tensorrt_8_5

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not onnxsim_pass.is_onnxsim_available(), reason="needs onnxsim"),
]

from edgepose.conversion.modules import load_module
from tests.support.detr import TinyDetr


def import_module_graph(module, **options):
    options = ShapeOptions(description={"decoder": "heatmap", "size": "64x48"}, **options)
    return load_network_source(load_module(module), options).graphs.first


@pytest.fixture(scope="module", params=[1, 4])
def graphs(request):
    """The graph without and with onnxsim, for a static and a dynamic batch."""
    torch.manual_seed(0)
    module = TinyDetr()
    return [import_module_graph(module, batch=request.param, use_onnxsim=enabled) for enabled in (False, True)]


def test_onnxsim_removes_the_branch_that_our_pass_leaves(graphs, real_builder, monkeypatch):
    baseline, simplified = map(decompose_operators, graphs)
    # The parser's changelog lists GridSample as added in 8.5.
    monkeypatch.setitem(tensorrt_8_5.ATTRIBUTES, "GridSample", ["align_corners", "mode", "padding_mode"])
    assert "If" in tensorrt_8_5.find_parser_errors(baseline)
    assert tensorrt_8_5.find_parser_errors(simplified) == []
    assert simplified.graph.input == baseline.graph.input
    assert EngineBuilder().build_all(Networks(simplified)).first.engine.plan


@pytest.mark.parametrize("prepare", [decompose_operators, editing.copy_model])
def test_a_table_fits_with_and_without_onnxsim(graphs, prepare):
    for calibrated, converted in (map(prepare, graphs), map(prepare, graphs[::-1])):
        scales = dict.fromkeys(list_float_tensors(calibrated), 0.1)
        keys = compute_weights_key(calibrated), compute_preprocessing_key(calibrated)
        table = ScaleTable(*keys, "", 20, scales, {}, {}, [])
        assert table.get_mismatch_reason(Networks(converted)) is None
        assert editing.read_spec(convert_to_int8(converted, table)).precision == "int8"


def change_weights(graph):
    weights = next(tensor for tensor in graph.graph.initializer if tensor.name.endswith("head.weight"))
    weights.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(weights), weights.name))


def test_changed_weights_invalidate_the_inherited_key(graphs):
    changed = editing.copy_model(graphs[1])
    change_weights(changed)
    assert compute_weights_key(changed) != compute_weights_key(graphs[0])


def test_a_stored_file_is_simplified_and_keeps_its_key(graphs, tmp_path):
    stored = decompose_operators(graphs[0])
    (tmp_path / "stored.onnx").write_bytes(serialise_graphs([stored]))
    loaded = load_source(tmp_path / "stored.onnx", ShapeOptions()).graphs.first
    assert onnxsim_pass.find_unsupported_operators(loaded) == []
    assert compute_weights_key(loaded) == compute_weights_key(stored)


def change_batch(graph):
    graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2


def add_operator(graph):
    graph.graph.node[-1].op_type = "Softsign"


def increase_file_size(graph):
    graph.graph.node[-1].doc_string = "x" * (1 << 21)


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (change_weights, "changed the outputs"),
        (change_batch, "changed the input shape"),
        (add_operator, "added Softsign"),
        (increase_file_size, "bytes"),
    ],
)
def test_a_worse_result_is_rejected(graphs, corrupt, reason, monkeypatch, caplog):
    result = editing.copy_model(graphs[1])
    corrupt(result)
    monkeypatch.setattr(onnxsim_pass, "run_onnxsim", lambda graph: result)
    assert simplify_imported_graph(graphs[0]) is graphs[0]
    assert reason in caplog.text


def test_the_warning_says_what_to_install(graphs, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "onnxsim", None)
    assert simplify_imported_graph(graphs[0]) is graphs[0]
    assert "If nodes" in caplog.text
    assert "pip install 'onnxsim" in caplog.text


def test_a_dynamic_batch_is_kept_although_it_prevents_folding(caplog):
    graph = import_module_graph(TinyDetr(infers_group_count=True), batch=4)
    assert editing.get_declared_shape(graph.graph.input[0])[0] == 0
    assert "If nodes; export it without them" in caplog.text


def test_onnxsim_does_not_run_on_a_fully_simplified_graph(monkeypatch):
    calls = []
    monkeypatch.setattr(onnxsim_pass, "run_onnxsim", calls.append)
    import_module_graph(torch.nn.Conv2d(3, 17, 1))
    assert calls == []
