"""`edgepose doctor --self-test`: conversion and inference on this machine's GPU, in one process per precision."""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Callable, Iterator, cast

import edgepose
from edgepose.errors import get_first_line
from edgepose.model_files.paths import SAMPLES_DIRECTORY

PRECISIONS = ("fp16", "int8")
_CHILD_COMMAND = (sys.executable, "-m", __name__)
_THREAD_COUNT = 4
_CALLS_PER_THREAD = 25
_TIMED_CALL_COUNT = 100
_TIMEOUT_SECONDS = 3600  # a small Jetson builds an INT8 engine in about a quarter of this


@dataclass(frozen=True)
class Step:
    name: str
    passed: bool
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


def self_test(precision: str) -> list[Step]:
    """Run the steps for `precision` in a child process. A crash or a timeout adds a failed step to the results."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        # Use an empty cache, so that no cached validation result replaces a check.
        environment = {**os.environ, "EDGEPOSE_CACHE": temporary_directory}
        results_path = Path(temporary_directory) / "steps.jsonl"
        results_path.touch()
        try:
            child = subprocess.run(
                [*_CHILD_COMMAND, precision, results_path],
                env=environment,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
            )
            stderr_tail = " ".join(child.stderr.decode(errors="replace").split())[-300:]
            is_clean_exit = child.returncode == 0 and b"PyCUDA" not in child.stderr
            exit_detail = (
                "clean, with the model left open" if is_clean_exit else f"exit status {child.returncode}: {stderr_tail}"
            )
        except subprocess.TimeoutExpired:
            is_clean_exit = False
            exit_detail = f"still running after {_TIMEOUT_SECONDS} s"
        steps = [Step(**json.loads(line)) for line in results_path.read_text().splitlines()]
    never_loaded = is_clean_exit and not (steps and steps[0].passed)
    return steps if never_loaded else [*steps, Step("shutdown", is_clean_exit, exit_detail)]


def redact_paths(value: Any) -> Any:
    """Reduce each path in the JSON `value` to its last component, because directory names can identify a user."""
    if isinstance(value, str):
        return re.sub(r"(?<![\w.:/])~?/(?:[^\s/]+/)+", ".../", value.replace(str(Path.home()).rstrip("/") or "~", "~"))
    if isinstance(value, dict):
        return {key: redact_paths(item) for key, item in value.items()}
    return [redact_paths(item) for item in value] if isinstance(value, list) else value


def _run_steps(precision: str, engine_path: Path, open_objects: list[object]) -> Iterator[Step]:
    import numpy as np

    from edgepose.backends.tensorrt.cuda_device import get_cuda_device
    from edgepose.backends.tensorrt.fast_paths import validate_fast_paths
    from edgepose.backends.tensorrt.runner import TensorRTRunner
    from edgepose.backends.tensorrt.single_launch import supports_single_launch
    from edgepose.backends.tensorrt.single_launch_check import PATH_NAME, validate_single_launch
    from edgepose.core.letterbox import letterbox_image
    from edgepose.model_files.engine_file import load_engines
    from edgepose.pipeline.top_down import build_pipeline

    get_cuda_device()  # without one, the engine could be built but not compared
    comparison = edgepose.convert(None, engine_path, precision=precision).checks[-1]
    yield Step("engine against the CPU", comparison.passed, comparison.format_summary(), comparison.to_dict())

    stage_errors = [validate_fast_paths(stage, engine_path) for stage in load_engines(engine_path)]
    for path in stage_errors[0]:
        error = "; ".join(filter(None, (errors[path] for errors in stage_errors)))
        yield Step(path.value, not error, error or "the same as the reference path")

    estimator = edgepose.PoseEstimator(engine_path)
    open_objects.append(estimator)
    detector, pose_network = (cast(TensorRTRunner, stage.runner) for stage in estimator.model.stages)
    if supports_single_launch(detector, pose_network):
        error = validate_single_launch(detector, pose_network)
        yield Step(PATH_NAME, not error, error or "the same as the CPU's decoders")
    frame = letterbox_image(edgepose.read_image(SAMPLES_DIRECTORY / "astronaut.jpg"), (1080, 1920))
    frames = [np.roll(frame, 100 * index, 1) for index in range(_THREAD_COUNT)]
    expected = [estimator(shifted_frame).keypoints for shifted_frame in frames]

    def count_mismatches(index: int) -> int:
        results = (estimator(frames[index]).keypoints for _ in range(_CALLS_PER_THREAD))
        return sum(not (len(keypoints) and np.array_equal(keypoints, expected[index])) for keypoints in results)

    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        mismatch_count = sum(pool.map(count_mismatches, range(_THREAD_COUNT)))
    yield Step(
        "threads",
        not mismatch_count,
        f"{mismatch_count} of {_THREAD_COUNT * _CALLS_PER_THREAD} results differ from one thread's",
    )

    with closing(
        build_pipeline([TensorRTRunner(stage, engine_path) for stage in load_engines(engine_path)])
    ) as reference:
        edgepose_ms = _measure_median_ms(lambda: estimator(frame))
        reference_ms = _measure_median_ms(lambda: reference(frame, None, estimator.threshold))
    detail = f"{edgepose_ms:.2f} ms per 1080p frame; {reference_ms:.2f} ms with no fast paths"
    yield Step("time", True, detail, {"edgepose_ms": edgepose_ms, "plain_tensorrt_ms": reference_ms})


def _measure_median_ms(call: Callable[[], object]) -> float:
    return 1000 * statistics.median(timeit.repeat(call, number=1, repeat=_TIMED_CALL_COUNT))


def main(precision: str, results_path: str) -> list[object]:
    """Write the steps for `precision` to `results_path` as JSON lines, in the child process.

    The returned objects are still open at exit, to test the shutdown of a program that does not close them.
    """
    open_objects: list[object] = []
    with open(results_path, "w", buffering=1) as results_file:
        try:
            for step in _run_steps(precision, Path(results_path).with_name("pose.engine"), open_objects):
                print(json.dumps(asdict(step)), file=results_file)
        except Exception as error:  # a driver can raise anything
            print(json.dumps(asdict(Step(type(error).__name__, False, get_first_line(error)))), file=results_file)
    return open_objects


if __name__ == "__main__":
    _open_objects = main(*sys.argv[1:])
