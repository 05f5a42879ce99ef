"""The graph forms of `Letterbox` and `Crops`: sample network inputs from the frame, and map positions back to it."""

from __future__ import annotations

import numpy as np

from edgepose.core.arrays import Array
from edgepose.core.letterbox import Letterbox
from edgepose.core.spec import ModelSpec
from edgepose.graph.end_to_end.tensor import Tensor, concatenate


def apply_letterbox(frame: Tensor, letterbox: Letterbox) -> Tensor:
    """Return the (1, 3, H, W) `frame` resized and padded as `Letterbox.fill` does, with no antialiasing."""
    image = frame
    if letterbox.scaled_size != letterbox.frame_size:
        shape = (1, 3, *letterbox.scaled_size)
        image = frame.apply(
            "Resize", "", "", shape, shape=shape, mode="linear", coordinate_transformation_mode="half_pixel"
        )
    trailing_padding = (np.subtract(letterbox.input_size, letterbox.scaled_size) - letterbox.corner).tolist()
    return image.pad((0, 0, *letterbox.corner), (0, 0, *trailing_padding), letterbox.pad_value)


def map_to_frame(points: Tensor, letterbox: Letterbox, origin: float = -0.5) -> Tensor:
    """Apply `Letterbox.to_frame` to `points`, whose last axis holds one or more pairs of x and y."""
    pair_count = points.shape[-1] // 2
    offsets = letterbox.to_frame(np.zeros(2), origin)
    return points * np.tile(letterbox.frame_pixels_per_input_pixel, pair_count) + np.tile(offsets, pair_count)


def clip_boxes(boxes: Tensor, letterbox: Letterbox) -> Tensor:
    return boxes.clip(0, np.tile(letterbox.frame_size[::-1], 2) - 1)


class CropWindows:
    """One sampling window for each of the (N, 4) `boxes`, with the geometry of `Crops`.

    `directions` (N, 2) is the unit vector, in the frame, of each crop's x axis: the cosine and sine of its quarter
    turns. By default the crops are upright.
    """

    def __init__(self, boxes: Tensor, spec: ModelSpec, directions: Tensor | None = None) -> None:
        self._spec = spec
        height, width = spec.input_size
        if directions is None:
            directions = boxes.create_constant(np.tile([1, 0], (len(boxes), 1)))
        normals = concatenate([directions[:, 1:] * -1, directions[:, :1]], 1)
        box_sizes = boxes[:, 2:] - boxes[:, :2]
        box_widths, box_heights = ((box_sizes * abs(axis)).sum(1) for axis in (directions, normals))
        scales = (box_heights / height).maximum(box_widths / width) * spec.box_padding
        centres = (boxes[:, :2] + boxes[:, 2:]) * 0.5
        if spec.refinement == "udp":  # the window is measured between the centres of its outermost pixels
            steps = [scales * (length / (length - 1)) for length in (width, height)]
        else:
            steps = [scales, scales]
            centres = centres - scales * 0.5
        # All are (N, 1, 2). The centre is the frame position of the point midway between the outermost pixels.
        self._centres = centres.reshape(-1, 1, 2)
        self._axes = [axis.reshape(-1, 1, 2) for axis in (directions, normals)]
        self._steps = [axis * step.reshape(-1, 1, 1) for axis, step in zip(self._axes, steps)]

    def map_to_frame(self, points: Tensor) -> Tensor:
        """Map (N, K, 2) `points` from crop pixels to frame pixels."""
        offsets: Tensor = points - (np.array(self._spec.input_size[::-1]) - 1) / 2
        return self._centres + offsets[:, :, :1] * self._steps[0] + offsets[:, :, 1:] * self._steps[1]

    def sample(self, frame: Tensor) -> Tensor:
        """Return the (N, 3, H, W) bilinear crops of `frame`, with the spec's `pad_value` outside it."""
        count = len(self._centres)
        height, width = self._spec.input_size
        frame_size = np.array(frame.shape[:1:-1])
        # GridSample's coordinates run from -1 to 1 between the frame's edges.
        centres = (self._centres + 0.5) * (2 / frame_size) - 1
        column_offsets, row_offsets = (
            step * (2 / frame_size) * (np.arange(length) - (length - 1) / 2)[:, None]
            for step, length in zip(self._steps, (width, height))
        )
        middle_row = centres + column_offsets
        # ONNX Runtime broadcasts slowly over a last axis of 2, so x and y are interleaved afterwards.
        planar_columns = middle_row.transpose(2, 0, 1).reshape(2, count, 1, width)
        planar_rows = row_offsets.transpose(2, 0, 1).reshape(2, count, height, 1)
        grid = (planar_columns + planar_rows).reshape(2, -1).transpose(1, 0)
        # The crops are stacked vertically, since a batch would need one copy of the frame per crop.
        stack = frame.apply("GridSample", grid.reshape(1, -1, width, 2), shape=(1, 3, count * height, width))
        crops = stack.reshape(3, count, height, width).transpose(1, 0, 2, 3)
        if self._spec.pad_value == 0:
            return crops
        # GridSample pads with 0. Correcting the crops costs less than subtracting `pad_value` from a large frame.
        column_coverage = _compute_coverage(middle_row, self._axes[0], frame_size).reshape(count, 1, 1, width)
        row_coverage = _compute_coverage(centres + row_offsets, self._axes[1], frame_size).reshape(count, 1, height, 1)
        return crops + (1 - row_coverage * column_coverage) * self._spec.pad_value


def _compute_coverage(points: Tensor, axes: Tensor, frame_size: Array) -> Tensor:
    """Return the (N, P, 1) bilinear weight inside the frame, along (N, 1, 2) `axes`, at (N, P, 2) grid `points`."""
    edge_distances = (1 - abs(points)) * (frame_size / 2)
    return ((edge_distances + 0.5).clip(0, 1) * abs(axes)).sum(2)
