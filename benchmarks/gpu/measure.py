"""One library on one workload: python -m benchmarks.gpu.measure LIBRARY ENGINE WORKLOAD INPUT --json OUTPUT"""

from __future__ import annotations

import argparse
import importlib
import itertools
import json
import os
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any, Generator

import numpy as np

from benchmarks.gpu.video import CAMERA_COUNT, FRAME_RATE, FRAME_SIZE, serve_cameras
from benchmarks.peers.contest import create_poses
from edgepose import read_image
from edgepose.core.letterbox import letterbox_image
from edgepose.datasets.formats import read_labels
from edgepose.datasets.labels import Labels
from edgepose.evaluation.coco import compute_coco_scores

_WARM_UP_FRAMES = 60
_CAMERA_WARM_UP_SECONDS = 5  # a new connection first delivers the frames that it buffered while probing
_CAMERA_SECONDS = 8


def measure_frames(model: Any, labels: Labels) -> dict[str, float]:
    """Time `model.estimate` on each image of `labels`, fitted into a 1080p frame, and score those calls' poses."""
    for image in labels.images[:_WARM_UP_FRAMES]:
        model.estimate(letterbox_image(read_image(image.path), FRAME_SIZE))
    seconds = []
    predictions = []
    for image in labels.images:
        pixels = read_image(image.path)
        frame = letterbox_image(pixels, FRAME_SIZE)
        start_time = time.perf_counter()
        keypoints, scores = model.estimate(frame)
        seconds.append(time.perf_counter() - start_time)
        scale = np.divide(FRAME_SIZE, pixels.shape[:2]).min()
        predictions.append(create_poses((np.reshape(keypoints, (-1, 17, 2)) + 0.5) / scale - 0.5, np.array(scores)))
    return {
        "mean_ms": 1000 * np.mean(seconds),
        "median_ms": 1000 * np.median(seconds),
        "p99_ms": 1000 * np.percentile(seconds, 99),
        "AP": compute_coco_scores(labels, predictions)["AP"],
        "people_per_frame": np.mean([len(poses) for poses in predictions]),
    }


def measure_stream(
    person_counts: Generator[int, None, None], warm_up_frames: int, frame_limit: int | None = None
) -> dict[str, float]:
    """Time up to `frame_limit` items of `person_counts`, after the first `warm_up_frames`."""
    with closing(person_counts):
        list(itertools.islice(person_counts, warm_up_frames))
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        counts = list(itertools.islice(person_counts, frame_limit))
        cpu_seconds = time.process_time() - start_cpu_time
        seconds = time.perf_counter() - start_time
    if not counts:
        raise RuntimeError(f"the stream ended within warm_up_frames={warm_up_frames}")
    return {
        "frames_per_second": len(counts) / seconds,
        "cpu_ms_per_frame": 1000 * cpu_seconds / len(counts),
        "people_per_frame": np.mean(counts),
    }


def measure_workload(library: str, engine_path: Path, workload: str, input_path: Path) -> dict[str, float]:
    """Run `workload` on `input_path`, which is a label file for "frame" and a video for "video" and "cameras"."""
    with closing(importlib.import_module(f"benchmarks.gpu.with_{library}").Model(engine_path)) as model:
        if workload == "frame":
            return measure_frames(model, read_labels(input_path))
        if workload == "video":
            return measure_stream(model.stream([str(input_path)]), _WARM_UP_FRAMES)
        input_rate = CAMERA_COUNT * FRAME_RATE
        with serve_cameras(input_path) as urls:
            return measure_stream(
                model.stream(urls), _CAMERA_WARM_UP_SECONDS * input_rate, _CAMERA_SECONDS * input_rate
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["edgepose", "plain_script", "ultralytics"])
    parser.add_argument("engine_path", type=Path)
    parser.add_argument("workload", choices=["frame", "video", "cameras"])
    parser.add_argument("input_path", type=Path)
    parser.add_argument("--json", type=Path, required=True)
    arguments = parser.parse_args()
    result = measure_workload(arguments.library, arguments.engine_path, arguments.workload, arguments.input_path)
    arguments.json.write_text(json.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # a peer's camera thread that is still inside OpenCV would abort a normal exit


if __name__ == "__main__":
    main()
