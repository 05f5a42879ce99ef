"""Conversions that run when a model is loaded, without user options or user images."""

from __future__ import annotations

import functools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping

from onnx import ModelProto, TensorProto

from edgepose._system.files import create_temporary_directory, write_bytes
from edgepose.backends.base import Backend
from edgepose.backends.onnxruntime import OnnxRuntime
from edgepose.backends.sparse_head import HEAD_PREFIX
from edgepose.calibration.images import create_cpu_runners
from edgepose.conversion.end_to_end import read_end_to_end_options
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.conversion.precision import choose_precisions
from edgepose.conversion.source import ShapeOptions, load_source, restore_fp32
from edgepose.conversion.steps import Conversion, describe_failure
from edgepose.conversion.verification.end_to_end import EndToEndReference
from edgepose.conversion.verification.reference import Reference
from edgepose.conversion.verification.samples import (
    generate_check_samples,
    generate_frame_samples,
    generate_wide_samples,
)
from edgepose.core.networks import Networks
from edgepose.decoders import get_family
from edgepose.errors import BackendError, NonFiniteOutputError, TooFewPeopleError, VerificationError
from edgepose.graph import editing
from edgepose.graph.fp16 import convert_to_fp32
from edgepose.graph.macs import find_non_finite_layer
from edgepose.graph.models import Graphs, read_graphs, serialise_graphs
from edgepose.graph.rewrites import REWRITES
from edgepose.graph.rewrites.bfloat16 import compensate_bf16_rounding
from edgepose.graph.rewrites.sparse_head import split_head
from edgepose.model_files.engine_file import Engine
from edgepose.model_files.onnx_file import BFLOAT16_KEY, OnnxNetwork, embed_graphs, pack_graphs, parse_networks

log = logging.getLogger(__name__)

_END_TO_END_SAMPLE_COUNT = 12  # enough people to compare even with one row
_TOO_FEW_PEOPLE_MESSAGE = (
    "it finds too few people in the sample images to be verified (pass yours to `edgepose convert --check-images`)"
)


def import_model(path: Path, description: Mapping[str, Any]) -> bytes:
    """Convert the checkpoint or third-party file at `path` to a serialised edgepose ONNX file.

    The user did not request FP32, so an engine may be built from it in FP16.
    """
    # The result is cached, so it must not depend on whether onnxsim is installed. `build_engines` runs onnxsim.
    source = load_source(path, ShapeOptions(description=description, use_onnxsim=False))
    graphs = source.graphs
    for warning in source.warnings:
        log.warning("%s", warning)
    for graph in graphs:
        editing.store_spec(graph, replace(editing.read_spec(graph), fp16_on_load=True))
    return serialise_graphs(graphs)


def optimise_for_cpu(data: bytes, source: Path, backend: Backend, force_fp32: bool) -> bytes:
    """Return the fastest variant of the ONNX file `data` whose poses on `backend` and this CPU match the original."""
    graphs = read_graphs(data, source)
    spec = editing.read_spec(graphs.first)
    if force_fp32:
        graphs = graphs.map(restore_fp32)
    elif spec.is_end_to_end and isinstance(backend, OnnxRuntime):
        return data  # unchanged, so that the poses equal those of any other program
    else:
        graphs = graphs.map(_convert_fp16_weights)
    for layer in filter(None, map(find_non_finite_layer, graphs)):  # OpenVINO's ReLU would mask NaN and detect no one
        raise NonFiniteOutputError(f"{source} has NaN or infinity in {layer}'s weights; export it again")
    get_reference = functools.lru_cache(None)(lambda: _create_reference(graphs))

    def build_variant(rewrite: bool, bfloat16: bool) -> bytes:
        return pack_graphs(
            [_prepare_graph(editing.copy_model(graph), backend, rewrite, bfloat16) for graph in graphs], level=0
        )

    def verify_variant(candidate: bytes, check_backend: Backend, subject: str) -> bool:
        mismatch = get_reference().find_mismatch(parse_networks(candidate, source).map(check_backend.open), subject)
        if mismatch is not None:
            log.warning("%s runs in a slower form, because %s", source.name, mismatch)
        return mismatch is None

    # Verify the rewrites in FP32 first, since the wider bfloat16 tolerance could hide an incorrect one.
    baseline = build_variant(False, False)
    rewritten = build_variant(True, False)
    rewrite = rewritten != baseline and verify_variant(rewritten, OnnxRuntime(), "the rewritten graph")
    # bfloat16 would round an end-to-end graph's frame coordinates to 8 bits.
    if backend.has_bfloat16() and not force_fp32 and not spec.is_end_to_end:
        bfloat16_variant = build_variant(rewrite, True)
        if verify_variant(bfloat16_variant, backend, "bfloat16"):
            return bfloat16_variant
    selected = rewritten if rewrite else baseline
    # A library's INT8 kernels can saturate on a CPU that has no VNNI.
    if editing.read_spec(graphs.first).precision == "int8" and not verify_variant(
        selected, backend, f"INT8 on {backend.name}"
    ):
        return optimise_for_cpu(data, source, backend, force_fp32=True)
    return selected


