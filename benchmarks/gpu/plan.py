"""The steps of the GPU checks, most important first."""

from __future__ import annotations

import sys
from pathlib import Path

from benchmarks.data import RECIPES
from benchmarks.gpu.steps import Step
from benchmarks.gpu.video import CAMERA_COUNT, FRAME_SIZE

_PYTHON = (sys.executable, "-m")
_EDGEPOSE = (*_PYTHON, "edgepose")
_BUILD_KERNELS = 'cmake -S . -B "$1" && cmake --build "$1" && cp "$1/kernels.fatbin" edgepose/backends'


def list_steps(output_directory: Path, data_directory: Path) -> list[Step]:
    """Return every step in order. `data_directory` is the test data, and engines go under `output_directory`."""
    work_directory = output_directory / "work"
    video_path = work_directory / "campus-1080p.mp4"
    clip_path = data_directory / "data/videos/campus.mp4"
    labels_path = data_directory / "data/coco-dev/annotations.json"
    yolo_path = data_directory / "models/yolo11n-pose.onnx"
    tinypose_path = data_directory / "models/tinypose-256x192.onnx"
    # These turn off Ultralytics' downloads and installs, and leave the user's own settings alone.
    peer_environment = {"YOLO_CONFIG_DIR": str(work_directory), "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}

    def get_engine_path(engine: str) -> Path:
        return work_directory / f"{engine}.engine"

    def build_engine(engine: str, *arguments: object) -> Step:
        precision = engine.rpartition("-")[2]
        command = [*_EDGEPOSE, "convert", *arguments, "-o", get_engine_path(engine), "--precision", precision]
        files = [argument for argument in arguments if isinstance(argument, Path)]
        return Step(f"build.{engine}", command, writes_json=True, required_files=files)

    def build_peer_engine(engine: str, batch_size: int) -> Step:
        return Step(
            f"build.{engine}",
            [*_PYTHON, "benchmarks.gpu.with_ultralytics", yolo_path, get_engine_path(engine), batch_size],
            required_files=[yolo_path],
            required_module="ultralytics",
            environment=peer_environment,
        )

    def measure_workload(workload: str, engine: str, library: str = "edgepose") -> Step:
        input_path = labels_path if workload == "frame" else video_path
        return Step(
            f"{workload}.{engine}.{library}",
            [*_PYTHON, "benchmarks.gpu.measure", library, get_engine_path(engine), workload, input_path],
            writes_json=True,
            required_steps=[f"build.{engine}"] if workload == "frame" else [f"build.{engine}", "encode-video"],
            required_files=[labels_path] if workload == "frame" else [],
            environment=peer_environment,
        )

    def compare_libraries(workload: str, peer_engine: str) -> list[Step]:
        return [
            measure_workload(workload, "default-fp16"),
            measure_workload(workload, peer_engine, "ultralytics"),
            measure_workload(workload, "yolo-fp16"),
            measure_workload(workload, "yolo-fp16", "plain_script"),
        ]

    def run_cli(command_name: str, engine: str, *arguments: object) -> Step:
        return Step(
            f"{command_name}.{engine}",
            [*_EDGEPOSE, command_name, "--model", get_engine_path(engine), *arguments],
            writes_json=True,
            required_steps=[f"build.{engine}"],
            required_files=[argument for argument in arguments if isinstance(argument, Path)],
        )

    def check_engine(engine: str) -> list[Step]:
        return [run_cli("bench", engine, "--runs", 1000), run_cli("eval", engine, "--labels", labels_path)]

    return [
        Step("kernels", ["sh", "-c", _BUILD_KERNELS, "sh", work_directory / "cuda"]),
        Step("doctor", [*_EDGEPOSE, "doctor"], writes_json=True),
        build_engine("default-fp16"),
        measure_workload("frame", "default-fp16"),
        *check_engine("default-fp16"),
        build_peer_engine("ultralytics-fp16", 1),
        measure_workload("frame", "ultralytics-fp16", "ultralytics"),
        build_engine("yolo-fp16", yolo_path),
        measure_workload("frame", "yolo-fp16"),
        measure_workload("frame", "yolo-fp16", "plain_script"),
        Step("encode-video", [*_PYTHON, "benchmarks.gpu.video", clip_path, video_path], required_files=[clip_path]),
        *compare_libraries("video", "ultralytics-fp16"),
        build_engine("default-int8"),
        measure_workload("frame", "default-int8"),
        *check_engine("default-int8"),
        build_engine("end-to-end-fp16", "--end-to-end", "--frame", "{}x{}".format(*FRAME_SIZE), "--max-people", 8),
        measure_workload("frame", "end-to-end-fp16"),
        run_cli("bench", "end-to-end-fp16", "--runs", 1000),
        build_peer_engine("ultralytics-batch-fp16", CAMERA_COUNT),
        *compare_libraries("cameras", "ultralytics-batch-fp16"),
        *check_engine("yolo-fp16"),
        build_engine("hourglass-fp16", "ds-hourglass"),
        measure_workload("frame", "hourglass-fp16"),
        measure_workload("frame", "hourglass-fp16", "plain_script"),
        *check_engine("hourglass-fp16"),
        build_engine("hourglass-int8", "ds-hourglass"),
        *check_engine("hourglass-int8"),
        Step("self-test", [*_EDGEPOSE, "doctor", "--self-test"], writes_json=True),
        Step("tests", [*_PYTHON, "pytest", "-m", "gpu", "-v"], environment={"EDGEPOSE_REQUIRE_GPU": "1"}),
        build_engine("default-fp32"),
        *check_engine("default-fp32"),
        build_engine("tinypose-fp16", tinypose_path, "--recipe", RECIPES / "tinypose.toml"),
        run_cli("bench", "tinypose-fp16", "--runs", 1000, "--people", 8),
        run_cli("eval", "tinypose-fp16", "--labels", labels_path),
    ]
