"""examples/cpp, built by the commands of its guide and run on the real ONNX Runtime. The TensorRT runner is not run."""

import io
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

onnx = pytest.importorskip("onnx")

from onnx import TensorProto, helper, numpy_helper

from edgepose import PoseEstimator, Poses, read_image
from tests.support.end_to_end_files import get_end_to_end_path, resize_to_frame
from tests.support.guides import ROOT, list_blocks, list_commands

pytestmark = pytest.mark.slow

GUIDE = "cpp.md"
INSTALL_PREFIXES = ("sudo apt install", "micromamba create")  # .ci/run installs the same packages
TENSORRT_MARKERS = ("cpp-tensorrt", "pose.engine")
PROGRAM = "build/cpp/pose_onnxruntime"
ECHO_SIZE = (24, 40)


def run_shell(command, directory):
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": search_path, "PWD": str(directory), "CXXFLAGS": "-Werror"}
    result = subprocess.run(command, shell=True, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"


@pytest.fixture(scope="module")
def guide_directory(shared_files):
    """Return a directory, laid out as the repository, in which the guide's ONNX Runtime commands have run."""
    prefix = os.environ.get("EDGEPOSE_ONNXRUNTIME_CPP")
    if not prefix:
        pytest.skip("EDGEPOSE_ONNXRUNTIME_CPP does not name an installation of onnxruntime-cpp")

    def run_guide(path):
        directory = path.with_suffix(".partial")
        (directory / "build").mkdir(parents=True)
        (directory / "build/onnxruntime").symlink_to(Path(prefix).resolve())
        for name in ("examples", "edgepose"):
            (directory / name).symlink_to(ROOT / name)
        for command in list_commands(GUIDE):
            if not command.startswith(INSTALL_PREFIXES) and not any(marker in command for marker in TENSORRT_MARKERS):
                run_shell(f"{command} --no-verify" if command.startswith("edgepose convert") else command, directory)
        path.symlink_to(directory)

    return shared_files.get_or_create("cpp-guide", run_guide)


@pytest.fixture
def run_program(guide_directory):
    def run(*arguments, stdout=subprocess.PIPE):
        return subprocess.run([guide_directory / PROGRAM, *arguments], stdout=stdout, stderr=subprocess.PIPE, text=True)

    return run


def get_output(result):
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def get_error(result):
    assert result.returncode == 2 and not result.stdout, result
    assert result.stderr.startswith("edgepose: ") and result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def assert_matches_python(output, model_path, image_path, person_count):
    with PoseEstimator(model_path, backend="onnxruntime") as estimator:
        expected = estimator(read_image(image_path))
    actual = Poses.from_json(output)
    assert len(actual) == len(expected) == person_count
    assert np.linalg.norm(actual.keypoints - expected.keypoints, axis=-1).max(initial=0) < 0.1
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.1)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
    np.testing.assert_allclose(actual.keypoint_scores, expected.keypoint_scores, atol=1e-3)


def write_echo_model(path, frame_type=TensorProto.UINT8, frame_shape=(1, *ECHO_SIZE, 3), **constants):
    """Write a model whose one person's keypoints are the frame's bytes. `constants` add or replace other outputs."""
    keypoint_count = ECHO_SIZE[0] * ECHO_SIZE[1] * 3 // 2
    defaults = {
        "boxes": np.ones((1, 1, 4)),
        "scores": np.ones((1, 1)),
        "keypoint_scores": np.ones((1, 1, keypoint_count)),
    }
    arrays = {name: np.asarray(array, np.float32) for name, array in {**defaults, **constants}.items()}
    keypoints_shape = (1, 1, keypoint_count, 2)
    shapes = {**{name: array.shape for name, array in arrays.items()}, "keypoints": keypoints_shape}
    arrays["shape"] = np.array(keypoints_shape, np.int64)
    nodes = [
        *(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(arrays[name])) for name in arrays),
        helper.make_node("Cast", ["frame"], ["pixels"], to=TensorProto.FLOAT),
        helper.make_node("Reshape", ["pixels", "shape"], ["keypoints"]),
    ]
    inputs = [helper.make_tensor_value_info("frame", frame_type, frame_shape)]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
    graph = helper.make_graph(nodes, "echo", inputs, outputs)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def encode_noise(image_format, mode="RGB", size=ECHO_SIZE, orientation=1, **options):
    """Return an image file whose upright size is `size`."""
    stored_size = size[::-1] if orientation in (5, 6, 7, 8) else size
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*stored_size, 4), np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    image.convert(mode).save(file, image_format, exif=exif, **options)
    return file.getvalue()


