"""Runs the candidates in interleaved rounds on the same frames. Latency and AP come from the same calls."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from benchmarks.peers.rivals import Candidate
from edgepose import Poses, read_image
from edgepose._system.progress import show_progress
from edgepose.core.arrays import Array, Size
from edgepose.core.letterbox import letterbox_image
from edgepose.core.skeletons import COCO17
from edgepose.datasets.labels import Labels
from edgepose.evaluation.coco import compute_coco_scores

_FRAMES_PER_ROUND = 18
_START_COUNT = 3


class Worker:
    """A candidate's process. It is suspended between rounds, because its spinning threads would slow the others."""

    def __init__(self, candidate: Candidate, frames_path: Path) -> None:
        command = [
            "-m",
            "benchmarks.peers.worker",
            candidate.module,
            json.dumps(candidate.options, default=str),
            frames_path,
        ]
        start_time = time.perf_counter()
        self._process: Any = subprocess.Popen(
            [sys.executable, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.megabytes = self._read_reply() / 1024
        self.start_up_seconds = time.perf_counter() - start_time

    def _read_reply(self) -> Any:
        line = self._process.stdout.readline() or sys.exit("a candidate failed; see its message above")
        self._process.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def run_round(self, frame_count: int) -> Any:
        self._process.send_signal(signal.SIGCONT)
        print(frame_count, file=self._process.stdin, flush=True)
        return self._read_reply()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def create_poses(keypoints: Array, scores: Array) -> Poses:
    boxes = np.hstack([keypoints.min(1), keypoints.max(1)])
    return Poses(keypoints, np.ones(keypoints.shape[:2]), scores, boxes, None, COCO17)


def benchmark_candidates(
    candidates: Sequence[Candidate], labels: Labels, size: Size, directory: Path
) -> list[dict[str, Any]]:
    path = directory / "frames.npy"
    frames = np.lib.format.open_memmap(path, "w+", np.uint8, (_FRAMES_PER_ROUND, *size, 3))
    frames[0] = letterbox_image(read_image(labels.images[0].path), size)
    seconds, predictions, start_ups = ([[] for _ in candidates] for _ in range(3))
    # The first start warms the caches, and is excluded.
    for _ in show_progress(range(1 + _START_COUNT), "starting"):
        for candidate, candidate_start_ups in zip(candidates, start_ups):
            worker = Worker(candidate, path)
            worker.close()
            candidate_start_ups.append((worker.start_up_seconds, worker.megabytes))
    with ExitStack() as stack:
        workers = []
        for candidate in candidates:
            workers.append(Worker(candidate, path))
            stack.callback(workers[-1].close)
        for start_index in show_progress(range(0, len(labels.images), _FRAMES_PER_ROUND), "timing"):
            images = [read_image(image.path) for image in labels.images[start_index : start_index + _FRAMES_PER_ROUND]]
            frames[: len(images)] = [letterbox_image(pixels, size) for pixels in images]
            frames.flush()
            for worker, worker_seconds, worker_poses in zip(workers, seconds, predictions):
                for pixels, (elapsed_seconds, keypoints, scores) in zip(images, worker.run_round(len(images))):
                    scale = min(size[0] / pixels.shape[0], size[1] / pixels.shape[1])
                    worker_seconds.append(elapsed_seconds)
                    worker_poses.append(
                        create_poses((np.reshape(keypoints, (-1, 17, 2)) + 0.5) / scale - 0.5, np.array(scores))
                    )
    path.unlink()
    return [
        {
            "weights": candidate.weights, "library": candidate.library, "setting": candidate.setting,
            "ap": compute_coco_scores(labels, poses)["AP"],
            "people_a_frame": np.mean([len(frame_poses) for frame_poses in poses]),
            "mean_ms": 1000 * np.mean(times), "p99_ms": 1000 * np.percentile(times, 99),
            **dict(zip(("start_up_seconds", "peak_memory_mb"), np.median(start_up[1:], 0))),
        }
        for candidate, times, poses, start_up in zip(candidates, seconds, predictions, start_ups)
    ]  # fmt: skip
