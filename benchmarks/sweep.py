"""Times every call and command on a small frame with one person, an empty one, and a large one with a crowd.

python -m benchmarks.sweep [api|commands]

The people are LSP images, in a grid on a blurred background. Nothing was tuned on them.
"""

from __future__ import annotations

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Iterator

import cv2
import numpy as np

from benchmarks.data import RECIPES, get_data_path
from benchmarks.timing import measure_median_ms
from edgepose import PoseEstimator, Tracker, draw, read_image
from edgepose._system.processor import get_processor_name
from edgepose.core.arrays import Array, Size
from edgepose.core.frames import parse_frame_size

CASES = [("480p", 1), ("1080p", 0), ("4k", 30)]
_IMAGE_COUNT = 20
_VIDEO_FRAMES = 60


def create_scene(size: Size, person_count: int, seed: int = 0) -> tuple[Array, Array]:
    """Return a frame of `size` with `person_count` people, and their (N, 4) boxes."""
    rng = np.random.default_rng(seed)
    frame = cv2.resize(rng.integers(110, 140, (4, 6, 3), np.uint8), size[::-1], interpolation=cv2.INTER_CUBIC)
    rows, columns = (3, 10) if person_count > 1 else (1, 3)
    height = size[0] // rows
    width = size[1] // columns
    paths = sorted(get_data_path("data/lsp/images").iterdir())[1000 + 40 * seed :]
    upright = (image for image in map(read_image, paths) if image.shape[0] > 1.4 * image.shape[1])
    boxes = []
    for index, image in zip(range(person_count), upright):
        top = index // columns * height
        left = index % columns * width
        frame[top : top + height, left : left + width] = cv2.resize(image, (width, height))
        boxes.append((left, top, left + width, top + height))
    return frame, np.reshape(boxes, (-1, 4))


def _open_top_down_estimator(**options: Any) -> PoseEstimator:
    return PoseEstimator(get_data_path("models/tinypose-256x192.onnx"), recipe=RECIPES / "tinypose.toml", **options)


def measure_api(directory: Path) -> Iterator[dict[str, str]]:
    estimators = {
        "Default": PoseEstimator(),
        "Default, `refine=8`": PoseEstimator(refine=8),
        "YOLO11n-pose": PoseEstimator(get_data_path("models/yolo11n-pose.onnx")),
        "YOLOX, TinyPose": _open_top_down_estimator(detector=get_data_path("models/yolox-nano.onnx")),
    }
    top_down = _open_top_down_estimator()

    def measure_column(frame: Array, boxes: Array) -> dict[str, str]:
        poses = top_down(frame, boxes)
        tracker = Tracker()
        clock = itertools.count()
        cv2.imwrite(str(directory / "frame.jpg"), frame)
        calls: dict[str, Callable[[], object]] = {
            **{name: lambda estimator=estimator: estimator(frame) for name, estimator in estimators.items()},
            "TinyPose, given boxes": lambda: top_down(frame, boxes),
            "`Tracker.update`": lambda: tracker.update(poses, next(clock) / 30),
            "`draw`": lambda: draw(frame, poses),
            "`to_dict`, as JSON": lambda: json.dumps(poses.to_dict()),
            "`read_image`, JPEG": lambda: read_image(directory / "frame.jpg"),
        }
        count_suffixes = {name: f" ({len(estimator(frame))})" for name, estimator in estimators.items()}
        return {name: f"{ms:.1f}{count_suffixes.get(name, '')}" for name, ms in measure_median_ms(calls, 3, 6).items()}

    return (measure_column(*create_scene(parse_frame_size(size), person_count)) for size, person_count in CASES)


def _write_inputs(directory: Path, size: Size, person_count: int, labeller: PoseEstimator) -> None:
    """Write images with model-labelled keypoints to `directory`, and a video that pans across the first."""
    (directory / "images").mkdir(parents=True)
    images = []
    annotations = []
    for index in range(_IMAGE_COUNT):
        frame, boxes = create_scene(size, person_count, index)
        cv2.imwrite(str(directory / f"images/{index}.jpg"), frame)
        images.append({"id": index, "file_name": f"{index}.jpg", "height": size[0], "width": size[1]})
        for box, keypoints in zip(boxes, labeller(frame, boxes).keypoints):
            annotations.append({
                "id": len(annotations), "image_id": index, "category_id": 1,
                "bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()],
                "keypoints": np.insert(keypoints, 2, 2, 1).ravel().tolist(),
            })  # fmt: skip
    categories = [{"id": 1, "name": "person", "keypoints": list(labeller.skeleton.joints)}]
    (directory / "labels.json").write_text(
        json.dumps(dict(images=images, annotations=annotations, categories=categories))
    )
    frame = create_scene(size, person_count)[0]
    video = cv2.VideoWriter(str(directory / "clip.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, size[::-1])
    for index in range(_VIDEO_FRAMES):
        video.write(np.roll(frame, index, 1))
    video.release()


def measure_commands(directory: Path) -> Iterator[dict[str, str]]:
    command_lines = {
        "`run` an image, `--save`": "run images/0.jpg --save out.jpg",
        f"`run` {_IMAGE_COUNT} images, `--json`": "run images --json out.jsonl",
        f"`run` {_VIDEO_FRAMES} frames, `--track --json`": "run clip.mp4 --track --json out.jsonl",
        f"`run` {_VIDEO_FRAMES} frames, `--track --save`": "run clip.mp4 --track --save out.mp4",
        f"`eval` {_IMAGE_COUNT} images": "eval --labels labels.json",
        "`bench`": "bench images/0.jpg",
        f"`convert`, checked on {_IMAGE_COUNT} images": "convert -o out.onnx --check-images images",
        "`train`, 4 steps": "train --labels labels.json -o run --init bundled --steps 4 --batch 4 --validations 1",
        "`info`": "info",
        "`doctor`": "doctor",
    }

    def time_command(line: str, inputs: Path) -> str:
        start_time = time.perf_counter()
        result = subprocess.run([sys.executable, "-m", "edgepose", *line.split()], cwd=inputs, capture_output=True)
        return f"{time.perf_counter() - start_time:.1f}" + {0: "", 2: " (refused)"}.get(result.returncode, " (failed)")

    labeller = _open_top_down_estimator()
    for size, person_count in CASES:
        inputs = directory / f"{size}-{person_count}"
        _write_inputs(inputs, parse_frame_size(size), person_count, labeller)
        yield {name: time_command(line, inputs) for name, line in command_lines.items()}


def main(parts: list[str]) -> None:
    print(get_processor_name())
    for part_name, measure, unit in (("api", measure_api, "ms"), ("commands", measure_commands, "Seconds")):
        if part_name in (parts or [part_name]):
            with tempfile.TemporaryDirectory() as temporary_directory:
                columns = list(measure(Path(temporary_directory)))
            print(f"\n| {unit} |", *(f"{size}, {person_count} |" for size, person_count in CASES))
            print("|---" * (1 + len(CASES)) + "|")
            for name in columns[0]:
                print(f"| {name} |", *(f"{column[name]} |" for column in columns), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
