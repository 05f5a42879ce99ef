"""`edgepose serve` on four RTSP cameras on loopback: a soak test that kills one, and the overhead of viewers.

python -m benchmarks.serving [--seconds 600] [--width 640] [--rate 15] [OPTIONS OF SERVE]

It needs mediamtx and ffmpeg, and exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import collections
import email
import http.client
import json
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Iterator, Sequence

import cv2
import numpy as np

from edgepose import read_image
from edgepose.model_files.paths import SAMPLES_DIRECTORY
from tests.support.rtsp import RtspCamera
from tests.support.service import Client, read_events, run_serve_command, wait_until

KILLED_CAMERA, *OTHER_CAMERAS = CAMERA_NAMES = ["a", "b", "c", "d"]
VIEWER_COUNT = 10
ROUND_COUNT = 12


@contextmanager
def serve_four_cameras(width: int, rate: int, options: Sequence[str]) -> Iterator[tuple[Client, list[RtspCamera]]]:
    image = np.pad(read_image(SAMPLES_DIRECTORY / "astronaut.jpg"), ((64, 0), (256, 256), (0, 0)), constant_values=128)
    with ExitStack() as stack:
        directories = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in CAMERA_NAMES]
        cameras = [RtspCamera(directory, image, rate, width) for directory in directories]
        for camera in cameras:
            stack.callback(camera.kill)
        sources = [argument for name, camera in zip(CAMERA_NAMES, cameras) for argument in (camera.url, "--name", name)]
        service = stack.enter_context(run_serve_command([*sources, *options], directories[0] / "log"))
        for camera in cameras:
            camera.start()
        wait_until(lambda: service.get_json("/healthz")["status"] == "ok")
        yield service, cameras


@contextmanager
def run_in_background(*tasks: Callable[[threading.Event], None]) -> Iterator[None]:
    done = threading.Event()
    with ThreadPoolExecutor(len(tasks) or 1) as executor:
        futures = [executor.submit(task, done) for task in tasks]
        try:
            yield
        finally:
            done.set()
        for future in futures:
            future.result()


@dataclass
class SoakResult:
    records: list[tuple[float, str, str]] = field(default_factory=list)  # timestamp, camera name, state
    ages: list[float] = field(default_factory=list)  # seconds from the camera's encoder input to the poses
    memory: list[float] = field(default_factory=list)

    def count_live_frames(self) -> collections.Counter[str]:
        """Return each camera's frame count while all four were live."""
        states = {}
        counts = collections.Counter()
        for _, name, state in self.records:
            states[name] = state
            counts[name] += list(states.values()).count("live") == len(CAMERA_NAMES)
        return counts

    def compute_gaps(self, name: str) -> np.ndarray:
        return np.diff([timestamp for timestamp, source, state in self.records if (source, state) == (name, "live")])


def run_soak_test(service: Client, cameras: Sequence[RtspCamera], seconds: float) -> SoakResult:
    result = SoakResult()

    def record_events(done: threading.Event) -> None:
        with service.open("/poses/stream") as stream:
            for record in read_events(stream):
                result.records.append((time.monotonic(), record["source"], record["state"]))
                if done.is_set():
                    return

    def sample_metrics(done: threading.Event) -> None:
        while not done.wait(0.5):
            with service.open("/view") as view:
                header = f"Content-Type: {view.headers['Content-Type']}\r\n\r\n".encode()
                document, _, *image_parts = email.message_from_bytes(header + view.read()).get_payload()
            records = json.loads(document.get_payload(decode=True))["cameras"]
            for part in image_parts:
                camera_index = int(part.get_param("name", header="content-disposition"))
                image = cv2.imdecode(np.frombuffer(part.get_payload(decode=True), np.uint8), cv2.IMREAD_COLOR)
                seconds_since_inference = (
                    time.time() - records[camera_index]["timestamp"] - records[camera_index]["latency"]
                )
                result.ages.append(cameras[camera_index].measure_frame_age(image) - seconds_since_inference)
            result.memory.append(service.get_metric("process_resident_memory_bytes") / 1e6)

    def wait_for_state(name: str, state: str) -> None:
        start = len(result.records)
        wait_until(lambda: any(record[1:] == (name, state) for record in result.records[start:]))

    with run_in_background(record_events, sample_metrics):
        time.sleep(0.45 * seconds)
        cameras[0].kill()
        wait_until(lambda: any(record[1:] == (KILLED_CAMERA, "lost") for record in result.records))
        time.sleep(0.1 * seconds)
        for name in OTHER_CAMERAS:
            wait_for_state(name, "live")
        cameras[0].start()
        wait_for_state(KILLED_CAMERA, "live")
        time.sleep(0.45 * seconds)
    return result


