"""Compares edgepose's part affinity field decoder with a plain NumPy one, in AP and in time, on one network's maps."""

from __future__ import annotations

import argparse
import functools
import time
import timeit
from typing import Callable, Mapping

import cv2
import numpy as np

from benchmarks.data import get_data_path, load_coco_dev
from benchmarks.paf_maps import arrange_people, render_maps
from benchmarks.plain_paf import decode_plainly
from edgepose import PoseEstimator, Poses, read_image
from edgepose._system.processor import get_processor_name
from edgepose.core.arrays import Array, Pixels
from edgepose.core.letterbox import Letterbox
from edgepose.core.skeletons import COCO17
from edgepose.evaluation.coco import compute_coco_scores
from edgepose.evaluation.keypoint_subset import find_keypoint_subset, select_keypoints
from edgepose.model_files.paths import SAMPLES_DIRECTORY

Decoders = Mapping[str, Callable[[Array, Letterbox], Poses]]


def compute_maps(estimator: PoseEstimator, frame: Pixels) -> tuple[Array, Letterbox]:
    runner = estimator.model.stages.first.runner
    letterbox = Letterbox.fit(frame.shape[:2], estimator.spec)
    runner.set_input_frame(frame, letterbox, False)
    return runner.run()[0][0].copy(), letterbox


def print_accuracy(estimator: PoseEstimator, decoders: Decoders, image_step: int) -> None:
    labels = load_coco_dev().with_images(load_coco_dev().images[::image_step])
    indices = find_keypoint_subset(COCO17, estimator.skeleton)
    predictions: dict[str, list[Poses]] = {name: [] for name in decoders}
    for image in labels.images:
        maps, letterbox = compute_maps(estimator, read_image(image.path))
        for name, decode in decoders.items():
            predictions[name].append(select_keypoints(decode(maps, letterbox), indices, COCO17))
    for name, poses in predictions.items():
        print(f"{name}: {compute_coco_scores(labels, poses)['AP']:.1f} AP on {len(poses)} images")


def print_times(scene: str, decoders: Decoders, maps: Array, letterbox: Letterbox) -> None:
    milliseconds = {}
    for name, decode in decoders.items():
        call = functools.partial(decode, maps, letterbox)
        person_count = len(call())
        run_count = 100 if name == "edgepose" else 2
        seconds = timeit.repeat(call, timer=time.thread_time, number=run_count, repeat=7)
        milliseconds[name] = 1000 * float(np.median(seconds)) / run_count
        ratio = milliseconds[name] / milliseconds["edgepose"]
        print(f"{scene}, {name}: {milliseconds[name]:.3f} ms ({ratio:.0f}x), {person_count} found")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image-step", type=int, default=1, help="score every Nth coco-dev image")
    image_step = parser.parse_args().image_step
    cv2.setNumThreads(1)
    model_path = get_data_path("models/exports/openpose-mobilenet-paf.onnx")
    estimator = PoseEstimator(model_path, recipe="tf-pose", backend="onnxruntime")
    family = estimator.model.stages.first.family
    decoders: Decoders = {
        "edgepose": lambda maps, letterbox: family.decode([maps[None]], letterbox, 0.0),
        "NumPy": decode_plainly,
        "NumPy on upsampled maps": functools.partial(decode_plainly, upsample=True),
    }
    print(get_processor_name())
    maps, letterbox = compute_maps(estimator, read_image(SAMPLES_DIRECTORY / "astronaut.jpg"))
    print_times("a sample image", decoders, maps, letterbox)
    # The network detects no one as small as twenty people in one input are, so these maps are rendered.
    for person_count in (1, 20):
        people = arrange_people(estimator.skeleton, person_count)
        rendered_maps = render_maps(people, estimator.skeleton, maps.shape[1:])
        print_times(f"{person_count} rendered", decoders, rendered_maps, letterbox)
    noise = np.random.default_rng(0).random(maps.shape, np.float32)
    print_times("uniform noise", {"edgepose": decoders["edgepose"]}, noise, letterbox)
    print_accuracy(estimator, decoders, image_step)


if __name__ == "__main__":
    main()
