"""The pipeline of one network: pre-processing, inference and decoding."""

from __future__ import annotations

import functools
import itertools
import os
import threading
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Callable, Iterator, Sequence

import cv2
import numpy as np

from edgepose._system.forks import FORK_HINT
from edgepose.backends.runner import Runner
from edgepose.core.arrays import Array
from edgepose.core.crops import Crops, intersects_frame, validate_boxes
from edgepose.core.frames import AnyFrame, InputFrame, check_frames
from edgepose.core.letterbox import Letterbox
from edgepose.core.networks import Networks
from edgepose.core.poses import Poses
from edgepose.core.yuv import YuvFrame
from edgepose.decoders import get_family
from edgepose.decoders.extracts import GPU_RESULT_TYPES
from edgepose.errors import BackendError, InputError, ModelError, NonFiniteOutputError
from edgepose.pipeline.base import PosePipeline
from edgepose.pipeline.end_to_end import check_frame_sizes
from edgepose.pipeline.tiling import Tiling


def _zero_out_of_frame_scores(poses: Poses, boxes: Array, frame: AnyFrame) -> Poses:
    """Zero the scores of `poses` whose `boxes` lie outside `frame`, as their crops hold only padding."""
    is_in_frame = intersects_frame(boxes, frame.shape[:2])
    if is_in_frame.all():
        return poses
    return replace(
        poses, keypoint_scores=poses.keypoint_scores * is_in_frame[:, None], scores=poses.scores * is_in_frame
    )


