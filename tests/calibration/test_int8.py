import json
import re
import shutil
import struct
import tracemalloc
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

import edgepose
from edgepose import PoseEstimator, convert
from edgepose.calibration import calibrate as int8
from edgepose.calibration import images as calibration_images
from edgepose.calibration import statistics
from edgepose.calibration.dla_cache import build_calibration_cache
from edgepose.calibration.equalisation import equalise_channels
from edgepose.calibration.qdq import find_int8_layers, find_quantisable_layers
from edgepose.calibration.table import ScaleTable
from edgepose.conversion.report.summary import Report
from edgepose.conversion.verification.samples import generate_check_samples
from edgepose.core.networks import Networks
from edgepose.core.spec import ModelSpec
from edgepose.graph import editing
from edgepose.graph.models import read_graphs
from edgepose.graph.session import open_session
from tests.support.files import HOURGLASS_ONNX, HOURGLASS_SCALES
from tests.support.models import change_constant, make_node, write_recipe, write_third_party_onnx
from tests.support.people import write_video


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image_directory")
    for index, sample in enumerate(generate_check_samples(ModelSpec())[:24]):
        for flip_index, image in enumerate((sample.image, sample.image[:, ::-1])):
            cv2.imwrite(str(directory / f"<b>{index}-{flip_index}.jpg"), cv2.resize(image, None, fx=0.5, fy=0.5))
    return directory


@pytest.fixture(scope="module")
def quantised():
    return int8.convert_to_int8(editing.read_onnx(HOURGLASS_ONNX), ScaleTable.load(HOURGLASS_SCALES))


@pytest.fixture
def sensitive_layer(monkeypatch):
    """Make one layer's input scale 100 times too large, so that it fails in INT8 on any CPU."""
    name = "/branches.0/predict/Conv"

    def measure_coarse_scales(graphs, *arguments):
        table = int8.measure_scales(graphs, *arguments)
        table.scales[next(node.input[0] for node in graphs[0].graph.node if node.name == name)] *= 100
        return table

    monkeypatch.setattr("edgepose.conversion.int8.measure_scales", measure_coarse_scales)
    return name


@pytest.fixture
def small_model(tmp_path):
    """A small top-down model, with one all-zero filter and one layer whose activations are always zero."""
    rng = np.random.default_rng(0)
    first_weights = (
        np.abs(rng.normal(0, 1, (16, 3, 1, 1))) * cv2.getGaussianKernel(9, 2) @ cv2.getGaussianKernel(9, 2).T
    )
    first_weights[3] = 0
    weights = {"w1": first_weights, "w2": -np.ones((16, 16, 1, 1)), "w3": rng.uniform(0, 0.03, (17, 16, 1, 1))}
    nodes = [
        make_node("Conv", ["image", "w1"], "c1", strides=[4, 4], pads=[4] * 4),
        make_node("Relu", ["c1"], "r1"),
        make_node("Conv", ["r1", "w2"], "c2"),
        make_node("Relu", ["c2"], "dead"),
        make_node("Conv", ["dead", "w2"], "c3"),
        make_node("Add", ["c3", "r1"], "sum"),
        make_node("Conv", ["sum", "w3"], "heatmaps"),
    ]
    path = write_third_party_onnx(
        tmp_path / "small.onnx",
        nodes,
        {name: values.astype(np.float32) for name, values in weights.items()},
        {"heatmaps": 4},
    )
    # Untrained peaks are near ties that INT8 switches. The wide tolerance keeps every layer in INT8 regardless.
    return path, {"recipe": write_recipe(tmp_path / "small.toml", decoder="heatmap"), "tolerance": 60}


@pytest.mark.slow
@pytest.mark.all_mosaics
def test_bundled_table_needs_no_images_and_supports_fixed_size(cli, tmp_path, person_frame):
    report = json.loads(
        cli.succeeds(
            "convert",
            "ds-hourglass",
            "-o",
            tmp_path / "p.onnx",
            "--precision",
            "int8",
            "--size",
            "256x448",
            "--json",
            "-",
        )
    )
    assert report["passed"] and report["int8_share"] >= 0.9
    assert len(PoseEstimator(tmp_path / "p.onnx")(person_frame)) == 1
    assert "--calib" in cli.refused(
        "convert", "ds-hourglass", "-o", tmp_path / "q.onnx", "--precision", "int8", "--size", 320
    )
    assert (
        Path(__file__).parents[2] / "calibration" / HOURGLASS_SCALES.name
    ).read_bytes() == HOURGLASS_SCALES.read_bytes()


