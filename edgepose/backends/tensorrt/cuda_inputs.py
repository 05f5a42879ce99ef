"""GPU preprocessing: letterboxing and cropping into a network's input buffers."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from edgepose.backends.tensorrt.cuda_buffer import CudaBuffer
from edgepose.backends.tensorrt.cuda_frame import CudaFrame
from edgepose.backends.tensorrt.cuda_kernels import CudaKernels
from edgepose.core.crops import WINDOW_FIELDS, Crops
from edgepose.core.frames import AnyFrame, DeviceFrame, UploadedFrame
from edgepose.core.spec import ModelSpec
from edgepose.core.yuv import YuvFrame


class CudaInputs:
    """The preprocessor of one runner. Create, use and free it while the device's context is current."""

    def __init__(self, kernels: CudaKernels, spec: ModelSpec, inputs: Sequence[CudaBuffer]) -> None:
        self.kernels = kernels
        self._spec = spec
        self._inputs = inputs
        self.frame = CudaFrame(kernels.device, kernels.stream)
        self.windows = [CudaBuffer(kernels.device, (spec.max_batch, WINDOW_FIELDS), np.float32) for _ in inputs]

    def enqueue_letterbox(self) -> None:
        """Fill the input from the frame that was uploaded last."""
        _, height, width, _ = self._inputs[0].array.shape
        self.kernels.launch(
            "letterbox", height * width, self.frame.descriptor, self._inputs[0], height, width, self._spec.pad_value
        )

    def load_crops(self, frame: AnyFrame, crops: Crops, rgb: bool, first_row: int = 0) -> None:
        """Fill the inputs from `first_row` on. For a host `frame`, upload only the region that `crops` cover."""
        corner = (0, 0)
        if not isinstance(frame, (DeviceFrame, UploadedFrame)):
            rows, columns = crops.get_source_region(frame.shape[:2], alignment=2 if isinstance(frame, YuvFrame) else 1)
            self.frame.reserve(math.prod(frame.shape))  # so that a larger region needs no reallocation
            frame = _slice_yuv(frame, rows, columns) if isinstance(frame, YuvFrame) else frame[rows, columns]
            corner = (columns.start, rows.start)
        if isinstance(frame, UploadedFrame):
            descriptor_address = frame.descriptor_address
        else:
            self.frame.stage(frame, rgb)
            self.frame.upload()
            descriptor_address = self.frame.descriptor.address
        for input_index, windows in enumerate(self.windows):
            windows.array[: len(crops)] = crops.compute_windows(input_index, frame.shape[:2], corner)
            windows.upload(self.kernels.stream)
            self.enqueue_crops(descriptor_address, len(crops), input_index, crops.is_cubic(input_index), first_row)

    def enqueue_crops(
        self, descriptor_address: int, row_count: int, input_index: int = 0, is_cubic: bool = False, first_row: int = 0
    ) -> None:
        """Sample the first `row_count` windows on the device into an input, from `first_row` on."""
        batch = self._inputs[input_index]
        shape = (row_count, *batch.array.shape[1:])
        destination = np.uint64(batch.address + first_row * batch.array[0].nbytes)
        self.kernels.launch(
            "crops", math.prod(shape[:3]), np.uint64(descriptor_address), destination, self.windows[input_index],
            *shape, is_cubic, self._spec.pad_value,
        )  # fmt: skip


def _slice_yuv(frame: YuvFrame, rows: slice, columns: slice) -> YuvFrame:
    """Return a view of `frame`. The bounds of `rows` and `columns` must be even."""
    luma, *chroma = frame.planes
    chroma_rows = slice(rows.start // 2, rows.stop // 2)
    chroma_columns = columns if len(chroma) == 1 else slice(columns.start // 2, columns.stop // 2)
    planes = (luma[rows, columns], *(plane[chroma_rows, chroma_columns] for plane in chroma))
    return YuvFrame(planes, frame.matrix, frame.full_range, lambda: frame.to_bgr()[rows, columns])