def measure_frame_rates(service: Client, seconds: float) -> tuple[dict[str, float], float]:
    """Return the service's frame rate in each client scenario, and the view rate per viewer.

    The scenarios are interleaved, `seconds` each in total, so that drift in the machine's speed biases none.
    """
    view_sizes = []

    def poll_views(done: threading.Event) -> None:
        view_id = ""
        # Keep-alive, as in a browser.
        with closing(http.client.HTTPConnection("127.0.0.1", service.port)) as connection:
            while not done.is_set():
                connection.request("GET", f"/view?after={view_id}")
                response = connection.getresponse()
                view_id = response.headers["X-View"]
                view_sizes.append(len(response.read()))

    def stall_stream(done: threading.Event) -> None:
        with service.open("/poses/stream"):
            done.wait()

    clients_by_scenario = {"alone": [], "viewers": [poll_views] * VIEWER_COUNT, "stalled": [stall_stream]}
    rates = dict.fromkeys(clients_by_scenario, 0.0)
    for scenario in [*clients_by_scenario] * ROUND_COUNT:
        with run_in_background(*clients_by_scenario[scenario]):
            initial_count = service.get_metric("edgepose_frames_total")
            start_time = time.monotonic()
            time.sleep(seconds / ROUND_COUNT)
            rates[scenario] += (
                (service.get_metric("edgepose_frames_total") - initial_count)
                / (time.monotonic() - start_time)
                / ROUND_COUNT
            )
    return rates, len(view_sizes) / VIEWER_COUNT / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=600, help="of the soak; the viewers take 30%% more")
    parser.add_argument("--width", type=int, default=640, help="a multiple of 32")
    parser.add_argument("--rate", type=int, default=15, help="frames a second from each camera")
    arguments, options = parser.parse_known_args()
    with serve_four_cameras(arguments.width, arguments.rate, options) as (service, cameras):
        result = run_soak_test(service, cameras, arguments.seconds)
        inference_seconds = service.get_metric("edgepose_batch_seconds_sum") / service.get_metric(
            "edgepose_batch_seconds_count"
        )
        rates, view_rate = measure_frame_rates(service, arguments.seconds / 10)

    frame_counts = result.count_live_frames()
    gaps = np.concatenate([result.compute_gaps(name) for name in OTHER_CAMERAS])
    max_imbalance = max(abs(count / np.mean(list(frame_counts.values())) - 1) for count in frame_counts.values())
    median_age, p99_age, max_age = np.percentile(result.ages, [50, 99, 100])
    early_memory, late_memory = (np.median(part) for part in np.array_split(result.memory, 5)[1::3])
    viewers, stalled = (1 - rates[kind] / rates["alone"] for kind in ("viewers", "stalled"))
    print(
        f"{1000 * inference_seconds:.0f} ms an inference; "
        f"{rates['alone']:.1f} of {len(CAMERA_NAMES) * arguments.rate} frames a second"
    )
    targets = {
        f"the others' longest gap is {gaps.max():.2f} s (median {np.median(gaps):.2f})": gaps.max() < 1,
        f"shares of {list(frame_counts.values())} frames are within {max_imbalance:.1%}": max_imbalance < 0.1,
        f"age is {median_age:.3f} s, 99% under {p99_age:.3f}, at most {max_age:.3f}": p99_age
        < 2 * inference_seconds + 0.1,
        f"memory goes from {early_memory:.0f} to {late_memory:.0f} MB": late_memory < 1.03 * early_memory,
        f"{VIEWER_COUNT} viewers, at {view_rate:.1f} views a second each, cost {viewers:.1%}": viewers < 0.15,
        f"a client that does not read costs {stalled:.1%}": stalled < 0.05,
    }
    for text, is_met in targets.items():
        print("met:   " if is_met else "MISSED:", text)
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()
