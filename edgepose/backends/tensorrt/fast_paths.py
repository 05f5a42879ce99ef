"""Validation of each GPU fast path against the reference path, per device and engine, before it is used."""

from __future__ import annotations

import logging
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Iterator, Sequence

import numpy as np

from edgepose.backends.tensorrt import path_checks
from edgepose.backends.tensorrt.cuda_buffer import CudaBuffer
from edgepose.backends.tensorrt.cuda_device import get_cuda_device
from edgepose.backends.tensorrt.cuda_kernels import read_compiled_kernels
from edgepose.backends.tensorrt.path_checks import LANDSCAPE_SIZE, PORTRAIT_SIZE
from edgepose.backends.tensorrt.runner import FastPath, TensorRTRunner
from edgepose.core.arrays import Array, Pixels
from edgepose.core.crops import Crops
from edgepose.core.frames import AnyFrame, DeviceFrame
from edgepose.core.letterbox import Letterbox
from edgepose.core.poses import Poses
from edgepose.core.yuv import to_bgr
from edgepose.decoders import get_family
from edgepose.decoders.extracts import Outputs
from edgepose.errors import BackendError
from edgepose.model_files.engine_file import Engine

log = logging.getLogger(__name__)

# Frame size, person count, pixel format, and whether the frame is in GPU memory. A shape's graph is replayed on its
# third run, and again after another shape's.
_TEST_CASES = (
    (LANDSCAPE_SIZE, 1, "nv12", False),
    (LANDSCAPE_SIZE, 1, "bgr", True),
    (LANDSCAPE_SIZE, 1, "i420", False),
    (PORTRAIT_SIZE, 3, "rgb", True),
    (PORTRAIT_SIZE, 4, "bgr", False),
    (LANDSCAPE_SIZE, 1, "bgr", True),
    (PORTRAIT_SIZE, 3, "rgb", False),
)
# In fractions of the frame size: a large box, an upsampled one, one that crosses two edges, and a low-pass filtered
# one.
_BOXES = np.array([(0.1, 0.05, 0.8, 0.95), (0.4, 0.2, 0.5, 0.35), (0.6, -0.2, 1.2, 0.5), (-0.3, -0.3, 1.3, 1.3)])
_THRESHOLD = 0.05


def open_engine(engine: Engine, source: object) -> TensorRTRunner:
    """Create a runner for `engine` with every fast path that passes validation."""
    errors = validate_fast_paths(engine, source)
    for path, error in errors.items():
        if error:
            log.warning("running %s without %s, which failed a check on this device: %s", source, path.value, error)
    return TensorRTRunner(engine, source, [path for path, error in errors.items() if not error])


def list_available_paths(engine: Engine) -> list[FastPath]:
    available = {
        FastPath.MAPPED_MEMORY: get_cuda_device().shares_host_memory,
        FastPath.GRAPHS: engine.dla_core is None,  # the DLA's work cannot be captured
        FastPath.KERNELS: bool(read_compiled_kernels()) and not engine.spec.float_input,  # they write uint8 NHWC
    }
    return [path for path in FastPath if available[path]]


def validate_fast_paths(engine: Engine, source: object) -> dict[FastPath, str]:
    """Return the validation error of each available fast path, or "" for one that passes."""
    paths = list_available_paths(engine)

    def validate() -> dict[str, BackendError | str]:
        errors: dict[FastPath, BackendError | str] = {}
        with closing(TensorRTRunner(engine, source)) as reference_runner:
            for path in paths:  # enable one more path per iteration, to attribute each error to its path
                valid_paths = [tested_path for tested_path, error in errors.items() if not error]
                try:
                    with closing(TensorRTRunner(engine, source, [*valid_paths, path])) as fast_runner:
                        errors[path] = next(_find_mismatches(fast_runner, reference_runner), "")
                except BackendError as error:
                    errors[path] = path_checks.detach_error(error)
        return {path.value: error for path, error in errors.items()}

    names = [path.value for path in paths]
    messages = path_checks.run_cached_validation(validate, names, engine.plan, engine.spec.to_json())
    return {path: messages[path.value] for path in paths}


