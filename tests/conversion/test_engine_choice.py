"""Selection of an engine's precision. The fake TensorRT tests the selection logic, not speed."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edgepose import BackendError, PoseEstimator, convert
from edgepose.backends.tensorrt.runner import TensorRTRunner
from edgepose.conversion import convert as conversion
from edgepose.conversion import engine_cache
from edgepose.conversion.precision import choose_precisions
from edgepose.core.spec import ModelSpec
from edgepose.graph import editing
from edgepose.model_files.engine_file import load_engines
from edgepose.runtime import loading
from tests.support.models import make_node, write_recipe, write_third_party_onnx

ORIN_NANO = Path(__file__).parents[2] / "conversion/orin-nano.toml"
pytestmark = pytest.mark.usefixtures("few_scenes")


@pytest.fixture
def fake_jetson(install_fake):
    return install_fake("fake-jetpack-5")


@pytest.fixture
def bundled_tiny_scales(monkeypatch, tiny_scales):
    """Make a conversion find the tiny cascade's scale table, as it finds those of the bundled models."""
    monkeypatch.setattr("edgepose.conversion.int8.MODELS_DIRECTORY", tiny_scales.parent)


def get_built_precisions(fake_jetson):
    return [editing.read_spec(build.network._model).precision for build in fake_jetson.state.builds]


def write_third_party_model(tmp_path, bias=0.0, offset=0.0):
    """Write a model whose keypoints are at the brightest point. FP16 cannot add and subtract `offset` exactly."""
    nodes = [
        make_node("Conv", ["image", "blur"], "bright", strides=[4, 4], pads=[2] * 4),
        make_node("Relu", ["bright"], "lit"),
        make_node("Add", ["lit", "offset"], "raised"),
        make_node("Sub", ["raised", "offset"], "lowered"),
        make_node("Conv", ["lowered", "head", "bias"], "heatmaps"),
    ]
    weights = {"blur": np.full((4, 3, 5, 5), 0.02), "head": np.full((17, 4, 1, 1), 0.25), "bias": [bias] * 17}
    weights = {name: np.float32(value) for name, value in {**weights, "offset": offset}.items()}
    path = write_third_party_onnx(tmp_path / "m.onnx", nodes, weights, {"heatmaps": 4})
    return {"model": path, "recipe": write_recipe(tmp_path / "m.toml", decoder="heatmap")}


def get_loaded_precision(model=None, recipe=None, precision="auto"):
    runners = loading.open_runners(model, "tensorrt", recipe, precision)
    for runner in runners:
        runner.close()
    return runners.first.spec.precision


def read_cached_engines(tmp_path):
    return [engine_cache.read_engines(path)[0] for path in (tmp_path / "cache").rglob("*.index")]


def test_third_party_file_runs_in_verified_fp16(fake_jetson, tmp_path):
    assert get_loaded_precision(**write_third_party_model(tmp_path)) == "fp16"
    assert [engine.verified for engine in read_cached_engines(tmp_path)] == [True]


def test_fp32_fallback_is_built_once_when_fp16_fails_verification(fake_jetson, tmp_path, caplog):
    source = write_third_party_model(tmp_path, offset=8000)
    assert [get_loaded_precision(**source) for _ in range(2)] == ["fp32", "fp32"]
    assert get_built_precisions(fake_jetson) == ["fp32"] and "slower than FP16: the FP16 graph loses" in caplog.text


@pytest.mark.integration
def test_model_without_detections_loads_unverified_with_warning(fake_jetson, tmp_path, caplog, person_frame):
    with PoseEstimator(**write_third_party_model(tmp_path, bias=-50), backend="tensorrt") as estimator:
        estimator(person_frame, boxes=[[200, 60, 560, 570]])
    assert [(engine.spec.precision, engine.verified) for engine in read_cached_engines(tmp_path)] == [("fp32", False)]
    assert "runs unverified" in caplog.text


@pytest.mark.integration
def test_converted_file_and_source_keep_separate_precisions_in_cache(fake_jetson, tmp_path):
    source = write_third_party_model(tmp_path)
    convert(output=tmp_path / "full.onnx", precision="fp32", **source)
    assert [get_loaded_precision(tmp_path / "full.onnx"), get_loaded_precision(**source)] == ["fp32", "fp16"]


def test_copy_of_a_file_reuses_its_engines(fake_jetson, tiny_cascade, tmp_path):
    copy = Path(shutil.copy(tiny_cascade, tmp_path / "copy.onnx"))
    assert [get_loaded_precision(path) for path in (copy, tiny_cascade)] == ["fp16", "fp16"]
    assert get_loaded_precision(copy, precision="fp32") == "fp32"
    assert get_built_precisions(fake_jetson) == ["fp16", "fp16", "fp32", "fp32"]


@pytest.mark.parametrize(
    ("requested", "stored", "options", "expected"),
    [
        (None, {}, {}, ("fp16",)),
        (None, {}, {"has_calibration": True}, ("int8",)),
        (None, {"precision": "int8"}, {}, ("int8",)),
        ("int8", {}, {}, ("int8",)),
        ("auto", {}, {"has_calibration": True}, ("int8", "fp16")),
        (None, {}, {"on_load": True}, ("fp32",)),
        (None, {"fp16_on_load": True}, {"on_load": True}, ("fp16", "fp32")),
        ("fp32", {"fp16_on_load": True}, {"on_load": True}, ("fp32",)),
    ],
)
def test_precisions_are_tried_in_order(requested, stored, options, expected):
    assert choose_precisions(requested, ModelSpec(**stored), **options) == expected


