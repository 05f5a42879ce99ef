"""The steps of a conversion at one precision: create and verify the graphs, then build and verify the engines."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from edgepose.backends.runner import Runner
from edgepose.backends.tensorrt.runner import TensorRTRunner
from edgepose.calibration.images import Sample
from edgepose.calibration.table import ScaleTable
from edgepose.conversion.diagnosis import diagnose_model
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.conversion.errors import EngineBuildError
from edgepose.conversion.fp16 import convert_graphs_to_fp16
from edgepose.conversion.int8 import ScaleSource
from edgepose.conversion.report.summary import Report
from edgepose.conversion.source import SourceModel
from edgepose.conversion.verification.end_to_end import EndToEndReference, get_min_tolerance
from edgepose.conversion.verification.reference import Reference, get_default_tolerance, open_simulated_runners
from edgepose.core.networks import Networks
from edgepose.errors import TooFewPeopleError, VerificationError
from edgepose.graph import editing
from edgepose.graph.decompose import decompose_operators
from edgepose.graph.end_to_end import EndToEndOptions, build_end_to_end_graph
from edgepose.graph.models import Graphs
from edgepose.model_files.engine_file import Engine


class BuiltModel(NamedTuple):
    engines: Networks[Engine]
    report: Report


@dataclass
class Conversion:
    """One source and the samples that verify it. `scale_source` is needed for INT8, unless the source is INT8.

    With `end_to_end`, the result is one end-to-end graph. A source that already is one stays as it is.
    """

    source: SourceModel
    source_path: Path
    destination: Path
    samples: Sequence[Sample]
    verify: bool = True
    tolerance: float | None = None
    scale_source: ScaleSource | None = None
    end_to_end: EndToEndOptions | None = None

    def make_graphs(self, precision: str) -> tuple[Graphs, Report]:
        """Return the source's graphs in `precision`, verified on the CPU, and the report so far."""
        if precision == "int8" and self.scale_source is not None:
            return self._make_int8_graphs(self.scale_source)
        if precision == editing.read_spec(self.source.graphs.first).precision:
            graphs = self.source.graphs
        elif precision == "fp16":
            graphs = convert_graphs_to_fp16(self.source.full_precision, self._all_samples)
        else:
            graphs = self.source.full_precision
        return self._verify_graphs(graphs, precision)

    def _make_int8_graphs(self, scale_source: ScaleSource) -> tuple[Graphs, Report]:
        with self._diagnose_missing_people():
            graphs = scale_source.quantise_graphs(self.samples, self._get_tolerance("int8"))
        while True:
            try:
                return self._verify_graphs(graphs, "int8", scale_source.table)
            except VerificationError:
                # The FP16 layer search used different images than this check, and may have selected too few layers.
                safer_graphs = scale_source.increase_fp16_layers()
                if safer_graphs is None:
                    raise
                graphs = safer_graphs

    def _verify_graphs(self, graphs: Graphs, precision: str, table: ScaleTable | None = None) -> tuple[Graphs, Report]:
        graphs = graphs.map(decompose_operators)
        report = Report.from_graphs(self.source_path, self.destination, graphs, table)
        if self.end_to_end is not None and not report.spec.is_end_to_end:
            graphs = Networks(build_end_to_end_graph(graphs, self.end_to_end))
            report.spec = editing.read_spec(graphs.first)
        if self.verify:
            self._require_pass(
                self._reference, open_simulated_runners(graphs), f"the {precision.upper()} graph", report
            )
        return graphs, report

    def build_engines(self, builder: EngineBuilder, precision: str) -> BuiltModel:
        """Build an engine in `precision` for each network, and verify them if there is a GPU to run them."""
        graphs, report = self.make_graphs(precision)
        results = builder.build_all(graphs)
        engines = results.map(lambda result: result.engine)
        report.tensorrt = engines.first.tensorrt
        report.dla_placement = engines.first.dla_placement
        report.record_fp16_fallback([result.fp16_fallback_layers for result in results])
        if any(result.dropped_constraints for result in results):
            report.source_warnings.append("TensorRT rejected the FP32 constraints, so those layers may run in FP16")
        if self.verify and builder.device is not None:
            runners: Networks[Runner] = engines.map(lambda engine: TensorRTRunner(engine, report.output))
            self._require_pass(self._reference, runners, "the engine", report)
            report.engine_verified = True
            engines = engines.map(lambda engine: replace(engine, verified=True))
        return BuiltModel(engines, report)

    @functools.cached_property
    def _all_samples(self) -> list[Sample]:
        return [*self.samples, *(self.scale_source.load_validation_samples() if self.scale_source else ())]

    @functools.cached_property
    def _reference(self) -> Reference:
        advice = "pass `check_images` with images of what it was trained on"
        if self.end_to_end is None:
            reference = Reference(self.source.open_runners(), self._all_samples)
        else:
            reference = EndToEndReference(self.source.open_runners, self._all_samples, self.end_to_end)
            advice = f"check `frame` and `threshold`, or {advice}"
        with self._diagnose_missing_people():
            reference.require_people(advice)
        return reference

    def _get_tolerance(self, precision: str) -> float:
        default_tolerance = get_default_tolerance(editing.read_spec(self.source.graphs.first), precision)
        if self.end_to_end is not None:
            default_tolerance = max(default_tolerance, get_min_tolerance(self.end_to_end.frame_size))
        return self.tolerance or default_tolerance

    def _require_pass(self, reference: Reference, runners: Networks[Runner], subject: str, report: Report) -> None:
        report.checks.append(reference.compare(runners, subject, self._get_tolerance(report.spec.precision)))
        if not report.checks[-1].passed:
            raise VerificationError(f"{report.checks[-1].format_summary()}; nothing was written", report)

    @contextmanager
    def _diagnose_missing_people(self) -> Iterator[None]:
        try:
            yield
        except TooFewPeopleError as error:
            cause = diagnose_model(self.source.full_precision)
            if cause is None:
                raise
            raise TooFewPeopleError(error.reason, f"{cause}. Otherwise, {error.advice}") from error


def describe_failure(error: Exception) -> str:
    """Return why one precision failed, without the advice that applies only when the whole conversion fails."""
    if isinstance(error, VerificationError) and error.report:
        return str(error.report.checks[-1].format_summary())
    return error.reason if isinstance(error, EngineBuildError) else str(error)
