"""python -m benchmarks.jobs [--seconds 120] [--photos 500] [--only PATTERN]"""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import Iterator, Sequence

import numpy as np

from benchmarks.data import load_coco_dev
from benchmarks.jobs import inputs
from benchmarks.peers.__main__ import disable_peer_telemetry
from benchmarks.peers.contest import create_poses
from benchmarks.peers.rivals import Candidate, prepare_candidates
from benchmarks.timing import measure_process
from edgepose._system.processor import get_processor_name
from edgepose.evaluation.coco import compute_coco_scores
from edgepose.media.images.reading import read_image_size

_CAMERA_FRAMES = 600


def list_candidates(directory: Path) -> Iterator[Candidate]:
    """Yield edgepose at its defaults, and each peer on each of its fast backends."""
    prepare_candidates(directory, (640, 640), directory, int8=False)
    for candidate in prepare_candidates(directory, (1080, 1920), directory, int8=False):
        if candidate.library == "edgepose" and candidate.setting == "OpenVINO" and candidate.weights != "DS-Hourglass":
            yield Candidate(
                candidate.weights,
                candidate.library,
                "Defaults",
                candidate.module,
                candidate.options | {"backend": "auto"},
            )
        elif candidate.library in ("Ultralytics", "rtmlib") and candidate.setting != "PyTorch":
            yield candidate


def build_command(candidate: Candidate, sources: Sequence[Path | str], output: Path) -> list[object]:
    is_live = len(sources) > 1
    if candidate.library == "edgepose":
        flags = [part for name, value in candidate.options.items() for part in (f"--{name}", value)]
        flags += ["--save", output] * (output.suffix == ".mp4") + ["--frames", _CAMERA_FRAMES] * is_live
        return ["edgepose", "run", *sources, *flags, "--json", output.with_suffix(".jsonl")]
    options = dict(candidate.options)
    if "imgsz" in options and Path(sources[0]).is_dir():  # images of mixed shapes need its default square export
        options = {"model": options["model"].parents[1] / "ultralytics-640x640" / options["model"].name}
    library = candidate.library.lower()
    max_frames = _CAMERA_FRAMES if is_live else None
    return ["benchmarks.jobs.with_peer", library, json.dumps([options, max_frames], default=str), output, *sources]


def measure_average_precision(directory: Path, results: Path) -> float:
    frames = [json.loads(line)["people"] for line in results.read_text().splitlines()]
    images = sorted(load_coco_dev().images[: len(frames)], key=lambda image: image.path.name)
    poses = []
    for image, people in zip(images, frames):
        scale = np.divide(read_image_size(directory / image.path.name), read_image_size(image.path))[::-1]
        keypoints = (np.reshape([person["keypoints"] for person in people], (-1, 17, 2)) + 0.5) / scale - 0.5
        poses.append(create_poses(keypoints, np.array([person["score"] for person in people])))
    return float(compute_coco_scores(load_coco_dev().with_images(images), poses)["AP"])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--photos", dest="image_count", type=int, default=500)
    parser.add_argument("--only", default="", help="A pattern for the rows to run.")
    parser.add_argument("--directory", type=Path, default=Path("build/peers"))
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    disable_peer_telemetry(directory / "home")
    candidates = list(list_candidates(directory))

    def run_job(job: str, sources: Sequence[Path | str], warm_up_source: Path, name: str = "out.jsonl") -> None:
        for candidate in candidates:
            row = f"| {job} | {candidate.weights} | {candidate.library} | {candidate.setting} |"
            if re.search(arguments.only, row):
                measure_process(build_command(candidate, [warm_up_source], directory / "out.jsonl"))  # warms its caches
                seconds, megabytes = measure_process(build_command(candidate, sources, directory / name))
                score = (
                    f"{measure_average_precision(Path(sources[0]), directory / name):.1f}"
                    if warm_up_source.is_dir()
                    else ""
                )
                print(f"{row} {seconds:.1f} | {megabytes:.0f} | {score} |", flush=True)

    print(get_processor_name(), "\n| Job | Weights | Library | Setting | s | MB | AP |\n" + "|---" * 7 + "|")
    video = inputs.create_video(directory, arguments.seconds)
    short_video = inputs.create_video(directory, 1)
    run_job("Video to JSON", [video], short_video)
    run_job("Video to video", [video], short_video, "out.mp4")
    run_job(
        "Photos",
        [inputs.create_image_directory(directory, arguments.image_count)],
        inputs.create_image_directory(directory, 30),
    )
    with inputs.start_cameras(short_video) as urls:
        run_job("Four cameras", urls, short_video)


if __name__ == "__main__":
    main()
