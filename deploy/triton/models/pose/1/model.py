"""The entry point for Triton's Python backend.

Tensors cross through DLPack, never through `as_numpy` or the `Tensor` constructor. Up to Triton 2.51 those use
pybind11 2.10, which reads the item size of a NumPy 2 dtype as 0: an input repeats its first element, and an output
has 0 bytes.
"""

from __future__ import annotations

import ctypes
import json
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
import triton_python_backend_utils as pb_utils

from edgepose import EdgePoseError, InputError
from edgepose.core.arrays import Floats

from .pose_service import PoseService

_CONSUMED_CAPSULE_NAME = b"used_dltensor"  # a capsule keeps a pointer to its name, so this must outlive it


def create_tensor(name: str, array: Floats) -> Any:
    """Return a Triton tensor `name` that shares the memory of the contiguous `array`."""
    capsule = array.__dlpack__()
    tensor = pb_utils.Tensor.from_dlpack(name, capsule)
    # Triton renames the capsule to "used_dlpack", but NumPy's destructor fails on any name but the standard's.
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), _CONSUMED_CAPSULE_NAME)
    return tensor


class TritonPythonModel:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        self._service = PoseService(Path(__file__).parent, json.loads(arguments["model_config"]))

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        return [self._create_response(request) for request in requests]

    def _create_response(self, request: Any) -> Any:
        try:
            inputs = {tensor.name(): np.from_dlpack(tensor) for tensor in request.inputs()}
            outputs = self._service.estimate_poses(inputs)
        except EdgePoseError as error:
            code = pb_utils.TritonError.INVALID_ARG if isinstance(error, InputError) else pb_utils.TritonError.INTERNAL
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error), code))
        return pb_utils.InferenceResponse([create_tensor(name, array) for name, array in outputs.items()])

    def finalize(self) -> None:
        self._service.close()
