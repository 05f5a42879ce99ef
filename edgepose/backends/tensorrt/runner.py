"""TensorRT inference. It uses only the named-tensor API, which TensorRT 8.5 to 11 share."""

from __future__ import annotations

import time
from contextlib import suppress
from enum import Enum
from typing import Any, Callable, Collection, Hashable, Sequence

import numpy as np

from edgepose.backends.runner import FusedCascade, Runner
from edgepose.backends.tensorrt.cuda_buffer import CudaBuffer
from edgepose.backends.tensorrt.cuda_device import get_cuda_device
from edgepose.backends.tensorrt.cuda_extraction import GpuPostprocessor, create_postprocessor
from edgepose.backends.tensorrt.cuda_graph import SETUP_LOCK, wait_for_stream
from edgepose.backends.tensorrt.cuda_inputs import CudaInputs
from edgepose.backends.tensorrt.cuda_kernels import CudaKernels
from edgepose.backends.tensorrt.execution_contexts import ContextPool, ExecutionContext, pad_batch_size
from edgepose.backends.tensorrt.graph_cache import GraphCache
from edgepose.backends.tensorrt.library import load_tensorrt
from edgepose.backends.tensorrt.shared_engine import SharedEngine
from edgepose.backends.tensorrt.single_launch import SingleLaunch
from edgepose.backends.tensorrt.single_launch_check import create_single_launch
from edgepose.core.arrays import Array, Floats, Pixels, Shape
from edgepose.core.crops import Crops
from edgepose.core.frames import AnyFrame, DeviceFrame
from edgepose.core.letterbox import Letterbox
from edgepose.core.yuv import YuvFrame
from edgepose.decoders.extracts import Outputs
from edgepose.errors import BackendError, ModelError
from edgepose.model_files.engine_file import Engine, check_build_target, get_rebuild_hint


class FastPath(Enum):
    MAPPED_MEMORY = "mapped memory"
    GRAPHS = "CUDA graphs"
    KERNELS = "CUDA kernels"


class _InputSource(Enum):
    HOST = "the host has written the input buffers"
    FRAME = "the letterbox kernel reads the loaded frame"
    DEVICE = "kernels have written the inputs"