def test_qdq_nodes_are_symmetric_and_fusable(quantised):
    onnx.checker.check_model(quantised, full_check=True)
    values = editing.get_constants(quantised)
    producers = editing.get_producers(quantised)
    consumers = editing.get_consumers(quantised)
    for quantise_node in (graph_node for graph_node in quantised.graph.node if graph_node.op_type == "QuantizeLinear"):
        scale = values[quantise_node.input[1]]
        zero = values[quantise_node.input[2]]
        assert zero.dtype == np.int8 and not zero.any() and (scale > 0).all()
        assert scale.shape == (values[quantise_node.input[0]].shape[:1] if quantise_node.input[0] in values else ())
    assert not [
        graph_node
        for graph_node in quantised.graph.node
        if graph_node.op_type == "Relu" and graph_node.input[0].endswith("/dq")
    ]
    sums = [
        graph_node
        for graph_node in quantised.graph.node
        if graph_node.op_type == "Add" and graph_node.name in find_int8_layers(quantised)
    ]
    residual = [graph_node for graph_node in sums if consumers[graph_node.output[0]][0].op_type == "Relu"]
    assert len(residual) >= 10
    for graph_node in residual:
        assert sorted(producers[name].op_type for name in graph_node.input) == ["DequantizeLinear", "Mul"]


@pytest.mark.integration
def test_detector_heads_share_qdq_nodes(tmp_path):
    convert("bundled", tmp_path / "pose.onnx", precision="int8", verify=False)
    detector = read_graphs((tmp_path / "pose.onnx").read_bytes(), "it")[0]
    consumers = editing.get_consumers(detector)
    assert {graph_node.name for graph_node in detector.graph.node if graph_node.op_type == "Conv"} <= find_int8_layers(
        detector
    )
    for quantise_node in (graph_node for graph_node in detector.graph.node if graph_node.op_type == "QuantizeLinear"):
        assert consumers[quantise_node.input[0]] == [quantise_node]


def test_equalisation_leaves_the_function_unchanged(person_frame):
    model = editing.read_onnx(HOURGLASS_ONNX)
    gains = ScaleTable.load(HOURGLASS_SCALES).channel_gains
    assert max(map(max, gains.values())) > 4
    feed = {"frame": cv2.resize(person_frame, (320, 192))[None]}
    expected, actual = (
        open_session(graph.SerializeToString(), "").run(None, feed)
        for graph in (model, equalise_channels(model, gains))
    )
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.01, 8])
def test_wrong_scales_fail_and_write_nothing(cli, install_fake, tmp_path, factor):
    install_fake("fake-desktop")
    table = ScaleTable.load(HOURGLASS_SCALES)
    wrong = replace(table, scales={name: scale * factor for name, scale in table.scales.items()})
    (tmp_path / "wrong.json").write_text(wrong.to_json())
    result = cli("convert", "ds-hourglass", "-o", tmp_path / "out/pose.engine", "--scales", tmp_path / "wrong.json")
    assert result.status == 1 and "missing" in result.err and not (tmp_path / "out").exists()


@pytest.mark.integration
def test_dead_filters_and_activations_get_positive_scales(small_model, image_directory, tmp_path):
    path, options = small_model
    assert convert(path, tmp_path / "out.onnx", calib=image_directory, **options).int8_share == 1
    scales = [
        value
        for name, value in editing.get_constants(editing.read_onnx(tmp_path / "out.onnx")).items()
        if "/scale" in name
    ]
    assert len(scales) >= 6 and all(
        (scale.astype(np.float16) > 0).all() and np.isfinite(scale).all() for scale in scales
    )
    assert ScaleTable.load(tmp_path / "out.scales.json").scales["dead"] == statistics.MIN_SCALE


