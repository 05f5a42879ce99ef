"""The host's work for a frame on the TensorRT back end, with the device's work left out. It needs no GPU.

    taskset -c 0 python -m benchmarks.host_time [RUN_COUNT]

It runs the default model on the real pycuda and the tests' CUDA driver for the CPU. After some real runs on one frame,
the driver skips all device work. The buffers keep that frame's results, so the host goes on doing all of its own.
"""

from __future__ import annotations

import collections
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pytest

import edgepose
from edgepose.core.arrays import Pixels
from edgepose.model_files.paths import SAMPLES_DIRECTORY
from tests.support import cuda_driver, fake_gpu

_WARM_UP_RUNS = 12
_FRAME_BUFFERS = 4  # a camera's frames arrive in several buffers


def create_frame() -> Pixels:
    """Return a 1080p frame with three people."""
    image = cv2.resize(edgepose.read_image(SAMPLES_DIRECTORY / "astronaut.jpg"), (640, 640))
    return np.pad(np.hstack([image] * 3), ((220, 220), (0, 0), (0, 0)), constant_values=128)


def accumulate_time(patch: pytest.MonkeyPatch, owner: Any, name: str, totals: dict[str, float]) -> None:
    """Add the CPU time of each call of `owner.name` to `totals[name]`."""
    original = getattr(owner, name)

    def call_with_timer(*arguments: Any) -> Any:
        start_time = time.thread_time()
        result = original(*arguments)
        totals[name] += time.thread_time() - start_time
        return result

    patch.setattr(owner, name, call_with_timer)


def measure_host_time(
    estimator: Any, machine: Any, frame: Pixels, color: str, totals: dict[str, float], run_count: int
) -> str:
    host_ms = []
    copy_ms = []
    frames = [frame.copy() for _ in range(_FRAME_BUFFERS)]
    for index in range(_WARM_UP_RUNS + run_count):
        machine.skips_work = index >= _WARM_UP_RUNS
        totals.clear()
        start_time = time.thread_time()
        poses = estimator(frames[index % len(frames)], color=color)
        host_ms.append(1000 * (time.thread_time() - start_time))
        copy_ms.append(1000 * totals["copyto"])
    total_ms = statistics.median(host_ms[_WARM_UP_RUNS:])
    remaining_ms = statistics.median(np.subtract(host_ms, copy_ms)[_WARM_UP_RUNS:])
    return f"{color}: {total_ms:.3f} ms, or {remaining_ms:.3f} ms beyond the copy of the frame; {len(poses)} people"


def main(run_count: int = 2000) -> None:
    totals: dict[str, float] = collections.defaultdict(float)
    frame = create_frame()
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as directory:
        patch.setenv("EDGEPOSE_CACHE", directory)
        machine = fake_gpu.install(patch, "fake-jetpack-5", cuda_driver.compile_host_kernels()).cuda
        engine = Path(directory) / "pose.engine"
        edgepose.convert(None, engine, precision="fp32", verify=False)
        accumulate_time(patch, np, "copyto", totals)
        with edgepose.PoseEstimator(engine) as estimator:
            for color, pixels in (("bgr", frame), ("i420", cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420))):
                print(measure_host_time(estimator, machine, pixels, color, totals, run_count), flush=True)
    fake_gpu.clear_library_caches()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
