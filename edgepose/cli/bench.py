"""`edgepose bench`."""

from __future__ import annotations

import itertools
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edgepose.cli.options import (
    PATH,
    add_estimator_options,
    json_option,
    list_media_inputs,
    list_model_inputs,
    write_report,
)
from edgepose.cli.outputs import check_outputs
from edgepose.model_files.paths import SAMPLES_DIRECTORY

if TYPE_CHECKING:
    from edgepose.core.arrays import Pixels

_MAX_FRAMES = 16
_SAMPLE_FRAME_SIZE = (1080, 1920)


@click.command()
@click.argument("source", type=PATH, required=False)
@add_estimator_options()
@click.option(
    "--frame",
    metavar="HxW|480p|1080p|4k",
    help="Letterbox the frames to this size. The default is an end-to-end model's own, or 1080p for the sample.",
)
@click.option("--people", type=click.IntRange(0, 1000), help="Time a top-down pose network on this many boxes.")
@click.option("--runs", type=click.IntRange(1, 10**6), default=100)
@json_option
def bench(
    source: Path | None, frame: str | None, people: int | None, runs: int, json_path: Path | None, **options: Any
) -> None:
    """Time each step from frame to poses, on an image, a directory or a video. The default is a sample image."""
    from edgepose._system.processor import get_processor_name
    from edgepose.cli.benchmark import time_start_up, time_steps
    from edgepose.core.frames import check_frame_size, parse_frame_size
    from edgepose.core.letterbox import letterbox_image
    from edgepose.runtime.estimator import PoseEstimator

    check_outputs([json_path], [*list_media_inputs([source]), *list_model_inputs(options)])
    frame_size = None if frame is None else parse_frame_size(frame)
    if frame_size is not None:
        check_frame_size(*frame_size)
    frames = _load_frames(source or SAMPLES_DIRECTORY / "astronaut.jpg")
    with PoseEstimator(**options) as estimator:
        if frame_size is None and estimator.spec.is_end_to_end:
            frame_size = estimator.spec.input_size
        if frame_size is not None or source is None:
            frames = [letterbox_image(image, frame_size or _SAMPLE_FRAME_SIZE) for image in frames]
        height, width = frames[0].shape[:2]
        accepts_boxes = not options["detector"] and not estimator.model_stages.last.spec.multi_person
        if people is None:
            estimator.load_detector()
            people = 1 if estimator.needs_boxes else None
        box = [0.3 * width, 0.1 * height, 0.7 * width, 0.9 * height]
        boxes = [box] * people if accepts_boxes and people is not None else None
        result = time_steps(estimator, frames, boxes, runs)
    start_up = time_start_up(options, frames[0].shape, has_boxes=boxes is not None and not estimator.spec.multi_person)
    result = {
        "backend": estimator.backend, "precision": estimator.precision, "processor": get_processor_name(),
        "frame": [height, width], "runs": runs, **result, **start_up,
    }  # fmt: skip
    lines = [
        f"{estimator.backend} in {estimator.precision}, {height}x{width} frames, "
        f"{result['people_a_frame']:.1f} people a frame",
        result["processor"],
        f"{'ms':<16}{'median':>9}{'p99':>9}",
        *(
            f"{step:<16}{latency['median_ms']:>9.2f}{latency['p99_ms']:>9.2f}"
            for step, latency in result["steps"].items()
        ),
        f"{result['frames_per_second']:.1f} frames a second, "
        f"{result['share_outside_network']:.1%} of the time outside the network",
        f"first pose {result['start_up_seconds']:.2f} s after the process starts, in {result['peak_memory_mb']:.0f} MB",
    ]
    write_report(result, lines, json_path)


def _load_frames(source: Path) -> list[Pixels]:
    from edgepose.media.sources.files import open_file

    with closing(open_file(source).iterate_frames()) as frames:
        return [frame.image for frame in itertools.islice(frames, _MAX_FRAMES)]