@pytest.fixture
def echo_model(tmp_path):
    return write_echo_model(tmp_path / "echo.onnx")


@pytest.fixture
def noise_path(tmp_path):
    path = tmp_path / "noise.png"
    path.write_bytes(encode_noise("PNG"))
    return path


def test_ci_installs_the_packages_that_the_guide_names():
    apt_command, conda_command = (
        shlex.split(line) for line in list_commands(GUIDE) if line.startswith(INSTALL_PREFIXES)
    )
    script = (ROOT / ".ci/run").read_text()
    assert {*apt_command[3:], conda_command[-1]} <= set(script.replace('"', " ").split())
    assert "export EDGEPOSE_ONNXRUNTIME_CPP=" in script


def test_the_guides_commands_give_pythons_keypoints(guide_directory, sample_path):
    assert_matches_python((guide_directory / "poses.json").read_text(), guide_directory / "pose.onnx", sample_path, 1)


def test_two_people_and_an_empty_frame(run_program, guide_directory, sample_path, tmp_path):
    frame = Image.new("RGB", Image.open(sample_path).size, "grey")
    frame.save(tmp_path / "0.jpg")
    for left, factor in ((0, 2), (280, 3)):
        frame.paste(Image.open(sample_path).reduce(factor), (left, 100))
    frame.save(tmp_path / "2.jpg")
    for person_count in (0, 2):
        paths = (guide_directory / "pose.onnx", tmp_path / f"{person_count}.jpg")
        assert_matches_python(get_output(run_program(*paths)), *paths, person_count)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_reduced_precisions_give_pythons_keypoints(run_program, shared_files, person_frame, tmp_path, precision):
    paths = (get_end_to_end_path(shared_files, precision), tmp_path / "frame.jpg")
    cv2.imwrite(str(paths[1]), resize_to_frame(person_frame))
    assert_matches_python(get_output(run_program(*paths)), *paths, 1)


def test_the_guides_snippet_reuses_a_runner_on_strided_frames(guide_directory, sample_path, tmp_path):
    blocks = {language: body for language, _, body in list_blocks(GUIDE)}
    (tmp_path / "guide_snippet.hpp").write_text(blocks["cpp"])
    (tmp_path / "main.cpp").write_text((ROOT / "tests/support/cpp_application.cpp").read_text())
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    preamble = "cmake_minimum_required(VERSION 3.16)\nproject(application CXX)\nadd_executable(application main.cpp)\n"
    (tmp_path / "CMakeLists.txt").write_text(preamble + blocks["cmake"])
    prefix = shlex.quote(str(guide_directory / "build/onnxruntime"))
    run_shell(f"cmake -B build -DCMAKE_PREFIX_PATH={prefix} && cmake --build build", tmp_path)

    frame = read_image(sample_path)
    frames = np.pad([frame, frame * 0, frame], [(0, 0), (0, 0), (0, 7), (0, 0)], constant_values=255)
    frames.tofile(tmp_path / "frames.bgr")
    command = [tmp_path / "build/application", guide_directory / "pose.onnx", tmp_path / "frames.bgr"]
    output = get_output(subprocess.run([*command, str(frames.strides[1])], capture_output=True, text=True))
    x, y = json.loads((guide_directory / "poses.json").read_text())["people"][0]["keypoints"][0]
    nose_line = f"a nose at {x:.2f}, {y:.2f}"
    assert output.splitlines() == ["frame", nose_line, "frame", "frame", nose_line]

    result = subprocess.run([*command, "480"], capture_output=True, text=True)
    assert result.returncode == 2 and "row_stride is 480" in result.stderr and "1440 bytes" in result.stderr


