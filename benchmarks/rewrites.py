"""Measures the speedup of each graph rewrite, on the network alone, for a 16:9 frame."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Callable, Iterator

import cv2
from onnx import ModelProto

from benchmarks.data import RECIPES, get_data_path
from benchmarks.timing import measure_median_ms
from edgepose import read_image
from edgepose.backends import BACKENDS
from edgepose.backends.base import Backend
from edgepose.backends.sparse_head import SparseHeadRunner
from edgepose.conversion.source import ShapeOptions, load_source
from edgepose.core.letterbox import Letterbox
from edgepose.graph import editing
from edgepose.graph.frame_input import prepend_preprocessing
from edgepose.graph.rewrites.shuffles import fuse_shuffles
from edgepose.graph.rewrites.sparse_head import split_head
from edgepose.model_files.onnx_file import BFLOAT16_KEY, OnnxNetwork
from edgepose.model_files.paths import SAMPLES_DIRECTORY
from edgepose.model_files.recipes import read_recipes


def _import_model(name: str, recipe: Path | None = None) -> ModelProto:
    return load_source(
        get_data_path(f"models/{name}.onnx"), ShapeOptions(description=read_recipes(recipe).model)
    ).graphs[0]


def generate_rewrites() -> Iterator[tuple[str, list[ModelProto], list[ModelProto]]]:
    """Yield each rewrite's name, and the graphs before and after it."""
    yolo = _import_model("yolo11n-pose")
    yolox = _import_model("yolox-nano")
    yield "YOLO11n-pose: boxes and keypoints only where anchors score", [yolo], split_head(yolo)
    original = editing.read_onnx(get_data_path("models/yolox-nano.onnx"))
    prepend_preprocessing(original, editing.read_spec(yolox).resized("416x416"))
    yield "YOLOX: no square, no slices, one class", [original], [yolox]
    tinypose = _import_model("tinypose-256x192", RECIPES / "tinypose.toml")
    yield "TinyPose: shuffles folded", [tinypose], [fuse_shuffles(tinypose)]


def _prepare_inference(backend: Backend, graphs: list[ModelProto]) -> Callable[[], object]:
    if backend.has_bfloat16():
        editing.set_metadata(graphs[0], BFLOAT16_KEY, "")
    network, *heads = (graph.SerializeToString() for graph in graphs)
    backbone = backend.open(OnnxNetwork.parse(network))
    runner = SparseHeadRunner(backbone, heads) if heads else backbone
    frame = cv2.resize(read_image(SAMPLES_DIRECTORY / "astronaut.jpg"), (1920, 1080))
    runner.set_input_frame(frame, Letterbox.fit(frame.shape[:2], runner.spec), False)
    return functools.partial(runner.run_for_decoding, runner.spec.threshold)


def main() -> None:
    print("| Rewrite | Speed on OpenVINO | On ONNX Runtime |\n|---|---|---|")
    for name, before, after in generate_rewrites():
        speedups = []
        for backend in (BACKENDS["openvino"], BACKENDS["onnxruntime"]):
            calls = {"before": _prepare_inference(backend, before), "after": _prepare_inference(backend, after)}
            times = measure_median_ms(calls, rounds=10)
            speedups.append(f"{times['before'] / times['after']:.2f}x |")
        print(f"| {name} |", *speedups, flush=True)


if __name__ == "__main__":
    main()
