"""The options and the source of a conversion to an end-to-end file."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from edgepose._system.files import PathLike
from edgepose.backends.runner import Runner
from edgepose.conversion.source import ShapeOptions, SourceModel, load_source
from edgepose.core.arrays import Size
from edgepose.core.frames import parse_frame_size
from edgepose.core.networks import Networks
from edgepose.core.spec import ModelSpec
from edgepose.errors import InputError
from edgepose.graph import editing
from edgepose.graph.end_to_end import EndToEndOptions, check_end_to_end_support
from edgepose.model_files.paths import resolve_model_path
from edgepose.model_files.recipes import read_recipes

DEFAULT_MAX_PEOPLE = 20  # as many as COCO's metric scores; fewer rows are faster, but drop people in a crowd


def create_end_to_end_options(
    frame: str | Size | None, max_people: int | None, float_input: bool, threshold: float | None
) -> EndToEndOptions:
    """Validate the arguments of `convert` that describe an end-to-end file."""
    if frame is None:
        raise InputError("`end_to_end` requires `frame`, the HxW of every input frame, such as `frame='1080x1920'`")
    frame_size = parse_frame_size(frame) if isinstance(frame, str) else frame
    return EndToEndOptions(frame_size, DEFAULT_MAX_PEOPLE if max_people is None else max_people, float_input, threshold)


def read_end_to_end_options(spec: ModelSpec) -> EndToEndOptions:
    """Return the options that the end-to-end file with `spec` was converted with."""
    return EndToEndOptions(spec.input_size, spec.max_detections, spec.float_input, spec.threshold)


def prepare_end_to_end_source(
    source: SourceModel, detector: Path | None, detector_recipe: PathLike | None
) -> SourceModel:
    """Return `source` with the first network of `detector` as its detector. Raise an error if it is unsupported.

    A top-down model of people defaults to the bundled detector.
    """
    if detector is not None or editing.read_spec(source.graphs.first).uses_default_detector:
        shape_options = ShapeOptions(description=read_recipes(detector_recipe).model)
        source = _replace_detector(source, load_source(detector or resolve_model_path(None), shape_options))
    check_end_to_end_support(source.graphs.map(editing.read_spec))
    return source


def _replace_detector(model: SourceModel, detector: SourceModel) -> SourceModel:
    def open_runners() -> Networks[Runner]:
        return Networks(detector.open_runners().first, model.open_runners().last)

    graphs = Networks(detector.graphs.first, model.graphs.last)
    full_precision = Networks(detector.full_precision.first, model.full_precision.last)
    graph_precisions = {editing.read_spec(graph).precision for graph in graphs}
    stored_precisions = {*graph_precisions, model.stored_precision, detector.stored_precision}
    return replace(
        model,
        graphs=graphs if len(graph_precisions) == 1 else full_precision,
        full_precision=full_precision,
        open_runners=open_runners,
        stored_precision="int8" if "int8" in stored_precisions else None,
        warnings=[*model.warnings, *detector.warnings],
    )
