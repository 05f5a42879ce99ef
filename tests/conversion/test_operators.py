"""Emitted graphs, checked against the operators that TensorRT 8.5 supports. Its parser needs a GPU, so is not run.

If TensorRT-RTX is installed, its builder must also accept each architecture.
"""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from onnx import helper

from edgepose import convert
from edgepose.calibration import calibrate as int8
from edgepose.calibration.images import open_dataset
from edgepose.conversion import convert as conversion
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.conversion.source import ShapeOptions, load_source
from edgepose.conversion.verification.samples import generate_check_samples
from edgepose.core.networks import Networks
from edgepose.core.spec import PRECISIONS, VARIANTS
from edgepose.graph import editing
from edgepose.graph.decompose import decompose_operators
from edgepose.graph.fp16 import get_fp32_nodes
from edgepose.graph.session import open_session
from edgepose.model_files.recipes import read_recipes
from tests.conversion.real_models import HRNET_NAME, THIRD_PARTY_NAMES
from tests.conversion.tensorrt_8_5 import find_parser_errors
from tests.conversion.test_third_party import write_overflowing_simcc_model
from tests.support.models import make_node, write_third_party_onnx

RECIPES = Path(__file__).parents[2] / "conversion"
VITPOSE = RECIPES / "vitpose.toml"
# TensorRT-RTX builds in seconds with no GPU, where TensorRT itself would take minutes for each network.
ONLY_RTX = bool(find_spec("tensorrt_rtx")) and not find_spec("tensorrt")


def sample_normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.2, shape).astype(np.float32)


def write_opset_17_model(path, *arguments):
    model = onnx.load(str(write_third_party_onnx(path, *arguments)))
    model.opset_import[0].version = 17
    onnx.save(model, str(path))
    return model


def write_vision_transformer(path, decompose_norm=False):
    """Write a small ViTPose: patch embedding, layer norm, attention, GELU and a deconvolution.

    `decompose_norm` writes the norm as primitive operators, as exporters do below opset 17.
    """
    norm = [
        make_node("ReduceMean", ["tokens"], "mean", axes=[-1]),
        make_node("Sub", ["tokens", "mean"], "centred"),
        make_node("Pow", ["centred", "two"], "squares"),
        make_node("ReduceMean", ["squares"], "variance", axes=[-1]),
        make_node("Add", ["variance", "epsilon"], "padded"),
        make_node("Sqrt", ["padded"], "deviation"),
        make_node("Div", ["centred", "deviation"], "unit"),
        make_node("Mul", ["unit", "gain"], "normed"),
    ]
    nodes = [
        make_node("Conv", ["image", "patch"], "patches", strides=[8, 8]),
        make_node("Shape", ["patches"], "leading", end=2),
        make_node("Concat", ["leading", "rest"], "flat_shape", axis=0),
        make_node("Reshape", ["patches", "flat_shape"], "flat"),
        make_node("Transpose", ["flat"], "tokens", perm=[0, 2, 1]),
        *(norm if decompose_norm else [make_node("LayerNormalization", ["tokens", "gain", "gain"], "normed")]),
        make_node("MatMul", ["normed", "mixing"], "queries"),
        make_node("MatMul", ["queries", "flat"], "affinity"),
        make_node("Softmax", ["affinity"], "attention", axis=-1),
        make_node("MatMul", ["attention", "normed"], "attended"),
        make_node("Erf", ["attended"], "gate"),
        make_node("Mul", ["attended", "gate"], "activated"),
        make_node("Add", ["activated", "tokens"], "sum"),
        make_node("Transpose", ["sum"], "planes", perm=[0, 2, 1]),
        make_node("Shape", ["patches"], "map_shape"),
        make_node("Reshape", ["planes", "map_shape"], "maps"),
        make_node("ConvTranspose", ["maps", "head"], "heatmaps", strides=[2, 2]),
    ]
    weights = {
        "patch": sample_normal(16, 3, 8, 8),
        "gain": sample_normal(16),
        "mixing": sample_normal(16, 16),
        "head": sample_normal(16, 17, 2, 2),
    }
    write_opset_17_model(
        path, nodes, {**weights, "rest": [-1], "two": np.float32(2), "epsilon": np.float32(1e-3)}, {"heatmaps": 4}
    )
    return path


@pytest.fixture(autouse=True)
def single_sample(monkeypatch):
    monkeypatch.setattr(conversion, "generate_check_samples", lambda spec: generate_check_samples(spec)[-1:])


@pytest.fixture
def write_scale_table(tmp_path, person_frame):
    """Return a function that calibrates a graph on one image and writes its scale table."""

    def write_table(model):
        (tmp_path / "images").mkdir(exist_ok=True)
        cv2.imwrite(str(tmp_path / "images/one.jpg"), person_frame)
        samples = open_dataset(tmp_path / "images", editing.read_spec(model), 1)
        table = int8.measure_scales(Networks(model), int8.CalibrationData(samples, samples, samples, "", 1), [])
        (tmp_path / "scales.json").write_text(table.to_json())
        return tmp_path / "scales.json"

    return write_table