def test_images_decode_to_the_pixels_of_read_image(run_program, echo_model, tmp_path):
    cases = [
        *({"image_format": name, "orientation": value} for name in ("JPEG", "PNG") for value in range(1, 10)),
        *({"image_format": "JPEG", "subsampling": value, "progressive": True} for value in range(3)),
        {"image_format": "JPEG", "mode": "L"},
        *({"image_format": "PNG", "mode": mode} for mode in ("1", "L", "LA", "P", "RGBA")),
    ]
    for options in cases:
        (tmp_path / "image").write_bytes(encode_noise(**options))
        (person,) = json.loads(get_output(run_program(echo_model, tmp_path / "image")))["people"]
        assert np.array_equal(np.ravel(person["keypoints"]), read_image(tmp_path / "image").ravel()), options


def test_the_class_of_a_model_with_several_is_printed(run_program, noise_path, tmp_path):
    model_path = write_echo_model(tmp_path / "classes.onnx", classes=[[2]])
    assert json.loads(get_output(run_program(model_path, noise_path)))["people"][0]["class"] == 2


def test_a_wrong_frame_size_is_refused(run_program, echo_model, sample_path):
    error = get_error(run_program(echo_model, sample_path))
    assert "takes 24x40" in error and "--frame 512x480" in error


def test_a_bad_image_is_refused(run_program, echo_model, tmp_path):
    jpeg = encode_noise("JPEG")
    size_offset = jpeg.index(b"\xff\xc0") + 5
    png_16_bit = io.BytesIO()
    Image.fromarray(np.zeros(ECHO_SIZE, np.uint16)).save(png_16_bit, "PNG")
    cases = [
        (b"", "not recognised"),
        (encode_noise("WEBP"), "not recognised"),
        (jpeg[:100], "Premature end"),
        (jpeg[:-100], "Premature end"),
        (jpeg[:-100] + jpeg[-2:], "premature end of data segment"),
        (jpeg[:size_offset] + b"\xf0\x00" * 2 + jpeg[size_offset + 4 :], "it is 61440x61440"),
        (encode_noise("JPEG", "CMYK"), "color conversion"),
        (encode_noise("PNG")[:-100], "Read Error"),
        (png_16_bit.getvalue(), "16 bits"),
    ]
    for content, expected_text in cases:
        (tmp_path / "image").write_bytes(content)
        assert expected_text in get_error(run_program(echo_model, tmp_path / "image"))
    assert "No such file" in get_error(run_program(echo_model, tmp_path / "missing.jpg"))
    assert "Is a directory" in get_error(run_program(echo_model, tmp_path))


def test_a_bad_model_is_refused(run_program, guide_directory, tiny_cascade, noise_path, tmp_path):
    path = tmp_path / "model.onnx"
    assert "No such file" in get_error(run_program(path, noise_path))
    model = (guide_directory / "pose.onnx").read_bytes()
    for byte_count in (0, len(model) // 2):
        path.write_bytes(model[:byte_count])
        assert "truncated" in get_error(run_program(path, noise_path))
    assert "convert --end-to-end" in get_error(run_program(tiny_cascade, noise_path))
    cases = [
        ({"frame_type": TensorProto.FLOAT, "frame_shape": (1, 3, *ECHO_SIZE)}, "without --float-input"),
        ({"frame_shape": (1, "height", "width", 3)}, "(1, H, W, 3)"),
        ({"boxes": np.ones((1, 1, 3))}, "`boxes`"),
        ({"scores": np.ones((1, 2))}, "`scores`"),
        ({"heatmaps": np.ones((1, 2))}, "other outputs"),
    ]
    for options, expected_text in cases:
        assert expected_text in get_error(run_program(write_echo_model(path, **options), noise_path))


def test_missing_arguments_and_a_full_disk_are_reported(run_program, echo_model, noise_path):
    assert "MODEL IMAGE" in get_error(run_program(echo_model))
    with open("/dev/full", "w") as full_device:
        assert "No space left" in get_error(run_program(echo_model, noise_path, stdout=full_device))
