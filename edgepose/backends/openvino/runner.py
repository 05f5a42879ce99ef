"""CPU inference with OpenVINO."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import replace
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from edgepose._system.cache import get_or_create_entry
from edgepose._system.memory import trim_heap
from edgepose.backends.openvino.library import get_core, import_openvino
from edgepose.backends.runner import Runner
from edgepose.core.arrays import Floats, Pixels, Shape
from edgepose.core.spec import DEFAULT_BATCH
from edgepose.errors import BackendError, ModelError, get_first_line
from edgepose.model_files.onnx_file import BFLOAT16_KEY, OnnxNetwork

_STABLE_SHAPE_RUN_COUNT = 64  # after this many runs at one shape, the input is assumed to be a video
_MAX_STATIC_SHAPES = 2  # the warm-up shape and one more; further rapid changes share a dynamic graph
_NO_CPU_PINNING = {"ENABLE_CPU_PINNING": False}  # a pinned thread cannot yield its core to the video decoder
_MAX_STREAMS = 4  # few frames have more people, and the streams divide the cores among them


class _InferRequests:
    """A static-shape compiled model, with one infer request per batch row.

    The layers of one crop are too small to parallelise well, so rows run concurrently on separate streams. A single
    remaining row runs on all cores.
    """

    def __init__(self, compile_model: Callable[[Mapping[str, object]], Any], inputs: Sequence[Pixels]) -> None:
        compiled = compile_model({**_NO_CPU_PINNING, "PERFORMANCE_HINT": "LATENCY"})
        self.inputs = inputs
        row_count = len(inputs[0])
        self._outputs = [np.zeros((row_count, *list(port.shape)[1:]), np.float32) for port in compiled.outputs]
        self._latency_requests = self._create_requests(compiled)
        self._stream_count = min(compiled.get_property("INFERENCE_NUM_THREADS"), row_count, _MAX_STREAMS)
        if self._stream_count > 1:
            settings = {**_NO_CPU_PINNING, "PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": self._stream_count}
            self._throughput_requests = self._create_requests(compile_model(settings))
            self.run(self._stream_count)  # each stream initialises on its first run

    def _create_requests(self, compiled: Any) -> list[Any]:
        requests = [compiled.create_infer_request() for _ in self.inputs[0]]
        for row, request in enumerate(requests):
            for port, batch in zip((*compiled.inputs, *compiled.outputs), (*self.inputs, *self._outputs)):
                request.set_tensor(port, import_openvino().Tensor(batch[row : row + 1], shared_memory=True))
        return requests

    def run(self, row_count: int) -> list[Floats]:
        concurrent_count = 0 if self._stream_count == 1 else row_count - (row_count % self._stream_count == 1)
        if concurrent_count:
            try:
                for request in self._throughput_requests[:concurrent_count]:
                    request.start_async()
            finally:
                for request in self._throughput_requests[:concurrent_count]:
                    request.wait()
        for request in self._latency_requests[concurrent_count:row_count]:
            request.infer(share_outputs=True)
        return [output[:row_count] for output in self._outputs]


class _DynamicRequest:
    """A compiled model with dynamic height and width."""

    def __init__(
        self,
        compile_model: Callable[[Mapping[str, object]], Any],
        inputs: Sequence[Pixels],
        max_shapes: Sequence[Shape],
    ) -> None:
        self._request = compile_model({**_NO_CPU_PINNING, "PERFORMANCE_HINT": "LATENCY"}).create_infer_request()
        self.inputs = inputs
        trim_heap()
        # Allocate the maximum once, since growing buffers fragment the heap.
        self._request.infer([np.zeros(shape, np.uint8) for shape in max_shapes])

    def run(self, row_count: int) -> list[Floats]:
        results = [
            self._request.infer([batch[row : row + 1] for batch in self.inputs]).to_tuple() for row in range(row_count)
        ]
        return [np.concatenate(parts) for parts in zip(*results)]


class OpenVINORunner(Runner):
    """A runner that holds one compiled model at a time, because each can use 100 MB.

    A static-shape model is the fastest, and is used for video. Still images, tiles and cameras of different resolutions
    change shape often, so they share a dynamic-shape model.
    """

    name = "openvino"
    has_copies = True

    def __init__(self, network: OnnxNetwork, fingerprint: str, threads: int | None = None) -> None:
        self._network = network
        self._source = network.source
        spec = network.spec
        self._thread_settings = {} if threads is None else {"INFERENCE_NUM_THREADS": threads}
        self._digest = hashlib.sha256(network.graph).digest()
        self._fingerprint = fingerprint
        self._float_type = "bf16" if BFLOAT16_KEY in network.metadata else "f32"
        self.precision = "int8" if spec.precision == "int8" else self._float_type.replace("f32", "fp32")
        # Each infer request has batch size 1, so the file's batch size is not a limit.
        self.spec = spec if spec.multi_person else replace(spec, max_batch=DEFAULT_BATCH)
        self._executor: _InferRequests | _DynamicRequest | None = None
        self._row_shapes: tuple[Shape, ...] = ()
        self._shape_change_count = 0  # shape changes in quick succession
        self._run_count = 0  # runs since the last shape change

    def _read_model(self) -> Any:
        try:
            return get_core().read_model(self._network.graph)
        except RuntimeError as error:
            raise ModelError(
                f"{self._source} is truncated or not a valid ONNX file ({get_first_line(error)})"
            ) from error

    def _resize_inputs(self, shapes: Sequence[Shape]) -> Sequence[Pixels]:
        row_shapes = tuple((1, *shape[1:]) for shape in shapes)
        if row_shapes != self._row_shapes or self._executor is None:
            self._shape_change_count = 1 if self._run_count >= _STABLE_SHAPE_RUN_COUNT else self._shape_change_count + 1
            self._row_shapes = row_shapes
            self._run_count = 0
            inputs: list[Pixels] = [np.zeros((self.spec.max_batch, *shape[1:]), self.input_dtype) for shape in shapes]
            if isinstance(self._executor, _DynamicRequest):
                self._executor.inputs = inputs
            else:
                self._load_executor(inputs, dynamic=self._shape_change_count > _MAX_STATIC_SHAPES)
        assert self._executor is not None
        return [batch[: shapes[0][0]] for batch in self._executor.inputs]

    def _load_executor(self, inputs: Sequence[Pixels], dynamic: bool) -> None:
        self._executor = None
        trim_heap()
        try:
            if dynamic:
                compile_model = functools.partial(
                    self._compile_model, [(1, -1, -1, batch.shape[3]) for batch in inputs]
                )
                self._executor = _DynamicRequest(compile_model, inputs, self.spec.input_shapes(1))
            else:
                self._executor = _InferRequests(functools.partial(self._compile_model, self._row_shapes), inputs)
        except RuntimeError as error:
            self._shapes = ()
            raise BackendError(f"OpenVINO cannot run the model ({get_first_line(error)}); use onnxruntime") from error

    def _compile_model(self, shapes: Sequence[Shape], settings: Mapping[str, object]) -> Any:
        """Compile the model for `shapes` and `settings`, or import it from the disk cache.

        Importing takes a fifth of the compile time, and half the time of OpenVINO's own cache.
        """
        settings = {**settings, **self._thread_settings, "INFERENCE_PRECISION_HINT": self._float_type}

        def compile_and_export() -> bytes:
            model = self._read_model()  # not retained: a parsed model uses four times its file size
            model.reshape(dict(enumerate(map(list, shapes))))
            return bytes(get_core().compile_model(model, "CPU", settings).export_model().getvalue())

        exported = get_or_create_entry(compile_and_export, self._digest, self._fingerprint, shapes, settings)
        trim_heap()
        return get_core().import_model(exported, "CPU", settings)

    def run(self) -> Sequence[Floats]:
        assert self._executor is not None
        self._run_count += 1
        if self._run_count > _STABLE_SHAPE_RUN_COUNT and isinstance(self._executor, _DynamicRequest):
            self._load_executor(self._executor.inputs, dynamic=False)
        return self._executor.run(self._shapes[0][0])

    def copy(self, threads: int, many_shapes: bool) -> Runner:
        clone = OpenVINORunner(self._network, self._fingerprint, threads)
        clone._shape_change_count = _MAX_STATIC_SHAPES * (
            many_shapes and self.spec.multi_person and self.spec.fit_to_frame
        )
        return clone

    def close(self) -> None:
        self._inputs = self._shapes = self._last_outputs = ()
        self._executor = None
        self._network = replace(self._network, graph=b"", embedded={})
