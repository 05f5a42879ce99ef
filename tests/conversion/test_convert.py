import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import edgepose
from edgepose import PoseEstimator, convert
from edgepose.conversion import fp16
from edgepose.conversion.verification.oks_error import measure_oks_error
from edgepose.conversion.verification.reference import open_simulated_runners
from edgepose.graph import editing
from edgepose.graph.fp16 import convert_to_fp16, get_fp32_nodes
from edgepose.graph.models import read_graphs
from edgepose.model_files.onnx_file import OnnxNetwork
from edgepose.model_files.recipes import read_recipes
from edgepose.pipeline.single_network import Pipeline
from tests.conversion.tensorrt_8_5 import find_parser_errors
from tests.support.files import HOURGLASS_CHECKPOINT, HOURGLASS_ONNX
from tests.support.models import change_constant, make_node, write_edited_hourglass
from tests.support.people import create_standing_poses

ROOT = Path(__file__).parents[2]


def assert_stored_form(path):
    model = onnx.load(str(path))
    onnx.checker.check_model(model, full_check=True)
    assert (editing.get_opset(model), model.ir_version) == (17, 8)
    (frame,) = model.graph.input
    assert frame.type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert frame.type.tensor_type.shape.dim[3].dim_value == 3
    assert not {"BatchNormalization", "Identity", "Constant"} & {node.op_type for node in model.graph.node}
    return model


@pytest.mark.integration
def test_bundled_onnx_matches_bundled_checkpoint(tmp_path, person_frame):
    pytest.importorskip("torch")
    report = convert(HOURGLASS_CHECKPOINT, tmp_path / "pose.onnx", precision="fp32")
    assert report.passed and report.checks[0].oks_error.person_count > 15
    assert [path.name for path in tmp_path.iterdir()] == ["pose.onnx"]
    actual, shipped = (editing.read_spec(assert_stored_form(path)) for path in (tmp_path / "pose.onnx", HOURGLASS_ONNX))
    assert replace(actual, fp16_on_load=True) == shipped and not actual.fp16_on_load
    converted = PoseEstimator(tmp_path / "pose.onnx", backend="onnxruntime")
    np.testing.assert_allclose(
        converted(person_frame).keypoints,
        PoseEstimator("ds-hourglass", backend="onnxruntime")(person_frame).keypoints,
        atol=0.05,
    )


@pytest.mark.integration
def test_fp16_conversion_at_fixed_size_from_onnx(cli, tmp_path, person_frame):
    assert "FP16 graph" in cli.succeeds("convert", "ds-hourglass", "-o", tmp_path / "pose.onnx", "--size", "192x320")
    model = assert_stored_form(tmp_path / "pose.onnx")
    assert [dimension.dim_value for dimension in model.graph.input[0].type.tensor_type.shape.dim] == [1, 192, 320, 3]
    assert (tmp_path / "pose.onnx").stat().st_size < 0.6 * HOURGLASS_ONNX.stat().st_size
    assert PoseEstimator(tmp_path / "pose.onnx")(person_frame)[0]["nose"][:2] == pytest.approx((425, 189), abs=12)
    assert convert(tmp_path / "pose.onnx", tmp_path / "again.onnx", precision="fp32").passed


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["single", "no_se", "mix", "bottleneck"])
def test_truncated_variant_exports_exactly_and_builds(real_builder, tmp_path, variant):
    torch = pytest.importorskip("torch")
    from edgepose.backends.onnxruntime.runner import OnnxRuntimeRunner
    from edgepose.core.skeletons import MPII16
    from edgepose.networks.checkpoint import Checkpoint
    from edgepose.networks.registry import build_network, create_hourglass_spec
    from edgepose.networks.runner import normalize_frames

    spec = create_hourglass_spec(MPII16, variant, 3, multi_person=variant != "no_se").resized("64x128")
    network = build_network(spec).eval()
    Checkpoint(network, spec).save(tmp_path / "m.pt")
    convert(tmp_path / "m.pt", tmp_path / "m.onnx", precision="fp32", stages=2, verify=False)
    runner = OnnxRuntimeRunner(OnnxNetwork.parse((tmp_path / "m.onnx").read_bytes()))
    (frames,) = runner.get_input_buffers(spec.input_shapes(1))
    frames[:] = np.random.default_rng(0).integers(0, 256, frames.shape)
    for actual, expected in zip(
        runner.run(), network.forward_all_stages(normalize_frames(torch.from_numpy(frames), spec))[1]
    ):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-3 * float(expected.detach().abs().max()))
    assert convert(tmp_path / "m.onnx", tmp_path / "m.engine", verify=False).tensorrt == real_builder.name


