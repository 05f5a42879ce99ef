"""Score tracks against a MOT sequence, with py-motmetrics."""

from __future__ import annotations

import collections
from typing import Any, Iterable, Mapping

import motmetrics
import numpy as np

from edgepose.core.arrays import Array
from edgepose.core.poses import Poses
from edgepose.datasets.mot import NO_CLASS, TrackBoxes
from edgepose.datasets.mot_sequences import MotSequence

_MIN_IOU = 0.5
# Our name for each of py-motmetrics' metrics.
_PERCENTAGES = {"IDF1": "idf1", "MOTA": "mota"}
_COUNTS = {"id_switches": "num_switches", "false_positives": "num_false_positives", "misses": "num_misses"}


def collect_track_boxes(frames: Iterable[tuple[int, Poses]]) -> tuple[TrackBoxes, int]:
    """Return the boxes in `frames`, pairs of an index from 0 and tracked poses, and the sequence's frame count."""
    rows: list[list[float]] = []
    frame_number = 0
    for index, poses in frames:
        frame_number = index + 1
        for person in poses:
            assert person.id is not None
            left, top, right, bottom = person.box.tolist()
            rows.append([frame_number, person.id, left, top, right - left, bottom - top, person.score, NO_CLASS])
    return TrackBoxes.from_rows(rows), frame_number


def compute_tracking_scores(sequence: MotSequence, predictions: TrackBoxes) -> dict[str, float]:
    """Return IDF1 and MOTA in percent, and the error counts. Predictions with a negative id are not scored."""
    labels = sequence.labels
    label_rows = _group_by_frame(labels.frames)
    prediction_rows = _group_by_frame(predictions.frames)
    accumulator = motmetrics.MOTAccumulator()
    for frame in sorted({*label_rows, *prediction_rows}):
        label_indices = np.array(label_rows[frame], int)
        prediction_indices = np.array([row for row in prediction_rows[frame] if predictions.ids[row] >= 0], int)
        # `iou_matrix` calls a function that NumPy 2 removed.
        ious = motmetrics.distances.boxiou(labels.boxes[label_indices, None], predictions.boxes[prediction_indices])
        ious = np.where(ious >= _MIN_IOU, ious, 0)
        is_kept = ~_match_distractors(ious, sequence.is_distractor[label_indices])
        is_scored = sequence.is_scored[label_indices]
        distances = np.where(ious > 0, 1 - ious, np.nan)[is_scored][:, is_kept]
        label_ids = labels.ids[label_indices[is_scored]]
        accumulator.update(label_ids, predictions.ids[prediction_indices[is_kept]], distances, frameid=frame)
    metrics = [*_PERCENTAGES.values(), *_COUNTS.values()]
    values = motmetrics.metrics.create().compute(accumulator, metrics=metrics, return_dataframe=False)
    return {
        **{name: 100 * float(values[metric]) for name, metric in _PERCENTAGES.items()},
        **{name: int(values[metric]) for name, metric in _COUNTS.items()},
    }


def compute_mean_scores(scores: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
    """Return each metric's unweighted mean over the sequences in `scores`."""
    return {name: float(np.mean([row[name] for row in scores.values()])) for name in (*_PERCENTAGES, *_COUNTS)}


def _group_by_frame(frames: Array) -> dict[int, list[int]]:
    rows = collections.defaultdict(list)
    for row, frame in enumerate(frames.tolist()):
        rows[frame].append(row)
    return rows


def _match_distractors(ious: Array, is_distractor: Array) -> Array:
    """Return which predictions are assigned to a distractor. `ious` is (labels, predictions), and 0 for no match."""
    is_matched = np.zeros(ious.shape[1], bool)
    if ious[is_distractor].any():
        rows, columns = motmetrics.lap.linear_sum_assignment(1 - ious)
        is_matched[columns] = is_distractor[rows] & (ious[rows, columns] > 0)
    return is_matched
