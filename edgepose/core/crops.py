"""Crop boxes into a top-down network's inputs, and map its keypoints back to the frame."""

from __future__ import annotations

from typing import Any, Sequence

import cv2
import numpy as np

from edgepose.core.arrays import Array, Pixels, Size
from edgepose.core.poses import Poses
from edgepose.core.spec import ModelSpec
from edgepose.errors import InputError

MAX_BOXES = 1000
WINDOW_FIELDS = 12
_MAX_COORDINATE = 1e6
_KEYPOINT_BOX_MARGIN = 0.12  # of the long side: how far a body extends beyond its keypoints
_LOW_PASS_STEP = 2.0  # source pixels per input pixel, above which bicubic sampling would alias
_MAX_BLOCK_SIZE = 64
_SAMPLING_RADIUS = 3  # sampling steps that interpolation may read beyond a window


def validate_boxes(boxes: Any) -> Array:
    """Return `boxes` as (N, 4) float64 x1, y1, x2, y2, or raise `InputError`. A box may extend beyond the frame."""
    try:
        corners = np.array(boxes, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError("boxes must be numbers, as rows of x1, y1, x2, y2") from error
    if corners.shape in ((0,), (4,)):
        corners = corners.reshape(-1, 4)
    if corners.ndim != 2 or corners.shape[1] != 4:
        raise InputError(f"boxes have shape {corners.shape}; expected N rows of x1, y1, x2, y2")
    if len(corners) > MAX_BOXES:
        raise InputError(f"{len(corners)} boxes exceed the limit of {MAX_BOXES} per frame; drop the lowest-scoring")
    for is_invalid, problem in (
        (
            ~(np.abs(corners) < _MAX_COORDINATE).all(1),
            f"is NaN or too large; coordinates must be within {_MAX_COORDINATE:,.0f} of 0",
        ),
        ((corners[:, 2:] < corners[:, :2]).any(1), "is inverted; give x1, y1, x2, y2, not x, y, width, height"),
        ((corners[:, 2:] == corners[:, :2]).all(1), "has no size"),
    ):
        if is_invalid.any():
            raise InputError(f"box {is_invalid.argmax()}, {corners[is_invalid.argmax()].tolist()}, {problem}")
    return corners


def expand_keypoint_boxes(keypoint_boxes: Array) -> Array:
    """Expand (N, 4) `keypoint_boxes`, which bound the keypoints, to cover whole bodies."""
    margins = _KEYPOINT_BOX_MARGIN * (keypoint_boxes[:, 2:] - keypoint_boxes[:, :2]).max(1, keepdims=True).clip(min=8)
    return np.asarray(keypoint_boxes + margins * [-0.5, -1, 0.5, 0.5])


def intersects_frame(boxes: Array, frame_size: Size) -> Array:
    return np.asarray((boxes[:, 2:] >= 0).all(1) & (boxes[:, :2] < frame_size[::-1]).all(1))


def compute_person_sizes(boxes: Array, spec: ModelSpec) -> Array:
    """Return each box's height in source pixels, after expansion to the aspect ratio of `spec.input_size`."""
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    return np.asarray(np.maximum(height, width * spec.input_size[0] / spec.input_size[1]))


def compute_guide_flags(sizes: Array, spec: ModelSpec) -> Array:
    """Return (N, len(guide_limits)) flags: 1 for the lowest-resolution input that does not downsample the person."""
    limits = np.array([*spec.guide_limits, 0.0])
    return np.asarray((sizes[:, None] <= limits[:-1]) & (sizes[:, None] > limits[1:]), np.uint8)


class Crops:
    """One sampling window per box. Window pixel u is at frame position `origins + u * steps`.

    The network input is the window rotated anticlockwise by `turns` quarter turns: -1, 0, 1 or 2 per box.
    """

    def __init__(self, boxes: Array, spec: ModelSpec, sizes: Array | None = None, turns: Array | None = None) -> None:
        self._spec = spec
        self.boxes = boxes
        self._quarter_turns = turns
        window_sizes = np.array(spec.input_size[::-1], np.float64)
        rotated_boxes = boxes
        if turns is not None:
            is_transposed = turns[:, None] % 2 == 1
            window_sizes = np.where(is_transposed, window_sizes[::-1], window_sizes)
            rotated_boxes = np.where(is_transposed, boxes[:, [1, 0, 3, 2]], boxes)
        person_sizes = compute_person_sizes(rotated_boxes, spec)
        self._guide_flags = compute_guide_flags(person_sizes if sizes is None else sizes, spec)
        self._window_sizes = window_sizes
        source_sizes = person_sizes[:, None] * spec.box_padding * window_sizes / spec.input_size[0]
        self.origins = (boxes[:, :2] + boxes[:, 2:] - source_sizes) / 2
        # UDP measures the window between the centres of its outermost pixels.
        self.steps = source_sizes / (window_sizes - (spec.refinement == "udp"))

    def __len__(self) -> int:
        return len(self.boxes)

    def poses(self, points: Array, joint_scores: Array, scores: Array | None = None) -> Poses:
        """Build frame-space `Poses` from (N, K, 2) `points` in input pixels and (N, K) `joint_scores`.

        `scores` (N,) defaults to each person's mean keypoint score.
        """
        if self._quarter_turns is not None:
            turns = self._quarter_turns.tolist()
            matrices = np.array([_get_rotation_matrix(turn, self._spec.input_size) for turn in turns])
            points = points @ matrices[:, :2, :2].transpose(0, 2, 1) + matrices[:, None, :2, 2]
        keypoints = self.origins[:, None] + points * self.steps[:, None]
        keypoint_scores = joint_scores.clip(0, 1)
        scores = keypoint_scores.mean(1) if scores is None else scores
        return Poses(keypoints, keypoint_scores, scores, self.boxes, None, self._spec.skeleton)

    def is_cubic(self, input_index: int) -> bool:
        return input_index > 0 or self._spec.interpolation == "cubic"

    def _get_source_bounds(self, frame_size: Size, corner: Sequence[int]) -> tuple[Array, Array]:
        """Return the (N, 2) start and exclusive end, as x and y, of the frame region that each person's crops read."""
        origins = self.origins - corner
        steps = self.steps
        margins = _SAMPLING_RADIUS * (steps * max((1, *self._spec.small_inputs))).clip(min=1)
        limits = np.array(frame_size[::-1])
        start = np.floor(origins - margins).clip(0, limits - 1)
        return start, np.ceil(origins + steps * self._window_sizes + margins).clip(start + 1, limits)

    def get_source_region(self, frame_size: Size, alignment: int = 1) -> tuple[slice, slice]:
        """Return the row and column slices that cover all crops, with bounds at multiples of `alignment`."""
        starts, ends = (corners.astype(int) for corners in self._get_source_bounds(frame_size, (0, 0)))
        starts -= starts % alignment
        ends += -ends % alignment
        left, top = starts.min(0).tolist()
        right, bottom = ends.max(0).tolist()
        return slice(top, bottom), slice(left, right)

    def compute_windows(self, input_index: int, frame_size: Size, corner: Sequence[int] = (0, 0)) -> Array:
        """Return the (N, 12) sampling table of input `input_index`, for the region of `frame_size` at `corner` (x, y).

        A row is a `Window` of cuda/crops.cuh: x and y pairs for the origin, the step, the source start, the source size
        and the averaging block size, followed by the quarter turns and the guide flag.
        """
        table = np.zeros((len(self), WINDOW_FIELDS))
        origins, steps, starts, sizes, blocks = (table[:, field : field + 2] for field in range(0, 10, 2))
        origins[:] = self.origins - corner
        steps[:] = self.steps * (1, *self._spec.small_inputs)[input_index]
        sizes[:] = frame_size[::-1]
        blocks[:] = 1
        if self.is_cubic(input_index):
            source_starts, source_ends = self._get_source_bounds(frame_size, corner)
            min_steps = steps.min(1, keepdims=True)
            block_sizes = np.where(min_steps > _LOW_PASS_STEP, np.floor(min_steps), 1).clip(max=_MAX_BLOCK_SIZE)
            starts[:] = source_starts
            blocks[:] = np.minimum(block_sizes, source_ends - source_starts)
            sizes[:] = (source_ends - source_starts) // blocks
            origins[:] = (origins - source_starts + 0.5) / blocks - 0.5
            steps[:] = steps / blocks
        if self._quarter_turns is not None:
            table[:, -2] = self._quarter_turns
        if input_index and self._spec.guide_limits:
            table[:, -1] = self._guide_flags[:, input_index - 1]
        return table

    def fill(self, inputs: Sequence[Pixels], frame: Pixels, rgb: bool = False) -> None:
        """Write BGR crops of `frame` into `inputs`. Each resolution is sampled from `frame`, not from another input."""
        for input_index, batch in enumerate(inputs):
            has_guide = batch.shape[3] == 4
            for crop, window in zip(batch, self.compute_windows(input_index, frame.shape[:2]).tolist()):
                canvas = np.empty((*crop.shape[:2], 3), np.uint8) if has_guide else crop
                _sample_window(frame, window, canvas, self.is_cubic(input_index), self._spec.pad_value)
                if rgb:
                    cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR, dst=canvas)
                if has_guide:
                    crop[..., :3] = canvas
                    crop[..., 3] = window[-1]