@pytest.mark.integration
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_real_builder_creates_engine(cli, real_builder, tmp_path, precision):
    output = cli.succeeds("convert", "ds-hourglass", "-o", tmp_path / "pose.engine", "--precision", precision)
    metadata = json.loads(cli.succeeds("info", tmp_path / "pose.engine", "--json", "-"))
    assert (tmp_path / "pose.engine").stat().st_size > 500_000
    assert (metadata["tensorrt"], metadata["spec"]["precision"]) == (real_builder.name, precision)
    assert metadata["verified"] == (metadata["gpu"] is not None) == ("unverified" not in output)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_cascade_networks_build_and_are_compatible_with_tensorrt_8_5(cli, real_builder, tmp_path, precision):
    cli.succeeds("convert", "-o", tmp_path / "pose.engine", "--precision", precision)  # this verifies the graphs
    cli.succeeds("convert", "-o", tmp_path / "pose.onnx", "--precision", precision, "--no-verify")
    graphs = read_graphs((tmp_path / "pose.onnx").read_bytes(), tmp_path / "pose.onnx")
    assert [find_parser_errors(graph) for graph in graphs] == [[], []]
    assert [plan.stat().st_size > 500_000 for plan in tmp_path.glob("*.engine")] == [True, True]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_engine_is_verified_on_gpu(real_gpu, real_builder, tmp_path, precision):
    assert convert("ds-hourglass", tmp_path / "pose.engine", precision=precision).engine_verified


def add_white_frame_overflow(model, convolutions):
    """Add a term that is multiplied by zero, and exceeds 65504 only when the whole frame is bright."""
    for name, value in {"bright": 120.0, "large": 2000.0, "nothing": 0.0}.items():
        editing.add_constant(model, name, value)
    editing.add_constant(model, "mixing", np.ones((3, 3, 4, 4)) / 48)
    centred = convolutions[0].input[0]
    nodes = list(model.graph.node)
    overflow_nodes = [
        make_node("GlobalAveragePool", [centred], "level"),
        make_node("Sub", ["level", "bright"], "excess"),
        make_node("Relu", ["excess"], "white"),
        make_node("Mul", ["white", "large"], "scaled"),
        make_node("Mul", ["scaled", "large"], "huge"),
        make_node("Mul", ["huge", "nothing"], "zero"),
        make_node("Add", [centred, "zero"], "same"),
    ]
    convolutions[0].input[0] = "same"
    index = nodes.index(convolutions[0])
    editing.set_nodes(model, nodes[:index] + overflow_nodes + nodes[index:])


@pytest.mark.integration
def test_node_that_overflows_on_white_frame_stays_fp32(tmp_path):
    source = write_edited_hourglass(tmp_path / "source.onnx", add_white_frame_overflow)
    assert convert(source, tmp_path / "pose.onnx", size=256).passed
    fp32_names = get_fp32_nodes(editing.read_onnx(tmp_path / "pose.onnx"))
    assert {"huge", "zero"} <= fp32_names and "white" not in fp32_names


@pytest.mark.slow
def test_verification_detects_fp16_overflow(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(fp16, "find_fp16_unsafe_nodes", lambda model, magnitudes: set())
    source = write_edited_hourglass(tmp_path / "source.onnx", add_white_frame_overflow)
    result = cli("convert", source, "-o", tmp_path / "pose.onnx", "--size", 256)
    assert result.status == 1 and "NaN or infinity" in result.err and "a white frame" in result.err
    assert not (tmp_path / "pose.onnx").exists()


def test_simulated_runner_applies_fp16_rounding(person_frame):
    (runner,) = open_simulated_runners([convert_to_fp16(editing.read_onnx(HOURGLASS_ONNX), set())])
    Pipeline(runner)(person_frame)
    heatmaps = runner.run()[0]
    assert heatmaps.max() > 0.3 and np.array_equal(heatmaps, heatmaps.astype(np.float16))


def test_failed_verification_preserves_existing_engine(cli, install_fake, tiny_cascade, tmp_path):
    fake = install_fake("fake-desktop")
    path = tmp_path / "out" / "pose.engine"
    assert "the engine loses" in cli.succeeds("convert", tiny_cascade, "-o", path)
    original_files = {file: file.read_bytes() for file in path.parent.iterdir()}
    fake.state.spoil = lambda maps: np.roll(maps, 1, 3)
    result = cli("convert", tiny_cascade, "-o", path, "--report", tmp_path / "why.html")
    assert result.status == 1 and "the engine loses" in result.err and "worst" in result.err
    assert original_files == {file: file.read_bytes() for file in path.parent.iterdir()}
    assert "failed" in (tmp_path / "why.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corrupt_output", "message"),
    [
        (lambda maps: maps * (0.6 if maps.shape[1] == 34 else 1), "the grouping offsets differ"),
        (
            lambda maps: maps * (np.arange(18) != 15)[:, None, None] if maps.shape[1] == 18 else maps,
            "one keypoint's OKS loss is too high",
        ),
    ],
)
def test_errors_masked_by_overall_metric_are_reported(install_fake, tmp_path, corrupt_output, message):
    install_fake("fake-desktop").state.spoil = corrupt_output
    with pytest.raises(edgepose.VerificationError, match=message):
        convert("ds-hourglass", tmp_path / "pose.engine", precision="fp32", tolerance=10)


