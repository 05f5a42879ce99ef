"""`PoseEstimator`, the public inference API."""

from __future__ import annotations

import functools
import logging
import numbers
import threading
import weakref
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, Generator, Iterable

import numpy as np

from edgepose._system.files import PathLike
from edgepose._system.forks import restrict_to_current_process
from edgepose._system.memory import trim_heap
from edgepose.core.arrays import Size
from edgepose.core.frames import check_frame_size
from edgepose.core.networks import Networks
from edgepose.core.poses import Poses
from edgepose.core.skeletons import Skeleton
from edgepose.core.yuv import PIXEL_FORMATS
from edgepose.errors import InputError
from edgepose.media.sources.base import Frame
from edgepose.model_files.recipes import check_recipe_has_model
from edgepose.pipeline.base import PosePipeline
from edgepose.pipeline.box_propagation import create_box_propagation
from edgepose.pipeline.end_to_end import check_estimator_options
from edgepose.pipeline.hands import BodyWithHandsPipeline, HandEstimator
from edgepose.pipeline.single_network import Pipeline
from edgepose.pipeline.tiling import Tiling
from edgepose.pipeline.top_down import TopDownPipeline, warm_up_model
from edgepose.runtime.loading import open_runners
from edgepose.runtime.streaming import PosedFrame, Streamable, get_min_score, stream_model, stream_poses

if TYPE_CHECKING:  # the tracker imports Numba, which is slow
    from edgepose.tracking.tracker import Tracker

log = logging.getLogger(__name__)

_CROP_RESOLUTION_FACTOR = 4  # crops of the smallest detectable people need about this multiple of the input size


def format_missing_detector(skeleton: Skeleton) -> str:
    """Return the error message for a top-down model with `skeleton`, which gets no default detector."""
    return f"this is a top-down model, and its skeleton {skeleton.name!r} is not a known human body; add `detector`"


def _check_limits(threshold: float | None, refine: int | None) -> None:
    if threshold is not None and not (isinstance(threshold, numbers.Real) and 0 <= threshold <= 1):
        raise InputError(f"threshold must be a number from 0 to 1, got {threshold!r}")
    if refine is not None and not (isinstance(refine, numbers.Integral) and refine >= 0):
        raise InputError(f"refine must be an integer of at least 0, got {refine!r}")