@pytest.mark.slow
def test_table_is_reused_only_for_unchanged_inputs(small_model, image_directory, tmp_path, caplog):
    path, options = small_model
    directory = shutil.copytree(image_directory, tmp_path / "image_directory")

    def convert_and_get_log():
        caplog.clear()
        with caplog.at_level("INFO", "edgepose"):
            convert(path, tmp_path / "out.onnx", calib=directory, **options)
        return caplog.text

    assert "wrote the scale table" in convert_and_get_log()
    assert "reusing" in convert_and_get_log()
    cv2.imwrite(str(directory / "<b>3-0.jpg"), cv2.imread(str(directory / "<b>3-0.jpg"))[:-8])
    assert "the calibration images have changed" in convert_and_get_log()
    write_recipe(options["recipe"], decoder="heatmap", mean=[0.5, 0.5, 0.5])
    assert "the pre-processing" in convert_and_get_log()
    model = onnx.load(str(path))
    change_constant(model, "w3", lambda w: w + 1e-4 * (np.arange(w.size) == 5).reshape(w.shape))
    onnx.save(model, str(path))
    with pytest.raises(edgepose.InputError, match="stale: the weights have changed"):
        convert(path, tmp_path / "out.onnx", precision="int8", **options)
    assert "the weights have changed" in convert_and_get_log()


def test_interrupted_calibration_modifies_no_files(cli, image_directory, tmp_path, monkeypatch):
    def iter_until_interrupt(dataset, spec):
        for index, inputs in enumerate(calibration_images.iter_network_inputs(dataset, spec)):
            if index == 3:
                raise KeyboardInterrupt
            yield inputs

    monkeypatch.setattr(int8, "iter_network_inputs", iter_until_interrupt)
    (tmp_path / "pose.onnx").write_text("earlier")
    assert (
        cli("convert", "ds-hourglass", "-o", tmp_path / "pose.onnx", "--calib", image_directory, "--size", 256).status
        == 130
    )
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("pose.onnx", "earlier")]


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (lambda person_frame: [], "no images"),
        (lambda person_frame: [np.roll(person_frame, n, 1) for n in range(5)], "too few"),
        (lambda person_frame: [person_frame] * 40, "1 different"),
        (lambda person_frame: [np.full_like(person_frame, 5 * n) for n in range(40)], "no people"),
    ],
)
def test_insufficient_calibration_data_is_rejected(cli, tmp_path, person_frame, frames, message):
    for index, frame in enumerate(frames(person_frame)):
        cv2.imwrite(str(tmp_path / f"{index}.jpg"), frame)
    assert message in cli.refused(
        "convert", "ds-hourglass", "-o", tmp_path / "pose.onnx", "--calib", tmp_path, "--size", 128
    )


