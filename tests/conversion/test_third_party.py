from pathlib import Path

import numpy as np
import onnx
import pytest

import edgepose
from edgepose import PoseEstimator, convert
from edgepose.conversion.verification.reference import open_simulated_runners
from edgepose.graph import editing
from edgepose.graph.fp16 import get_fp32_nodes
from edgepose.pipeline.single_network import Pipeline
from edgepose.pipeline.top_down import build_pipeline
from tests.conversion.real_models import HRNET_NAME, THIRD_PARTY_NAMES, make_hrnet_checkpoint
from tests.support.models import make_node, make_red_spot_image, write_recipe, write_third_party_onnx

RECIPES = Path(__file__).parents[2] / "conversion"
REDNESS = np.array([1.0, 0, -1]).reshape(1, 3, 1, 1)  # of an RGB input


def make_float_weights(**weights):
    return {name: np.asarray(value, np.float32) for name, value in weights.items()}


def write_overflowing_simcc_model(path, keypoint_count):
    """Write a model whose head divides by an L2 norm, as RTMPose's does, with a sum of squares far above 65504."""
    nodes = [make_node("Conv", ["image", "red"], "redness"), make_node("Relu", ["redness"], "spot")]
    weights = make_float_weights(red=np.repeat(400 * REDNESS, keypoint_count, 0))
    for axis, name, length in ((2, "x", 48), (3, "y", 64)):
        weights.update({**make_float_weights(**{f"{name}_bins": np.eye(length)}), f"{name}_axis": np.array([2])})
        nodes += [
            make_node("ReduceMax", ["spot"], f"{name}_line", axes=[axis], keepdims=0),
            make_node("Mul", [f"{name}_line"] * 2, f"{name}_squares"),
            make_node("ReduceSum", [f"{name}_squares", f"{name}_axis"], f"{name}_sum"),
            make_node("Sqrt", [f"{name}_sum"], f"{name}_root"),
            make_node("Add", [f"{name}_root", "one"], f"{name}_norm"),
            make_node("Div", [f"{name}_line", f"{name}_norm"], f"{name}_unit"),
            make_node("MatMul", [f"{name}_unit", f"{name}_bins"], name),
        ]
    return write_third_party_onnx(path, nodes, {**weights, **make_float_weights(one=1)}, {"x": 3, "y": 3})


def test_overflowing_simcc_norm_stays_fp32(tmp_path):
    (tmp_path / "face.json").write_text(str({"joints": list(range(38))}).replace("'", '"'))
    recipe = write_recipe(tmp_path / "r.toml", decoder="simcc", skeleton="face.json", threshold=0.1)
    convert(write_overflowing_simcc_model(tmp_path / "m.onnx", 38), tmp_path / "half.onnx", recipe=recipe, tolerance=5)
    fp16_model = editing.read_onnx(tmp_path / "half.onnx")
    assert {"x_squares", "x_sum", "x_root"} <= get_fp32_nodes(fp16_model) and "spot" not in get_fp32_nodes(fp16_model)
    poses = build_pipeline(open_simulated_runners([fp16_model]))(
        make_red_spot_image((200, 200), 90, 120, 3), [[70, 85, 108, 136]]
    )
    assert poses.keypoints.shape == (1, 38, 2) and np.abs(poses.keypoints - (90, 120)).max() < 1


@pytest.mark.parametrize("recipe_name", ["vitpose", "tinypose", "rtmpose"])
def test_builtin_recipes_locate_red_spot_with_synthetic_weights(tmp_path, recipe_name):
    if recipe_name == "rtmpose":
        path = write_overflowing_simcc_model(tmp_path / "m.onnx", 17)
    else:
        # The Identity represents any first node that normalisation cannot be folded into.
        nodes = [make_node("Identity", ["image"], "same"), make_node("Conv", ["same", "red"], "heatmaps")]
        path = write_third_party_onnx(
            tmp_path / "m.onnx", nodes, make_float_weights(red=np.repeat(REDNESS / 5, 17, 0)), {"heatmaps": 4}
        )
    with PoseEstimator(path, recipe=RECIPES / f"{recipe_name}.toml", backend="onnxruntime") as estimator:
        poses = estimator(make_red_spot_image((200, 200), 90, 120, 3), boxes=[[70, 85, 108, 136], [60, 100, 100, 150]])
    assert np.abs(poses.keypoints - (90, 120)).max() < 0.7


