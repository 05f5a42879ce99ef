"""deploy/deepstream's configuration and coordinate mapping, on an emulation of nvinfer. DeepStream is not run."""

import configparser
import shlex
import subprocess
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest

from edgepose import PoseEstimator, Poses
from tests.support.guides import ROOT, list_commands

pytestmark = pytest.mark.slow

GUIDE = "deepstream.md"
CONFIG_PATH = Path("deploy/deepstream/nvinfer.txt")
OUTPUT_NAMES = ["keypoints", "keypoint_scores", "scores", "boxes"]


@pytest.fixture
def config():
    parser = configparser.ConfigParser()
    parser.read_string((ROOT / CONFIG_PATH).read_text())
    return parser["property"]


def emulate_preprocessing(frame, input_size, config):
    """Return the (1, 3, height, width) tensor for the BGR `frame`, by the rules of DeepStream 9.2's nvinfer."""
    source = frame[: frame.shape[0] & ~1, : frame.shape[1] & ~1]
    height, width = input_size
    if config.getboolean("maintain-aspect-ratio", False):
        proportional_height = width * source.shape[0] / source.shape[1]
        if proportional_height <= height:
            height = int(proportional_height)
        else:
            width = int(height * source.shape[1] / source.shape[0])
    is_symmetric = config.getboolean("symmetric-padding", False)
    top = (input_size[0] - height) // 2 if is_symmetric else 0
    left = (input_size[1] - width) // 2 if is_symmetric else 0
    interpolation = cv2.INTER_LINEAR if config.getint("scaling-filter", 6) == 1 else cv2.INTER_NEAREST
    canvas = np.zeros((*input_size, 3), np.float32)
    canvas[top : top + height, left : left + width] = cv2.resize(source, (width, height), interpolation=interpolation)
    if config.getint("model-color-format", 0) == 0:
        canvas = canvas[..., ::-1]
    return np.ascontiguousarray(canvas.transpose(2, 0, 1)[None] * config.getfloat("net-scale-factor", 1))


@pytest.fixture
def map_outputs(shared_files, config, tmp_path):
    """Return a function that maps output tensors to `Poses` with the example's C++ code."""

    def compile_program(path):
        flags = ["-std=c++17", "-Wall", "-Wextra", "-Wconversion", "-Werror", "-Iexamples/cpp/include"]
        command = ["g++", *flags, "-Ideploy/deepstream", "tests/support/nvinfer_mapping.cpp", "-o", path]
        subprocess.run(command, cwd=ROOT, check=True)

    program = shared_files.get_or_create("nvinfer_mapping", compile_program)

    def run(outputs, input_size, frame_size):
        np.concatenate([np.ravel(output) for output in outputs]).astype(np.float32).tofile(tmp_path / "outputs")
        flags = (config["maintain-aspect-ratio"], config["symmetric-padding"])
        arguments = (tmp_path / "outputs", *outputs[0].shape[1:3], *input_size, *flags, *frame_size)
        poses = Poses.from_json(subprocess.check_output([program, *map(str, arguments)]))
        assert poses.time == 1.5
        return poses

    return run


def test_nvinfer_attaches_the_tensors_and_builds_no_engine(config):
    assert (config["network-type"], config["output-tensor-meta"], config["process-mode"]) == ("100", "1", "1")
    assert config.getint("gie-unique-id") > 0
    assert not {"onnx-file", "offsets", "mean-file", "custom-lib-path"} & set(config)


def test_the_guides_model_gives_pythons_keypoints(config, map_outputs, cli, person_frame, tmp_path):
    """Only `convert` can run here, and it writes an ONNX file instead of the engine."""
    convert_command, *_, run_command = map(shlex.split, list_commands(GUIDE))
    assert str(CONFIG_PATH) in run_command
    output_index = convert_command.index("-o") + 1
    assert Path(convert_command[output_index]) == CONFIG_PATH.with_name(config["model-engine-file"])
    convert_command[output_index] = tmp_path / "pose.onnx"
    cli.succeeds(*convert_command[1:], "--no-verify")

    session = onnxruntime.InferenceSession(tmp_path / "pose.onnx")
    (model_input,) = session.get_inputs()
    assert (model_input.type, model_input.shape[:2]) == ("tensor(float)", [config.getint("batch-size"), 3])
    input_size = model_input.shape[2:]
    # nvinfer halves the stream's frame exactly, to `image`, and pads it with `margin` columns on both sides.
    margin = 100
    image = cv2.resize(person_frame, input_size[::-1])[:, margin:-margin]
    frame = image.repeat(2, axis=0).repeat(2, axis=1)
    outputs = session.run(OUTPUT_NAMES, {"frame": emulate_preprocessing(frame, input_size, config)})
    poses = map_outputs(outputs, input_size, frame.shape[:2])
    with PoseEstimator(tmp_path / "pose.onnx", backend="onnxruntime") as estimator:
        expected = estimator(np.pad(image, [(0, 0), (margin, margin), (0, 0)]))
    assert len(poses) == len(expected) == 1
    np.testing.assert_allclose(poses.keypoints, (expected.keypoints - (margin, 0)) * 2 + 0.5, atol=0.05)


@pytest.mark.parametrize(("maintain_aspect_ratio", "symmetric_padding"), ["11", "10", "01"])
def test_the_mapping_inverts_the_scaling_and_padding(config, map_outputs, maintain_aspect_ratio, symmetric_padding):
    """Each pixel of the frame holds its own coordinates, so the tensor holds the expected result of the mapping."""
    config.update({"maintain-aspect-ratio": maintain_aspect_ratio, "symmetric-padding": symmetric_padding})
    input_size = (360, 640)
    for height, width in [(360, 640), (1080, 1920), (1920, 1080), (481, 643), (301, 1001), (120, 160)]:
        rows, columns = np.mgrid[:height, :width].astype(np.float32)
        tensor = emulate_preprocessing(np.dstack([columns, rows, rows * 0]), input_size, config)[0]
        is_interior = (tensor[0] > 1) & (tensor[1] > 1) & (tensor[0] < width - 3) & (tensor[1] < height - 3)
        interior_points = np.argwhere(is_interior)[:, ::-1]
        points = interior_points[np.linspace(0, len(interior_points) - 1, 17).astype(int)]
        expected = tensor[:2, points[:, 1], points[:, 0]].T
        boxes = [[*points[0], *points[-1]], [-9, -9, 700, 400]]
        outputs = [np.array([[points, points]]), np.ones((2, 17)), [0.9, 0.8], boxes]
        poses = map_outputs(outputs, input_size, (height, width))
        np.testing.assert_allclose(poses.keypoints[0], expected, atol=0.01)
        np.testing.assert_allclose(poses.boxes[0], [*expected[0], *expected[-1]], atol=0.01)
        assert poses.boxes[1].tolist() == [0, 0, width - 1, height - 1]
