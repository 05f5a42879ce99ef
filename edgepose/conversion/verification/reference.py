"""Running a converted model and its source on the same real images."""

from __future__ import annotations

import copy
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Iterable, Sequence

import numpy as np
from onnx import ModelProto

from edgepose._system.progress import show_progress
from edgepose.backends.runner import Runner
from edgepose.calibration.images import Sample, create_cpu_runners, get_evenly_spaced_indices
from edgepose.conversion.verification.comparison import MIN_PERSON_COUNT, Comparison, SampleResult
from edgepose.conversion.verification.offsets import OffsetSample
from edgepose.conversion.verification.oks_error import measure_oks_error
from edgepose.core.arrays import Floats
from edgepose.core.networks import Networks
from edgepose.core.poses import Poses
from edgepose.core.spec import ModelSpec
from edgepose.errors import ModelError, NonFiniteOutputError, TooFewPeopleError
from edgepose.graph.fp16 import convert_to_fp32, convert_to_strongly_typed
from edgepose.pipeline.base import PosePipeline
from edgepose.pipeline.top_down import build_pipeline

DECODE_THRESHOLD_RATIO = 0.25  # lower-scoring people are also decoded, as matches for those near the threshold
_MAX_RELATIVE_OUTPUT_ERROR = 0.05  # relative to the output's norm


def get_default_tolerance(spec: ModelSpec, precision: str) -> float:
    """Return the tolerance in percent of OKS. It is higher for multi-person models, where noise switches peaks."""
    if precision in ("fp32", "fp16"):
        return 1.0
    return (10.0 if spec.multi_person else 4.0) / (2 if precision == "bf16" else 1)


def open_simulated_runners(graphs: Iterable[ModelProto]) -> Networks[Runner]:
    """Open `graphs` on the CPU, with their FP16 and INT8 rounding applied."""
    return create_cpu_runners(
        [convert_to_fp32(convert_to_strongly_typed(graph), keep_rounding=True) for graph in graphs]
    )


@dataclass(frozen=True, eq=False)
class _InferenceResult:
    poses: Poses
    offsets: OffsetSample | None
    outputs: Sequence[Floats]  # the first network's


class Reference:
    """The source model's poses on a set of samples. Every runner passed to it is closed after use."""

    def __init__(self, source: Networks[Runner], samples: Sequence[Sample], keep_outputs: bool = False) -> None:
        self._spec = source.first.spec
        self._skeleton = source.last.spec.skeleton
        self.samples = samples
        self.threshold = build_pipeline(source).threshold
        self._keep_outputs = keep_outputs
        self._source_inferences = []
        for sample, inference in zip(
            samples, self._run_inference(source, show_progress(samples, "running the source"), [None] * len(samples))
        ):
            if inference is None:
                raise ModelError(f"the source model itself gives NaN or infinity on {sample.name}; check its weights")
            self._source_inferences.append(inference)

    @property
    def _person_counts(self) -> list[int]:
        return [int((inference.poses.scores >= self.threshold).sum()) for inference in self._source_inferences]

    @property
    def runs_per_sample(self) -> float:
        return sum(1 if sample.boxes is None else len(sample.boxes) for sample in self.samples) / len(self.samples)

    def subsample(self, count: int) -> Reference:
        """Return a copy limited to `count` samples, all of which contain people."""
        nonempty_indices = np.flatnonzero(self._person_counts)
        subset = copy.copy(self)
        indices = nonempty_indices[get_evenly_spaced_indices(len(nonempty_indices), count)]
        subset.samples = [self.samples[index] for index in indices]
        subset._source_inferences = [self._source_inferences[index] for index in indices]
        return subset

    @property
    def has_people(self) -> bool:
        return sum(self._person_counts) >= MIN_PERSON_COUNT

    def require_people(self, advice: str) -> None:
        if not self.has_people:
            raise TooFewPeopleError(
                f"the source model finds {sum(self._person_counts) or 'no'} people in the {len(self.samples)} "
                f"check images, and a comparison needs {MIN_PERSON_COUNT}",
                advice,
            )

    def _estimate_poses(self, pipeline: PosePipeline, sample: Sample) -> Poses:
        return pipeline(sample.image, sample.boxes, DECODE_THRESHOLD_RATIO * self.threshold)

    def _select_compared_poses(self, sample: Sample, source: Poses, result: Poses) -> tuple[Poses, Poses]:
        """Return the poses of `source` and of `result` that count in the comparison on `sample`."""
        return source, result

    def _run_inference(
        self, runners: Networks[Runner], samples: Iterable[Sample], source_inferences: Sequence[_InferenceResult | None]
    ) -> list[_InferenceResult | None]:
        results: list[_InferenceResult | None] = []
        with closing(build_pipeline(runners)) as pipeline:
            first_stage = pipeline.stages.first
            for sample, source in zip(samples, source_inferences):
                try:
                    poses = self._estimate_poses(pipeline, sample)
                except NonFiniteOutputError:
                    results.append(None)
                    continue
                outputs = (
                    first_stage.runner.get_raw_outputs()
                    if self._keep_outputs or first_stage.family.groups_by_offsets
                    else ()
                )
                offsets = None
                if first_stage.family.groups_by_offsets:
                    offsets = OffsetSample.from_outputs(outputs, first_stage.spec, source.offsets if source else None)
                results.append(
                    _InferenceResult(poses, offsets, [output.copy() for output in outputs if self._keep_outputs])
                )
        return results

    def compare(self, runners: Networks[Runner], subject: str, tolerance: float, quiet: bool = False) -> Comparison:
        samples = self.samples if quiet else show_progress(self.samples, f"checking {subject}")
        return self._build_comparison(
            self._run_inference(runners, samples, self._source_inferences), subject, tolerance
        )

    def _build_comparison(
        self, inferences: Sequence[_InferenceResult | None], subject: str, tolerance: float
    ) -> Comparison:
        results = []
        for sample, source, inference in zip(self.samples, self._source_inferences, inferences):
            source_poses, poses = self._select_compared_poses(
                sample, source.poses, inference.poses if inference else Poses.empty(self._skeleton)
            )
            oks_error = measure_oks_error(
                source_poses, poses, self.threshold, bool(inference) and not self._spec.multi_person
            )
            if inference and inference.offsets and source.offsets:
                error = source.offsets.compute_total_distance(inference.offsets)
                length = source.offsets.compute_total_length()
                oks_error = replace(oks_error, offset_error=error, offset_length=length)
            results.append(SampleResult(sample, source_poses, poses, oks_error))
        non_finite = [sample.name for sample, inference in zip(self.samples, inferences) if inference is None]
        return Comparison(subject, results, non_finite, tolerance, self.threshold)

    def find_mismatch(self, runners: Networks[Runner], subject: str) -> str | None:
        """Describe how `runners` differ from the source, or return None if they match.

        If the source detects too few people, the raw outputs are compared instead of the poses.
        """
        inferences = self._run_inference(runners, self.samples, self._source_inferences)
        comparison = self._build_comparison(
            inferences, subject, get_default_tolerance(self._spec, runners.first.precision)
        )
        if comparison.non_finite or self.has_people:
            return None if comparison.passed else comparison.format_summary()
        pairs = [
            pair
            for source, inference in zip(self._source_inferences, inferences)
            if inference
            for pair in zip(source.outputs, inference.outputs)
        ]
        is_close = all(
            expected.shape == actual.shape
            and np.linalg.norm(expected - actual) <= _MAX_RELATIVE_OUTPUT_ERROR * np.linalg.norm(expected)
            for expected, actual in pairs
        )
        return None if is_close else f"{subject} changes the network's outputs"
