"""Building a TensorRT plan from ONNX. Capabilities are queried, so one code path supports TensorRT 8.5 to 11."""

from __future__ import annotations

import copy
import functools
import logging
import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Sequence

from onnx import ModelProto

from edgepose._system.cache import get_cache_directory, read_entry, write_entry
from edgepose._system.memory import get_available_bytes
from edgepose.backends.tensorrt.cuda_device import CudaDevice, find_cuda_device
from edgepose.backends.tensorrt.library import load_tensorrt
from edgepose.calibration.dla_cache import create_cache_calibrator
from edgepose.calibration.qdq import find_int8_layers
from edgepose.calibration.qdq_edits import dequantise_layers, quantise_resize_inputs
from edgepose.conversion import engine_cache
from edgepose.conversion.build_progress import BuildProgress
from edgepose.conversion.build_settings import OBEY_FLAG, BuildRequest, BuildSettings, make_build_request
from edgepose.conversion.dla_placement import compute_dla_placement
from edgepose.conversion.errors import EngineBuildError
from edgepose.conversion.int8_fallback import FailedLayerFinder, find_depthwise_silu_layers
from edgepose.core.networks import Networks
from edgepose.errors import BackendError, ModelError
from edgepose.graph import editing, onnxsim_pass
from edgepose.graph.decompose import decompose_operators
from edgepose.graph.fp16 import get_fp32_nodes
from edgepose.graph.tensors import describe_tensors
from edgepose.model_files.engine_file import DlaPlacement, Engine

log = logging.getLogger(__name__)

MEBIBYTE = 2**20
_DEFAULT_WORKSPACE_BYTES = 2048 * MEBIBYTE
_MIN_WORKSPACE_BYTES = 256 * MEBIBYTE  # with less, TensorRT skips tactics and builds a slower engine
_FREE_MEMORY_FRACTION = 0.5  # the builder also allocates outside its workspace
_MAX_INT8_ATTEMPTS = 6


@dataclass(frozen=True)
class BuildResult:
    engine: Engine
    fp16_fallback_layers: Sequence[str] = ()  # INT8 in the graph, but TensorRT could only build them in FP16
    dropped_constraints: bool = False  # whether TensorRT rejected the FP32 precision constraints


