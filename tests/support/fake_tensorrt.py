"""A fake TensorRT whose plans are ONNX files, run on the CPU. It tests our logic, never TensorRT.

It has only the names that edgepose uses, and test_tensorrt_names.py checks those against the real libraries.
"""

import ctypes
import enum
import functools
import json
import threading
import types

import numpy as np
import onnx

from edgepose.graph import editing
from edgepose.graph.fp16 import convert_to_fp32
from edgepose.graph.session import open_session
from tests.support import cuda_driver
from tests.support.tensorrt_failures import find_8_5_failure, find_refused_layer


def view_memory(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def require_context():
    assert cuda_driver.load_driver().current_context_depth(), "no CUDA context is current"


@functools.lru_cache(maxsize=2)
def get_cached_session(model):
    return open_session(model, "the plan")


def get_input_dtype(session):
    return np.float32 if session.get_inputs()[0].type == "tensor(float)" else np.uint8


@functools.lru_cache(maxsize=16)
def compute_output_shapes(session, input_shapes):
    outputs = session.run(None, {name: np.zeros(shape, get_input_dtype(session)) for name, shape in input_shapes})
    return {tensor_info.name: output.shape for tensor_info, output in zip(session.get_outputs(), outputs)}


class Strict:
    """A base class that, like a pybind class, rejects undeclared attributes."""

    def __setattr__(self, name, value):
        assert name.startswith("_") or hasattr(type(self), name), f"{type(self).__name__} has no {name}"
        super().__setattr__(name, value)


def create_fake_tensorrt(version):
    """Imitate `version`: 8 and 10 are weakly typed, and 10 and 11 let contexts share a profile and report progress."""
    trt = types.ModuleType("tensorrt")
    major = int(version.partition(".")[0])
    is_weakly_typed = major <= 10
    counter_lock = threading.Lock()
    trt.__version__ = version
    state = trt._state = types.SimpleNamespace(
        builds=[], enqueues=0, fail_build=False, fail_capture=False, fail_runtime=False, load_error=None, spoil=None,
        refused_flag=None, refused_layers=(), deserializations=0, during_build=None,
    )  # fmt: skip

    def export(cls):
        setattr(trt, cls.__name__, cls)
        return cls

    precision_flags = " FP16 INT8 OBEY_PRECISION_CONSTRAINTS PREFER_PRECISION_CONSTRAINTS" * is_weakly_typed
    for name, members in {
        "BuilderFlag": "TF32 GPU_FALLBACK" + precision_flags,
        "NetworkDefinitionCreationFlag": "EXPLICIT_BATCH " * is_weakly_typed + "STRONGLY_TYPED" * (major >= 10),
        "MemoryPoolType": "WORKSPACE",
        "DeviceType": "DLA",
        **({"TacticSource": "CUBLAS CUBLAS_LT CUDNN"} if is_weakly_typed else {}),
    }.items():
        export(enum.IntEnum(name, members))
    trt.uint8 = onnx.TensorProto.UINT8
    trt.float32 = onnx.TensorProto.FLOAT
    trt.float16 = onnx.TensorProto.FLOAT16
    trt.nptype = lambda dtype: np.an_alias_that_numpy_removed

    @export
    class ILogger:
        Severity = enum.IntEnum("Severity", "ERROR WARNING")

    if is_weakly_typed:
        export(type("IInt8EntropyCalibrator2", (), {}))
    if major >= 10:
        callbacks = dict.fromkeys(("phase_start", "step_complete", "phase_finish"))
        export(type("IProgressMonitor", (), callbacks))

    @export
    class ITensor(Strict):
        dtype = None

    @export
    class ILayer(Strict):
        name = ""
        num_outputs = 1

        def get_output(self, index):
            return self._output

        if is_weakly_typed:
            precision = None

            def set_output_type(self, index, dtype):
                self._output.dtype = dtype

    @export
    class INetworkDefinition(Strict):
        num_layers = 0

        def get_layer(self, index):
            return self._layers[index]

    @export
    class ParserError(Strict):
        def desc(self):
            return "unsupported\nopset"

    @export
    class OnnxParser(Strict):
        num_errors = 1

        def __init__(self, network, logger):
            self._network = network

        def get_error(self, index):
            return ParserError()

        def parse(self, data):
            network = self._network
            model = onnx.load_from_string(data)
            tensor_dtypes = editing.infer_tensor_types(model)
            network._model = model
            network._layers = []
            for node in model.graph.node:
                layer = ILayer()
                layer.name = node.name
                layer._output = ITensor()
                layer._output.dtype = tensor_dtypes.get(node.output[0])
                network._layers.append(layer)
            network.num_layers = len(network._layers)
            if major == 8 and any(node.op_type == "LayerNormalization" for node in model.graph.node):
                return False
            return editing.get_opset(model) <= {8: 17, 10: 20, 11: 24}[major]

    @export
    class ITimingCache(Strict):
        def serialize(self):
            return self._data + b"+"

    @export
    class IOptimizationProfile(Strict):
        def set_shape(self, name, min_shape, opt_shape, max_shape):
            assert all(a <= b <= c for a, b, c in zip(min_shape, opt_shape, max_shape))
            self._shapes[name] = (min_shape, opt_shape, max_shape)

    @export
    class IBuilderConfig(Strict):
        DLA_core = default_device_type = profiling_verbosity = None
        if major >= 10:
            progress_monitor = None
        if is_weakly_typed:
            int8_calibrator = None

            def can_run_on_DLA(self, layer):
                return "GlobalAveragePool" not in layer.name

            def get_tactic_sources(self):
                return sum(1 << source for source in trt.TacticSource)

            def set_tactic_sources(self, sources):
                self._tactic_sources = sources

        def __init__(self):
            self._flags = {"TF32"}
            self._profile = {}
            self._profiles = 0

        def set_flag(self, flag):
            self._flags.add(flag.name)

        def clear_flag(self, flag):
            self._flags.discard(flag.name)

        def set_memory_pool_limit(self, pool, size):
            self._workspace = size

        def add_optimization_profile(self, profile):
            self._profile = profile._shapes
            self._profiles += 1

        def create_timing_cache(self, data):
            cache = ITimingCache()
            cache._data = data
            return cache

        def set_timing_cache(self, cache, ignore_mismatch):
            self._timings = cache._data
            return not cache._data.strip(b"+")

    @export
    class Builder(Strict):
        num_DLA_cores = 2

        def __init__(self, logger):
            self._logger = logger

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            profile = IOptimizationProfile()
            profile._shapes = {}
            return profile

        def create_network(self, flags):
            assert flags or major > 8, "TensorRT 8 needs EXPLICIT_BATCH"
            assert not (major == 10 and flags & 1 << trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
            return INetworkDefinition()

        def build_serialized_network(self, network, config):
            state.builds.append(types.SimpleNamespace(network=network, config=config))
            model = network._model
            dynamic = any(dimension.dim_param for dimension in model.graph.input[0].type.tensor_type.shape.dim)
            if not self._report_progress(getattr(config, "progress_monitor", None)):
                error = "the build was cancelled"
            elif state.fail_build or dynamic != bool(config._profile):
                error = "out of memory"
            elif state.refused_flag in config._flags:
                error = "all of the candidates were removed"
            else:
                error = find_refused_layer(model, state.refused_layers)
            if error is None and major == 8:
                error = find_8_5_failure(model, config._flags)
            if error is not None:
                return self._logger.log(ILogger.Severity.ERROR, error)
            header = json.dumps([max(config._profiles, 1), config._profile]).encode()
            return b"ftrt" + header + b"\n" + convert_to_fp32(model).SerializeToString()

        def _report_progress(self, monitor):
            """Return False if `monitor` cancels the build."""
            if monitor is not None:
                monitor.phase_start("Computing costs", None, 2)
                monitor.step_complete("Computing costs", 0)
            if state.during_build is not None:
                state.during_build()
            if monitor is None:
                return True
            should_continue = monitor.step_complete("Computing costs", 1)
            monitor.phase_finish("Computing costs")
            return should_continue

    @export
    class IExecutionContext(Strict):
        def __init__(self, engine, has_memory):
            require_context()
            self._engine = engine
            self._addresses = {}
            self._shapes = {}
            self._host_functions = []
            self._has_memory = has_memory
            self._has_run = False
            self._resize_count = 0
            self._profile = 0 if major >= 10 or 0 not in engine._used_profiles else None
            engine._used_profiles.add(0)

        if major == 8:
            device_memory = property(fset=lambda self, address: setattr(self, "_has_memory", bool(address)))

            def set_optimization_profile_async(self, index, stream):
                """Select profile `index`. Before TensorRT 10, no two contexts may share a profile."""
                used_profiles = self._engine._used_profiles
                if index != self._profile and (
                    index in used_profiles or index >= self._engine.num_optimization_profiles
                ):
                    return False
                self._profile = index
                used_profiles.add(index)
                return True
        else:

            def set_device_memory(self, address, size):
                self._has_memory = bool(address) and size >= self._engine.device_memory_size_v2

        def set_input_shape(self, name, shape):
            require_context()
            if not self._engine._accepts_shape(name, shape):
                self._engine._logger.log(ILogger.Severity.ERROR, f"{name} {shape} is outside the profile")
                return False
            self._shapes[name] = tuple(shape)
            self._has_run = False
            self._resize_count += 1
            return self._profile is not None

        def get_tensor_shape(self, name):
            return {**self._shapes, **self._engine._output_shapes(tuple(self._shapes.items()))}[name]

        def set_tensor_address(self, name, address):
            self._addresses[name] = address
            return True

        def execute_async_v3(self, handle):
            session = self._engine._session
            stream = ctypes.c_void_p(handle)
            resize_count = self._resize_count
            if cuda_driver.load_driver().is_capturing(stream) and (state.fail_capture or not self._has_run):
                return False

            # A launch keeps the addresses and shapes that it was enqueued with, whatever another thread sets later.
            addresses = dict(self._addresses)
            shapes = dict(self._shapes)

            def run_session(_):
                dtype = get_input_dtype(session)
                feed = {name: view_memory(addresses[name], shape, dtype) for name, shape in shapes.items()}
                for tensor_info, output in zip(session.get_outputs(), session.run(None, feed)):
                    # A graph holds its context's state, so resizing the context invalidates it.
                    output = (
                        (state.spoil or np.asarray)(output) if resize_count == self._resize_count else output * np.nan
                    )
                    view_memory(addresses[tensor_info.name], output.shape, np.float32)[:] = output

            self._has_run = True
            host_function = cuda_driver.HostFunction(run_session)
            self._host_functions.append(host_function)
            with counter_lock:
                state.enqueues += 1
            return self._has_memory and not cuda_driver.load_driver().cuLaunchHostFunc(stream, host_function, None)

    if major >= 10:
        export(enum.IntEnum("ExecutionContextAllocationStrategy", "USER_MANAGED"))

    @export
    class ICudaEngine(Strict):
        num_optimization_profiles = 1

        def __init__(self, plan, logger):
            header, _, model = plan[len(b"ftrt") :].partition(b"\n")
            self.num_optimization_profiles, self._ranges = json.loads(header)
            with counter_lock:  # so that two threads get one session
                self._session = get_cached_session(model)
            self._logger = logger
            self._used_profiles = set()
            self._output_shapes = functools.partial(compute_output_shapes, self._session)

        def _accepts_shape(self, name, shape):
            (static_shape,) = [
                tensor_info.shape for tensor_info in self._session.get_inputs() if tensor_info.name == name
            ]
            min_shape, _, max_shape = self._ranges.get(name, [static_shape] * 3)
            return len(shape) == len(static_shape) and all(a <= b <= c for a, b, c in zip(min_shape, shape, max_shape))

        def get_tensor_dtype(self, name):
            types_by_name = {tensor_info.name: tensor_info.type for tensor_info in self._session.get_inputs()}
            return trt.uint8 if types_by_name.get(name) == "tensor(uint8)" else trt.float32

        def create_execution_context(self, *strategy):
            assert major >= 10 or not strategy
            return IExecutionContext(self, has_memory=not strategy)

        if major == 8:
            device_memory_size = 4096

            def create_execution_context_without_device_memory(self):
                return IExecutionContext(self, has_memory=False)
        else:
            device_memory_size_v2 = 4096

    @export
    class Runtime(Strict):
        DLA_core = _logger = None

        def __init__(self, logger):
            require_context()
            if state.fail_runtime:
                logger.log(ILogger.Severity.ERROR, "CUDA initialization failure with error: 35")
                raise TypeError("pybind11::init(): factory function returned nullptr")
            self._logger = logger

        def deserialize_cuda_engine(self, plan):
            with counter_lock:
                state.deserializations += 1
            if state.load_error:
                return self._logger.log(ILogger.Severity.ERROR, state.load_error)
            return ICudaEngine(plan, self._logger) if plan.startswith(b"ftrt") else None

    return trt
