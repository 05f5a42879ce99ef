"""Latency and throughput of one and two Triton instances on 1080p frames, beside a direct call of `PoseEstimator`.

make bench-triton [BENCH_OPTIONS="--model FILE.onnx --seconds 5"]

The clients run on the same machine as the server, so they take a part of its cores.
"""

from __future__ import annotations

import argparse
import io
import re
import shutil
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import cv2
import numpy as np

from deploy.triton.client import PoseClient
from edgepose import PoseEstimator, read_image
from edgepose._system.processor import get_processor_name, get_usable_core_count
from edgepose.core.arrays import Pixels
from edgepose.media.images.reading import decode_image
from edgepose.model_files.paths import SAMPLES_DIRECTORY, resolve_model_path
from tests.support.triton import MODEL_DIRECTORY, copy_deployment, find_free_ports, run_http_server

CLIENT_COUNT = 4
WARM_UP_CALL_COUNT = 6


def create_frame() -> Pixels:
    """Return a 1080p BGR frame with three people."""
    row = np.hstack([cv2.resize(read_image(SAMPLES_DIRECTORY / "astronaut.jpg"), (640, 680))] * 3)
    return np.pad(row, ((400, 0), (0, 0), (0, 0)), constant_values=128)


def measure_calls(call: Callable[[], object], seconds: float, barrier: threading.Barrier) -> list[float]:
    """Warm up, wait for `barrier`, repeat `call` for `seconds`, and return each call's duration in seconds."""
    try:
        for _ in range(WARM_UP_CALL_COUNT):
            call()
    finally:
        barrier.wait()
    timestamps = [time.perf_counter()]
    while timestamps[-1] - timestamps[0] < seconds:
        call()
        timestamps.append(time.perf_counter())
    return np.diff(timestamps).tolist()


def measure_clients(
    url: str, send: Callable[[PoseClient], Any], client_count: int, seconds: float
) -> list[list[float]]:
    """Return the request durations in seconds of each of `client_count` concurrent clients."""
    barrier = threading.Barrier(client_count, timeout=60)

    def run_client(_: int) -> list[float]:
        with closing(PoseClient(url)) as client:
            return measure_calls(lambda: send(client), seconds, barrier)

    with ThreadPoolExecutor(client_count) as executor:
        return list(executor.map(run_client, range(client_count)))


@contextmanager
def serve_model(model_path: Path, instance_count: int) -> Iterator[str]:
    """Serve `model_path` from a temporary repository, and yield the server's HOST:PORT."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        copy_deployment(directory)
        shutil.copy(model_path, directory / MODEL_DIRECTORY / "1/model.onnx")
        config_path = directory / MODEL_DIRECTORY / "config.pbtxt"
        config_path.write_text(re.sub(r"count: \d+", f"count: {instance_count}", config_path.read_text()))
        (port,) = find_free_ports(1)
        with run_http_server([sys.executable, "deploy/triton/serve.py", f"--http-port={port}"], port, directory):
            yield f"127.0.0.1:{port}"


def print_row(name: str, input_name: str, latencies: Sequence[float], loaded_runs: Sequence[Sequence[float]]) -> None:
    """Print the median of `latencies`, and the total rate of the concurrent `loaded_runs`. Durations are in seconds."""
    frame_rate = sum(len(durations) / sum(durations) for durations in loaded_runs)
    print(f"| {name} | {input_name} | {1000 * statistics.median(latencies):.1f} | {frame_rate:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a converted ONNX file; the default is the bundled model")
    parser.add_argument("--seconds", type=float, default=5, help="the duration of each of the ten measurements")
    arguments = parser.parse_args()
    model_path = resolve_model_path(arguments.model)
    frame = create_frame()
    jpeg = cv2.imencode(".jpg", frame)[1].tobytes()

    with PoseEstimator(model_path) as estimator:
        print(f"{get_processor_name()}; {get_usable_core_count()} cores; {estimator.backend}, {estimator.precision}")
        print(f"{len(estimator(frame))} people; the JPEG is {len(jpeg) / 1000:.0f} kB\n")
        print("| Caller | Input | Median latency, ms | Frames a second |\n|---|---|---|---|")
        calls = {"Pixels": lambda: estimator(frame), "JPEG": lambda: estimator(decode_image(io.BytesIO(jpeg), "JPEG"))}
        for input_name, call in calls.items():
            latencies = measure_calls(call, arguments.seconds, threading.Barrier(1))
            print_row("Direct call", input_name, latencies, [latencies])

    senders = {
        "Pixels": lambda client: client.estimate_frame(frame),
        "JPEG": lambda client: client.estimate_image(jpeg),
    }
    for instance_count, name in ((1, "Triton, one instance"), (2, "Triton, two instances")):
        with serve_model(model_path, instance_count) as url:
            for input_name, send in senders.items():
                loaded_runs = measure_clients(url, send, CLIENT_COUNT, arguments.seconds)
                (latencies,) = measure_clients(url, send, 1, arguments.seconds)
                print_row(name, input_name, latencies, loaded_runs)


if __name__ == "__main__":
    main()