class PoseEstimator:
    """Run one model. It is thread-safe, and concurrent calls are serialised.

    Args:
        model: An .engine, an .onnx or a checkpoint file, or "ds-hourglass". None and "bundled" are the default model.
            An end-to-end file takes frames of one size, and no `detector`, `hands`, `tile`, `refine` or boxes.
        backend: "auto", "tensorrt", "openvino" or "onnxruntime". One asked for by name never falls back.
        threshold: The lowest person score returned, from 0 to 1. None is the model's own, which suits an application.
        detector: Finds the boxes for a top-down model: a detector's file, a multi-person model, or "bundled".
            A top-down model of people defaults to "bundled", which loads at the first call without boxes.
        recipe: A TOML file, or a built-in recipe's name, that describes another project's model.
        detector_recipe: The same for the detector.
        hands: A top-down hand model. Each person then has 21 more keypoints for each hand, scored 0 if it is not seen.
        hands_recipe: The recipe of the hand model.
        tile: Also detect in square tiles of this many pixels, to find small people.
        refine: Run the pose network on at most this many people per frame. The others keep the detector's keypoints.
        precision: "auto" computes in the fastest precision that passes a check here, and "fp32" in FP32 only.

    Attributes:
        skeleton: The joints that it finds, as a `Skeleton`.
        spec: The `ModelSpec` of the model's first network.
        backend: The name of the backend in use.
        precision: The precision in use; for a two-stage model, the pose network's.
        threshold: The lowest person score returned.

    Raises:
        InputError: An argument or a recipe is invalid.
        ModelError: A file is damaged, or is no model that edgepose can decode.
        BackendError: The backend is not installed, or cannot run here.

    Examples:
        >>> from edgepose import PoseEstimator, read_image
        >>> with PoseEstimator() as estimator:
        ...     poses = estimator(read_image("photo.jpg"))
        >>> poses.keypoints.shape
        (1, 17, 2)
    """

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        backend: str = "auto",
        threshold: float | None = None,
        detector: PathLike | None = None,
        recipe: PathLike | None = None,
        detector_recipe: PathLike | None = None,
        hands: PathLike | None = None,
        hands_recipe: PathLike | None = None,
        tile: int | None = None,
        refine: int | None = None,
        precision: str = "auto",
    ) -> None:
        _check_limits(threshold, refine)
        check_recipe_has_model("detector", detector, detector_recipe)
        check_recipe_has_model("hands", hands, hands_recipe)
        tiling = None if tile is None else Tiling(tile)
        self._open_runners = functools.partial(open_runners, backend_name=backend, precision=precision)
        self._refine = refine
        self._detector_lock = threading.Lock()
        with ExitStack() as stack:
            stack.callback(trim_heap)
            self.model_stages = self._load_stages(stack, model, recipe)
            if self.model_stages.first.spec.is_end_to_end:
                pipeline_options = {"detector": detector, "hands": hands, "tile": tile, "refine": refine}
                check_estimator_options(self.model_stages.first.spec, threshold, pipeline_options)
            self._hands = None if hands is None else self._load_hands(stack, hands, hands_recipe)
            stages = self.model_stages
            has_detection_options = tiling is not None or refine is not None
            if detector is not None or (has_detection_options and stages.first.spec.uses_default_detector):
                stages = self._replace_detector(stack, detector, detector_recipe)
            self._set_stages(stages)
            if tiling is not None and self.needs_boxes:
                raise InputError("tile applies to detection, but this top-down model has no detector; add one")
            if refine is not None and stages.pose is None:
                raise InputError("refine is for a cascade, and this model has one network; remove refine")
            for stage in stages:
                stage.warm_up()
            stages.first.tiling = tiling
            self._resources = stack.pop_all()
            # Also runs at exit, while CUDA is still up.
            self._finalizer = weakref.finalize(self, restrict_to_current_process(self._resources.close))
        pose_stage = self.model_stages.last
        self.spec = self.model_stages.first.spec
        self.skeleton = pose_stage.spec.skeleton if self._hands is None else self._hands.skeleton
        self.backend = pose_stage.runner.name
        self.precision = pose_stage.runner.precision
        self.threshold = self.model.threshold if threshold is None else float(threshold)

    def _load_stages(self, stack: ExitStack, path: PathLike | None, recipe: PathLike | None) -> Networks[Pipeline]:
        """Return a pipeline for each network of the model at `path`. `stack` closes them."""
        runners = self._open_runners(path, recipe=recipe)
        for runner in runners:
            stack.callback(runner.close)
        return runners.map(lambda runner: stack.enter_context(closing(Pipeline(runner))))

    def _load_hands(self, stack: ExitStack, path: PathLike, recipe: PathLike | None) -> HandEstimator:
        hands = HandEstimator(self._load_stages(stack, path, recipe).first, self.model_stages.last.spec.skeleton)
        hands.stage.warm_up()
        return hands

    def _replace_detector(self, stack: ExitStack, path: PathLike | None, recipe: PathLike | None) -> Networks[Pipeline]:
        """Return the first network of the model at `path`, followed by this model's last. Close all the others."""
        if self.model_stages.pose is not None:
            self.model_stages.first.close()
            self.model_stages = Networks(self.model_stages.pose)
        detector_stages = self._load_stages(stack, path, recipe)
        if detector_stages.first.spec.is_end_to_end:
            raise InputError(f"`detector` cannot be an end-to-end model, got {path}; give the original model")
        if detector_stages.pose is not None:
            detector_stages.pose.close()
        return Networks(detector_stages.first, self.model_stages.last)

    def _set_stages(self, stages: Networks[Pipeline]) -> None:
        body = stages.first if stages.pose is None else TopDownPipeline(stages.first, stages.pose, self._refine)
        self._body_model: PosePipeline = body
        self.model: PosePipeline = body if self._hands is None else BodyWithHandsPipeline(body, self._hands)

    @property
    def needs_boxes(self) -> bool:
        """Whether it is a top-down model with no detector loaded. `load_detector` loads one for a person model."""
        return not self.model.spec.multi_person

    def load_detector(self) -> None:
        """Load a top-down person model's default detector now, instead of at the first call without boxes.

        It does nothing for any other model, or if a detector is loaded. The errors are those of the constructor.
        """
        if not self.needs_boxes:
            return
        with self._detector_lock, ExitStack() as stack:
            if self.model.stages.first.spec.uses_default_detector:
                self.model_stages.last.check_open()
                stack.callback(trim_heap)
                stages = self._replace_detector(stack, None, None)
                stages.first.warm_up()
                self._set_stages(stages)
                self._resources.push(stack.pop_all())

    def _get_model(self, has_boxes: bool = False) -> PosePipeline:
        """Return the pipeline, which includes a detector unless `has_boxes`."""
        if not has_boxes:
            self.load_detector()
            if self.needs_boxes:
                raise InputError(f"{format_missing_detector(self.skeleton)}, or give it boxes")
        return self.model

    def __call__(self, frame: Any, boxes: Any = None, *, color: str = "bgr") -> Poses:
        """Return the people in `frame`, best first, in its own pixels.

        Args:
            frame: A uint8 (height, width, 3) array, or with TensorRT one that has `__cuda_array_interface__`.
                An NV12 or I420 frame is a uint8 (height * 3 / 2, width) array in host memory, in limited-range BT.601.
            boxes: (N, 4) rows of x1, y1, x2, y2. The result then has one pose for each box, in order, whatever it
                scores. They are in the frame's pixels, and need a top-down model or a cascade. No detector runs.
            color: The frame's pixel format: "bgr", "rgb", "nv12" or "i420".

        Raises:
            InputError: The frame or the boxes are malformed or exceed a limit, or the estimator is closed.
            NonFiniteOutputError: The network gave NaN or infinity.
        """
        return self._get_model(boxes is not None)(frame, boxes, self.threshold, color)

    def batch(self, frames: Iterable[Any], boxes: Iterable[Any] | None = None, *, color: str = "bgr") -> list[Poses]:
        """Return the poses of each of `frames`, which may differ in size, with the crops batched across frames.

        The errors are those of a call.

        Args:
            frames: uint8 (height, width, 3) arrays.
            boxes: An (N, 4) array for each frame, as for a call.
            color: The frames' pixel format, as for a call.
        """
        frame_ndim = 2 if color in PIXEL_FORMATS else 3
        if (
            not isinstance(frames, Iterable)
            or isinstance(frames, (str, bytes))
            or getattr(frames, "ndim", 0) == frame_ndim
        ):
            raise InputError("batch takes a list of frames; for one frame, call the estimator itself")
        frames = list(frames)
        box_arrays = list(boxes) if isinstance(boxes, Iterable) else None
        if boxes is not None and (box_arrays is None or len(box_arrays) != len(frames)):
            raise InputError(f"there are {len(frames)} frames; give as many arrays of boxes, one for each")
        return self._get_model(boxes is not None).batch(frames, box_arrays, self.threshold, color)

    def stream(
        self, source: Streamable, *, track: bool | Tracker = False, find_every: int = 1, blur_faces: bool = False
    ) -> Generator[PosedFrame, None, None]:
        """Yield frames with their poses: `for frame, poses in estimator.stream("clip.mp4")`.

        Args:
            source: A file or a directory gives every frame. A camera, or a list of cameras, gives the newest, and
                reconnects when it is lost. Any other iterable gives its own BGR frames, taken to be 30 a second, or
                `(frame, seconds)` pairs.
            track: Give people ids and smoothed joints. `Tracker(smooth=False)` gives ids alone.
            find_every: The detection interval in frames; in between, boxes move with the poses. Above 1, it needs a
                cascade, or a top-down model with a detector.
            blur_faces: Blur the faces in each result's `frame`, including those of people below the threshold.
                Detection then runs in every frame, so `find_every` is ignored.

        Raises:
            InputError: At once, if the source cannot be opened, `find_every` is invalid, or `blur_faces` is set for
                a skeleton with no head or shoulders; later, if a file turns out to be damaged.
        """
        model = self._get_model()
        if blur_faces and find_every != 1:
            log.warning("`blur_faces` detects in every frame, as `find_every` would leave a newcomer unblurred")
        if blur_faces or find_every == 1:
            return stream_model(source, model, track, self.threshold, blur_faces=blur_faces)
        estimate_bodies = create_box_propagation(self._body_model, get_min_score(self.threshold, track), find_every)

        def estimate(frame: Frame) -> Poses:
            bodies = estimate_bodies(frame)
            return bodies if self._hands is None else self._hands.add_hands([frame.pixels], [bodies])[0]

        return stream_poses(source, estimate, track, self.warm_up, self.threshold)

    def candidates(self, frame: Any, *, color: str = "bgr") -> Poses:
        """Return the people down to half the threshold, for `Tracker.update(..., threshold=self.threshold)`.

        The arguments and errors are those of a call.
        """
        return self._get_model()(frame, None, get_min_score(self.threshold, track=True), color)

    @property
    def enough_side(self) -> int | None:
        """The long side in pixels above which resolution adds little accuracy.

        It is None with `tile`, `hands` or an end-to-end model, and while a top-down model has no detector loaded.
        """
        first_stage = self.model.stages.first
        if self.needs_boxes or self.spec.is_end_to_end or self._hands is not None or first_stage.tiling is not None:
            return None
        return max(first_stage.spec.input_size) * (1 if self.model.stages.pose is None else _CROP_RESOLUTION_FACTOR)

    def warm_up(self, size: Size) -> None:
        """Prepare for frames of `size`, (height, width) in pixels, so that the first is as fast as the rest.

        It loads no detector, which `load_detector` does. An invalid or oversized `size` raises `InputError`.
        """
        if not (np.shape(size) == (2,) and all(isinstance(length, numbers.Integral) for length in size)):
            raise InputError(f"size must be two integers, (height, width) in pixels, got {size!r}")
        check_frame_size(*size)
        warm_up_model(self.model, size)

    def close(self) -> None:
        """Free the model's memory. Closing twice is harmless."""
        with self._detector_lock:
            self._finalizer()

    def __enter__(self) -> PoseEstimator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
