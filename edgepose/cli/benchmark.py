"""Per-step latency and start-up time of an estimator."""

from __future__ import annotations

import collections
import functools
import json
import subprocess
import sys
import time
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from edgepose.core.arrays import Pixels
from edgepose.errors import BackendError
from edgepose.runtime.estimator import PoseEstimator

STEPS = ("pre-processing", "copies", "network", "decoding")
_WARM_UP_RUNS = 5
# Peak memory is read from /proc, because getrusage reports the value inherited from the parent.
_START_UP_SCRIPT = """
import json, sys, numpy, edgepose
options, shape, has_boxes = json.loads(sys.argv[1])
estimator = edgepose.PoseEstimator(**options)
frame = numpy.full(shape, 128, numpy.uint8)
estimator(frame, [[0, 0, 64, 64]] if has_boxes else None)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), flush=True)
"""


def _compute_latency_percentiles(seconds: Sequence[float]) -> dict[str, float]:
    median, p99 = 1000 * np.percentile(seconds, [50, 99])
    return {"median_ms": float(median), "p99_ms": float(p99)}


def time_steps(estimator: PoseEstimator, frames: Sequence[Pixels], boxes: Any, run_count: int) -> dict[str, Any]:
    if boxes is None:
        estimator.load_detector()
    pipelines = estimator.model.all_stages
    step_seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
    step_start_time = 0.0

    def end_step(step: str, measure_transfer: Callable[[], float]) -> None:
        nonlocal step_start_time
        elapsed = time.perf_counter() - step_start_time
        transfer_seconds = min(measure_transfer(), elapsed) if step == "network" else 0.0
        step_seconds[step] += elapsed - transfer_seconds
        step_seconds["copies"] += transfer_seconds
        step_start_time = time.perf_counter()

    for pipeline in pipelines:
        pipeline.on_step = functools.partial(end_step, measure_transfer=pipeline.runner.measure_transfer_seconds)
    rows = []
    person_count = 0
    for run_index in range(-_WARM_UP_RUNS, run_count):
        step_seconds.clear()
        step_start_time = time.perf_counter()
        poses = estimator(frames[run_index % len(frames)], boxes)
        end_step("decoding", float)
        if run_index >= 0:
            rows.append([step_seconds[step] for step in STEPS])
            person_count += len(poses)
    for pipeline in pipelines:
        pipeline.on_step = lambda step: None
    timings = np.array(rows)
    return {
        "steps": {
            step: _compute_latency_percentiles(column)
            for step, column in zip((*STEPS, "total"), (*timings.T, timings.sum(1)))
        },
        "frames_per_second": float(run_count / timings.sum()),
        "share_outside_network": float(1 - np.median(timings[:, STEPS.index("network")] / timings.sum(1))),
        "people_a_frame": person_count / run_count,
    }


def time_start_up(options: Mapping[str, Any], frame_shape: Sequence[int], has_boxes: bool = False) -> dict[str, float]:
    """Measure the seconds from the start of a new process to its first pose, and its peak memory in MB."""
    command = [sys.executable, "-c", _START_UP_SCRIPT, json.dumps([options, frame_shape, has_boxes], default=str)]
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        kilobytes = process.stdout.readline() if process.stdout else ""
        seconds = time.perf_counter() - start_time
    if not kilobytes:
        raise BackendError("the start-up benchmark process failed; see its error above")
    return {"start_up_seconds": seconds, "peak_memory_mb": int(kilobytes) / 1024}