@pytest.fixture
def check_every_precision(tmp_path, write_scale_table):
    def check_precisions(source, **options):
        fp32_path = tmp_path / "full.onnx"
        convert(source, fp32_path, precision="fp32", verify=False, **options)
        for precision in PRECISIONS:
            scales = write_scale_table(editing.read_onnx(fp32_path)) if precision == "int8" else None
            convert(fp32_path, tmp_path / "out.onnx", precision=precision, scales=scales, verify=False)
            model = editing.read_onnx(tmp_path / "out.onnx")
            assert (editing.read_spec(model).precision, find_parser_errors(model)) == (precision, [])
            if ONLY_RTX and precision != "fp32":
                assert EngineBuilder().build(model).plan

    return check_precisions


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_hourglass_variants_use_supported_operators(check_every_precision, tmp_path, name):
    pytest.importorskip("torch")
    from edgepose.networks.checkpoint import Checkpoint
    from edgepose.networks.registry import build_network, create_named_spec

    spec = replace(create_named_spec(name, size=64, single_person=name == "no_se"), stages=1)
    Checkpoint(build_network(spec).eval(), spec).save(tmp_path / "m.pt")
    check_every_precision(tmp_path / "m.pt")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*THIRD_PARTY_NAMES, HRNET_NAME])
def test_real_models_use_supported_operators(real_models, tmp_path, name):
    """Check the operators only, because test_third_party.py builds these models."""
    paths = {
        "fp32": real_models.get_fp32_path(name),
        "fp16": tmp_path / "m.onnx",
        "int8": real_models.get_int8_path(name),
    }
    convert(paths["fp32"], paths["fp16"], precision="fp16", verify=False)
    for precision in PRECISIONS:
        model = editing.read_onnx(paths[precision])
        assert (editing.read_spec(model).precision, find_parser_errors(model)) == (precision, [])


def test_synthetic_vitpose_and_rtmpose_use_supported_operators(check_every_precision, tmp_path):
    check_every_precision(write_vision_transformer(tmp_path / "vit.onnx"), recipe=VITPOSE)
    check_every_precision(write_overflowing_simcc_model(tmp_path / "rtm.onnx", 17), recipe=RECIPES / "rtmpose.toml")


def test_parser_check_rejects_unsupported_operators_attributes_and_values(tmp_path):
    assert find_parser_errors(onnx.load(str(write_vision_transformer(tmp_path / "m.onnx")))) == [
        "LayerNormalization",
        "Shape: end",
    ]
    nodes = [make_node("MaxPool", ["image"], "out", kernel_shape=[2, 2], dilations=[2, 2], storage_order=0)]
    assert find_parser_errors(write_opset_17_model(tmp_path / "m.onnx", nodes, {}, {"out": 4})) == [
        "MaxPool: dilations"
    ]


@pytest.mark.parametrize(("axis", "inputs"), [(-1, ["gain", "bias"]), (2, ["gain"])])
def test_decomposition_preserves_outputs(tmp_path, axis, inputs):
    outputs = {"out": 4, "mean": 4, "inverse": 4}
    shape = (64, 48)[axis - 2 if axis > 0 else axis :]
    nodes = [
        helper.make_node("LayerNormalization", ["image", *inputs], ["unit", "mean", "inverse"], axis=axis, epsilon=0.1),
        make_node("Shape", ["image"], "sides", start=-3, end=-1),
        make_node("ReduceProd", ["sides"], "count"),
        make_node("Cast", ["count"], "factor", to=onnx.TensorProto.FLOAT),
        make_node("Mul", ["unit", "factor"], "out"),
    ]  # fmt: skip
    original = write_opset_17_model(
        tmp_path / "m.onnx", nodes, {"gain": sample_normal(*shape), "bias": sample_normal(*shape) + 1}, outputs
    )
    decomposed_model = decompose_operators(original)
    feed = {"image": sample_normal(2, 3, 64, 48) + 3}
    assert not find_parser_errors(decomposed_model)
    for actual, expected in zip(
        *(open_session(graph.SerializeToString(), "").run(None, feed) for graph in (decomposed_model, original))
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("decompose_norm", [False, True])
def test_layer_norm_computes_in_fp32(tmp_path, decompose_norm):
    convert(
        write_vision_transformer(tmp_path / "m.onnx", decompose_norm),
        tmp_path / "half.onnx",
        recipe=VITPOSE,
        verify=False,
    )
    model = editing.read_onnx(tmp_path / "half.onnx")
    types = editing.infer_tensor_types(model)
    norm_nodes = [node for node in model.graph.node if node.name.split("/")[-1] in ("squares", "variance", "unit")]
    assert [types[node.output[0]] for node in norm_nodes] == [onnx.TensorProto.FLOAT] * 3
    assert {node.name for node in norm_nodes} <= get_fp32_nodes(model) and types["queries"] == onnx.TensorProto.FLOAT16


def test_stored_file_and_table_with_undecomposed_norm_still_convert(install_fake, write_scale_table, tmp_path):
    source = write_vision_transformer(tmp_path / "m.onnx")
    stored = load_source(source, ShapeOptions(description=read_recipes(VITPOSE).model)).graphs[0]
    assert "LayerNormalization" in find_parser_errors(stored)
    onnx.save(stored, str(tmp_path / "stored.onnx"))
    fake = install_fake("fake-jetpack-5")
    EngineBuilder().build(stored)
    convert(tmp_path / "stored.onnx", tmp_path / "m.engine", scales=write_scale_table(stored), verify=False)
    assert [find_parser_errors(build.network._model) for build in fake.state.builds] == [[], []]
    assert "normed/variance" in get_fp32_nodes(fake.state.builds[1].network._model)


def test_scale_table_matches_source_and_its_fp32_conversion(write_scale_table, tmp_path):
    source = write_vision_transformer(tmp_path / "m.onnx")
    convert(source, tmp_path / "full.onnx", precision="fp32", recipe=VITPOSE, verify=False)
    scales = write_scale_table(editing.read_onnx(tmp_path / "full.onnx"))
    assert convert(source, tmp_path / "out.onnx", recipe=VITPOSE, scales=scales, verify=False).int8_share > 0
