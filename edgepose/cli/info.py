"""`edgepose info`."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping

import click

from edgepose._system.files import read_bytes
from edgepose.cli.options import json_option, write_report
from edgepose.cli.outputs import check_outputs
from edgepose.core.networks import Networks
from edgepose.errors import ModelError
from edgepose.model_files.mmdeploy import read_sdk_description
from edgepose.model_files.paths import MODELS_DIRECTORY, ModelKind, detect_model_kind, resolve_model_path
from edgepose.model_files.tensors import INPUT_FORMAT, NetworkTensors
from edgepose.runtime.options import ESTIMATOR_OPTIONS

if TYPE_CHECKING:
    from edgepose.conversion.source import SourceModel
    from edgepose.core.spec import ModelSpec
    from edgepose.graph.models import Graphs


@dataclass(frozen=True)
class _ModelInfo:
    specs: Networks[ModelSpec]
    tensors: Networks[NetworkTensors] | None  # None if they are unknown
    extras: Mapping[str, Any]  # the rows that are particular to the kind of file
    needs_conversion: bool = False  # whether `tensors` describes the converted graph, and not the file itself


@click.command()
@click.argument("model", required=False)
@click.option("--recipe", metavar="FILE|NAME", help=ESTIMATOR_OPTIONS["recipe"].help)
@json_option
def info(model: str | None, recipe: str | None, json_path: Path | None) -> None:
    """Describe a model and its tensors, and diagnose it if it detects no people. The default is the bundled model."""
    path = resolve_model_path(model)
    check_outputs([json_path], [path, Path(f"{path}.json"), Path(recipe) if recipe else None])
    is_metadata_only = not path.exists() and bool(read_sdk_description(path))
    kind = ModelKind.ONNX if is_metadata_only else detect_model_kind(path)
    model_info = _read_sdk_metadata(path) if is_metadata_only else _read_model_info(path, kind, recipe)
    specs = model_info.specs
    extras = model_info.extras
    spec = specs.first
    height, width = spec.input_size
    networks = {
        "hourglass": f"hourglass, variant {spec.variant}, {spec.stages} stage(s)",
        "hrnet": f"HRNet W{spec.width}" + " with fusion" * bool(spec.small_inputs),
        "trt_pose": "trt_pose's ResNet-18 with attention",
        "finder": "cascade: a person detector (finder) and a pose network (refiner)",
    }
    rows = {
        "file": f"{path} ({kind.value}, {'missing' if is_metadata_only else f'{path.stat().st_size / 1e6:.1f} MB'})",
        "network": _format_end_to_end(spec)
        if spec.is_end_to_end
        else networks.get(spec.architecture, "another project's"),
        "finds": "everyone in a frame" if spec.multi_person else f"one person per box, batch size {spec.max_batch}",
        "decoder": spec.decoder,
        "input": f"up to {height}x{width}, following the frame" if spec.fit_to_frame else f"{height}x{width}",
        "trained on": None if spec.is_end_to_end else _format_normalisation(spec),
        "classes": ", ".join(spec.classes) or None,
        "refiner": specs.pose and "{}x{} crops, batch size {}".format(*specs.pose.input_size, specs.pose.max_batch),
        "precision": spec.precision,
        "skeleton": f"{spec.skeleton.name}, {len(spec.skeleton)} keypoints: {' '.join(spec.skeleton.joints)}",
        **extras,
    }
    lines = [f"{name:<12}{value}" for name, value in rows.items() if value is not None]
    document = {"file": str(path), "kind": kind.name.lower(), "precision": spec.precision, **extras}
    document["spec"] = spec.to_dict()
    if specs.pose is not None:
        document["refiner_spec"] = specs.pose.to_dict()
    document["needs_conversion"] = model_info.needs_conversion
    for key, tensors in zip(("tensors", "refiner_tensors"), model_info.tensors or ()):
        document[key] = tensors.to_dict()
    write_report(document, [*lines, *_format_tensors(model_info)], json_path)


def _format_normalisation(spec: ModelSpec) -> str:
    mean, std = (" ".join(f"{value:.3g}" for value in values) for values in (spec.mean, spec.std))
    return f"{spec.color.upper()}, mean {mean}, std {std}"


def _format_end_to_end(spec: ModelSpec) -> str:
    return f"end to end, for up to {spec.max_detections} people who score {spec.threshold:.3g} or more"


def _format_tensors(model_info: _ModelInfo) -> list[str]:
    """Return the lines that describe the input format, followed by one table for each network."""
    if model_info.tensors is None:
        return []
    subject = "the graph that `edgepose convert` writes" if model_info.needs_conversion else "the graph"
    lines = ["", f"The input of {subject} is {INPUT_FORMAT}."]
    if model_info.specs.last.guide_limits:
        lines.append("The fourth channel of a low-resolution input is its guide.")
    titles = ["tensors"] if model_info.tensors.pose is None else ["person detector", "pose network"]
    for title, tensors in zip(titles, model_info.tensors):
        rows: list[tuple[str, ...]] = [(title, "name", "type", "layout", "min", "opt", "max")]
        for direction, group in (("input", tensors.inputs), ("output", tensors.outputs)):
            for tensor in group:
                shapes = ("x".join(map(str, shape)) for shape in (tensor.min_shape, tensor.opt_shape, tensor.max_shape))
                rows.append((f"  {direction}", tensor.name, tensor.type, tensor.layout, *shapes))
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    return lines


def _read_sdk_metadata(path: Path) -> _ModelInfo:
    """Read an SDK directory that has no weights. The keypoint count is assumed, since only weights give it."""
    from edgepose.conversion.third_party import build_spec_from_recipe

    spec = build_spec_from_recipe({"size": "640x640", **read_sdk_description(path)})
    warning = "only the directory's metadata was read; the skeleton is assumed, and the model cannot run"
    return _ModelInfo(Networks(spec), None, {"warning": warning}, needs_conversion=True)


def _read_model_info(path: Path, kind: ModelKind, recipe: str | None) -> _ModelInfo:
    from edgepose.model_files.onnx_file import has_edgepose_metadata
    from edgepose.model_files.recipes import read_recipes, reject_description

    description = read_recipes(recipe).model
    if kind is ModelKind.ENGINE:
        return _read_engine_info(path)
    if kind is ModelKind.CHECKPOINT:
        return _read_checkpoint_info(path, description)
    data = read_bytes(path, ModelError)
    if not has_edgepose_metadata(data):
        return _read_third_party_info(path, description)
    reject_description(description, path)
    return _read_onnx_info(path, data)


def _read_engine_info(path: Path) -> _ModelInfo:
    from edgepose.model_files.engine_file import load_engines

    engines = load_engines(path)
    specs = engines.map(lambda engine: engine.spec)
    extras = {name: getattr(engines.first, name) for name in ("tensorrt", "gpu", "dla_core", "verified")}
    tensors = [engine.tensors for engine in engines if engine.tensors is not None]
    if len(tensors) < len(engines):
        warning = f"its JSON does not describe the tensors; see those of its ONNX file. The input is {INPUT_FORMAT}."
        return _ModelInfo(specs, None, {**extras, "warning": warning})
    return _ModelInfo(specs, Networks.from_iterable(tensors), extras)


def _read_checkpoint_info(path: Path, description: Mapping[str, Any]) -> _ModelInfo:
    from edgepose.conversion.source import ShapeOptions, load_source
    from edgepose.networks.checkpoint import load_checkpoint

    parts = load_checkpoint(path, **description).parts
    parameter_count = sum(tensor.numel() for part in parts for tensor in part.network.parameters())
    tensors = _describe_graphs(load_source(path, ShapeOptions(description=description)).graphs, path)
    return _ModelInfo(
        parts.map(lambda part: part.spec), tensors, {"parameters": parameter_count}, needs_conversion=True
    )


def _read_onnx_info(path: Path, data: bytes) -> _ModelInfo:
    from edgepose.decoders import FAMILIES
    from edgepose.graph.tensors import describe_tensors
    from edgepose.model_files.onnx_file import parse_networks

    networks = parse_networks(data, path)
    specs = networks.map(lambda network: network.spec)
    extras = {}
    # Skip the diagnosis if onnx is not installed, the decoder is user-defined, or the model is bundled.
    if importlib.util.find_spec("onnx") and specs.first.decoder in FAMILIES and path.parent != MODELS_DIRECTORY:
        from edgepose.conversion.source import ShapeOptions, load_source

        extras = _diagnose_source(load_source(path, ShapeOptions()))
    return _ModelInfo(specs, networks.map(lambda network: describe_tensors(network.graph, network.spec, path)), extras)


def _read_third_party_info(path: Path, description: Mapping[str, Any]) -> _ModelInfo:
    from edgepose.conversion.source import ShapeOptions, load_source
    from edgepose.graph.editing import read_spec

    source = load_source(path, ShapeOptions(description=description))
    spec = read_spec(source.graphs.first)
    specs = Networks(replace(spec, precision=source.stored_precision or spec.precision))
    return _ModelInfo(specs, _describe_graphs(source.graphs, path), _diagnose_source(source), needs_conversion=True)


def _describe_graphs(graphs: Graphs, path: Path) -> Networks[NetworkTensors]:
    from edgepose.graph.editing import read_spec
    from edgepose.graph.tensors import describe_tensors

    return graphs.map(lambda graph: describe_tensors(graph.SerializeToString(), read_spec(graph), path))


def _diagnose_source(source: SourceModel) -> dict[str, Any]:
    from edgepose.conversion.diagnosis import diagnose_model

    cause = diagnose_model(source.graphs)
    findings = [*source.warnings, *([f"it detects no people in the sample images; {cause}"] if cause else [])]
    return {"diagnosis": ". ".join(findings) or None}
