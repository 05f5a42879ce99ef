"""The ONNX Runtime backend, which runs on every platform."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from edgepose.backends.base import Backend

if TYPE_CHECKING:
    from edgepose.backends.runner import Runner
    from edgepose.model_files.onnx_file import OnnxNetwork


class OnnxRuntime(Backend):
    name = "onnxruntime"
    purpose = "running on the CPU"
    packages = ("onnxruntime",)

    def fingerprint(self) -> str:
        return f"onnxruntime {importlib.import_module('onnxruntime').__version__}"

    def open(self, network: OnnxNetwork) -> Runner:
        from edgepose.backends.onnxruntime.runner import OnnxRuntimeRunner
        from edgepose.backends.sparse_head import attach_sparse_head

        # An end-to-end file must give the results that other programs get from ONNX Runtime's default settings.
        return attach_sparse_head(OnnxRuntimeRunner(network, int8_kernels=network.spec.is_end_to_end), network)
