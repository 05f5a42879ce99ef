"""`edgepose eval` on MOT-format labels."""

from __future__ import annotations

import logging
from contextlib import closing
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

from edgepose._system.progress import show_progress
from edgepose.cli.options import list_media_inputs, list_model_inputs, write_report
from edgepose.cli.outputs import check_outputs
from edgepose.datasets.mot import TrackBoxes, read_track_boxes
from edgepose.datasets.mot_sequences import MotSequence
from edgepose.errors import InputError
from edgepose.evaluation.tracking import collect_track_boxes, compute_mean_scores, compute_tracking_scores

log = logging.getLogger(__name__)


def evaluate_tracking(
    sequences: Sequence[MotSequence],
    predictions: Path | None,
    json_path: Path | None,
    tracker_settings: Mapping[str, Any],
    options: Mapping[str, Any],
) -> None:
    """Report the scores of the file or directory `predictions`, or else of the model that `options` describe."""
    prediction_paths = [] if predictions is None else _list_prediction_files(predictions, sequences)
    inputs = [*prediction_paths, *list_model_inputs(options)]
    for sequence in sequences:
        inputs += [sequence.labels_path, sequence.directory / "seqinfo.ini", *list_media_inputs(sequence.media_paths)]
    check_outputs([json_path], inputs)
    if predictions is None:
        tracks = _track_sequences(sequences, tracker_settings, options)
    elif tracker_settings or any(value not in (None, "auto") for value in options.values()):
        raise InputError("--predictions runs no model; remove the model and tracker options (--model, --max-age)")
    else:
        tracks = [read_track_boxes(path) for path in prediction_paths]
    scores = {sequence.name: compute_tracking_scores(sequence, boxes) for sequence, boxes in zip(sequences, tracks)}
    mean = compute_mean_scores(scores)
    table_rows = [*scores.items(), *([("mean", mean)] if len(scores) > 1 else [])]
    write_report({"metric": "tracking", **mean, "sequences": scores}, _format_table(table_rows), json_path)


def _list_prediction_files(path: Path, sequences: Sequence[MotSequence]) -> list[Path]:
    if path.is_dir():
        return [path / f"{sequence.directory.name}.txt" for sequence in sequences]
    if len(sequences) > 1:
        raise InputError(f"with {len(sequences)} sequences, --predictions is a directory of SEQUENCE.txt, got {path}")
    return [path]


def _track_sequences(
    sequences: Sequence[MotSequence], tracker_settings: Mapping[str, Any], options: Mapping[str, Any]
) -> list[TrackBoxes]:
    from edgepose.runtime.estimator import PoseEstimator, format_missing_detector
    from edgepose.tracking.tracker import Tracker

    tracker = Tracker(**tracker_settings)
    sources = [sequence.open_frames() for sequence in sequences]  # a missing input fails before any inference
    tracks = []
    with PoseEstimator(**options) as estimator:
        estimator.load_detector()
        if estimator.needs_boxes:
            raise InputError(format_missing_detector(estimator.skeleton))
        for sequence, source in zip(sequences, sources):
            if sequence.frame_rate is None and sequence.media_paths[0].is_dir():
                log.warning("%s has no frameRate in seqinfo.ini; assuming %g", sequence.name, source.rate)
            with closing(estimator.stream(source, track=tracker.fresh())) as stream:
                results = show_progress(stream, sequence.name, source.length, "frame")
                boxes, frame_count = collect_track_boxes((result.index, result.poses) for result in results)
            sequence.check_frame_count(frame_count, source.name)
            tracks.append(boxes)
    return tracks


def _format_table(rows: Sequence[tuple[str, Mapping[str, float]]]) -> Iterator[str]:
    table = [["sequence", *(metric.replace("_", " ") for metric in rows[0][1])]]
    for name, scores in rows:
        table.append([name, *(f"{value:.2f}" if isinstance(value, float) else str(value) for value in scores.values())])
    widths = [max(map(len, column)) for column in zip(*table)]
    for name, *cells in table:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