def _find_mismatches(fast_runner: TensorRTRunner, reference_runner: TensorRTRunner) -> Iterator[str]:
    spec = reference_runner.spec
    family = get_family(spec.decoder)(spec)

    def decode(outputs: Outputs) -> Poses:
        return family.decode(outputs, letterbox if spec.multi_person else crops, _THRESHOLD)

    def set_input(runner: TensorRTRunner, frame: AnyFrame) -> None:
        if spec.multi_person:
            runner.set_input_frame(frame, letterbox, rgb)
        else:
            runner.set_input_crops(frame, crops, rgb)

    for index, (size, person_count, pixel_format, is_on_device) in enumerate(_TEST_CASES):
        frame = path_checks.load_sample_frame(index, size, pixel_format)
        rgb = pixel_format == "rgb"
        letterbox = Letterbox.fit(size, spec)
        boxes = _BOXES[: min(person_count, spec.max_batch)] * (size[::-1] * 2)
        crops = Crops(boxes, spec, turns=(index + np.arange(len(boxes))) % 4 - 1)
        with ExitStack() as stack:
            set_input(fast_runner, stack.enter_context(_upload_frame(to_bgr(frame))) if is_on_device else frame)
            postprocessed = fast_runner.run_for_decoding(_THRESHOLD)
        outputs = fast_runner.get_raw_outputs()
        device_inputs = fast_runner.download_inputs()

        set_input(reference_runner, frame)
        for expected_input, actual_input in zip(
            reference_runner.get_input_buffers([array.shape for array in device_inputs]), device_inputs
        ):
            if not path_checks.are_pixels_close(expected_input, actual_input):
                yield "the network's input differs from OpenCV's"
            expected_input[:] = actual_input  # so that input rounding cannot explain an output mismatch
        expected = reference_runner.run()
        if not family.fits([array.shape for array in expected]):
            return  # the pipeline reports invalid shapes
        if not all(np.isfinite(array).all() for array in expected):
            continue  # a model error, which the pipeline reports
        if not path_checks.are_outputs_close(expected, outputs):
            yield "the network's output differs from the reference path's"
        if not path_checks.are_poses_close(decode(outputs), decode(postprocessed)):
            yield "the poses differ from those that the CPU decodes"

    # A hand or animal model detects nothing in the sample images, so also test on synthetic peaks.
    synthetic_outputs = [_generate_test_heatmaps(array.shape) for array in expected]
    if not path_checks.are_poses_close(
        decode(synthetic_outputs), decode(fast_runner.postprocess_outputs(synthetic_outputs, _THRESHOLD))
    ):
        yield "the peaks differ from those that the CPU finds"


def _generate_test_heatmaps(shape: Sequence[int]) -> Array:
    """Return low-amplitude noise of `shape`, with a few peaks at nearly the same indices in every channel."""
    rng = np.random.default_rng(0)
    values = rng.uniform(0, 0.8 * _THRESHOLD, shape).astype(np.float32)
    channels = values.reshape(shape[0] * shape[1], -1)
    for channel, shifts in zip(channels, rng.integers(0, 2, (len(channels), 8))):
        channel[(np.arange(8) * len(channel) // 9 + 5 + shifts) % len(channel)] = rng.uniform(0.3, 1, 8)
    return values


@contextmanager
def _upload_frame(frame: Pixels) -> Iterator[DeviceFrame]:
    device = get_cuda_device()
    with device.activate_context():
        stream: Any = device.create_stream()
        buffer = CudaBuffer(device, frame.shape, np.uint8)
        try:
            buffer.array[:] = frame
            buffer.upload(stream)
            yield DeviceFrame(buffer.address, (len(frame), frame.shape[1], 3), frame.strides[0], stream.handle)
        finally:
            del buffer, stream
