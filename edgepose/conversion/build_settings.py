"""The inputs that determine a TensorRT plan, besides the library and the GPU: the graph and the builder settings."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from typing import Sequence

from onnx import ModelProto

from edgepose.backends.tensorrt.library import TensorRTLibrary
from edgepose.calibration.dla_cache import build_calibration_cache, get_recorded_scales
from edgepose.calibration.qdq import find_int8_layers, find_quantisable_layers, remove_qdq
from edgepose.calibration.qdq_edits import unpin_quantised_pools
from edgepose.core.arrays import Shape
from edgepose.core.shape_profile import compute_shape_profile
from edgepose.core.spec import ModelSpec
from edgepose.graph import editing
from edgepose.graph.decompose import split_pinned_nodes
from edgepose.graph.fp16 import convert_to_strongly_typed, find_overflow_pins, get_fp32_nodes

OBEY_FLAG = "OBEY_PRECISION_CONSTRAINTS"
_INT8_MAX = 127


@dataclass(frozen=True)
class BuildSettings:
    """Builder settings. Nothing else configures the builder, so their `repr` can key the engine cache."""

    workspace_bytes: int  # as requested; the limit derived from free memory varies between runs
    dla_core: int | None
    inspectable: bool
    profile: Sequence[tuple[str, Shape, Shape, Shape]]  # each input's name, and its minimum, optimum and maximum
    enabled_flags: Sequence[str] = ()
    disabled_flags: Sequence[str] = ()
    disabled_tactic_sources: Sequence[str] = ()
    fp32_layers: Sequence[str] = ()
    fp16_layers: Sequence[str] = ()
    calibration_cache: bytes | None = None

    def without_constraints(self) -> BuildSettings:
        flags = [flag for flag in self.enabled_flags if flag != OBEY_FLAG]
        return replace(self, enabled_flags=flags, fp32_layers=())


@dataclass(frozen=True)
class BuildRequest:
    graph: ModelProto  # as passed to the ONNX parser
    settings: BuildSettings

    def compute_digest(self) -> bytes:
        """Hash the graph and the settings. Model metadata is excluded, since TensorRT does not read it."""
        digest = hashlib.sha256(self.graph.graph.SerializeToString())
        digest.update(repr((editing.get_opset(self.graph), self.settings)).encode())
        return digest.digest()


def make_build_request(
    model: ModelProto, library: TensorRTLibrary, workspace_bytes: int, dla_core: int | None, inspectable: bool
) -> BuildRequest:
    """Choose the form of `model`, and the settings, that `library` needs for the precision in the model's spec."""
    spec = editing.read_spec(model)
    settings = BuildSettings(workspace_bytes, dla_core, inspectable, _make_profile(model, spec))
    flags = [] if dla_core is None else ["GPU_FALLBACK"]
    if library.major_version == 8:
        # An engine that may use cuDNN or cuBLAS loads them, which takes much of a small device's memory.
        settings = replace(settings, disabled_tactic_sources=("CUBLAS", "CUBLAS_LT", "CUDNN"))
    if spec.precision == "fp32" or spec.is_end_to_end:  # TF32 has only FP16's 10 mantissa bits
        settings = replace(settings, disabled_flags=("TF32",))
    if spec.precision == "fp32":
        return BuildRequest(model, replace(settings, enabled_flags=flags))
    if not library.is_weakly_typed:
        return BuildRequest(convert_to_strongly_typed(model), replace(settings, enabled_flags=flags))
    if spec.precision == "int8" and spec.is_end_to_end:
        # Frame coordinates need FP32, but INT8 cannot have precision constraints (see below). So FP16 stays off.
        return BuildRequest(model, replace(settings, enabled_flags=[*flags, "INT8"]))

    flags += ["FP16", "INT8"] if spec.precision == "int8" else ["FP16"]
    needs_constraints = True
    if spec.precision == "int8" and dla_core is not None:
        # The DLA reads its scales from a cache, not from Q/DQ nodes, so FP16 layers must be listed explicitly.
        fp16_layers = sorted(find_quantisable_layers(remove_qdq(model)).keys() - find_int8_layers(model))
        cache = build_calibration_cache(model, library.trt.__version__)
        settings = replace(settings, fp16_layers=fp16_layers, calibration_cache=cache)
        model = remove_qdq(model)
    elif spec.precision == "int8":
        # With a constraint flag, 8.5 rejects an INT8 convolution with a float output. The parser of 10.x sets each
        # Q and DQ to FP32, which the flag would make binding.
        model = unpin_quantised_pools(model)
        magnitudes = {tensor: _INT8_MAX * scale for tensor, scale in get_recorded_scales(model).items()}
        needs_constraints = bool(find_overflow_pins(remove_qdq(model), magnitudes))
    if needs_constraints:
        model = split_pinned_nodes(model)
        flags.append(OBEY_FLAG)
        settings = replace(settings, fp32_layers=sorted(get_fp32_nodes(model)))
    return BuildRequest(model, replace(settings, enabled_flags=flags))


def _make_profile(model: ModelProto, spec: ModelSpec) -> list[tuple[str, Shape, Shape, Shape]]:
    """Return the narrowest shape range that covers every letterbox and batch of `spec`, or [] for a fixed input."""
    if not spec.fit_to_frame and spec.max_batch == 1:
        return []
    names = [graph_input.name for graph_input in model.graph.input]
    return list(zip(names, *compute_shape_profile(spec)))
