"""Open runners for a model file on a backend."""

from __future__ import annotations

import importlib.util
import logging
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Mapping

from edgepose._system.cache import get_or_create_entry
from edgepose._system.dependencies import wrap_import_errors
from edgepose._system.files import PathLike, read_bytes
from edgepose.backends import BACKENDS
from edgepose.backends.base import Backend
from edgepose.backends.runner import Runner
from edgepose.conversion import engine_cache
from edgepose.core.networks import Networks
from edgepose.errors import InputError, ModelError
from edgepose.model_files.engine_file import Engine, load_engines
from edgepose.model_files.mmdeploy import read_sdk_description
from edgepose.model_files.onnx_file import OnnxNetwork, has_edgepose_metadata, is_end_to_end_file, parse_networks
from edgepose.model_files.paths import ModelKind, detect_model_kind, resolve_model_path
from edgepose.model_files.recipes import read_recipes, reject_description
from edgepose.runtime.backend_selection import list_usable_backends, select_backend
from edgepose.runtime.options import COMPUTE_PRECISIONS

log = logging.getLogger(__name__)


@wrap_import_errors()
def open_runners(
    model: PathLike | None, backend_name: str = "auto", recipe: PathLike | None = None, precision: str = "auto"
) -> Networks[Runner]:
    """Return one runner for each network of `model`."""
    if precision not in COMPUTE_PRECISIONS:
        raise InputError(
            f"precision {precision!r} cannot be chosen on loading; use auto or fp32, or `edgepose convert`"
        )
    path = resolve_model_path(model)
    description = read_recipes(recipe).model
    force_fp32 = precision == "fp32"
    kind = detect_model_kind(path)
    engines = load_engines(path) if kind is ModelKind.ENGINE else None
    backends = list_usable_backends(backend_name, kind, path)
    if engines is not None:
        reject_description(description, path)
        engine_precision = engines.first.spec.precision
        if force_fp32 and engine_precision != "fp32":
            raise InputError(f"{path} is an {engine_precision.upper()} engine; for FP32, give its ONNX file")
        return _open_networks(backends[0], engines)
    data = load_edgepose_onnx(path, description)

    def open_on_backend(backend: Backend) -> Networks[Runner]:
        prepare = _prepare_engines if backend.model_kind is ModelKind.ENGINE else _prepare_cpu_networks
        return _open_networks(backend, prepare(data, path, backend, force_fp32))

    if len(backends) > 1 and is_end_to_end_file(data, path):
        # Other programs run the file on ONNX Runtime, and another library's rounding can move a keypoint.
        backends = [BACKENDS["onnxruntime"]]
    selected_backend = select_backend(backends, open_on_backend, data, force_fp32)
    log.info("using %s", selected_backend.name)
    return open_on_backend(selected_backend)


def _open_networks(backend: Backend, networks: Networks[Any]) -> Networks[Runner]:
    with ExitStack() as stack:
        runners = networks.map(lambda network: stack.enter_context(closing(backend.open(network))))
        stack.pop_all()
    return runners


def load_edgepose_onnx(path: Path, description: Mapping[str, Any]) -> bytes:
    """Return `path` as an ONNX file with edgepose metadata, importing a checkpoint or third-party file if needed."""
    data = read_bytes(path, ModelError)
    if detect_model_kind(path) is ModelKind.ONNX and has_edgepose_metadata(data):
        reject_description(description, path)
        return data

    def create_onnx() -> bytes:
        from edgepose.conversion.on_load import import_model

        return import_model(path, description)

    # External weights or a skeleton file are not part of the cache key, so such models are not cached.
    self_contained = b"\x08location" not in data and not str(description.get("skeleton")).endswith(".json")
    if not self_contained:
        return create_onnx()
    return get_or_create_entry(create_onnx, data, "imported", description, read_sdk_description(path))


def _prepare_cpu_networks(data: bytes, path: Path, backend: Backend, force_fp32: bool) -> Networks[OnnxNetwork]:
    def rewrite_model() -> bytes:
        from edgepose.conversion.on_load import optimise_for_cpu

        return optimise_for_cpu(data, path, backend, force_fp32)

    if not importlib.util.find_spec("onnx"):  # the base install runs a graph as it is
        networks = parse_networks(data, path)
        if not force_fp32 or networks.first.spec.precision == "fp32":
            return networks
    return parse_networks(
        get_or_create_entry(rewrite_model, data, "rewritten", backend.fingerprint(), force_fp32), path
    )


def _prepare_engines(data: bytes, source: Path, backend: Backend, force_fp32: bool) -> Networks[Engine]:
    """Return cached engines, built on first use. If FP16 fails, the FP32 engine is cached under the same key."""
    index_path = engine_cache.get_index_path(data, force_fp32, backend.fingerprint())
    engines = engine_cache.read_engines(index_path)
    if engines is None:
        from edgepose.conversion.on_load import build_engines

        engines = build_engines(data, source, force_fp32)
        engine_cache.store_engines(index_path, engines)
    return engines
