"""Measures time and memory for ten times the frames or images, and the PSNR of an annotated video."""

from __future__ import annotations

import itertools
from pathlib import Path

import cv2
import numpy as np

from benchmarks.jobs import inputs
from benchmarks.timing import measure_process
from edgepose import PoseEstimator, draw
from edgepose.media.sources.files import open_video


def main() -> None:
    directory = Path("build/peers").resolve()
    directory.mkdir(parents=True, exist_ok=True)
    for create_input, base_size in ((inputs.create_video, 4), (inputs.create_image_directory, 50)):
        # The first warms the caches.
        sources = [create_input(directory, size) for size in (base_size, base_size, 10 * base_size)]
        _, small_cost, large_cost = (
            measure_process(["edgepose", "run", source, "--json", directory / "out.jsonl"]) for source in sources
        )
        print(
            f"{sources[-1].name}: {large_cost[0] / small_cost[0]:.1f} times as long, "
            f"in {large_cost[1]:.0f} MB against {small_cost[1]:.0f}"
        )

    clip = inputs.create_video(directory, 4)
    output_path = directory / "out.mp4"
    measure_process(["edgepose", "run", clip, "--save", output_path])
    with PoseEstimator() as estimator:
        images = itertools.starmap(draw, estimator.stream(clip))
        psnrs = [
            cv2.PSNR(image, stored.image) for image, stored in zip(images, open_video(output_path).iterate_frames())
        ]
    print(f"PSNR of a drawn video: {np.mean(psnrs):.1f} dB, and {min(psnrs):.1f} in the worst frame")


if __name__ == "__main__":
    main()