def test_onnx_file_matching_no_recipe_is_rejected(cli, tmp_path, sample_path):
    path = write_third_party_onnx(tmp_path / "m.onnx", [make_node("Relu", ["image"], "out")], {}, {"out": 4})
    assert "--recipe" in cli.refused("run", sample_path, "--model", path)
    for recipe_name in ("tinypose", "rtmpose", "yolo-pose", "yolox"):
        cli.refused("convert", path, "-o", tmp_path / "out.onnx", "--recipe", RECIPES / f"{recipe_name}.toml")
    grey = write_third_party_onnx(
        tmp_path / "grey.onnx", [make_node("Relu", ["image"], "out")], {}, {"out": 4}, (1, 1, 64, 48)
    )
    assert "fits no recipe" in cli.refused("info", grey, "--recipe", RECIPES / "tinypose.toml")


@pytest.mark.parametrize(
    "text", ["[model]\ndecodr = 'yolo'", "[convert]\nbatch = 'two'", "precision = 'int8'", "[convert"]
)
def test_invalid_recipe_error_names_file(cli, tmp_path, text):
    (tmp_path / "r.toml").write_text(text)
    assert "r.toml" in cli.refused("convert", "-o", tmp_path / "out.onnx", "--recipe", tmp_path / "r.toml")


def test_external_weights_are_reread_on_every_load(tmp_path):
    nodes = [make_node("Conv", ["image", "red"], "heatmaps")]
    scores = []
    for gain in (0.1, 0.2):
        path = write_third_party_onnx(
            tmp_path / "m.onnx", nodes, make_float_weights(red=np.repeat(REDNESS * gain, 17, 0)), {"heatmaps": 4}
        )
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(onnx.load(str(path)), str(path), save_as_external_data=True, location="weights", size_threshold=0)
        estimator = PoseEstimator(path, recipe=RECIPES / "tinypose.toml", backend="onnxruntime")
        scores.append(estimator(make_red_spot_image((99, 99), 50, 50, 9), boxes=[[30, 20, 70, 80]]).scores[0])
    assert scores[1] == pytest.approx(2 * scores[0], rel=1e-3)


@pytest.mark.integration
@pytest.mark.parametrize("detector", ["bundled", "yolox-nano.onnx"])
def test_real_models_agree_on_sample_image(data, person_frame, detector):
    models = data / "models"
    yolo = PoseEstimator(models / "yolo11n-pose.onnx")(person_frame)
    detector = detector if detector == "bundled" else models / detector
    with PoseEstimator(
        models / "tinypose-256x192.onnx", recipe=RECIPES / "tinypose.toml", detector=detector
    ) as top_down:
        poses = top_down(person_frame)
        assert len(top_down(np.zeros_like(person_frame))) == 0
    assert len(poses) == len(yolo) == 1
    np.testing.assert_allclose(poses.keypoints[0, :3], yolo.keypoints[0, :3], atol=12)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", THIRD_PARTY_NAMES)
def test_real_builder_accepts_real_models(real_models, real_builder, tmp_path, name, precision):
    source = real_models.get_int8_path(name) if precision == "int8" else real_models.get_fp32_path(name)
    report = convert(source, tmp_path / "m.engine", precision=precision, verify=precision == "fp16")
    assert report.tensorrt == real_builder.name and (precision == "fp16" or report.int8_share > 0.7)


@pytest.mark.slow
def test_fusion_hrnet_exports_exactly(real_models, person_frame):
    checkpoint = make_hrnet_checkpoint()
    from edgepose.networks.runner import TorchRunner

    model = editing.read_onnx(real_models.get_fp32_path(HRNET_NAME))
    pipelines = (
        build_pipeline(open_simulated_runners([model])),
        Pipeline(TorchRunner(checkpoint.network, checkpoint.spec)),
    )
    for pipeline in pipelines:
        pipeline(person_frame, [[200, 60, 560, 570], [400, 150, 440, 200], [410, 170, 425, 190]])
    np.testing.assert_allclose(*(pipeline.runner.run()[0] for pipeline in pipelines), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_fusion_hrnet_builds_with_dynamic_batch(real_models, real_builder, tmp_path, precision):
    source = real_models.get_int8_path(HRNET_NAME) if precision == "int8" else real_models.get_fp32_path(HRNET_NAME)
    report = convert(source, tmp_path / "m.engine", precision=precision, verify=False)
    assert report.spec.max_batch == 4 and (precision == "fp16" or report.int8_share > 0.9)


def test_static_third_party_graph_cannot_be_resized(tmp_path):
    path = write_overflowing_simcc_model(tmp_path / "m.onnx", 17)
    with pytest.raises(edgepose.ModelError, match="64x48 only"):
        convert(path, tmp_path / "out.onnx", size="128x96", recipe=RECIPES / "rtmpose.toml")
