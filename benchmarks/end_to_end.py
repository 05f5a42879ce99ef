"""The accuracy and time of end-to-end files in plain ONNX Runtime, against `PoseEstimator` on the same frames.

python -m benchmarks.end_to_end [SECTION...] [--step K] [--calib CALIBRATION_IMAGES]

The default sections are those of the default model: cascade, precision, selection, rotation and time. The others are
yolo, which also measures INT8 with --calib, and pair. --step uses every Kth image of coco-dev.
"""

from __future__ import annotations

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Sequence

import cv2
import numpy as np

from benchmarks.data import RECIPES, get_data_path, load_coco_dev
from benchmarks.orientation import is_detected, is_upright_and_whole, rotate_frame
from benchmarks.plain_end_to_end import open_session, pad_image
from edgepose import PoseEstimator, Poses, convert, read_image
from edgepose.core.arrays import Array, Size
from edgepose.core.networks import Networks
from edgepose.datasets.labels import ImageAnnotation
from edgepose.evaluation.coco import compute_coco_scores
from edgepose.graph.end_to_end import EndToEndOptions, build_end_to_end_graph
from edgepose.graph.models import read_graphs
from edgepose.pipeline.top_down import COCO_MAX_DETECTIONS

_FRAME_SIZE = (640, 640)  # holds every COCO image unscaled
_TYPICAL_PEOPLE = 8
_MAX_BOX_DIFFERENCE = 0.05  # as a fraction of the box's long side, for two boxes of one detection
_TIMED_FRAME_SIZES = ((480, 640), (1080, 1920), (2160, 3840))
_TIMED_RUNS = 7
_MODELS = {
    "cascade": [(None, None)],
    "yolo": [("yolo11n-pose.onnx", None)],
    "pair": [("yolox-nano.onnx", None), ("tinypose-256x192.onnx", RECIPES / "tinypose.toml")],
}


def to_poses(keypoints: Array, keypoint_scores: Array, scores: Array, boxes: Array) -> Poses:
    """Return the used rows of one frame's outputs."""
    return Poses(keypoints, keypoint_scores, scores, boxes)[scores > 0]