@pytest.mark.integration
def test_orin_nano_recipe_builds_two_single_profile_fp16_plans(cli, fake_jetson, tiny_cascade, tmp_path):
    cli.succeeds("convert", tiny_cascade, "--recipe", "orin-nano", "-o", tmp_path / "pose.engine")
    assert get_built_precisions(fake_jetson) == ["fp16", "fp16"]
    assert [build.config._profiles for build in fake_jetson.state.builds] == [1, 1]
    assert [engine.verified for engine in load_engines(tmp_path / "pose.engine")] == [True, True]


@pytest.mark.usefixtures("bundled_tiny_scales")
@pytest.mark.parametrize("argument", ["precision", "scales"])
def test_int8_arguments_override_recipe_and_build_only_int8(fake_jetson, tiny_cascade, tiny_scales, tmp_path, argument):
    options = {argument: {"precision": "int8", "scales": tiny_scales}[argument]}
    report = convert(tiny_cascade, tmp_path / "pose.engine", recipe=ORIN_NANO, size=96, **options)
    assert get_built_precisions(fake_jetson) == ["int8", "int8"]
    assert list(report.milliseconds) == ["int8"]


@pytest.mark.usefixtures("bundled_tiny_scales")
@pytest.mark.parametrize(
    ("int8_ms", "wrong_precision", "expected"),
    [(1, None, "int8"), (2, None, "fp16"), (3, "fp16", "int8"), (1, "int8", "fp16")],
)
def test_auto_keeps_the_faster_engine_that_passes(
    fake_jetson, tiny_cascade, tmp_path, monkeypatch, int8_ms, wrong_precision, expected
):
    latencies_ms = {"int8": int8_ms, "fp16": 2}
    monkeypatch.setattr(
        "edgepose.conversion.precision.measure_latency_ms", lambda engines: latencies_ms[engines[0].spec.precision]
    )
    fake_jetson.state.spoil = lambda output: output * (built_precisions[-1] != wrong_precision)
    built_precisions = []
    fake_jetson.state.during_build = lambda: built_precisions.append(get_built_precisions(fake_jetson)[-1])
    path = tmp_path / "pose.engine"
    report = convert(tiny_cascade, path, precision="auto")
    engine = load_engines(path)[0]
    assert built_precisions == ["int8", "int8", "fp16", "fp16"]
    assert (report.spec.precision, engine.spec.precision) == (expected, expected)
    assert engine.verified and report.passed
    assert report.milliseconds == {
        name: latency_ms for name, latency_ms in latencies_ms.items() if name != wrong_precision
    }
    assert any("was skipped: the engine loses" in line for line in report.warnings) == bool(wrong_precision)


@pytest.mark.usefixtures("bundled_tiny_scales")
def test_auto_selects_fp16_when_int8_build_fails(fake_jetson, tiny_cascade, tmp_path, monkeypatch):
    fake_jetson.state.refused_flag = "INT8"
    path = tmp_path / "pose.engine"
    load_source = conversion.load_source
    monkeypatch.setattr(
        conversion, "load_source", lambda *arguments: replace(load_source(*arguments), stored_precision="int8")
    )
    with pytest.raises(BackendError, match="`precision='fp16'`"):
        convert(tiny_cascade, path, precision="int8", verify=False)
    assert not path.exists()
    report = convert(tiny_cascade, path, precision="auto", verify=False)
    assert list(report.milliseconds) == [load_engines(path)[0].spec.precision] == ["fp16"]
    assert "INT8 was skipped: TensorRT could not build" in " ".join(report.warnings)
    assert "--calib" not in " ".join(report.warnings)
    assert "--calib" in " ".join(convert(tiny_cascade, path, precision="fp16", verify=False).warnings)


def test_unsupported_auto_is_rejected_before_building(cli, fake_jetson, tmp_path):
    command = ["convert", "ds-hourglass", "--precision", "auto", "-o"]
    assert ".engine output" in cli.refused(*command, tmp_path / "pose.onnx")
    assert "--calib" in cli.refused(*command, tmp_path / "pose.engine", "--size", 128)
    assert not fake_jetson.state.builds


def test_engine_is_timed_at_optimal_profile_shape(fake_jetson, tiny_cascade, tmp_path, monkeypatch):
    shapes = []
    input_buffers = TensorRTRunner.get_input_buffers

    def record_input_shapes(runner, requested_shapes):
        if runner.spec.multi_person:
            shapes.append(tuple(requested_shapes[0]))
        return input_buffers(runner, requested_shapes)

    monkeypatch.setattr(TensorRTRunner, "get_input_buffers", record_input_shapes)
    report = convert(tiny_cascade, tmp_path / "pose.engine", precision="fp32", size=192)
    _, optimal_shape, max_shape = fake_jetson.state.builds[0].config._profile["frame"]
    assert shapes[-1] == report.timed_shape == optimal_shape != max_shape
    assert "ms for a batch of 1 at {}x{}".format(*optimal_shape[1:3]) in "\n".join(report.lines())
