"""Tests that conversion validation rejects every model that lost 2 AP, and accepts the undamaged ones.

Each damaged copy of the bundled model is checked on the shipped sample images alone, at the INT8 tolerance: the
weakest check that any conversion gets. Its AP is then measured on every second image of coco-dev.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Callable, Iterator

import numpy as np
from onnx import ModelProto, numpy_helper

from benchmarks.data import HOURGLASS_ONNX, HOURGLASS_SCALES, measure_average_precision
from edgepose.backends import BACKENDS
from edgepose.calibration.calibrate import convert_to_int8
from edgepose.calibration.table import ScaleTable
from edgepose.conversion.on_load import optimise_for_cpu
from edgepose.conversion.verification.reference import Reference, get_default_tolerance, open_simulated_runners
from edgepose.conversion.verification.samples import generate_check_samples
from edgepose.core.arrays import Array
from edgepose.graph import editing
from edgepose.model_files.onnx_file import OnnxNetwork
from edgepose.pipeline.single_network import Pipeline


def modify_weights(source: ModelProto, names: list[str], transform: Callable[[Array], Array]) -> ModelProto:
    model = editing.copy_model(source)
    for tensor in model.graph.initializer:
        if tensor.name in names:
            values = transform(numpy_helper.to_array(tensor).copy())
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))
    return model


def modify_spec(source: ModelProto, **changes: float) -> ModelProto:
    model = editing.copy_model(source)
    editing.store_spec(model, replace(editing.read_spec(model), **changes))  # type: ignore[arg-type]
    return model


def generate_damaged_models(model: ModelProto, table: ScaleTable) -> Iterator[tuple[str, ModelProto]]:
    rng = np.random.default_rng(0)
    spec = editing.read_spec(model)
    weights = [node.input[1] for node in model.graph.node if node.op_type == "Conv"]
    heatmaps = list(editing.get_producers(model)["heatmaps"].input[1:])
    channels = np.arange(len(spec.skeleton) + 1)

    yield "undamaged", model
    for factor in (1, 0.5, 8):
        scales = {name: scale * factor for name, scale in table.scales.items()}
        yield f"INT8, scales x {factor}", convert_to_int8(model, replace(table, scales=scales))
    for noise in (0.01, 0.1):
        yield (
            f"weights with {noise:.0%} noise",
            modify_weights(model, weights, lambda values, std=noise: values * rng.normal(1, std, values.shape)),  # type: ignore[misc]
        )
    for pixels in (0.8, 1.5):
        yield f"keypoints shifted by {pixels} px", modify_spec(model, cell_origin=spec.cell_origin + pixels)
    yield "offsets halved", modify_spec(model, offset_scale=spec.offset_scale / 2)
    yield "red and blue swapped", modify_weights(model, weights[:1], lambda values: values[:, ::-1])
    yield "left ankle dead", modify_weights(model, heatmaps, lambda values: (values.T * (channels != 15)).T)
    yield "wrists swapped", modify_weights(model, heatmaps, lambda values: values[[*range(9), 10, 9, *channels[11:]]])


def main(onnx_path: Path = HOURGLASS_ONNX, table_path: Path = HOURGLASS_SCALES) -> None:
    model = editing.read_onnx(onnx_path)
    reference = Reference(open_simulated_runners([model]), generate_check_samples(editing.read_spec(model)))
    print("| Model | AP lost | OKS lost | by small shifts | at the worst keypoint | Check |\n|---|---|---|---|---|---|")
    baseline = None
    for name, candidate in generate_damaged_models(model, ScaleTable.load(table_path)):
        check = reference.compare(
            open_simulated_runners([candidate]), name, get_default_tolerance(editing.read_spec(model), "int8")
        )
        optimized = optimise_for_cpu(candidate.SerializeToString(), onnx_path, BACKENDS["openvino"], False)
        score = measure_average_precision(
            Pipeline(BACKENDS["openvino"].open(OnnxNetwork.parse(optimized))), image_step=2
        )
        baseline = baseline or score
        error = check.oks_error
        outcome = "accepts" if check.passed else "rejects"
        losses = f"{error.percent:.1f}% | {error.shift_percent:.2f}% | {error.percent_by_keypoint.max():.0f}%"
        print(f"| {name} | {baseline - score:.1f} | {losses} | {outcome} |", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
