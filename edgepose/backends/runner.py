"""The interface between the pipeline and an inference library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple, Sequence

import numpy as np

from edgepose.core.arrays import Floats, Pixels, Shape
from edgepose.core.crops import Crops
from edgepose.core.frames import AnyFrame, DeviceFrame, InputFrame, UploadedFrame
from edgepose.core.letterbox import Letterbox
from edgepose.core.poses import Poses
from edgepose.core.spec import ModelSpec
from edgepose.core.yuv import to_bgr
from edgepose.decoders.extracts import Outputs
from edgepose.errors import InputError


class CascadeResult(NamedTuple):
    boxes: Floats  # (N, 4) in frame pixels, by descending score
    box_scores: Floats
    poses: Poses  # for the leading boxes, up to the batch size


class FusedCascade(ABC):
    """A detector and a pose network with no host work between them. Closing the runners frees it."""

    @abstractmethod
    def load_frame(self, frame: InputFrame, letterbox: Letterbox, rgb: bool, threshold: float) -> UploadedFrame:
        """Set `frame` as the next run's input. `threshold` is the minimum detection score."""

    @abstractmethod
    def run(self, max_crop_count: int) -> CascadeResult | None:
        """Return all the boxes and at most `max_crop_count` poses, or None if an output holds NaN or infinity."""


class Runner(ABC):
    """An inference session for one network.

    It reuses its buffers, so the caller must serialise calls and copy any output that it retains.
    """

    name: str
    spec: ModelSpec
    precision = "fp32"  # the compute precision, which may differ from the file's
    has_gpu_postprocessing = False  # whether `run_for_decoding` can return post-processed results
    accepts_larger_inputs = True  # whether inputs may exceed `spec.input_size`
    has_copies = False
    _inputs: Sequence[Pixels] = ()
    _shapes: Sequence[Shape] = ()
    _last_outputs: Sequence[Floats] = ()

    @property
    def input_dtype(self) -> type:
        return np.float32 if self.spec.float_input else np.uint8

    def get_input_buffers(self, shapes: Sequence[Shape]) -> Sequence[Pixels]:
        """Return the BGR arrays of `shapes` that `run` reads: uint8 NHWC, or float32 NCHW with `float_input`."""
        if shapes != self._shapes:
            self._shapes = ()  # invalidate first, in case the resize fails
            self._inputs = self._resize_inputs(shapes)
            self._shapes = shapes
        return self._inputs

    def _resize_inputs(self, shapes: Sequence[Shape]) -> Sequence[Pixels]:
        return [np.zeros(shape, self.input_dtype) for shape in shapes]

    def set_input_frame(self, frame: AnyFrame, letterbox: Letterbox, rgb: bool) -> None:
        """Write `frame`, scaled and padded by `letterbox`, to the next run's input."""
        (batch,) = self.get_input_buffers(self.spec.input_shapes(1, letterbox.input_size))
        canvas = np.empty((*letterbox.input_size, 3), np.uint8) if self.spec.float_input else batch[0]
        letterbox.fill(canvas, self._get_host_pixels(frame), rgb)
        if self.spec.float_input:
            batch[0] = canvas.transpose(2, 0, 1)

    def set_input_crops(self, frame: AnyFrame, crops: Crops, rgb: bool) -> None:
        """Write the `crops` of `frame` to the next run's inputs."""
        self.set_batched_input_crops([(frame, crops)], rgb)

    def set_batched_input_crops(self, frames: Sequence[tuple[AnyFrame, Crops]], rgb: bool) -> None:
        """Write the crops of all `frames`, in order, to the next run's inputs."""
        inputs = self.get_input_buffers(self.spec.input_shapes(sum(len(crops) for _, crops in frames)))
        for frame, crops in frames:
            crops.fill([batch[: len(crops)] for batch in inputs], self._get_host_pixels(frame), rgb)
            inputs = [batch[len(crops) :] for batch in inputs]

    def _get_host_pixels(self, frame: AnyFrame) -> Pixels:
        if isinstance(frame, (DeviceFrame, UploadedFrame)):
            raise InputError(f"the frame is in GPU memory, which the {self.name} backend cannot read; copy it to NumPy")
        return to_bgr(frame)

    @abstractmethod
    def run(self) -> Sequence[Floats]:
        """Run the network and return its outputs, which are valid until the next call."""

    def run_for_decoding(self, threshold: float) -> Outputs:
        """Run the network. The result may omit values that the decoder does not read at `threshold`."""
        self._last_outputs = self.run()
        return self._last_outputs

    def get_raw_outputs(self) -> Sequence[Floats]:
        """Return the complete network outputs for the input of the last `run_for_decoding`."""
        return self._last_outputs or self.run()

    def measure_transfer_seconds(self) -> float:
        """Return the host-device transfer time of one `run`, measured by repeating its transfers."""
        return 0.0

    def copy(self, threads: int, many_shapes: bool) -> Runner:
        """Return a runner of the same network that can run concurrently with this one. It requires `has_copies`."""
        raise NotImplementedError

    def fuse(self, pose_network: Runner) -> FusedCascade | None:
        """Return this detector fused with `pose_network`, or None if the backend cannot fuse them."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Release all resources. It is idempotent."""