@pytest.mark.integration
def test_model_without_detections_is_rejected_by_default(cli, tmp_path):
    def suppress_heatmaps(model, convolutions):
        change_constant(model, editing.get_producers(model)["heatmaps"].input[2], lambda bias: bias - 5)

    source = write_edited_hourglass(tmp_path / "blind.onnx", suppress_heatmaps)
    assert "--check-images" in cli.refused("convert", source, "-o", tmp_path / "pose.onnx", "--size", 128)


def test_missing_and_extra_people_increase_oks_error():
    two_people = create_standing_poses((100, 200), (400, 200))
    one_person = create_standing_poses((400, 200))
    assert measure_oks_error(two_people, two_people[::-1], 0.2).percent == 0
    missing_error = measure_oks_error(two_people, one_person, 0.2)
    extra_error = measure_oks_error(one_person, two_people, 0.2)
    assert (missing_error.percent, missing_error.missing_count, extra_error.percent, extra_error.extra_count) == (
        pytest.approx(50),
        1,
        pytest.approx(50),
        1,
    )
    assert (
        measure_oks_error(
            create_standing_poses((9, 9), score=0.201), create_standing_poses((9, 9), score=0.199), 0.2
        ).percent
        == 0
    )
    assert measure_oks_error(one_person, create_standing_poses((400, 200), score=0.15), 0.2).percent > 50


def test_workspace_fits_free_memory_and_timing_cache_is_reused(fake, tiny_cascade, tmp_path, monkeypatch):
    fake.cuda.free_bytes = 700 << 20
    (tmp_path / "meminfo").write_text("MemAvailable: 716800 kB\n")
    monkeypatch.setattr("edgepose._system.memory._MEMINFO", tmp_path / "meminfo")
    for _ in range(2):
        convert(tiny_cascade, tmp_path / "pose.engine", workspace=4096, verify=False)
    first, second = (build.config for build in fake.state.builds[::2])  # the detector of each conversion
    assert 0 < first._workspace < 700 << 20
    assert (first._timings, second._timings) == (b"", b"++")
    fake.state.fail_build = True
    with pytest.raises(edgepose.BackendError, match=r"out of memory.*`batch`.*`workspace`"):
        convert(tiny_cascade, tmp_path / "pose.engine", verify=False)


@pytest.mark.integration
def test_precision_flags_and_constraints_are_set_only_before_tensorrt_11(fake_all_versions, tmp_path):
    fake = fake_all_versions
    source = write_edited_hourglass(tmp_path / "source.onnx", add_white_frame_overflow)
    convert(source, tmp_path / "pose.engine", size=128, verify=False)
    (build,) = fake.state.builds
    fp32_layers = {
        layer.name for layer in build.network._layers if getattr(layer, "precision", None) == fake.trt.float32
    }
    if fake.name != "fake-desktop":
        assert {"FP16", "OBEY_PRECISION_CONSTRAINTS"} <= build.config._flags
        assert fp32_layers and fp32_layers == get_fp32_nodes(build.network._model)
    else:
        assert build.config._flags == {"TF32"} and not fp32_layers


@pytest.mark.parametrize("device", ["orin-nano", "orin-nx", "agx-orin", "xavier-nx", "desktop"])
def test_arguments_override_device_recipe_options(install_fake, tiny_cascade, tmp_path, device):
    fake = install_fake("fake-jetpack-5")
    recipe = ROOT / "conversion" / f"{device}.toml"
    fake.cuda.free_bytes = 64 << 30
    report = convert(tiny_cascade, tmp_path / "pose.engine", recipe=recipe, precision="fp32", verify=False)
    assert (report.spec.precision, read_recipes(recipe).convert["precision"]) == ("fp32", "fp16")
    assert fake.state.builds[0].config._workspace == read_recipes(recipe).convert["workspace"] << 20
