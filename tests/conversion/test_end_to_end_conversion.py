"""`convert --end-to-end`: its options, its verification and its engines."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import onnx
import pytest

from edgepose import PoseEstimator, convert
from edgepose.conversion import convert as conversion
from edgepose.conversion import steps
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.errors import VerificationError
from edgepose.graph import editing
from edgepose.graph.fp16 import get_fp32_nodes
from edgepose.model_files.engine_file import load_engines
from tests.conversion.tensorrt_8_5 import find_parser_errors
from tests.conversion.test_operators import ONLY_RTX
from tests.support.end_to_end_files import FRAME_SIZE, get_end_to_end_path, resize_to_frame
from tests.support.exports import write_red_simcc_model
from tests.support.guides import ROOT
from tests.support.models import write_recipe

END_TO_END = ["--end-to-end", "--frame", "64x96"]
TINY_OPTIONS = {"end_to_end": True, "frame": (64, 96), "max_people": 6}


def read_spec(path):
    return editing.read_spec(onnx.load(str(path)))


def test_defaults_and_reports(cli, tmp_path, tiny_cascade):
    reports = ["--report", tmp_path / "report.html", "--json", tmp_path / "report.json"]
    output = cli.succeeds("convert", tiny_cascade, "-o", tmp_path / "whole.onnx", *END_TO_END, *reports)
    spec = read_spec(tmp_path / "whole.onnx")
    assert (spec.input_size, spec.max_detections, spec.precision, spec.float_input) == ((64, 96), 20, "fp32", False)
    assert "end-to-end in FP32: 64x96 frames as uint8 NHWC BGR, max_people 20" in output
    assert json.loads((tmp_path / "report.json").read_text())["passed"]
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()


def test_options_reach_the_file(cli, tmp_path, tiny_cascade):
    options = ["--frame", "480p", "--max-people", 3, "--threshold", 0, "--float-input", "--size", 64, "--no-verify"]
    cli.succeeds("convert", tiny_cascade, "-o", tmp_path / "whole.onnx", "--end-to-end", *options)
    spec = read_spec(tmp_path / "whole.onnx")
    assert (spec.input_size, spec.max_detections, spec.threshold, spec.float_input) == ((480, 640), 3, 0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--end-to-end"], "--end-to-end requires --frame"),
        (["--end-to-end", "--frame", "640"], "must be HxW"),
        (["--end-to-end", "--frame", "0x99999"], "--frame must be HxW with each side from 32 to 4096"),
        *(([*END_TO_END, "--max-people", count], "--max-people must be") for count in (0, -1, 101)),
        ([*END_TO_END, "--threshold", "nan"], "--threshold must be"),
        ([*END_TO_END, "--batch", 4], "--batch does not apply"),
        ([*END_TO_END, "--dla", 0], "--dla cannot be combined"),
        ([*END_TO_END, "--separate-files"], "--separate-files cannot be combined"),
        ([*END_TO_END, "--detector-recipe", "tinypose"], "there is no detector model"),
        (["--frame", "64x96"], "--frame requires --end-to-end"),
        (["--max-people", 0], "--max-people requires --end-to-end"),
        (["--float-input"], "--float-input requires --end-to-end"),
        (["--threshold", 0], "--threshold requires --end-to-end"),
        (["--detector", "bundled"], "--detector requires --end-to-end"),
    ],
)
def test_invalid_options_are_refused_before_the_model_loads(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.delattr(conversion, "load_source")
    assert message in cli.refused("convert", "-o", tmp_path / "whole.onnx", *arguments)


def test_unsupported_models_are_refused_before_calibration(cli, tmp_path):
    arguments = ["-o", tmp_path / "whole.onnx", *END_TO_END, "--calib", tmp_path]
    assert "does not support a model with decoder 'centroid'" in cli.refused("convert", "ds-hourglass", *arguments)
    hand_model = [write_red_simcc_model(tmp_path / "hand.onnx", 21, (64, 48))]
    hand_model += ["--recipe", write_recipe(tmp_path / "hand.toml", decoder="simcc")]
    assert "without a --detector" in cli.refused("convert", *hand_model, *arguments)


def test_the_detector_is_not_overwritten(cli, tmp_path, tiny_cascade):
    detector_path = shutil.copy(tiny_cascade, tmp_path / "detector.onnx")
    assert "is also an input" in cli.refused("convert", "-o", detector_path, *END_TO_END, "--detector", detector_path)


@pytest.mark.parametrize("has_detector", [False, True])
def test_a_top_down_model_gets_a_detector(tmp_path, tiny_cascade, person_frame, has_detector):
    options = {
        "recipe": write_recipe(tmp_path / "pose.toml", decoder="simcc"),
        "detector": tiny_cascade if has_detector else None,
    }
    source_path = write_red_simcc_model(tmp_path / "pose.onnx", 17, (64, 48))
    convert(
        source_path, tmp_path / "whole.onnx", end_to_end=True, frame=FRAME_SIZE, max_people=10, verify=False, **options
    )
    frame = resize_to_frame(person_frame)
    with PoseEstimator(source_path, backend="onnxruntime", **options) as source:
        expected = source(frame)
    with PoseEstimator(tmp_path / "whole.onnx", backend="onnxruntime") as estimator:
        poses = estimator(frame)
    assert len(poses) == len(expected) > 0 and estimator.threshold == source.threshold
    assert sorted(poses.boxes[:, 0]) == pytest.approx(sorted(expected.boxes[:, 0]), abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frame", "max_people"), [pytest.param("32x32", 1, marks=pytest.mark.all_mosaics), ("1280x360", 3), ("4k", 1)]
)
def test_a_correct_file_passes_at_any_frame_size(tmp_path, frame, max_people):
    report = convert(None, tmp_path / "whole.onnx", end_to_end=True, frame=frame, max_people=max_people)
    assert report.passed and report.checks[0].oks_error.person_count >= 5


@pytest.mark.integration
def test_a_crowd_of_more_than_max_people_passes(tmp_path, person_frame):
    crowd = cv2.vconcat([cv2.hconcat([person_frame[:, 150:750]] * 3)] * 2)
    cv2.imwrite(str(tmp_path / "crowd.png"), crowd)
    options = {"frame": FRAME_SIZE, "max_people": 2, "check_images": tmp_path / "crowd.png"}
    report = convert(None, tmp_path / "whole.onnx", end_to_end=True, **options)
    assert report.passed and report.checks[0].user_images.oks_error.person_count == 2


@pytest.mark.parametrize(
    ("output_name", "operator", "operand"),
    [("keypoints", "Add", 2.0), ("scores", "Mul", 0.7), ("scores", "Mul", [[1, 1, 1, 1, 1, 0]])],
    ids=["shifted keypoints", "scaled scores", "a lost row"],
)
def test_a_damaged_graph_fails(tmp_path, tiny_cascade, monkeypatch, output_name, operator, operand):
    build_graph = steps.build_end_to_end_graph

    def build_damaged_graph(graphs, options):
        model = build_graph(graphs, options)
        editing.get_producers(model)[output_name].output[0] = "undamaged"
        constant = editing.add_constant(model, "damage", operand)
        model.graph.node.append(editing.make_node(operator, ["undamaged", constant], output_name))
        return model

    assert convert(tiny_cascade, tmp_path / "correct.onnx", **TINY_OPTIONS).passed
    monkeypatch.setattr(steps, "build_end_to_end_graph", build_damaged_graph)
    with pytest.raises(VerificationError, match="nothing was written"):
        convert(tiny_cascade, tmp_path / "damaged.onnx", **TINY_OPTIONS)
    assert not (tmp_path / "damaged.onnx").exists()


def test_an_end_to_end_source_builds_as_it_is(cli, install_fake, tmp_path, tiny_cascade):
    install_fake("fake-jetpack-5")
    source_path = tmp_path / "whole.onnx"
    engine_path = tmp_path / "whole.engine"
    convert(tiny_cascade, source_path, precision="fp16", verify=False, **TINY_OPTIONS)
    assert convert(source_path, engine_path, recipe="orin-nano").engine_verified
    assert [engine.spec for engine in load_engines(engine_path)] == [read_spec(source_path)]
    for arguments in (END_TO_END, ["--size", 64], ["--batch", 1], ["--dla", 0], ["--calib", tmp_path]):
        assert "already end-to-end" in cli.refused("convert", source_path, "-o", engine_path, *arguments)
    assert "keeps its precision" in cli.refused("convert", source_path, "-o", engine_path, "--precision", "int8")


def test_an_engine_that_differs_from_its_graph_fails(install_fake, tmp_path, tiny_cascade):
    install_fake("fake-desktop").state.spoil = lambda output: output + 2 * (output.ndim == 4)
    with pytest.raises(VerificationError, match="the engine loses"):
        convert(tiny_cascade, tmp_path / "whole.engine", **TINY_OPTIONS)


@pytest.mark.parametrize("machine", ["fake-jetpack-5", "fake-jetpack-6"])
def test_weakly_typed_tensorrt_keeps_coordinates_in_fp32(install_fake, tmp_path, tiny_cascade, tiny_scales, machine):
    fake = install_fake(machine)
    report = convert(tiny_cascade, tmp_path / "whole.engine", precision="auto", scales=tiny_scales, **TINY_OPTIONS)
    assert report.engine_verified and report.milliseconds.keys() == {"int8", "fp16"}
    int8_build, fp16_build = fake.state.builds
    assert int8_build.config._flags == {"INT8"}
    assert fp16_build.config._flags == {"FP16", "OBEY_PRECISION_CONSTRAINTS"}
    model = fp16_build.network._model
    types = editing.infer_tensor_types(model)
    float_nodes = {node.name for node in model.graph.node if types[node.output[0]] == onnx.TensorProto.FLOAT}
    pinned_layers = {layer.name for layer in fp16_build.network._layers if layer.precision == fake.trt.float32}
    assert pinned_layers >= {name for name in float_nodes if name.startswith("end_to_end")} and pinned_layers
    assert pinned_layers <= get_fp32_nodes(model)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "float_input"), [("fp32", False), ("fp16", False), ("int8", True)])
def test_tensorrt_accepts_the_cascade(shared_files, precision, float_input):
    check_tensorrt_accepts(get_end_to_end_path(shared_files, precision, float_input))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "detector", "precision"), [("yolo11n-pose", None, "int8"), ("tinypose-256x192", "yolox-nano", "fp16")]
)
def test_tensorrt_accepts_third_party_models(tmp_path, real_models, name, detector, precision):
    get_path = real_models.get_int8_path if precision == "int8" else real_models.get_fp32_path
    options = {"detector": detector and get_path(detector), "precision": precision, "max_people": 1, "verify": False}
    convert(get_path(name), tmp_path / "whole.onnx", end_to_end=True, frame=FRAME_SIZE, **options)
    check_tensorrt_accepts(tmp_path / "whole.onnx")


def check_tensorrt_accepts(path):
    model = onnx.load(str(path))
    assert find_parser_errors(model) == []
    if ONLY_RTX:
        assert EngineBuilder().build(model).plan


@pytest.mark.integration
def test_the_manuals_example_runs_without_edgepose(tmp_path, shared_files, person_frame):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/end-to-end.md").read_text(), re.DOTALL)
    model_path = shutil.copy(get_end_to_end_path(shared_files), tmp_path / "whole.onnx")
    cv2.imwrite(str(tmp_path / "frame.jpg"), resize_to_frame(person_frame))
    code = f"import sys\nsys.modules['edgepose'] = None\n{example}"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    with PoseEstimator(Path(model_path), backend="onnxruntime") as estimator:
        (person,) = estimator(cv2.imread(str(tmp_path / "frame.jpg")))
    assert [*map(float, re.findall(r"[\d.]+", output))] == pytest.approx(person.keypoints[0], abs=0.1)
