"""What an end-to-end file fixes at conversion: the frame size, the threshold and every step of the pipeline."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping

from edgepose.core.arrays import Pixels, Size
from edgepose.core.frames import InputFrame
from edgepose.core.letterbox import Letterbox, letterbox_image
from edgepose.core.poses import Poses
from edgepose.core.spec import ModelSpec
from edgepose.errors import InputError


def check_frame_sizes(spec: ModelSpec, frames: Iterable[InputFrame]) -> None:
    """Raise `InputError` unless each of `frames` has the size of the end-to-end file that `spec` describes."""
    for frame in frames:
        if frame.shape[:2] != spec.input_size:
            actual_size, expected_size = ("{}x{}".format(*size) for size in (frame.shape, spec.input_size))
            raise InputError(
                f"the frame is {actual_size}, but this end-to-end model takes only {expected_size} (HxW); "
                f"resize the frame, or convert the original model with `frame='{actual_size}'`"
            )


def check_estimator_options(spec: ModelSpec, threshold: float | None, pipeline_options: Mapping[str, Any]) -> None:
    """Raise `InputError` if `threshold` is below that of `spec`, or if any of `pipeline_options` is not None."""
    for name, value in pipeline_options.items():
        if value is not None:
            raise InputError(
                f"`{name}` does not apply to an end-to-end model, whose graph holds the whole pipeline; "
                "remove it, or use the original model"
            )
    if threshold is not None and threshold < spec.threshold:
        raise InputError(
            f"`threshold` must be at least {spec.threshold}, which is built into this end-to-end model, got "
            f"{threshold}; convert the original model with `threshold={threshold}`"
        )


def estimate_letterboxed(estimate: Callable[[Pixels], Poses], image: Pixels, frame_size: Size) -> Poses:
    """Call `estimate` on `image` letterboxed to `frame_size` (height, width). Return the poses in `image` pixels."""
    letterbox = Letterbox.fit_top_left(image.shape[:2], frame_size)
    return estimate(letterbox_image(image, frame_size)).scaled(*letterbox.frame_pixels_per_input_pixel)