class TensorRTRunner(Runner):
    """A runner for `engine`, which is a stored engine or another runner's deserialised one.

    With no `fast_paths` it is the reference path: explicit copies, individual launches, and preprocessing and
    post-processing on the CPU. The single launch uses it as a `DeviceRunner`.
    """

    name = "tensorrt"
    accepts_larger_inputs = False

    def __init__(self, engine: Engine | SharedEngine, source: object, fast_paths: Collection[FastPath] = ()) -> None:
        stored = engine if isinstance(engine, Engine) else engine.stored
        self.spec = stored.spec
        self.precision = stored.spec.precision
        self.fast_paths = fast_paths
        self._input_names = stored.inputs
        self._output_names = stored.outputs
        self._library = load_tensorrt()
        check_build_target(source, stored.tensorrt, self._library.name)
        self._device = get_cuda_device()
        check_build_target(source, stored.gpu, self._device.name)

        self.engine: SharedEngine | None = None
        self.context: ExecutionContext
        self.output_buffers: list[CudaBuffer] = []
        self.cuda_inputs: CudaInputs | None = None
        self.postprocessor: GpuPostprocessor | None = None
        self._downloads: Sequence[CudaBuffer] = ()  # the buffers that the last run copied to the host
        self._stream: Any = None
        self._completion: Any = None
        self._pool: ContextPool | None = None
        self._graphs: GraphCache | None = None
        self._single_launches: list[SingleLaunch] = []
        self._input_buffers: list[CudaBuffer] = []
        self._input_source = _InputSource.HOST
        try:
            with SETUP_LOCK, self._device.activate_context():
                self.engine = SharedEngine(engine, source) if isinstance(engine, Engine) else engine
                self.engine.retain()
                self.has_copies = self.engine.allows_many_contexts
                self._stream = self._device.create_stream()
                self._graphs = GraphCache(self._stream, FastPath.GRAPHS in fast_paths)
                self._allocate_buffers(self.engine)
                if FastPath.KERNELS in fast_paths:
                    self.cuda_inputs = CudaInputs(
                        CudaKernels(self._device, self._stream), self.spec, self._input_buffers
                    )
                    self.postprocessor = create_postprocessor(self.cuda_inputs.kernels, self.spec, self.output_buffers)
                    self.has_gpu_postprocessing = self.postprocessor is not None
        except BaseException:
            self.close()
            raise

    def _allocate_buffers(self, engine: SharedEngine) -> None:
        """Allocate every buffer once, at its maximum size, so that addresses never change."""
        trt = self._library.trt
        addresses = {}
        self._pool = ContextPool(engine, FastPath.GRAPHS in self.fast_paths)
        self.context = self._pool.get_context(self._input_names, self.spec.input_shapes())
        for name in (*self._input_names, *self._output_names):
            dtype = self.input_dtype if name in self._input_names else np.float32
            # Not trt.nptype: on JetPack 5 it needs an alias that NumPy 1.24 removed.
            if engine.native.get_tensor_dtype(name) != (trt.uint8 if dtype is np.uint8 else trt.float32):
                source = engine.source
                raise ModelError(f"tensor {name!r} of {source} is not {dtype.__name__}; {get_rebuild_hint(source)}")
            buffers = self._input_buffers if name in self._input_names else self.output_buffers
            mapped = FastPath.MAPPED_MEMORY in self.fast_paths
            buffers.append(CudaBuffer(self._device, self.context.get_tensor_shape(name), dtype, mapped))
            addresses[name] = buffers[-1].address
        self._pool.bind(addresses)
        for buffer in self._input_buffers:  # the rows that pad a batch start as zeros
            buffer.upload(self._stream)
        self._stream.synchronize()

    def copy(self, threads: int, many_shapes: bool) -> TensorRTRunner:
        """Return a worker with its own stream, buffers and execution contexts, on the same engine."""
        assert self.engine is not None
        worker = TensorRTRunner(self.engine, self.engine.source, self.fast_paths)
        flags = self._device.driver.event_flags
        with self._device.activate_context():
            # Stream synchronisation busy-waits, which would take a core from the other workers and the video decoder.
            worker._completion = self._device.driver.Event(flags.BLOCKING_SYNC | flags.DISABLE_TIMING)
        return worker

    def fuse(self, pose_network: Runner) -> FusedCascade | None:
        launch = create_single_launch(self, pose_network) if isinstance(pose_network, TensorRTRunner) else None
        if launch is not None:
            self._single_launches.append(launch)
        return launch

    def _resize_inputs(self, shapes: Sequence[Shape]) -> Sequence[Pixels]:
        assert self._pool is not None
        batch_size = shapes[0][0]
        if FastPath.GRAPHS in self.fast_paths and batch_size < self.spec.max_batch:
            batch_size = pad_batch_size(batch_size, self.spec.max_batch)
        with SETUP_LOCK, self._device.activate_context():
            self.context = self._pool.get_context(self._input_names, [(batch_size, *shape[1:]) for shape in shapes])
            for name, buffer in zip(self._output_names, self.output_buffers):
                buffer.reshape(self.context.get_tensor_shape(name))
        for shape, buffer in zip(shapes, self._input_buffers):
            buffer.reshape(shape)
        return [buffer.array for buffer in self._input_buffers]

    def get_input_buffers(self, shapes: Sequence[Shape]) -> Sequence[Pixels]:
        self._input_source = _InputSource.HOST
        return super().get_input_buffers(shapes)

    def set_input_frame(self, frame: AnyFrame, letterbox: Letterbox, rgb: bool) -> None:
        # Packed host pixels are resized on the CPU, which reads only some of them and leaves far less to upload.
        if self.cuda_inputs is not None and isinstance(frame, (DeviceFrame, YuvFrame)):
            self.load_frame(frame, letterbox, rgb)
        else:
            super().set_input_frame(frame, letterbox, rgb)

    def load_frame(
        self, frame: Pixels | YuvFrame | DeviceFrame, letterbox: Letterbox, rgb: bool, threshold: float = 0.0
    ) -> int:
        """Stage the whole `frame` for the next run to upload and letterbox, and return its descriptor's address."""
        assert self.cuda_inputs is not None
        self.get_input_buffers(self.spec.input_shapes(1, letterbox.input_size))
        self.cuda_inputs.frame.stage(frame, rgb, letterbox, threshold)
        self._input_source = _InputSource.FRAME
        return self.cuda_inputs.frame.descriptor.address

    def reserve_device_inputs(self, batch_size: int) -> None:
        """Prepare for a batch of `batch_size` crops that kernels will write."""
        self.get_input_buffers(self.spec.input_shapes(batch_size))
        self._input_source = _InputSource.DEVICE

    def set_batched_input_crops(self, frames: Sequence[tuple[AnyFrame, Crops]], rgb: bool) -> None:
        if self.cuda_inputs is None:
            super().set_batched_input_crops(frames, rgb)
            return
        self.reserve_device_inputs(sum(len(crops) for _, crops in frames))
        with self._device.activate_context():
            first_row = 0
            for frame, crops in frames:
                if first_row:
                    self._stream.synchronize()  # the frames share their staging buffers
                self.cuda_inputs.load_crops(frame, crops, rgb, first_row)
                first_row += len(crops)

    def _get_host_pixels(self, frame: AnyFrame) -> Pixels:
        if not isinstance(frame, DeviceFrame):
            return super()._get_host_pixels(frame)
        height, width, _ = frame.shape
        rows = np.empty((height, frame.row_bytes), np.uint8)
        with self._device.activate_context():
            wait_for_stream(frame.stream)
            valid_bytes = rows.ravel()[: (height - 1) * frame.row_bytes + 3 * width]  # the last row need not be padded
            self._device.driver.memcpy_dtoh_async(valid_bytes, frame.address, self._stream)
            self._stream.synchronize()
        return rows[:, : 3 * width].reshape(frame.shape)

    def run(self) -> Sequence[Floats]:
        self._run_network(None)
        return self._strip_padding(self.output_buffers)

    def run_for_decoding(self, threshold: float) -> Outputs:
        if self.postprocessor is None:
            return self.run()
        self.postprocessor.reset()
        self._run_network(threshold)
        return self.postprocessor.collect(self._shapes[0][0]) or self.get_raw_outputs()

    def get_raw_outputs(self) -> Sequence[Floats]:
        return self._download_buffers(self.output_buffers)

    def download_inputs(self) -> Sequence[Pixels]:
        """Download and return the input tensors of the last run."""
        return self._download_buffers(self._input_buffers)

    def postprocess_outputs(self, outputs: Sequence[Floats], threshold: float) -> Outputs:
        """Return what `run_for_decoding` would return at `threshold` if the network had produced `outputs`."""
        if self.postprocessor is None:
            return outputs
        with self._device.activate_context():
            for buffer, output in zip(self.output_buffers, outputs):
                buffer.array[: len(output)] = output
                buffer.upload(self._stream)
            self.postprocessor.reset()
            self.postprocessor.enqueue(threshold)
            self._stream.synchronize()
        return self.postprocessor.collect(len(outputs[0])) or outputs

    def _download_buffers(self, buffers: Sequence[CudaBuffer]) -> Sequence[Array]:
        with self._device.activate_context():
            for buffer in buffers:
                buffer.download(self._stream)
            self._stream.synchronize()
        return self._strip_padding(buffers)

    def _strip_padding(self, buffers: Sequence[CudaBuffer]) -> Sequence[Array]:
        return [buffer.array[: None if self.spec.multi_person else self._shapes[0][0]] for buffer in buffers]

    def measure_transfer_seconds(self) -> float:
        uploads = self._input_buffers
        if self.cuda_inputs is not None and self._input_source is not _InputSource.HOST:
            uploads = self.cuda_inputs.frame.uploads
        with self._device.activate_context():
            start_time = time.perf_counter()
            for buffer in uploads:
                buffer.upload(self._stream)
            for buffer in self._downloads:
                buffer.download(self._stream)
            self._stream.synchronize()
            return time.perf_counter() - start_time

    def _run_network(self, threshold: float | None) -> None:
        """Run the network. If `threshold` is not None, download only the post-processor's results."""
        postprocessor = None if threshold is None else self.postprocessor
        downloads = self.output_buffers if postprocessor is None else postprocessor.results
        reads_frame = self._input_source is _InputSource.FRAME

        def enqueue() -> None:
            if reads_frame and self.cuda_inputs is not None:
                self.cuda_inputs.enqueue_letterbox()
            self.context.enqueue(self._stream)
            if postprocessor is not None:
                postprocessor.enqueue(threshold or 0.0)
            else:
                for buffer in self.output_buffers:
                    buffer.download(self._stream)

        self.execute((self.context.state, reads_frame, threshold), enqueue, downloads)

    def execute(self, key: Hashable, enqueue: Callable[[], None], downloads: Sequence[CudaBuffer]) -> None:
        """Run the work of `enqueue` on this runner's stream and wait for it. Equal keys replay one CUDA graph.

        `downloads` are the buffers that the work copies to the host, which `measure_transfer_seconds` times.
        """
        assert self._graphs is not None
        self._downloads = downloads
        with self._device.activate_context():
            try:
                if self._input_source is _InputSource.HOST:
                    for buffer in self._input_buffers:
                        buffer.upload(self._stream)
                elif self._input_source is _InputSource.FRAME and self.cuda_inputs is not None:
                    self.cuda_inputs.frame.upload()
                self._graphs.run(key, enqueue)
            finally:  # the buffers must be idle even after a failure
                if self._completion is None:
                    self._stream.synchronize()
                else:
                    self._completion.record(self._stream)
                    self._completion.synchronize()

    def release_downloads(self) -> None:
        """Drop the references to the buffers that the last run downloaded, so that their owner can free them."""
        self._downloads = ()

    def close(self) -> None:
        # pycuda frees an object only while its context is current, and TensorRT needs contexts freed before engines.
        with suppress(BackendError), SETUP_LOCK, self._device.activate_context():
            if self._graphs is not None:
                self._graphs.close()
            while self._single_launches:
                self._single_launches.pop().close()
            if self._pool is not None:
                self._pool.close()
            if self.engine is not None:
                self.engine.release()
            self._inputs = self._shapes = ()
            self.release_downloads()
            for buffers in (self._input_buffers, self.output_buffers):
                buffers.clear()
            self.engine = self.cuda_inputs = self.postprocessor = self._completion = self._stream = None