@dataclass(frozen=True)
class Benchmark:
    directory: Path
    image_step: int
    calibration: Path | None

    @property
    def images(self) -> Sequence[ImageAnnotation]:
        return load_coco_dev().images[:: self.image_step]

    def convert_networks(self, model: str, precision: str = "fp32") -> list[Path]:
        """Return the ordinary ONNX files of `model` in `precision`, in execution order."""
        paths = [self.directory / f"{model}-{precision}-{index}.onnx" for index in range(len(_MODELS[model]))]
        for path, (name, recipe) in zip(paths, _MODELS[model]):
            if not path.exists():
                source = name and get_data_path(f"models/{name}")
                calibration = self.calibration if name and precision == "int8" else None
                convert(source, path, precision=precision, recipe=recipe, calib=calibration, verify=False)
        return paths

    def write_file(self, model: str, options: EndToEndOptions, precision: str = "fp32") -> str:
        paths = self.convert_networks(model, precision)
        graphs = Networks.from_iterable(graph for path in paths for graph in read_graphs(path.read_bytes(), path))
        path = self.directory / "end-to-end.onnx"
        path.write_bytes(build_end_to_end_graph(graphs, options).SerializeToString())
        return str(path)

    def open_estimator(self, model: str, threshold: float | None = None) -> PoseEstimator:
        *detectors, path = self.convert_networks(model)
        return PoseEstimator(path, detector=next(iter(detectors), None), backend="onnxruntime", threshold=threshold)

    def run_file(self, path: str, images: Sequence[ImageAnnotation]) -> list[Poses]:
        """Return the poses in each of `images`, from a process that does not import edgepose."""
        output_path = self.directory / "outputs.npz"
        image_paths = [image.path for image in images]
        subprocess.run(
            [sys.executable, "-m", "benchmarks.plain_end_to_end", path, output_path, *image_paths], check=True
        )
        with np.load(output_path) as outputs:
            return [to_poses(*rows) for rows in zip(*outputs.values())]

    @functools.lru_cache(maxsize=None)  # noqa: B019 (the one instance lives as long as the process)
    def predict_with_file(self, model: str, max_people: int, threshold: float | None, precision: str) -> list[Poses]:
        options = EndToEndOptions(_FRAME_SIZE, max_people, threshold=threshold)
        return self.run_file(self.write_file(model, options, precision), self.images)

    @functools.lru_cache(maxsize=None)  # noqa: B019
    def predict_with_estimator(self, model: str, threshold: float | None, is_padded: bool) -> list[Poses]:
        frames = (read_image(image.path) for image in self.images)
        with self.open_estimator(model, threshold) as estimator:
            return [estimator(pad_image(frame, *_FRAME_SIZE) if is_padded else frame) for frame in frames]

    def print_ap(self, label: str, predictions: Sequence[Poses], threshold: float = 0.0) -> None:
        predictions = [poses[poses.scores >= threshold] for poses in predictions]
        scores = compute_coco_scores(load_coco_dev().with_images(self.images), predictions)
        print(f"{scores['AP']:6.2f} AP  {label}", flush=True)

    def compare_ap(self, model: str, max_people: int, threshold: float | None) -> None:
        label = f"{model}, {'default threshold' if threshold is None else f'threshold {threshold}'}"
        padded = self.predict_with_estimator(model, threshold, True)
        self.print_ap(f"{label}: estimator, original images", self.predict_with_estimator(model, threshold, False))
        self.print_ap(f"{label}: estimator, padded frames", padded)
        self.print_ap(f"{label}: estimator, padded frames, best {max_people}", [poses[:max_people] for poses in padded])
        self.print_ap(f"{label}: file, N = {max_people}", self.predict_with_file(model, max_people, threshold, "fp32"))

    def measure_cascade(self) -> None:
        self.compare_ap("cascade", COCO_MAX_DETECTIONS, None)
        self.compare_ap("cascade", COCO_MAX_DETECTIONS, 0.0)

    def measure_precision(self) -> None:
        for precision in ("fp32", "fp16", "int8"):
            predictions = self.predict_with_file("cascade", _TYPICAL_PEOPLE, None, precision)
            self.print_ap(f"cascade, default threshold: file, N = {_TYPICAL_PEOPLE}, {precision}", predictions)

    def measure_pair(self) -> None:
        self.compare_ap("pair", _TYPICAL_PEOPLE, None)

    def measure_yolo(self) -> None:
        """Print the AP at both thresholds from one run: with one network, the threshold only removes rows."""
        with self.open_estimator("yolo") as estimator:
            default_threshold = estimator.threshold
        predictions = {
            "estimator, original images": self.predict_with_estimator("yolo", 0.0, False),
            "estimator, padded frames": self.predict_with_estimator("yolo", 0.0, True),
        }
        for precision in ("fp32", "fp16", "int8") if self.calibration else ("fp32", "fp16"):
            label = f"file, N = {COCO_MAX_DETECTIONS}, {precision}"
            predictions[label] = self.predict_with_file("yolo", COCO_MAX_DETECTIONS, 0.0, precision)
        for threshold in (default_threshold, 0.0):
            for label, poses in predictions.items():
                self.print_ap(f"yolo, threshold {threshold}: {label}", poses, threshold)

    def measure_selection(self) -> None:
        """Print how many of the estimator's best N people get a row, in frames with more than N."""
        references = self.predict_with_estimator("cascade", None, True)
        for max_people in (1, 2, 4, 8):
            indices = [index for index, poses in enumerate(references) if len(poses) > max_people]
            path = self.write_file("cascade", EndToEndOptions(_FRAME_SIZE, max_people))
            predictions = self.run_file(path, [self.images[index] for index in indices])
            has_row = np.array(
                [_has_row(references[index][:max_people], poses) for index, poses in zip(indices, predictions)]
            )
            print(
                f"N = {max_people}: {has_row.mean():.1%} of the best N have a row, "
                f"and all do in {has_row.all(1).mean():.1%} of {len(indices)} frames"
            )

    def measure_rotation(self) -> None:
        samples = [
            (read_image(image.path), image.scored_people[0])
            for image in self.images
            if len(image.scored_people) == 1 and is_upright_and_whole(image.scored_people[0])
        ]
        session = open_session(self.write_file("cascade", EndToEndOptions(_FRAME_SIZE, 4)))

        def run_session(frame: Array) -> Poses:
            return to_poses(*(output[0] for output in session.run(None, {"frame": frame[None]})))

        with self.open_estimator("cascade") as estimator:
            for degrees in (90, 180, 270):
                rotated = [(*rotate_frame(frame, degrees), person) for frame, person in samples]
                padded = [(pad_image(frame, *_FRAME_SIZE), matrix, person) for frame, matrix, person in rotated]
                estimator_count, file_count = (
                    sum(is_detected(estimate, *sample) for sample in padded) for estimate in (estimator, run_session)
                )
                print(f"of {len(samples)} people at {degrees} degrees: estimator {estimator_count}, file {file_count}")

    def measure_time(self) -> None:
        """Print the CPU time per frame. The estimator's depends on the number of people, and the file's on N."""
        image = read_image(next(image.path for image in self.images if len(image.scored_people) == 4))
        for model, row_counts in (("cascade", (1, 4, 8)), ("yolo", (8,))):
            for size in _TIMED_FRAME_SIZES:
                frame = _fit_image(image, size)
                with self.open_estimator(model) as estimator:
                    times = [f"estimator {_measure_cpu_ms(estimator, frame):.0f} ms ({len(estimator(frame))} people)"]
                for max_people in row_counts:
                    session = open_session(self.write_file(model, EndToEndOptions(size, max_people)))
                    times.append(
                        f"N = {max_people} {_measure_cpu_ms(session.run, None, {'frame': frame[None]}):.0f} ms"
                    )
                print(f"{model}, {size[0]}x{size[1]}: {', '.join(times)}", flush=True)


def _has_row(expected: Poses, actual: Poses) -> Array:
    """Return whether each of `expected` has the box of one of `actual`."""
    differences = np.abs(expected.boxes[:, None] - actual.boxes).max(2)
    long_sides = (expected.boxes[:, 2:] - expected.boxes[:, :2]).max(1, keepdims=True)
    return np.asarray((differences < _MAX_BOX_DIFFERENCE * long_sides).any(1))


def _fit_image(image: Array, size: Size) -> Array:
    scale = min(np.divide(size, image.shape[:2]))
    return np.asarray(pad_image(cv2.resize(image, None, fx=scale, fy=scale), *size))


def _measure_cpu_ms(function: Callable[..., Any], *arguments: Any) -> float:
    seconds = []
    for _ in range(_TIMED_RUNS):
        start_time = time.process_time()
        function(*arguments)
        seconds.append(time.process_time() - start_time)
    return 1000 * float(np.median(seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=["cascade", "precision", "selection", "rotation", "time"])
    parser.add_argument("--step", type=int, default=1)
    parser.add_argument("--calib", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(Path(directory), arguments.step, arguments.calib)
        for measure in [getattr(benchmark, f"measure_{section}") for section in arguments.sections]:
            measure()


if __name__ == "__main__":
    main()
