"""The graph forms of the whole-frame families' decoders."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np

from edgepose.core.letterbox import Letterbox
from edgepose.core.poses import MAX_PEOPLE
from edgepose.core.spec import ModelSpec
from edgepose.decoders.anchors import LABEL_ORIGIN, get_anchor_grid
from edgepose.decoders.centroid.person_detector import BOX_DISTANCE_SCALE, MAX_LOG_BOX_DISTANCE
from edgepose.decoders.yolox import MAX_LOG_SIZE
from edgepose.errors import ModelError
from edgepose.graph.end_to_end.candidates import Candidates, rank_scores, suppress_overlapping_boxes
from edgepose.graph.end_to_end.sampling import clip_boxes, map_to_frame
from edgepose.graph.end_to_end.tensor import Tensor, concatenate

# These detectors are trained to fire at 10 to 13 anchors per person, and all must fit among the candidates of NMS.
_ANCHORS_PER_PERSON = 16
_SPARE_ANCHORS = 64


def decode_detections(
    outputs: Sequence[Tensor], spec: ModelSpec, letterbox: Letterbox, threshold: float, person_count: int
) -> Candidates:
    """Return candidates in frame pixels. Those that score above 0 are the best that reach `threshold` and pass NMS.

    There are enough candidates to leave `person_count` people after NMS.
    """
    anchor_count = _ANCHORS_PER_PERSON * person_count + _SPARE_ANCHORS  # below TensorRT's TopK limit of 3840
    if spec.decoder == "finder":
        detections = _decode_centroids(outputs, spec, letterbox)
    elif spec.decoder == "yolox":
        detections = _decode_yolox(outputs[0], spec, letterbox, anchor_count)
    else:
        detections = _decode_anchor_rows(outputs[0], spec, letterbox, anchor_count)
    detections = detections.filter(detections.scores.is_at_least(max(threshold, spec.candidate_threshold)))
    return detections.select_best(spec.max_detections) if 0 < spec.max_detections < len(detections) else detections


def _decode_centroids(outputs: Sequence[Tensor], spec: ModelSpec, letterbox: Letterbox) -> Candidates:
    heatmap = outputs[0][:, -1:]
    height, width = heatmap.shape[2:]
    scores, cells = rank_scores(heatmap * _find_peaks(heatmap), MAX_PEOPLE)
    rows, columns = divmod(cells, width)
    positions = np.arange(max(height, width))[:, None] * spec.stride + spec.cell_origin
    centres = concatenate([columns.look_up(positions), rows.look_up(positions)], 1)
    log_distances = outputs[2].reshape(4, -1).take(cells, 1).transpose(1, 0)
    distances = log_distances.minimum(MAX_LOG_BOX_DISTANCE).apply("Exp") * BOX_DISTANCE_SCALE
    boxes = concatenate([centres - distances[:, :2], centres + distances[:, 2:]], 1)
    detections = suppress_overlapping_boxes(Candidates(scores.minimum(1), boxes), spec)
    return replace(detections, boxes=clip_boxes(map_to_frame(boxes, letterbox), letterbox))


def _find_peaks(heatmap: Tensor) -> Tensor:
    """Return the mask of 3x3 maxima of the (1, 1, H, W) `heatmap`. A tie goes to the first in raster order."""
    padded = heatmap.pad((0, 0, 1, 1), (0, 0, 0, 1))
    upper_maxima = padded[:, :, :-1].apply("MaxPool", shape=heatmap.shape, kernel_shape=[1, 3])
    earlier_maxima = upper_maxima.maximum(padded[:, :, 1:, :-2])
    maxima = heatmap.apply("MaxPool", kernel_shape=[3, 3], pads=[1, 1, 1, 1])
    return heatmap.is_at_least(maxima) * heatmap.is_above(earlier_maxima)


def _decode_yolox(output: Tensor, spec: ModelSpec, letterbox: Letterbox, anchor_count: int) -> Candidates:
    grid = get_anchor_grid(letterbox.input_size)
    rows = output.reshape(*output.shape[1:])
    if len(rows) != len(grid):
        raise ModelError(f"the model gives {len(rows)} anchors, not YOLOX's {len(grid)}; check the recipe's decoder")
    scores, anchors = rank_scores(rows[:, 4:5] * rows[:, 5:6], anchor_count)
    rows = rows.take(anchors)
    cells = anchors.look_up(grid)
    strides = cells[:, 2:]
    sizes = rows[:, 2:4].minimum(MAX_LOG_SIZE).apply("Exp") * strides
    boxes = _compute_corners((rows[:, :2] + cells[:, :2]) * strides, sizes)
    detections = suppress_overlapping_boxes(Candidates(scores, boxes), spec)
    return replace(detections, boxes=map_to_frame(boxes, letterbox, LABEL_ORIGIN))


def _decode_anchor_rows(output: Tensor, spec: ModelSpec, letterbox: Letterbox, anchor_count: int) -> Candidates:
    scores, anchors = rank_scores(output[:, 4:5], anchor_count)
    rows = output.reshape(*output.shape[1:]).take(anchors, 1).transpose(1, 0)
    boxes = _compute_corners(rows[:, :2], rows[:, 2:4])
    classes = rows[:, -1:] if len(spec.classes) > 1 else None
    keypoints = rows[:, 5 : 5 + 3 * len(spec.skeleton)].reshape(len(rows), -1, 3)
    return replace(
        suppress_overlapping_boxes(Candidates(scores, boxes, classes), spec),
        boxes=clip_boxes(map_to_frame(boxes, letterbox, LABEL_ORIGIN), letterbox),
        keypoints=map_to_frame(keypoints[:, :, :2], letterbox, LABEL_ORIGIN),
        keypoint_scores=keypoints[:, :, 2:].reshape(len(rows), -1),
    )


def _compute_corners(centres: Tensor, sizes: Tensor) -> Tensor:
    half_sizes = sizes * 0.5
    return concatenate([centres - half_sizes, centres + half_sizes], 1)