def _get_rotation_matrix(turn: int, input_size: Sequence[int]) -> Array:
    """Return the (3, 3) transform from input pixels to window pixels, for `turn` quarter turns."""
    height, width = input_size
    if turn == 0:
        return np.eye(3)
    if turn == 2:
        return np.array([[-1, 0, width - 1], [0, -1, height - 1], [0, 0, 1]], float)
    return np.array([[0, -turn, (height - 1) * (turn > 0)], [turn, 0, (width - 1) * (turn < 0)], [0, 0, 1]], float)


def _sample_window(frame: Pixels, window: Sequence[float], canvas: Pixels, cubic: bool, pad_value: int) -> None:
    origin_x, origin_y, step_x, step_y = window[:4]
    left, top, columns, rows, block_width, block_height, turn = map(int, window[4:11])
    source: Array = frame[top : top + rows * block_height, left : left + columns * block_width]
    if block_width * block_height > 1:
        source = cv2.resize(source, (columns, rows), interpolation=cv2.INTER_AREA)
    matrix = np.array([[step_x, 0, origin_x], [0, step_y, origin_y]]) @ _get_rotation_matrix(turn, canvas.shape[:2])
    flags = cv2.WARP_INVERSE_MAP | (cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR)
    cv2.warpAffine(source, matrix, canvas.shape[1::-1], canvas, flags, cv2.BORDER_CONSTANT, (pad_value,) * 3)
