"""The part of the Python form that needs no Triton: model loading, and input arrays to output arrays."""

from __future__ import annotations

import io
import logging
from pathlib import Path
from typing import Any, Mapping

import cv2
import numpy as np

from edgepose import InputError, ModelError, PoseEstimator, Poses
from edgepose._system.processor import get_usable_core_count
from edgepose.core.arrays import Floats, Pixels
from edgepose.media.images.reading import decode_image
from edgepose.runtime.estimator import format_missing_detector
from edgepose.runtime.options import ESTIMATOR_OPTIONS

log = logging.getLogger(__name__)

_MODEL_FILE_NAMES = ("model.onnx", "model.engine")
_OUTPUT_NAMES = ("keypoints", "keypoint_scores", "scores", "boxes", "classes")
_PARAMETERS = {name: option for name, option in ESTIMATOR_OPTIONS.items() if name != "model"}


def find_model_file(directory: Path) -> Path:
    """Return the one converted model in the version directory `directory`."""
    paths = [directory / name for name in _MODEL_FILE_NAMES if (directory / name).exists()]
    if not paths:
        raise ModelError(f"{directory} has no model; run `edgepose convert -o {directory / _MODEL_FILE_NAMES[0]}`")
    if len(paths) > 1:
        raise ModelError(f"{directory} has both {' and '.join(_MODEL_FILE_NAMES)}; remove the one not to be served")
    return paths[0]


def parse_parameters(parameters: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Convert a model configuration's `parameters` to arguments of `PoseEstimator`, with files in `directory`."""
    arguments = {}
    for name, parameter in parameters.items():
        if name == "EXECUTION_ENV_PATH":  # the Python backend's own
            continue
        if name not in _PARAMETERS:
            raise InputError(f"parameter {name!r} in config.pbtxt is unknown; use one of {', '.join(_PARAMETERS)}")
        option = _PARAMETERS[name]
        text = parameter["string_value"]
        try:
            arguments[name] = directory / text if option.is_path and (directory / text).exists() else option.kind(text)
        except ValueError as error:
            raise InputError(
                f"parameter {name!r} in config.pbtxt is {text!r}; expected a value of type {option.kind.__name__}"
            ) from error
    return arguments


def read_frame(inputs: Mapping[str, Pixels]) -> Pixels:
    """Return the (H, W, 3) BGR frame in `inputs`: either `frame` (1, H, W, 3), or `image`, an image file's bytes."""
    if len(inputs) != 1:
        raise InputError(f"the request has {len(inputs)} inputs; send exactly one, either `frame` or `image`")
    if "frame" in inputs:
        return inputs["frame"][0]
    return decode_image(io.BytesIO(inputs["image"].tobytes()), "input `image`")


def build_outputs(poses: Poses, min_row_count: int) -> dict[str, Floats]:
    """Return `poses` as the float32 outputs of an end-to-end file, padded with zeros to `min_row_count` rows."""
    outputs = {}
    for name in _OUTPUT_NAMES:
        values = getattr(poses, name)
        if values is not None:
            outputs[name] = np.zeros((1, max(len(poses), min_row_count), *values.shape[1:]), np.float32)
            outputs[name][0, : len(poses)] = values
    return outputs


class PoseService:
    """Serve the model in the version directory `directory`, as one of the instances in Triton's `config`."""

    def __init__(self, directory: Path, config: Mapping[str, Any]) -> None:
        arguments = parse_parameters(config.get("parameters", {}), directory)
        self._estimator = PoseEstimator(find_model_file(directory), **arguments)
        self._estimator.load_detector()
        if self._estimator.needs_boxes:
            raise ModelError(f"{format_missing_detector(self._estimator.skeleton)} to the parameters in config.pbtxt")
        spec = self._estimator.spec
        self._min_row_count = spec.max_detections if spec.is_end_to_end else 1
        self._pipeline = self._estimator.model
        self._limit_threads(sum(group["count"] for group in config["instance_group"]))

    def _limit_threads(self, instance_count: int) -> None:
        """Divide the cores among `instance_count` processes, each of which would start a thread for every core."""
        core_count = get_usable_core_count()
        thread_count = max(1, core_count // instance_count)
        cv2.setNumThreads(thread_count)
        if self._estimator.backend == "tensorrt":
            return
        if instance_count > core_count:
            log.warning("the instance count %d exceeds the core count %d; lower it", instance_count, core_count)
        if thread_count < core_count:
            self._pipeline = self._pipeline.copy(thread_count, many_shapes=False)

    def estimate_poses(self, inputs: Mapping[str, Pixels]) -> dict[str, Floats]:
        """Return the output arrays for one request's `inputs`. Both are keyed by tensor name."""
        poses = self._pipeline(read_frame(inputs), None, self._estimator.threshold, "bgr")
        return build_outputs(poses, self._min_row_count)

    def close(self) -> None:
        if self._pipeline is not self._estimator.model:
            self._pipeline.close()
        self._estimator.close()
