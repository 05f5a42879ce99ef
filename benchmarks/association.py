"""The tracker's ids: `python -m benchmarks.association [idf1] [lock] [speed] [memory]`. The default is all four."""

from __future__ import annotations

import sys
import time
from collections import Counter
from typing import Iterable

import numpy as np

from benchmarks.data import get_data_path
from edgepose import PoseEstimator, Poses, Tracker
from edgepose.datasets.mot_sequences import read_sequences
from edgepose.evaluation.tracking import collect_track_boxes, compute_tracking_scores
from edgepose.media.sources.video_file import VideoFile
from tests.support.scenes import BLACK, GREEN, RED, create_background, render_scene

ROOM_VISITS = (range(55, 215), range(215, 480), range(480, 725), range(725, 900), range(900, 1220), range(1220, 1394))
ROOM_RATE = 10
OUTFITS = (RED, GREEN, BLACK)


def measure_idf1() -> None:
    """Print the IDF1 of each MOT sequence at default settings, with `max_age=10`, and without frames."""
    estimator = PoseEstimator()
    print("IDF1: default, max_age=10, without frames")
    rows = []
    for sequence in read_sequences(get_data_path("data/mot")):
        trackers = [(Tracker(), True), (Tracker(max_age=10), True), (Tracker(), False)]
        results: list[list[tuple[int, Poses]]] = [[] for _ in trackers]
        for frame in sequence.open_frames().iterate_frames():
            poses = estimator.candidates(frame.pixels)
            for (tracker, has_frame), tracked in zip(trackers, results):
                pixels = frame.pixels if has_frame else None
                tracked.append(
                    (frame.index, tracker.update(poses, frame.time, frame=pixels, threshold=estimator.threshold))
                )
        rows.append([compute_tracking_scores(sequence, collect_track_boxes(tracked)[0])["IDF1"] for tracked in results])
        print(sequence.name, np.round(rows[-1], 2))
    print("mean", np.mean(rows, 0).round(2))


def measure_locks() -> None:
    """Lock each visitor of room.mp4, show the five others and then the visitor again, and print the ids."""
    estimator = PoseEstimator()
    frames = VideoFile(get_data_path("data/videos/room.mp4")).iterate_frames()
    detections = [(frame, estimator.candidates(frame.pixels)) for frame in frames]
    for visit in ROOM_VISITS:
        tracker = Tracker()
        timestamps = iter(np.arange(2 * len(detections)) / ROOM_RATE)

        def count_ids(indices: Iterable[int]) -> Counter[int]:
            ids: Counter[int] = Counter()
            for index in indices:
                frame, poses = detections[index]
                poses = tracker.update(poses, next(timestamps), frame=frame.pixels, threshold=estimator.threshold)  # noqa: B023
                ids.update(int(person.id or 0) for person in poses)
            return ids

        count_ids(visit[: len(visit) // 2])
        tracker.lock(1)
        count_ids(visit[len(visit) // 2 :])
        others = count_ids(index for other in ROOM_VISITS if other != visit for index in other)
        print(f"frames with the locked id: others {others[1]}; on return, frames by id {dict(count_ids(visit))}")


def measure_speed() -> None:
    """Print the thread time of an update with ten people in 1080p, for a still and a panning camera."""
    panorama = create_background(1080, 2400)
    for pan in (0, 6):
        scenes = []
        for step in range(20):
            people = [((120 + 180 * n + 2 * step, 400 + 30 * n), OUTFITS[n % 3]) for n in range(10)]
            scenes.append(render_scene(panorama[:, pan * step : pan * step + 1920], people, 400))
        tracker = Tracker()
        durations = []
        for index in range(500):
            poses, frame = scenes[abs(index % 38 - 19)]
            start = time.thread_time()
            tracker.update(poses, index / 30, frame=frame)
            durations.append(time.thread_time() - start)
        print(f"ten people in 1080p, panning {pan} px a frame: {1000 * np.mean(durations[20:]):.2f} ms")


def measure_memory() -> None:
    """Print the resident memory over 100,000 frames, in which a person in new colours arrives every second."""
    rng = np.random.default_rng(0)
    background = create_background(120, 240)
    tracker = Tracker()
    people: list[tuple[tuple[int, int], list[list[int]]]] = []
    for second in range(10_000):
        people = [*people[-1:], ((30 + 60 * (second % 4), 60), rng.integers(0, 256, (3, 3)).tolist())]
        poses, frame = render_scene(background, people, 90)
        for index in range(10):
            tracker.update(poses, second + index / 10, frame=frame)
        if second % 2000 == 1999:
            with open("/proc/self/status") as status:
                resident = next(line.split()[1] for line in status if line.startswith("VmRSS"))
            print(f"{10 * (second + 1)} frames, {max(tracker.live_ids)} ids: {resident} kB")


if __name__ == "__main__":
    measurements = {"idf1": measure_idf1, "lock": measure_locks, "speed": measure_speed, "memory": measure_memory}
    for name in sys.argv[1:] or measurements:
        measurements[name]()
