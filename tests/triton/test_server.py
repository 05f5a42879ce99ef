"""The commands of the Triton guide, on NVIDIA's real server from nvidia-pytriton."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgepose import PoseEstimator, Poses, read_image
from edgepose.model_files.paths import resolve_model_path
from tests.support.guides import list_blocks, list_commands
from tests.support.people import write_video
from tests.support.triton import MODEL_DIRECTORY, ROOT, copy_deployment, find_free_ports, run_http_server

pytestmark = pytest.mark.slow

GUIDE = "triton.md"
MODEL_PATH = MODEL_DIRECTORY / "1/model.onnx"
TOLERANCES = {"keypoints": 0.1, "boxes": 0.1, "scores": 1e-3, "keypoint_scores": 1e-3}

# A pattern for each command of the guide that the tests run.
COMMANDS = {
    "convert": r"edgepose convert .*model\.onnx$",
    "convert_end_to_end": r"edgepose convert .*model\.onnx --end-to-end",
    "serve": r"python \S+/serve\.py",
    "client": r"python \S+/client\.py .*:8000",
    "track": r"python track\.py",
    "set_two_instances": r"sed ",
    "balance": r"nginx ",
    "balanced_client": r"python \S+/client\.py .*:8080",
    "tensorrt": r"tritonserver .*tensorrt",
    "onnxruntime": r"tritonserver .*onnxruntime",
}
NOT_RUN = {
    "installs packages, as the Makefile does": r"python3 -m venv|\. \.venv-triton|pip install",
    "needs other machines": r"ssh ",
    "needs a GPU": r"edgepose convert .*model\.engine",
}

ESTIMATE_PROGRAM = """
import json, sys
from edgepose import PoseEstimator, read_image
with PoseEstimator(sys.argv[1]) as estimator:
    for path in sys.argv[2:]:
        poses = estimator(read_image(path))
        arrays = [poses.keypoints, poses.keypoint_scores, poses.scores, poses.boxes]
        print(json.dumps([array.tolist() for array in arrays]))
