"""Diagnosis of a model that detects no people in the sample images."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import Any, Iterator, Mapping

import numpy as np
from onnx import ModelProto

from edgepose.calibration.images import create_cpu_runners
from edgepose.conversion.verification.samples import load_single_person_samples
from edgepose.core.arrays import Array
from edgepose.core.spec import ModelSpec
from edgepose.errors import NonFiniteOutputError
from edgepose.graph import editing
from edgepose.graph.builder import Builder
from edgepose.graph.fp16 import convert_to_fp32
from edgepose.graph.macs import find_non_finite_layer
from edgepose.graph.models import Graphs
from edgepose.pipeline.top_down import build_pipeline

_NORMALISATIONS: Mapping[str, Mapping[str, Any]] = {
    "ImageNet's mean and deviation": {"mean": ModelSpec.mean, "std": ModelSpec.std},
    "values from 0 to 1": {"mean": (0,) * 3, "std": (1,) * 3},
    "values from 0 to 255": {"mean": (0,) * 3, "std": (0.0039216,) * 3},
    "values from -1 to 1": {"mean": (0.5,) * 3, "std": (0.5,) * 3},
}
_MAX_DETECTIONS_PER_SAMPLE = 3
_SATURATED_SCORE = 0.99
_MIN_SCORE_GAIN = 1.25  # the score ratio by which a later alternative must exceed an earlier one


def diagnose_model(graphs: Graphs) -> str | None:
    """Return the likely cause in one line, or None if `graphs` detect the people in the sample images."""
    spec = editing.read_spec(graphs.first)
    if spec.is_end_to_end:  # its pre-processing cannot be varied
        return None
    graphs = graphs.map(convert_to_fp32)
    for layer in filter(None, map(find_non_finite_layer, graphs)):
        return f"the weights of {layer} contain NaN or infinity; export it again"
    scores, _, threshold = _score_single_person_samples(graphs)
    if scores.max() >= threshold:
        return None
    if spec.classes and not any(name.lower() == "person" for name in spec.classes):
        return f"it was trained to find {', '.join(spec.classes[:5])}, which the sample images may not show"

    best_score = threshold
    advice = None
    for cause, changes in _list_preprocessing_alternatives(spec):
        alternative_scores, is_plausible, _ = _score_single_person_samples(
            graphs.replace_first(_replace_preprocessing(graphs.first, replace(spec, **changes)))
        )
        score = float(np.median(alternative_scores))
        if is_plausible and score >= best_score * (1 if advice is None else _MIN_SCORE_GAIN):
            recipe_lines = " and ".join(f"{name} = {_format_toml_value(value)}" for name, value in changes.items())
            best_score = score
            advice = f"{cause}: it finds the people in the sample images with {recipe_lines} in its recipe"
    if advice is not None:
        return advice
    if scores.max() < 0:
        return "its outputs are NaN or infinite, with any common colour order and normalisation; export it again"
    if spec.precision == "int8" and scores.max() == 0:
        return "its INT8 scores have collapsed to 0; calibrate it again from the FP32 model"
    return (
        f"its best score on the sample images is {scores.max():.2g}, below its threshold of {threshold:.2g}, "
        "with any common colour order and normalisation: it is untrained, or not for people, or its scores need a "
        "lower threshold in the recipe"
    )


def _format_toml_value(value: Any) -> str:
    return f'"{value}"' if isinstance(value, str) else str(list(value))


def _list_preprocessing_alternatives(spec: ModelSpec) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (cause, spec changes) for each other common preprocessing, smallest change first."""
    swapped = {"color": "bgr" if spec.color == "rgb" else "rgb"}
    yield "the colour order is probably wrong", swapped
    alternatives = {
        name: values
        for name, values in _NORMALISATIONS.items()
        if not np.allclose([values["mean"], values["std"]], [spec.mean, spec.std], atol=1e-4)
    }
    for name, values in alternatives.items():
        yield f"the normalisation is probably wrong, and it expects {name}", dict(values)
    for name, values in alternatives.items():
        yield f"the colour order and normalisation are probably wrong, and it expects {name}", {**swapped, **values}


def _replace_preprocessing(source: ModelProto, target_spec: ModelSpec) -> ModelProto:
    """Return a copy of `source` that preprocesses its input as `target_spec` specifies.

    The inserted nodes invert the normalisation that is already folded into the graph.
    """
    model = editing.copy_model(source)
    order, mean, std = map(np.array, editing.read_spec(model).normalisation())
    target_order, target_mean, target_std = map(np.array, target_spec.normalisation())
    cast = editing.get_consumers(model)[model.graph.input[0].name][0]
    builder = Builder(model, "diagnosis")
    gains = std / target_std
    channels = builder("Gather", f"{cast.output[0]}/given", target_order[order], axis=3)
    builder("Add", builder("Mul", channels, gains[order]), (mean - target_mean * gains)[order])
    builder.nodes[-1].output[0] = cast.output[0]
    cast.output[0] = f"{cast.output[0]}/given"
    editing.set_nodes(model, [cast, *builder.nodes, *(node for node in model.graph.node if node != cast)])
    return model


def _score_single_person_samples(graphs: Graphs) -> tuple[Array, bool, float]:
    """Run `graphs` on the single-person samples.

    Return the highest score in each sample (-1 for NaN), whether every result is plausible for one person, and the
    score threshold.
    """
    with closing(build_pipeline(create_cpu_runners(graphs))) as pipeline:
        scores = []
        is_plausible = True
        for sample in load_single_person_samples(pipeline.spec):
            try:
                person_scores = pipeline(sample.image, sample.boxes, 0.0).scores
            except NonFiniteOutputError:
                scores.append(-1.0)
                is_plausible = False
                continue
            scores.append(float(person_scores.max(initial=0)))
            is_saturated = sample.boxes is not None and scores[-1] > _SATURATED_SCORE
            is_plausible &= (
                not is_saturated and int((person_scores >= pipeline.threshold).sum()) <= _MAX_DETECTIONS_PER_SAMPLE
            )
        return np.array(scores), is_plausible, pipeline.threshold
