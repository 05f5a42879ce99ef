"""Evaluate a graph with ONNX Runtime."""

from __future__ import annotations

import os
from typing import Any

import onnxruntime

from edgepose._system.processor import get_usable_core_count
from edgepose.errors import ModelError, get_first_line

_LOG_SEVERITY_FATAL = 4


def open_session(
    model: bytes, source: object, in_file_order: bool = False, threads: int | None = None, int8_kernels: bool = False
) -> Any:
    """Open an ONNX Runtime CPU session for the serialised `model`. `source` names it in errors."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_FATAL
    # Its own INT8 kernels round differently from TensorRT's, and saturate on CPUs without VNNI.
    options.add_session_config_entry("session.disable_quant_qdq", "0" if int8_kernels else "1")
    if int8_kernels:  # on a CPU without VNNI, this selects unsigned weights, which do not saturate
        options.add_session_config_entry("session.x64quantprecision", "1")
    # An idle session's threads would spin on the cores that the next network, or the video decoder, needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # each new shape and person count would allocate another large block
    if in_file_order:
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # By default, ONNX Runtime uses the host's core count even if this process is limited to fewer.
    if threads is not None:
        options.intra_op_num_threads = threads
    elif get_usable_core_count() < (os.cpu_count() or 0):
        options.intra_op_num_threads = get_usable_core_count()
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its exceptions share no narrower base
        raise ModelError(f"{source} is truncated or not a valid ONNX file ({get_first_line(error)})") from error
