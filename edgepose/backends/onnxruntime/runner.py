"""FP32 inference on the CPU with ONNX Runtime."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

import numpy as np

from edgepose.backends.runner import Runner
from edgepose.core.arrays import Floats, Pixels, Shape
from edgepose.errors import BackendError, get_first_line
from edgepose.graph.session import open_session
from edgepose.model_files.onnx_file import OnnxNetwork

_MAX_BATCH_SIZE = 8  # larger batches are no faster, and the session retains its peak memory


class OnnxRuntimeRunner(Runner):
    name = "onnxruntime"
    has_copies = True

    def __init__(self, network: OnnxNetwork, threads: int | None = None, int8_kernels: bool = False) -> None:
        self._session = open_session(network.graph, network.source, threads=threads, int8_kernels=int8_kernels)
        self._int8_kernels = int8_kernels
        self.spec = replace(network.spec, max_batch=min(network.spec.max_batch, _MAX_BATCH_SIZE))
        self._network: OnnxNetwork | None = network
        self.precision = "int8" if self.spec.precision == "int8" else "fp32"
        self._binding: Any = None
        self._outputs: list[Floats] = []

    def _resize_inputs(self, shapes: Sequence[Shape]) -> Sequence[Pixels]:
        self._binding = None
        return super()._resize_inputs(shapes)

    def run(self) -> Sequence[Floats]:
        try:
            if self._binding is None:
                self._run_and_bind()
            else:
                self._session.run_with_iobinding(self._binding)
        except Exception as error:
            raise BackendError(f"ONNX Runtime could not run the model: {get_first_line(error)}") from error
        return self._outputs

    def _run_and_bind(self) -> None:
        """Run once to obtain the output shapes, then bind the arrays so that later runs write into them."""
        feed = {tensor_info.name: array for tensor_info, array in zip(self._session.get_inputs(), self._inputs)}
        self._outputs = [np.array(output, np.float32) for output in self._session.run(None, feed)]
        binding = self._session.io_binding()
        for name, array in feed.items():
            binding.bind_input(name, "cpu", 0, self.input_dtype, array.shape, array.ctypes.data)
        for tensor_info, output in zip(self._session.get_outputs(), self._outputs):
            binding.bind_output(tensor_info.name, "cpu", 0, np.float32, output.shape, output.ctypes.data)
        self._binding = binding

    def copy(self, threads: int, many_shapes: bool) -> Runner:
        assert self._network is not None
        return OnnxRuntimeRunner(self._network, threads, self._int8_kernels)

    def close(self) -> None:
        self._binding = self._session = self._network = None
        self._inputs = self._shapes = self._last_outputs = ()
        self._outputs = []