"""
PARSE_CONFIG_PROGRAM = """
import pathlib, sys
from google.protobuf import json_format, text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig
print(json_format.MessageToJson(text_format.Parse(pathlib.Path(sys.argv[1]).read_text(), ModelConfig())))
"""


class Workspace:
    """A `directory` with deploy/triton and the guide's files, where free ports replace the guide's."""

    def __init__(self, directory, python):
        self.directory = directory
        self.port, unused_port, self.balancer_port = find_free_ports(3)
        # Of the balancer's two servers, the first is down.
        self._ports = {"8000": self.port, "8001": unused_port, "8002": self.port, "8080": self.balancer_port}
        self._programs = {"python": str(python), "nginx": os.getenv("EDGEPOSE_NGINX") or shutil.which("nginx")}
        self.environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)  # the packages are installed without bytecode
        copy_deployment(directory)
        for _, name, body in list_blocks(GUIDE):
            if name:
                (directory / name).write_text(self._replace_ports(body))

    def _replace_ports(self, text):
        return re.sub(r"\b80\d\d\b", lambda match: str(self._ports[match[0]]), text)

    def get_command(self, name):
        (line,) = [line for line in list_commands(GUIDE) if re.match(COMMANDS[name], line)]
        program, *arguments = shlex.split(self._replace_ports(line))
        if program == "edgepose":  # verification has its own tests
            return [sys.executable, "-m", "edgepose", *arguments, "--no-verify"]
        return [self._programs.get(program, program), *arguments]

    def run_command(self, command, expected_status=0):
        result = subprocess.run(
            command, cwd=self.directory, env=self.environment, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == expected_status, result.stderr
        return result

    def run_guide_command(self, name, expected_status=0):
        return self.run_command(self.get_command(name), expected_status)

    @contextmanager
    def run_server(self):
        with run_http_server(self.get_command("serve"), self.port, self.directory, self.environment) as client:
            yield client
        assert "Traceback" not in client.log_path.read_text()


def send_inputs(server, **arrays):
    """Send `arrays` in Triton's binary format, and return the status and the JSON response."""
    inputs = [
        {
            "name": name,
            "shape": array.shape,
            "datatype": {"uint8": "UINT8", "float32": "FP32"}[array.dtype.name],
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in arrays.items()
    ]
    header = json.dumps({"inputs": inputs}).encode()
    body = b"".join([header, *(array.tobytes() for array in arrays.values())])
    status, response = server.send_request(
        "/v2/models/pose/infer", body, {"Inference-Header-Content-Length": len(header)}
    )
    return status, json.loads(response)


def request_outputs(server, frame):
    status, response = send_inputs(server, frame=frame[np.newaxis])
    assert status == 200, response
    return {output["name"]: np.reshape(output["data"], output["shape"]) for output in response["outputs"]}


def request_error(server, **arrays):
    status, response = send_inputs(server, **arrays)
    assert status == 400, response
    assert "\n" not in response["error"]
    return response["error"]


def assert_same_poses(outputs, expected):
    assert len(expected) > 0
    for name, tolerance in TOLERANCES.items():
        assert np.shape(outputs[name]) == getattr(expected, name).shape
        np.testing.assert_allclose(outputs[name], getattr(expected, name), rtol=0, atol=tolerance)


def assert_server_matches(server, frame, expected):
    outputs = request_outputs(server, frame)
    assert_same_poses({name: array[0, outputs["scores"][0] > 0] for name, array in outputs.items()}, expected)


@pytest.fixture(scope="module")
def triton_python():
    default_path = ROOT / "build/tools/triton/bin/python"
    if "EDGEPOSE_TRITON_PYTHON" not in os.environ and not default_path.exists():
        pytest.skip("needs nvidia-pytriton, which `make install-triton` installs")
    return Path(os.getenv("EDGEPOSE_TRITON_PYTHON", default_path))


@pytest.fixture(scope="module")
def package_directory(triton_python):
    (directory,) = triton_python.parents[1].glob("lib/python*/site-packages/pytriton")
    return directory


@pytest.fixture(scope="module")
def photo_path(tmp_path_factory, person_frame):
    """Return the path of a 1080p JPEG of two people."""
    path = tmp_path_factory.mktemp("triton-input") / "photo.jpg"
    person = person_frame[:, 184:696]
    cv2.imwrite(str(path), cv2.resize(np.hstack([person, person[:, ::-1]]), (1920, 1080)))
    return path


@pytest.fixture(scope="module")
def ordinary_workspace(tmp_path_factory, triton_python, photo_path):
    workspace = Workspace(tmp_path_factory.mktemp("triton"), triton_python)
    shutil.copy(photo_path, workspace.directory)
    workspace.run_guide_command("convert")
    return workspace


@pytest.fixture(scope="module")
def server(ordinary_workspace):
    with ordinary_workspace.run_server() as client:
        yield client


@pytest.fixture(scope="module")
def expected_poses(ordinary_workspace, triton_python, photo_path, sample_path):
    """Return the Python call's poses, keyed by image path.

    The call runs in the server's environment, because OpenCV 4.11 and 5 interpolate the crops differently.
    """
    paths = [photo_path, sample_path]
    output = ordinary_workspace.run_command([triton_python, "-c", ESTIMATE_PROGRAM, MODEL_PATH, *paths]).stdout
    return {path: Poses(*json.loads(line)) for path, line in zip(paths, output.splitlines())}


@pytest.fixture
def workspace(tmp_path, triton_python):
    return Workspace(tmp_path, triton_python)


def test_every_guide_command_is_run_or_has_a_reason():
    patterns = [*COMMANDS.values(), *NOT_RUN.values()]
    assert [line for line in list_commands(GUIDE) if not any(re.match(pattern, line) for pattern in patterns)] == []


def test_client_matches_the_python_call(server, ordinary_workspace, expected_poses, photo_path):
    outputs = json.loads(ordinary_workspace.run_guide_command("client").stdout)
    assert_same_poses(outputs, expected_poses[photo_path])


def test_ordinary_model_takes_any_frame_size(server, expected_poses, photo_path, sample_path):
    for path in (photo_path, sample_path):
        assert_server_matches(server, read_image(path), expected_poses[path])


def test_frame_without_people_gives_one_row_of_zeros(server):
    outputs = request_outputs(server, np.zeros((240, 320, 3), np.uint8))
    shapes = {name: array.shape for name, array in outputs.items()}
    assert shapes == {"keypoints": (1, 1, 17, 2), "keypoint_scores": (1, 1, 17), "scores": (1, 1), "boxes": (1, 1, 4)}
    assert not any(array.any() for array in outputs.values())


def test_bad_requests_get_one_line_and_the_server_continues(server, expected_poses, person_frame, photo_path):
    jpeg = np.fromfile(photo_path, np.uint8)
    oversized_jpeg = jpeg.copy()
    size_offset = jpeg.tobytes().index(b"\xff\xc0") + 5  # the height and width in the SOF0 segment
    oversized_jpeg[size_offset : size_offset + 4] = 0xF0
    cases = [
        ({"frame": np.zeros((1, 8, 8, 3), np.float32)}, "FP32"),
        ({"frame": np.zeros((1, 8, 8, 4), np.uint8)}, "unexpected shape"),
        ({"frame": np.zeros((2, 8, 8, 3), np.uint8)}, "unexpected shape"),
        ({"frame": np.zeros((1, 0, 8, 3), np.uint8)}, "is empty"),
        ({"frame": np.zeros((1, 2, 20000, 3), np.uint8)}, "exceeds the maximum"),
        ({"image": jpeg[:0]}, "not an image"),
        ({"image": np.frombuffer(b"some text", np.uint8)}, "not an image"),
        ({"image": jpeg[: len(jpeg) // 2]}, "truncated"),
        ({"image": oversized_jpeg}, "exceeds the maximum"),
        ({"image": jpeg, "frame": person_frame[np.newaxis]}, "exactly one"),
        ({}, "exactly one"),
    ]
    for arrays, expected_text in cases:
        assert expected_text in request_error(server, **arrays)
    assert_server_matches(server, read_image(photo_path), expected_poses[photo_path])


def test_client_reports_a_refused_image_in_one_line(server, ordinary_workspace):
    command = [*ordinary_workspace.get_command("client")[:-1], "track.py"]
    (line,) = ordinary_workspace.run_command(command, expected_status=2).stderr.splitlines()
    assert "track.py" in line and "not an image" in line


def test_server_listens_on_loopback_only(server):
    sockets = subprocess.check_output(["ss", "--listening", "--tcp", "--numeric", "--processes"], text=True)
    addresses = [line.split()[3] for line in sockets.splitlines() if f"pid={server.pid}," in line]
    assert addresses == [f"127.0.0.1:{server.port}"]


def test_administrative_apis_are_refused(server):
    for path in ("/v2/systemsharedmemory/status", "/v2/logging", "/v2/trace/setting"):
        assert server.send_request(path)[0] == 403


def test_tracking_stays_with_the_client(server, ordinary_workspace, person_frame):
    frame = cv2.resize(person_frame, (320, 176), interpolation=cv2.INTER_AREA)
    write_video(ordinary_workspace.directory / "clip.mp4", [frame, frame, np.zeros_like(frame), frame])
    assert ordinary_workspace.run_guide_command("track").stdout.split() == ["[1]", "[1]", "[]", "[1]"]


def test_balancer_skips_a_server_that_is_down(server, ordinary_workspace, expected_poses, photo_path):
    command = ordinary_workspace.get_command("balance")
    if command[0] is None:
        pytest.skip("needs nginx")
    frame = read_image(photo_path)
    expected = expected_poses[photo_path]
    with run_http_server(command, ordinary_workspace.balancer_port, ordinary_workspace.directory) as balancer:
        assert_same_poses(json.loads(ordinary_workspace.run_guide_command("balanced_client").stdout), expected)
        assert_server_matches(balancer, frame, expected)
        assert balancer.send_request("/v2/models/pose/config")[0] == 404


def test_numpy_2_gives_the_same_poses(tmp_path, package_directory, estimator, person_frame):
    """The server embeds this interpreter, and the tests' NumPy with it."""
    pytest.importorskip("numpy", minversion="2")
    workspace = Workspace(tmp_path, sys.executable)
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages/pytriton").symlink_to(package_directory)
    workspace.environment["PYTHONPATH"] += f"{os.pathsep}{tmp_path / 'packages'}"
    shutil.copy(resolve_model_path(None), tmp_path / MODEL_PATH)
    with (tmp_path / MODEL_DIRECTORY / "config.pbtxt").open("a") as config:
        config.write('parameters { key: "backend", value: { string_value: "onnxruntime" } }\n')
    with workspace.run_server() as server:
        assert_server_matches(server, person_frame, estimator(person_frame))


def test_end_to_end_file_on_two_instances(workspace, photo_path, person_frame):
    shutil.copy(photo_path, workspace.directory)
    workspace.run_guide_command("convert_end_to_end")
    workspace.run_guide_command("set_two_instances")
    frame = read_image(photo_path)
    with PoseEstimator(workspace.directory / MODEL_PATH, backend="onnxruntime") as estimator:
        expected = estimator(frame)
    with workspace.run_server() as server:
        assert server.get_json("/v2/models/pose/config")["instance_group"][0]["count"] == 2
        assert "1080x1920" in request_error(server, frame=person_frame[np.newaxis])
        assert_same_poses(json.loads(workspace.run_guide_command("client").stdout), expected)
        assert_server_matches(server, frame, expected)
        assert request_outputs(server, np.zeros_like(frame))["scores"].tolist() == [[0] * 8]


def test_absent_or_truncated_model_gets_one_line(workspace, tiny_cascade):
    (line,) = workspace.run_guide_command("serve", expected_status=2).stderr.splitlines()
    assert "has no model; run `edgepose convert -o" in line
    data = tiny_cascade.read_bytes()
    (workspace.directory / MODEL_PATH).write_bytes(data[: len(data) // 2])
    (line,) = workspace.run_guide_command("serve", expected_status=2).stderr.splitlines()
    assert "model.onnx is truncated" in line


def test_directory_name_with_a_space_is_refused(tmp_path, triton_python):
    workspace = Workspace(tmp_path / "my models", triton_python)
    (line,) = workspace.run_guide_command("serve", expected_status=2).stderr.splitlines()
    assert "contains ' '" in line


@pytest.mark.parametrize(("backend", "file_name"), [("tensorrt", "model.engine"), ("onnxruntime", "model.onnx")])
def test_native_configuration(workspace, triton_python, package_directory, backend, file_name):
    """This server lacks the native backends, so it can only select the configuration and search for the backend."""
    config_path = MODEL_DIRECTORY / f"configs/{backend}.pbtxt"
    config = json.loads(workspace.run_command([triton_python, "-c", PARSE_CONFIG_PROGRAM, config_path]).stdout)
    assert (config["name"], config["backend"], config["defaultModelFilename"]) == ("pose", backend, file_name)
    command = [package_directory / "tritonserver/bin/tritonserver", *workspace.get_command(backend)[1:]]
    log = workspace.run_command(command, expected_status=1).stderr
    assert f"unable to find backend library for backend '{backend}'" in log