class Pipeline(PosePipeline):
    """Own `runner`, and serialise calls to it, as threads share its buffers."""

    def __init__(self, runner: Runner) -> None:
        self.set_runner(runner)
        self.tiling: Tiling | None = None
        self.on_step: Callable[[str], None] = lambda step: None  # called after each step, for timing
        self._lock = threading.RLock()
        self._closed = False
        self._owner_pid = os.getpid()

    def set_runner(self, runner: Runner) -> None:
        self.runner = runner
        self.spec = runner.spec
        self.threshold = runner.spec.threshold
        self.family = get_family(self.spec.decoder)(self.spec)

    @property
    def stages(self) -> Networks[Pipeline]:
        return Networks(self)

    def copy(self, threads: int, many_shapes: bool) -> Pipeline:
        with self.lock_runner():
            clone = Pipeline(self.runner.copy(threads, many_shapes))
        clone.tiling = self.tiling
        clone.threshold = self.threshold
        return clone

    def batch(
        self, frames: Sequence[Any], boxes: Sequence[Any] | None = None, threshold: float = 0.0, color: str = "bgr"
    ) -> list[Poses]:
        """Return the poses of each of `frames`. Crops are batched across frames; whole frames run one at a time."""
        if self.spec.multi_person != (boxes is None):
            raise InputError(
                "boxes requires a top-down model, but this model is multi-person; remove boxes"
                if self.spec.multi_person
                else "this is a top-down model; give it boxes, or a detector"
            )
        frames, rgb = check_frames(frames, color)
        if self.spec.is_end_to_end:
            check_frame_sizes(self.spec, frames)
        if boxes is not None:
            return self.estimate_batch_in_boxes(frames, [validate_boxes(frame_boxes) for frame_boxes in boxes], rgb)
        return self.detect_people(frames, threshold, rgb)

    def detect_people(
        self, frames: Sequence[InputFrame], threshold: float, rgb: bool, max_crop_count: int = 0
    ) -> list[Poses]:
        """Detect people in each of `frames`. The `max_crop_count` people who get crops may lack keypoints."""
        if self.tiling is None:
            return [self._detect_in_frame(frame, threshold, rgb, max_crop_count) for frame in frames]
        detect = functools.partial(self._detect_in_frame, threshold=threshold, rgb=rgb)
        # A tile may start between two chroma samples.
        return [
            self.tiling.detect_people(detect, frame.to_bgr() if isinstance(frame, YuvFrame) else frame)
            for frame in frames
        ]

    def _detect_in_frame(self, frame: AnyFrame, threshold: float, rgb: bool, max_crop_count: int = 0) -> Poses:
        letterbox = Letterbox.fit(frame.shape[:2], self.spec)
        with self.lock_runner():
            self.runner.set_input_frame(frame, letterbox, rgb)
            return self._run_and_decode(letterbox, threshold, max_crop_count)

    def estimate_in_boxes(self, frame: AnyFrame, boxes: Array, rgb: bool = False, sizes: Array | None = None) -> Poses:
        """Return one pose per row of `boxes` (N, 4). `sizes` overrides the person sizes that set the guide flags."""
        return self.estimate_batch_in_boxes([frame], [boxes], rgb, sizes)[0]

    def estimate_batch_in_boxes(
        self, frames: Sequence[AnyFrame], boxes: Sequence[Array], rgb: bool = False, sizes: Array | None = None
    ) -> list[Poses]:
        """Return each frame's poses in its `boxes`. The crops of all `frames` share the network's batches."""
        starts = [0, *itertools.accumulate(map(len, boxes))]
        all_boxes = np.concatenate([np.empty((0, 4)), *boxes])
        poses = self._run_crops(frames, starts, all_boxes, rgb, sizes)
        poses = self._retry_rotated(frames, starts, all_boxes, rgb, poses)
        return [
            _zero_out_of_frame_scores(poses if len(frames) == 1 else poses[start:end], all_boxes[start:end], frame)
            for frame, start, end in zip(frames, starts, starts[1:])
        ]

    def complete_poses(self, frame: AnyFrame, boxes: Array, rgb: bool, first_poses: Poses) -> Poses:
        """Return a pose for each of `boxes`, which lie in `frame`, given the upright pass over the first of them."""
        poses = first_poses
        if len(poses) < len(boxes):
            remaining = boxes[len(poses) :].astype(float)
            poses = Poses.concatenate([poses, self._run_crops([frame], [0, len(remaining)], remaining, rgb, None)])
        return self._retry_rotated([frame], [0, len(boxes)], boxes, rgb, poses)

    def _retry_rotated(
        self, frames: Sequence[AnyFrame], starts: Sequence[int], boxes: Array, rgb: bool, poses: Poses
    ) -> Poses:
        """Estimate people who are not upright again, in rotated crops, and keep whichever pose scores higher."""
        quarter_turns = self.family.select_quarter_turns(poses)
        if not np.count_nonzero(quarter_turns):
            return poses
        rotated_indices = np.flatnonzero(quarter_turns)
        rotated_starts = rotated_indices.searchsorted(starts).tolist()
        rotated_poses = self._run_crops(
            frames, rotated_starts, boxes[rotated_indices].astype(float), rgb, None, quarter_turns[rotated_indices]
        )
        improved_indices = np.flatnonzero(rotated_poses.scores > poses.scores[rotated_indices])
        selected_indices = np.arange(len(poses))
        selected_indices[rotated_indices[improved_indices]] = len(poses) + improved_indices
        return Poses.concatenate([poses, rotated_poses])[selected_indices]

    def _run_crops(
        self, frames: Sequence[AnyFrame], starts: Sequence[int], boxes: Array, rgb: bool,
        sizes: Array | None, quarter_turns: Array | None = None,
    ) -> Poses:  # fmt: skip
        """Estimate one pose per row of `boxes`. Those of `frames[n]` are `boxes[starts[n] : starts[n + 1]]`."""

        def create_crops(batch_start: int, batch_end: int) -> Crops:
            crop_sizes, crop_turns = (
                None if values is None else values[batch_start:batch_end] for values in (sizes, quarter_turns)
            )
            return Crops(boxes[batch_start:batch_end], self.spec, crop_sizes, crop_turns)

        parts = []
        with self.lock_runner():
            for batch_start in range(0, len(boxes), self.spec.max_batch):
                batch_end = min(batch_start + self.spec.max_batch, len(boxes))
                batch_crops = create_crops(batch_start, batch_end)
                bounds = [min(max(start, batch_start), batch_end) for start in starts]
                spans = [
                    (frame, span_start, span_end)
                    for frame, span_start, span_end in zip(frames, bounds, bounds[1:])
                    if span_start < span_end
                ]
                frame_crops = [
                    (frame, batch_crops if len(spans) == 1 else create_crops(span_start, span_end))
                    for frame, span_start, span_end in spans
                ]
                self.runner.set_batched_input_crops(frame_crops, rgb)
                parts.append(self._run_and_decode(batch_crops, 0.0))
        return parts[0] if len(parts) == 1 else Poses.concatenate([Poses.empty(self.spec.skeleton), *parts])

    def _run_and_decode(self, input_transform: Letterbox | Crops, threshold: float, max_crop_count: int = 0) -> Poses:
        self.on_step("pre-processing")
        outputs = self.runner.run_for_decoding(threshold)
        self.on_step("network")
        if not isinstance(outputs, GPU_RESULT_TYPES):  # the GPU has already checked the raw outputs
            self._check_outputs(outputs)
        poses = self.family.detect(outputs, input_transform, threshold, max_crop_count)
        self.on_step("decoding")
        return poses

    @contextmanager
    def lock_runner(self) -> Iterator[None]:
        if self._owner_pid != os.getpid():
            if self.runner.name != "onnxruntime":  # the only backend that works without its threads
                raise BackendError(f"{self.runner.name} cannot run an estimator from before a fork; {FORK_HINT}")
            self._lock = threading.RLock()  # a thread of the parent may have held the old lock
            self._owner_pid = os.getpid()
        with self._lock:
            if self._closed:
                raise InputError("this estimator is closed; create a new one")
            yield

    def check_open(self) -> None:
        with self.lock_runner():
            pass

    def _check_outputs(self, outputs: Any) -> None:
        spec = self.spec
        shapes = [output.shape for output in outputs]
        if not self.family.fits(shapes):
            raise ModelError(
                f"the model gave outputs of shapes {shapes}, which are not {spec.decoder} outputs "
                f"for {len(spec.skeleton)} keypoints; check the recipe's decoder and skeleton"
            )
        # One pass with no temporary array: any NaN or infinity propagates to the sum.
        if not np.isfinite([cv2.norm(output.ravel("K"), cv2.NORM_L1) for output in outputs if output.size]).all():
            raise NonFiniteOutputError(
                f"the {self.runner.precision} model produced NaN or infinity on this frame; "
                "convert it again with frames like this one in `check_images`, or with `precision='fp32'`"
            )

    def warm_up(self, person_count: int = 1) -> None:
        """Load the kernels and initialise the backend for `person_count` crops, so that the first frame is not slow."""
        size = self.spec.input_size if self.spec.is_end_to_end else (9, 16)
        frame = np.full((*size, 3), self.spec.pad_value, np.uint8)
        self(frame, None if self.spec.multi_person else [[0, 0, 8, 8]] * person_count)
        if self.spec.multi_person and self.runner.has_gpu_postprocessing:  # load the kernels for peak-list overflow too
            self.family.decode(self.runner.get_raw_outputs(), Letterbox.fit(size, self.spec), 0.0)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self.runner.close()