@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_images(tmp_path, person_frame):
    model = editing.read_onnx(HOURGLASS_ONNX)
    editing.set_spec(model, editing.read_spec(model).resized(64))
    peaks = []
    for count in (60, 600):
        frames = [np.roll(person_frame[::4, ::4], (n // 50, n % 50), (0, 1)) for n in range(count)]
        dataset = calibration_images.open_dataset(
            write_video(tmp_path / f"{count}.avi", frames), editing.read_spec(model), count
        )
        del frames
        tracemalloc.start()
        int8.measure_scales(Networks(model), int8.CalibrationData.split(dataset), [])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.slow
def test_tight_tolerance_keeps_sensitive_layers_in_fp16_and_reports_them(
    cli, image_directory, tmp_path, sensitive_layer
):
    pytest.importorskip("torch")
    stdout = cli.succeeds(
        "convert", "-o", tmp_path / "pose.onnx", "--calib", image_directory, "--stages", 1, "--size", 192,
        "--tolerance", 3, "--report", tmp_path / "report.html", "--json", tmp_path / "report.json",
    )  # fmt: skip
    layers = [
        layer
        for layer in json.loads((tmp_path / "report.json").read_text())["layers"]
        if layer["int8_cost_percent"] is not None
    ]
    fp16_costs, int8_costs = (
        [layer["int8_cost_percent"] for layer in layers if layer["precision"] == precision]
        for precision in ("fp16", "int8")
    )
    assert fp16_costs and int8_costs and min(fp16_costs) >= max(int8_costs)
    assert f"{len(fp16_costs)} layers were left in FP16" in stdout
    page = (tmp_path / "report.html").read_text()
    assert all(
        part in page
        for part in ("Error by keypoint", "Error by layer", "left_wrist", "data:image/jpeg", "multiply-adds")
    )
    assert "<b>" not in page and not re.search(r"https?:|<script|<link", page)


@pytest.mark.slow
def test_a_failed_final_check_keeps_more_layers_in_fp16(image_directory, tmp_path, monkeypatch, sensitive_layer):
    pytest.importorskip("torch")

    def choose_no_layers(model, table, evaluator):
        return {
            name: float(name == sensitive_layer) for name in find_quantisable_layers(model, set(table.fp32_nodes))
        }, []

    monkeypatch.setattr("edgepose.conversion.int8.choose_fp16_layers", choose_no_layers)
    report = convert("ds-hourglass", tmp_path / "pose.onnx", calib=image_directory, stages=1, size=192)
    table = ScaleTable.load(tmp_path / "pose.scales.json")
    assert report.checks[-1].passed and sensitive_layer in table.fp16_layers
    assert len(table.fp16_layers) < len(table.layer_costs)


@pytest.mark.integration
def test_the_dla_gets_a_cache_of_every_tensor_and_no_qdq(dla_board, tmp_path):
    fake = dla_board
    convert("ds-hourglass", tmp_path / "pose.engine", precision="int8", dla=1, verify=False)
    (build,) = fake.state.builds
    assert build.config.DLA_core == 1 and {"INT8", "FP16", "GPU_FALLBACK"} <= build.config._flags
    assert not build.config._profile and not find_int8_layers(build.network._model)
    header, *lines = build.config.int8_calibrator.read_calibration_cache().decode().splitlines()
    cache = {
        name: struct.unpack(">f", bytes.fromhex(bits))[0] for name, bits in (line.rsplit(": ", 1) for line in lines)
    }
    assert header == "TRT-8502-EntropyCalibration2"
    assert cache == pytest.approx(ScaleTable.load(HOURGLASS_SCALES).scales)
    assert cache.keys() == {name for graph_node in build.network._model.graph.node for name in graph_node.output}
    with pytest.raises(edgepose.BackendError, match="no DLA core 2"):
        convert("ds-hourglass", tmp_path / "pose.engine", precision="int8", dla=2)


def test_the_cache_header_follows_tensorrts_numbering(quantised):
    assert build_calibration_cache(quantised, "10.7.0.23").startswith(b"TRT-100700-")


@pytest.mark.integration
def test_tensorrt_8_and_10_get_opset_17_and_11_gets_fp16_qdq(fake_all_versions, tmp_path):
    fake = fake_all_versions
    convert("ds-hourglass", tmp_path / "pose.engine", precision="int8", verify=False)
    model = fake.state.builds[0].network._model
    is_weakly_typed = fake.name != "fake-desktop"
    scales = {value.dtype.name for name, value in editing.get_constants(model).items() if "/scale" in name}
    assert (editing.get_opset(model), scales) == ((17, {"float32"}) if is_weakly_typed else (19, {"float16"}))
    assert ("INT8" in fake.state.builds[0].config._flags) == is_weakly_typed


@pytest.mark.parametrize(("int8_ms", "warned"), [(4.0, True), (1.0, False)])
def test_the_report_warns_when_int8_is_no_faster(int8_ms, warned):
    report = Report(Path(), Path(), ModelSpec(precision="int8"), [], milliseconds={"int8": int8_ms, "fp16": 2.0})
    assert ("no faster than FP16" in " ".join(report.lines())) == warned


@pytest.mark.gpu
def test_the_engine_inspector_shows_int8_convolutions(real_gpu, real_builder, quantised):
    from edgepose.conversion.engine_builder import EngineBuilder

    trt = real_builder.trt
    plan = EngineBuilder().build(quantised, inspectable=True).plan
    with real_gpu.activate_context():
        runtime = trt.Runtime(real_builder.logger)
        engine = runtime.deserialize_cuda_engine(plan)
        layers = json.loads(engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON))
        del engine, runtime
    convolutions = [
        layer for layer in layers["Layers"] if "conv" in json.dumps(layer).lower() and "/se/" not in layer["Name"]
    ]
    assert sum("int8" in json.dumps(layer["Inputs"]).lower() for layer in convolutions) > len(convolutions) / 2