class EngineBuilder:
    """Builds TensorRT engines. The constructor checks that TensorRT can build on this machine, before any slow work.

    With `use_cache`, a plan in the engine cache is reused, and each engine's `source` is its path in that cache.
    """

    def __init__(self, workspace_mb: int | None = None, dla_core: int | None = None, use_cache: bool = False) -> None:
        self._library = load_tensorrt()
        self._trt = self._library.trt
        self.device: CudaDevice | None = find_cuda_device()
        self._gpu_name = self.device.name if self.device else None
        self._workspace_bytes = _DEFAULT_WORKSPACE_BYTES if workspace_mb is None else workspace_mb * MEBIBYTE
        self._dla_core = dla_core
        self._use_cache = use_cache
        self._library.clear_errors()
        try:
            with self._activate_context():
                self._builder = self._trt.Builder(self._library.logger)
        except (TypeError, RuntimeError) as error:  # pybind reports a null builder as a TypeError
            raise BackendError(
                f"{self._library.name} cannot build on this machine ({self._library.pop_error_message()}); "
                "write an .onnx file, and convert that on the machine with the GPU"
            ) from error
        if dla_core is not None and not 0 <= dla_core < self._builder.num_DLA_cores:
            raise BackendError(
                f"there is no DLA core {dla_core}: TensorRT reports {self._builder.num_DLA_cores} DLA cores"
            )

    def _activate_context(self) -> Any:
        return self.device.activate_context() if self.device else nullcontext()

    def build_all(self, graphs: Sequence[ModelProto]) -> Networks[BuildResult]:
        """Build each of a model's `graphs`. Only the first runs on the DLA, which requires a static input shape."""
        gpu_builder = copy.copy(self)
        gpu_builder._dla_core = None
        networks = Networks.from_iterable(graphs)
        first = self._build_network(networks.first)
        return Networks(first, None if networks.pose is None else gpu_builder._build_network(networks.pose))

    def build(self, model: ModelProto, inspectable: bool = False) -> Engine:
        """Build `model`. `inspectable` keeps each layer's types and tactic in the plan, for the engine inspector."""
        return self._build_network(model, inspectable).engine

    def _build_network(self, model: ModelProto, inspectable: bool = False) -> BuildResult:
        model = decompose_operators(model)
        fallback_layers: set[str] = set()
        if editing.read_spec(model).precision == "int8" and self._dla_core is None:
            model = quantise_resize_inputs(model)  # a stored file may lack these Q/DQ nodes
            if self._library.major_version == 8:
                fallback_layers = find_depthwise_silu_layers(model)
        request = self._make_request(model, fallback_layers, inspectable)
        if not self._use_cache:
            return self._build_with_retries(model, request, fallback_layers)

        # The first request is the cache key, so a cache hit also skips the failed attempts.
        plan_path = engine_cache.get_plan_path(request.compute_digest(), self._library.name, self._gpu_name)
        plan = read_entry(plan_path)
        if plan is None:
            log.warning(
                "building a TensorRT engine for %s; this happens once, and can take minutes", _describe_network(model)
            )
            result = self._build_with_retries(model, request, fallback_layers)
        else:
            result = BuildResult(self._make_engine(model, plan, None))
        return replace(result, engine=replace(result.engine, source=plan_path))

    def _make_request(self, model: ModelProto, fallback_layers: set[str], inspectable: bool) -> BuildRequest:
        graph = dequantise_layers(model, fallback_layers) if fallback_layers else model
        return make_build_request(graph, self._library, self._workspace_bytes, self._dla_core, inspectable)

    def _build_with_retries(self, model: ModelProto, request: BuildRequest, fallback_layers: set[str]) -> BuildResult:
        """Build `request`. If it has Q/DQ and fails, drop its precision constraints, then its failing INT8 layers."""
        finder = FailedLayerFinder()
        dropped_constraints = False
        attempt_count = 0
        while True:
            attempt_count += 1
            try:
                return BuildResult(self._run_build(model, request), sorted(fallback_layers), dropped_constraints)
            except EngineBuildError as error:
                remaining_layers = find_int8_layers(request.graph)
                if not remaining_layers or attempt_count == _MAX_INT8_ATTEMPTS:
                    raise
                if OBEY_FLAG in request.settings.enabled_flags:
                    log.warning("TensorRT rejected INT8 with FP32 precision constraints; rebuilding without them")
                    dropped_constraints = True
                else:
                    failed_layers = finder.find_layers(request.graph, error.logged_errors)
                    if not failed_layers or failed_layers == remaining_layers:
                        raise
                    names = ", ".join(sorted(failed_layers))
                    log.warning("TensorRT cannot build %s in INT8; rebuilding with those layers in FP16", names)
                    fallback_layers = fallback_layers | failed_layers
            request = self._make_request(model, fallback_layers, request.settings.inspectable)
            if dropped_constraints:
                request = replace(request, settings=request.settings.without_constraints())

    def _run_build(self, model: ModelProto, request: BuildRequest) -> Engine:
        free_bytes = self.device.get_free_bytes() if self.device else get_available_bytes()
        workspace_limit = max(_MIN_WORKSPACE_BYTES, int(_FREE_MEMORY_FRACTION * free_bytes))
        workspace_bytes = min(request.settings.workspace_bytes, workspace_limit)
        log.info("building with %s, in a workspace of %d MB", self._library.name, workspace_bytes // MEBIBYTE)
        progress = BuildProgress(self._trt, f"building {_describe_network(model)}")
        build = functools.partial(self._build_plan, request, workspace_bytes, progress.monitor)
        plan, placement = progress.run_build(build)
        return self._make_engine(model, plan, placement)

    def _make_engine(self, model: ModelProto, plan: bytes, placement: DlaPlacement | None) -> Engine:
        inputs = [graph_input.name for graph_input in model.graph.input]
        outputs = [graph_input.name for graph_input in model.graph.output]
        spec = editing.read_spec(model)
        return Engine(
            plan, spec, inputs, outputs, self._library.name, self._gpu_name,
            dla_core=self._dla_core, dla_placement=placement, tensors=describe_tensors(model.SerializeToString(), spec),
        )  # fmt: skip

    def _build_plan(
        self, request: BuildRequest, workspace_bytes: int, monitor: Any
    ) -> tuple[bytes, DlaPlacement | None]:
        with self._activate_context():
            network, _parser = self._parse_model(request.graph)  # the parser owns the network's weights
            self._pin_layers(network, request.settings)
            config = self._create_config(request.settings, workspace_bytes)
            if request.settings.calibration_cache is not None:
                calibrator = create_cache_calibrator(self._trt, request.settings.calibration_cache)
                config.int8_calibrator = calibrator
            if monitor is not None:
                config.progress_monitor = monitor
            placement = None if self._dla_core is None else _get_placement(config, network, request)
            timing_cache = self._attach_timing_cache(config)
            self._library.clear_errors()  # a stale timing cache must not be reported as the cause
            plan = self._builder.build_serialized_network(network, config)
            failure = self._create_build_error(request) if plan is None else None
            self._save_timing_cache(timing_cache)  # after a failure too: the next attempt times the same layers
            if failure is not None:
                raise failure
            return bytes(plan), placement

    def _create_build_error(self, request: BuildRequest) -> EngineBuildError:
        errors = self._library.get_errors()
        is_end_to_end = editing.read_spec(request.graph).is_end_to_end
        size_parameters = "`max_people`, `frame`" if is_end_to_end else "`batch`, `size`"
        return EngineBuildError(
            f"TensorRT could not build the engine ({self._library.pop_error_message()})",
            f"if memory ran out, close other programs, or use a smaller {size_parameters} or `workspace`"
            + ("; otherwise use `precision='fp16'`" if find_int8_layers(request.graph) else ""),
            errors,
        )

    def _parse_model(self, model: ModelProto) -> tuple[Any, Any]:
        creation_flags = self._trt.NetworkDefinitionCreationFlag
        flag = getattr(creation_flags, "EXPLICIT_BATCH" if self._library.is_weakly_typed else "STRONGLY_TYPED", None)
        network = self._builder.create_network(0 if flag is None else 1 << int(flag))
        parser = self._trt.OnnxParser(network, self._library.logger)
        self._library.clear_errors()
        if not parser.parse(model.SerializeToString()):
            reason = parser.get_error(0).desc() if parser.num_errors else self._library.pop_error_message()
            message = f"{self._library.name} cannot read the model: {' '.join(reason.split())}"
            if onnxsim_pass.find_unsupported_operators(model) and not onnxsim_pass.is_onnxsim_available():
                message += f"; onnxsim may remove the unsupported operators: {onnxsim_pass.INSTALL_HINT}"
            raise ModelError(message)
        return network, parser

    def _pin_layers(self, network: Any, settings: BuildSettings) -> None:
        trt = self._trt
        for layer in _list_layers(network):
            if layer.name in settings.fp16_layers:
                layer.precision = trt.float16
            if layer.name in settings.fp32_layers and layer.get_output(0).dtype == trt.float32:
                layer.precision = trt.float32
                for index in range(layer.num_outputs):
                    if layer.get_output(index).dtype == trt.float32:  # TopK also outputs indices
                        layer.set_output_type(index, trt.float32)

    def _create_config(self, settings: BuildSettings, workspace_bytes: int) -> Any:
        trt = self._trt
        config = self._builder.create_builder_config()
        for name in settings.enabled_flags:
            config.set_flag(getattr(trt.BuilderFlag, name))
        for name in settings.disabled_flags:
            config.clear_flag(getattr(trt.BuilderFlag, name))
        for name in settings.disabled_tactic_sources:
            config.set_tactic_sources(config.get_tactic_sources() & ~(1 << int(getattr(trt.TacticSource, name))))
        if settings.inspectable:
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if settings.profile:
            profile = self._builder.create_optimization_profile()
            for name, *shapes in settings.profile:
                profile.set_shape(name, *shapes)
            config.add_optimization_profile(profile)
        if self.device and hasattr(trt, "ComputeCapability"):
            # TensorRT-RTX otherwise builds for RTX cards only.
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        if settings.dla_core is not None:
            config.default_device_type = trt.DeviceType.DLA
            config.DLA_core = settings.dla_core
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)
        return config

    @property
    def _timing_cache_path(self) -> Path:
        machine = f"{self._library.name} {self._gpu_name or 'any'}"
        return get_cache_directory() / "timing" / f"{re.sub('[^0-9A-Za-z.]+', '-', machine).strip('-')}.cache"

    def _attach_timing_cache(self, config: Any) -> Any:
        if self._library.is_rtx:  # TensorRT-RTX does not time tactics while building
            return None
        cache = config.create_timing_cache(read_entry(self._timing_cache_path) or b"")
        if cache is None or not config.set_timing_cache(cache, False):
            cache = config.create_timing_cache(b"")
            if cache is not None:
                config.set_timing_cache(cache, False)
        return cache

    def _save_timing_cache(self, cache: Any) -> None:
        timings = None if cache is None else cache.serialize()
        if timings is not None and bytes(timings):
            write_entry(self._timing_cache_path, bytes(timings))


def _describe_network(model: ModelProto) -> str:
    spec = editing.read_spec(model)
    network = spec.architecture if spec.architecture in ("finder", "refiner") else "network"
    return f"the {spec.precision.upper()} {'end-to-end model' if spec.is_end_to_end else network}"


def _list_layers(network: Any) -> list[Any]:
    return [network.get_layer(index) for index in range(network.num_layers)]


def _get_placement(config: Any, network: Any, request: BuildRequest) -> DlaPlacement:
    fp32_layers = get_fp32_nodes(request.graph)  # the DLA has no FP32
    on_dla = {
        layer.name: layer.name not in fp32_layers and config.can_run_on_DLA(layer) for layer in _list_layers(network)
    }
    return compute_dla_placement(request.graph, on_dla)
