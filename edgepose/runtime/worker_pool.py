"""Concurrent inference on several frames, each with its own subset of the cores or its own CUDA stream.

Cores that share one frame's small layers spend a third of their time waiting for each other. On a GPU, one frame's host
work overlaps another's device work.
"""

from __future__ import annotations

import collections
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from typing import Generator, Sequence

from edgepose._system.memory import trim_heap
from edgepose._system.processor import get_usable_core_count
from edgepose.core.arrays import Pixels, Size
from edgepose.core.poses import Poses
from edgepose.core.yuv import YuvFrame
from edgepose.errors import InputError
from edgepose.media.sources.base import Frame, Source
from edgepose.pipeline.base import PosePipeline
from edgepose.pipeline.top_down import warm_up_model

_MAX_WORKERS = 4  # each holds a copy of the networks
_MIN_FRAME_COUNT = 30  # to amortise loading those copies
_FRAMES_PER_WORKER = 2  # one in progress and one queued


class _InferenceWorker:
    """A thread with its own copy of `model`, which is loaded on first use."""

    def __init__(self, model: PosePipeline, threads: int, many_shapes: bool, threshold: float) -> None:
        self._original_model = model
        self._threads = threads
        self._many_shapes = many_shapes
        self._threshold = threshold
        self._model_copy: PosePipeline | None = None
        self._executor = ThreadPoolExecutor(1, "edgepose")

    def submit(self, images: Sequence[Pixels | YuvFrame]) -> Future[list[Poses]]:
        return self._executor.submit(lambda: self._get_model().batch(images, None, self._threshold))

    def warm_up(self, size: Size) -> Future[None]:
        return self._executor.submit(lambda: _preallocate_buffers(self._get_model(), size))

    def _get_model(self) -> PosePipeline:
        self._original_model.stages.first.check_open()
        self._model_copy = self._model_copy or self._original_model.copy(self._threads, self._many_shapes)
        return self._model_copy

    def close(self) -> None:
        self._executor.shutdown()
        if self._model_copy is not None:
            self._model_copy.close()


class WorkerPool:
    """A pool of `count` inference workers, sized for `source`. With a `count` of 1, `model` runs directly."""

    def __init__(self, model: PosePipeline, source: Source, threshold: float) -> None:
        self._model = model
        self._threshold = threshold
        core_count = get_usable_core_count()
        is_short = source.length is not None and source.length < _MIN_FRAME_COUNT
        can_copy = model.spec.multi_person and all(stage.runner.has_copies for stage in model.all_stages)
        self.count = (
            min(core_count, source.max_in_flight or core_count, _MAX_WORKERS) if can_copy and not is_short else 1
        )
        threads = core_count // self.count
        has_varying_shapes = source.size is None and not source.live
        self._workers = [
            _InferenceWorker(model, threads, has_varying_shapes, threshold) for _ in range(self.count) if self.count > 1
        ]

    def estimate(self, frame: Frame) -> Poses:
        return self.batch([frame.pixels])[0]

    def batch(self, images: Sequence[Pixels | YuvFrame]) -> list[Poses]:
        """Return the poses of each of `images`. A single image uses all the cores, to minimise latency."""
        if self.count == 1 or len(images) == 1:
            return self._model.batch(images, None, self._threshold)
        futures = [
            worker.submit(images[offset :: self.count]) for offset, worker in enumerate(self._workers[: len(images)])
        ]
        wait(futures)
        return [futures[index % self.count].result()[index // self.count] for index in range(len(images))]

    def estimate_in_order(self, frames: Generator[Frame, None, None]) -> Generator[tuple[Frame, Poses], None, None]:
        """Yield each of `frames` with its poses. Round-robin assignment makes the results deterministic."""
        pending: collections.deque[tuple[Frame, Future[list[Poses]]]] = collections.deque()
        read_error: InputError | None = None
        with closing(frames):
            indexed_frames = enumerate(frames)
            while True:
                try:
                    index, frame = next(indexed_frames)
                    pending.append((frame, self._workers[index % self.count].submit([frame.pixels])))
                except StopIteration:
                    break
                except InputError as error:  # raised after the pending frames have been yielded
                    read_error = error
                    break
                if len(pending) == _FRAMES_PER_WORKER * self.count:
                    yield _wait_for_result(*pending.popleft())
        while pending:
            yield _wait_for_result(*pending.popleft())
        if read_error is not None:
            raise read_error

    def warm_up(self, size: Size) -> None:
        """Preallocate every model copy's buffers for frames of `size`, for a long-running live source."""
        _preallocate_buffers(self._model, size)
        for future in [worker.warm_up(size) for worker in self._workers]:
            future.result()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        if self._workers:
            trim_heap()


def _preallocate_buffers(model: PosePipeline, size: Size) -> None:
    """Grow the buffers of `model` to their maximum, which would otherwise happen at the first crowded frame."""
    warm_up_model(model, size)
    for stage in model.all_stages[1:]:
        stage.warm_up(stage.spec.max_batch)


def _wait_for_result(frame: Frame, future: Future[list[Poses]]) -> tuple[Frame, Poses]:
    return frame, future.result()[0]