def _create_reference(graphs: Graphs) -> Reference:
    spec = editing.read_spec(graphs.first)
    if not spec.is_end_to_end:
        return Reference(create_cpu_runners(graphs), generate_wide_samples(spec), keep_outputs=True)
    samples = generate_frame_samples(spec.input_size, spec.max_detections)[:_END_TO_END_SAMPLE_COUNT]
    return EndToEndReference(
        lambda: create_cpu_runners(graphs), samples, read_end_to_end_options(spec), keep_outputs=True
    )


def _convert_fp16_weights(graph: ModelProto) -> ModelProto:
    has_fp16 = any(tensor.data_type == TensorProto.FLOAT16 for tensor in graph.graph.initializer)
    return convert_to_fp32(graph) if has_fp16 else graph


def _prepare_graph(graph: ModelProto, backend: Backend, rewrite: bool, bfloat16: bool) -> bytes:
    spec = editing.read_spec(graph)
    for key in backend.rewrites if rewrite else ():
        graph = REWRITES[key](graph)
    backbone, *heads = (rewrite and get_family(spec.decoder).has_sparse_head and split_head(graph)) or [graph]
    if bfloat16:
        editing.set_metadata(backbone, BFLOAT16_KEY, "")
        if spec.precision != "int8":
            compensate_bf16_rounding(backbone)
    embedded = {f"{HEAD_PREFIX}{level}": head.SerializeToString() for level, head in enumerate(heads)}
    return embed_graphs(backbone.SerializeToString(), embedded, level=0)


def build_engines(data: bytes, source: Path, force_fp32: bool) -> Networks[Engine]:
    """Convert `data`, an edgepose ONNX file from `source`, to verified engines. Plans are reused but not stored."""
    builder = EngineBuilder(use_cache=True)
    stored_spec = OnnxNetwork.parse(data, source).spec
    if force_fp32 and stored_spec.is_end_to_end:
        data = serialise_graphs(read_graphs(data, source).map(restore_fp32))
        stored_spec = replace(stored_spec, precision="fp32")
    *preferred_precisions, fallback_precision = choose_precisions(
        "fp32" if force_fp32 else None, stored_spec, on_load=True
    )
    with create_temporary_directory() as temporary_directory:
        path = temporary_directory / f"{source.stem}.onnx"
        write_bytes(path, data)
        model = load_source(path, ShapeOptions())
    if stored_spec.is_end_to_end:
        samples = generate_frame_samples(stored_spec.input_size, stored_spec.max_detections)
        conversion = Conversion(model, source, source, samples, end_to_end=read_end_to_end_options(stored_spec))
    else:
        conversion = Conversion(model, source, source, generate_check_samples(editing.read_spec(model.graphs.first)))
    for precision in preferred_precisions:
        try:
            return conversion.build_engines(builder, precision).engines
        except (TooFewPeopleError, VerificationError, BackendError) as error:
            reason = _TOO_FEW_PEOPLE_MESSAGE if isinstance(error, TooFewPeopleError) else describe_failure(error)
            log.warning(
                "%s runs in %s, which is slower than %s: %s",
                source.name,
                fallback_precision.upper(),
                precision.upper(),
                reason,
            )
    try:
        return conversion.build_engines(builder, fallback_precision).engines
    except TooFewPeopleError:
        log.warning("%s runs unverified, at its own precision: %s", source.name, _TOO_FEW_PEOPLE_MESSAGE)
        return replace(conversion, verify=False).build_engines(builder, fallback_precision).engines
