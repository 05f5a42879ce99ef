"""Selection of the precisions to build, and of the engine to keep."""

from __future__ import annotations

import logging
import statistics
import timeit
from contextlib import closing
from typing import Sequence

from edgepose.backends.tensorrt.fast_paths import open_engine
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.conversion.steps import BuiltModel, Conversion, describe_failure
from edgepose.core.shape_profile import compute_shape_profile
from edgepose.core.spec import ModelSpec
from edgepose.errors import BackendError, InputError, VerificationError
from edgepose.model_files.engine_file import Engine

log = logging.getLogger(__name__)

AUTO = "auto"


def choose_precisions(
    requested: str | None,
    source: ModelSpec,
    *,
    has_calibration: bool = False,
    on_load: bool = False,
    is_for_cpu: bool = False,
) -> tuple[str, ...]:
    """Return the precisions to try, in order. `convert` keeps the fastest that passes, and loading the first.

    Args:
        requested: A precision, "auto", or None for the default.
        source: The spec of the model as it is stored.
        has_calibration: Whether calibration images or a scale table were given.
        on_load: Whether the model is being loaded, in which case its file decides the default.
        is_for_cpu: Whether other programs will run the result on a CPU, where FP16 is slower than FP32.
    """
    if source.is_end_to_end:
        if requested not in (None, source.precision):
            raise InputError(
                f"an end-to-end source keeps its precision, {source.precision}, got `precision={requested!r}`; "
                "convert the original model"
            )
        return (source.precision,)
    if requested == AUTO:
        return ("int8", "fp16")  # INT8 first, so that missing scales are reported before any build
    if has_calibration and requested not in (None, "int8"):
        raise InputError(f"`calib` and `scales` require `precision='int8'`, got {requested}")
    if requested is not None:
        return (requested,)
    if on_load:
        return ("fp16", source.precision) if source.fp16_on_load and source.precision != "fp16" else (source.precision,)
    if has_calibration or source.precision == "int8":
        return ("int8",)
    return ("fp32",) if is_for_cpu else ("fp16",)


def build_fastest_model(conversion: Conversion, builder: EngineBuilder, precisions: Sequence[str]) -> BuiltModel:
    """Build each of `precisions`, and return the fastest that passes. If all fail, raise the last error."""
    candidates: dict[str, BuiltModel] = {}
    milliseconds: dict[str, float] = {}
    failures = []
    for precision in precisions:
        try:
            candidate = conversion.build_engines(builder, precision)
            if builder.device is not None and (conversion.verify or len(precisions) > 1):
                milliseconds[precision] = measure_latency_ms(candidate.engines)
                candidate.report.timed_shape = compute_shape_profile(candidate.report.spec).opt_shapes[0]
            candidates[precision] = candidate
        except (BackendError, VerificationError) as error:
            if precision == precisions[-1] and not candidates:
                raise
            failures.append(f"{precision.upper()} was skipped: {describe_failure(error)}")
            log.info("%s", failures[-1])
    # A tie goes to the later precision, which is the more accurate.
    fastest = candidates[min(reversed(candidates), key=lambda precision: milliseconds.get(precision, 0))]
    fastest.report.milliseconds = milliseconds
    fastest.report.source_warnings += failures
    return fastest


def measure_latency_ms(engines: Sequence[Engine]) -> float:
    """Return the sum of the median latencies of `engines`, in milliseconds, at their optimal input shapes."""
    total_ms = 0.0
    for engine in engines:
        with closing(open_engine(engine, "the engine")) as runner:
            runner.get_input_buffers(compute_shape_profile(engine.spec).opt_shapes)
            total_ms += 1000 * statistics.median(timeit.repeat(runner.run, number=1, repeat=30)[10:])
    return total_ms
