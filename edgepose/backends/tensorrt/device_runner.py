"""The interface through which the single launch drives a TensorRT runner."""

from __future__ import annotations

from typing import Callable, Hashable, Protocol, Sequence

from edgepose.backends.tensorrt.cuda_buffer import CudaBuffer
from edgepose.backends.tensorrt.cuda_extraction import GpuPostprocessor
from edgepose.backends.tensorrt.cuda_inputs import CudaInputs
from edgepose.backends.tensorrt.execution_contexts import ExecutionContext
from edgepose.core.arrays import Pixels
from edgepose.core.frames import DeviceFrame
from edgepose.core.letterbox import Letterbox
from edgepose.core.spec import ModelSpec
from edgepose.core.yuv import YuvFrame


class DeviceRunner(Protocol):
    """A network whose inputs and outputs stay on the device, where a caller's kernels write and read them."""

    spec: ModelSpec
    context: ExecutionContext  # for the input shapes of the last `load_frame` or `reserve_device_inputs`
    output_buffers: list[CudaBuffer]  # their addresses never change, so a CUDA graph may hold them
    cuda_inputs: CudaInputs | None  # None without the CUDA kernels
    postprocessor: GpuPostprocessor | None

    def load_frame(
        self, frame: Pixels | YuvFrame | DeviceFrame, letterbox: Letterbox, rgb: bool, threshold: float
    ) -> int:
        """Stage `frame` for `execute` to upload, and return its descriptor's device address."""

    def reserve_device_inputs(self, batch_size: int) -> None:
        """Prepare for a batch of `batch_size` crops that kernels will write."""

    def execute(self, key: Hashable, enqueue: Callable[[], None], downloads: Sequence[CudaBuffer]) -> None:
        """Run the work of `enqueue`, which copies `downloads` to the host, and wait. Equal keys replay one graph."""

    def release_downloads(self) -> None:
        """Drop the references to the last `downloads`, so that their owner can free them."""
