"""Measure a model's INT8 scales on images, and convert the model to INT8."""

from __future__ import annotations

import hashlib
import itertools
from contextlib import closing
from dataclasses import dataclass
from typing import Sequence

from onnx import ModelProto

from edgepose._system.progress import show_progress
from edgepose.calibration.dla_cache import record_scales
from edgepose.calibration.equalisation import compute_channel_gains, equalise_channels, find_equalisation_groups
from edgepose.calibration.images import CalibrationDataset, Sample, create_cpu_runners, iter_network_inputs
from edgepose.calibration.qdq import find_quantisable_layers, insert_qdq
from edgepose.calibration.statistics import measure_activation_scales, measure_channel_statistics
from edgepose.calibration.table import ScaleTable, compute_preprocessing_key, compute_weights_key
from edgepose.errors import InputError, TooFewPeopleError
from edgepose.graph.fp16 import find_fp16_unsafe_nodes
from edgepose.graph.models import Graphs
from edgepose.graph.probes import measure_max_magnitudes
from edgepose.pipeline.top_down import build_pipeline

MAX_IMAGES = 500
MIN_IMAGES = 20
_MIN_IMAGES_WITH_PEOPLE = 10
_CHANNEL_IMAGE_COUNT = 64  # channel ranges and means converge long before the histograms do


@dataclass(frozen=True)
class CalibrationData:
    """Three disjoint splits: `scales` sets the scales, `validation` selects FP16 layers, `check` tests the result."""

    scales: CalibrationDataset
    validation: CalibrationDataset
    check: CalibrationDataset
    fingerprint: str
    count: int

    @classmethod
    def split(cls, dataset: CalibrationDataset) -> CalibrationData:
        fingerprints = dataset.compute_fingerprints()
        # Remove duplicates, which would leak calibration images into the held-out splits.
        unique_indices = sorted(dict(zip(fingerprints[::-1], reversed(range(len(fingerprints))))).values())
        if len(unique_indices) < MIN_IMAGES:
            raise InputError(
                f"{dataset.origin} has too few images to calibrate on: {len(unique_indices)} different images; "
                f"provide at least {MIN_IMAGES} ({MAX_IMAGES} recommended) that show people as the camera will"
            )
        splits = (
            [index for rank, index in enumerate(unique_indices) if rank % 5 in remainders]
            for remainders in ((0, 2, 4), (1,), (3,))
        )
        scales, validation, check = map(dataset.select, splits)
        return cls(
            scales, validation, check, hashlib.sha256("".join(fingerprints).encode()).hexdigest(), len(unique_indices)
        )


def require_people(graphs: Graphs, data: CalibrationData) -> None:
    """Raise `TooFewPeopleError` if too few images in `data` have people. Their activations would be clipped."""
    with closing(build_pipeline(create_cpu_runners(graphs))) as pipeline:
        threshold = pipeline.threshold
        samples = show_progress(
            itertools.chain(data.scales, data.validation, data.check), "detecting people", data.count
        )
        samples_with_people = (
            sample for sample in samples if (pipeline(sample.image, sample.boxes, threshold).scores >= threshold).any()
        )
        required_count = max(_MIN_IMAGES_WITH_PEOPLE, data.count // 10)
        detected_count = sum(1 for _ in itertools.islice(samples_with_people, required_count))
    if detected_count < required_count:
        description = f"people in only {detected_count}" if detected_count else "no people in any"
        raise TooFewPeopleError(
            f"the model finds {description} of the {data.count} calibration images in {data.scales.origin}",
            f"at least {required_count} must show people",
        )


def measure_scales(graphs: Graphs, data: CalibrationData, overflow_samples: Sequence[Sample]) -> ScaleTable:
    """Return the scale table of the last of `graphs`. Only the FP16 overflow check uses `overflow_samples`."""
    model = graphs.last
    channel_samples = data.scales.subsample(_CHANNEL_IMAGE_COUNT)
    layers = find_quantisable_layers(model)
    inputs = list({node.input[0]: None for node in model.graph.node if node.op_type == "Conv" and node.name in layers})
    statistics = measure_channel_statistics(
        model, inputs, iter_network_inputs(show_progress(channel_samples, "measuring channels"), graphs)
    )
    gains = compute_channel_gains(model, statistics.peaks)
    gains_by_tensor = {
        tensor: gains.get(name, 1.0)
        for name, group in find_equalisation_groups(model).items()
        for tensor in group.tensors
    }
    means = {
        name: [float(f"{value:.3g}") for value in mean * gains_by_tensor.get(name, 1.0)]
        for name, mean in statistics.means.items()
    }

    equalised_model = equalise_channels(model, gains)
    scales = measure_activation_scales(
        equalised_model, iter_network_inputs(show_progress(data.scales, "calibrating"), graphs)
    )
    magnitudes = measure_max_magnitudes(
        equalised_model, iter_network_inputs(itertools.chain(channel_samples.subsample(16), overflow_samples), graphs)
    )
    fp32_nodes = sorted(find_fp16_unsafe_nodes(equalised_model, magnitudes))
    keys = compute_weights_key(model), compute_preprocessing_key(model), data.fingerprint
    return ScaleTable(*keys, data.count, scales, gains, means, fp32_nodes)


def convert_to_int8(model: ModelProto, table: ScaleTable) -> ModelProto:
    equalised_model = equalise_channels(model, table.channel_gains)
    quantised = insert_qdq(
        equalised_model, table, find_quantisable_layers(equalised_model, {*table.fp32_nodes, *table.fp16_layers})
    )
    record_scales(quantised, table.scales)
    return quantised
