"""`edgepose run`."""

from __future__ import annotations

import itertools
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

import click

from edgepose._system.stopping import handle_stop_signals
from edgepose._system.watchdog import Watchdog
from edgepose.cli.event_options import add_event_options, print_event
from edgepose.cli.options import (
    PATH,
    add_estimator_options,
    add_tracker_options,
    list_model_inputs,
    pop_tracker_settings,
)
from edgepose.cli.run_outputs import OutputOptions, RunOutputs, add_output_options
from edgepose.errors import InputError

if TYPE_CHECKING:
    from edgepose.core.poses import Poses
    from edgepose.media.sources.base import Frame, Source
    from edgepose.runtime.estimator import PoseEstimator
    from edgepose.tracking.tracker import Tracker


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@add_estimator_options()
@click.option("--boxes", type=PATH, help="For a top-down model: a COCO detections file.")
@click.option("--track", is_flag=True, help="Assign track ids, and smooth the keypoints. A tracker option implies it.")
@add_tracker_options
@add_event_options
@click.option(
    "--find-every",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Run detection on every Nth frame, and propagate boxes in between.",
)
@click.option("--topic", help="The image topic to read from a ROS bag.")
@click.option("--frames", "max_frames", type=click.IntRange(1), help="Stop after this many frames.")
@add_output_options
def run(
    sources: tuple[str, ...],
    boxes: Path | None,
    track: bool,
    events: str,
    repetitions: str,
    find_every: int,
    topic: str | None,
    max_frames: int | None,
    output_options: OutputOptions,
    **options: Any,
) -> None:
    """Estimate poses in images, directories, videos, a ROS bag, or one or more cameras.

    A camera is 0, /dev/video0, csi://0 or an rtsp:// URL.
    """
    from edgepose._system.progress import show_progress
    from edgepose.media.sinks.group import SinkGroup
    from edgepose.media.sources.files import UnreadFilesError
    from edgepose.media.sources.live import LiveSource
    from edgepose.media.sources.opening import open_source
    from edgepose.runtime.estimator import PoseEstimator, format_missing_detector
    from edgepose.runtime.events import EventReporter
    from edgepose.runtime.streaming import stream_poses

    tracker_settings = pop_tracker_settings(options)
    source = open_source(sources[0] if len(sources) == 1 else sources, topic)
    if source.live and len(sources) > 1 and (output_options.save or output_options.show):
        raise InputError("--save and --show take one camera; with several, use --json")
    if boxes and options["detector"]:
        raise InputError("--boxes and --detector are mutually exclusive; choose one")
    if boxes and find_every > 1:
        raise InputError(f"--boxes disables detection, so --find-every must be 1, got {find_every}")
    if boxes and output_options.blur_faces:
        raise InputError("--boxes disables detection, so --blur-faces would miss anyone without a box; remove --boxes")
    if output_options.labels_path and source.live and max_frames is None:
        raise InputError("--labels-out writes an image for each frame, and a camera has no end; add --frames N")
    inputs = [*source.files, *filter(None, [boxes]), *list_model_inputs(options)]
    outputs = RunOutputs(output_options, source, inputs, lambda: is_complete)
    reporter = EventReporter(events, repetitions, source.live)
    tracker = (track or reporter.is_enabled or bool(tracker_settings)) and _create_tracker(tracker_settings)

    frame_count = 0
    person_count = 0
    is_complete = False
    failure: InputError | None = None
    with ExitStack() as stack:
        watchdog = Watchdog()
        with watchdog.feed_during_startup():
            estimator = stack.enter_context(PoseEstimator(**options))
            if not boxes:
                estimator.load_detector()
        if estimator.needs_boxes and not boxes:
            raise InputError(f"{format_missing_detector(estimator.skeleton)}, or --boxes FILE")
        reporter.check_skeleton(estimator.skeleton)
        stop_event = stack.enter_context(handle_stop_signals())
        if isinstance(source, LiveSource):
            source.stop = stop_event
            source.heartbeat = watchdog.feed
        sinks = stack.enter_context(SinkGroup())
        outputs.open(sinks, estimator, stop_event.set)

        if boxes:
            results = stream_poses(source, _create_box_estimator(estimator, boxes, source), tracker, estimator.warm_up)
        else:
            source.enough_side = None if outputs.needs_frames or outputs.blurs_faces else estimator.enough_side
            results = estimator.stream(source, track=tracker, find_every=find_every, blur_faces=outputs.blurs_faces)
        stack.callback(results.close)
        limited_results = map(reporter.add_events, itertools.islice(results, max_frames))
        start_time = time.perf_counter()
        try:
            for result in show_progress(limited_results, source.name, source.length, "frame"):
                if not source.live:
                    watchdog.feed()
                frame_count += 1
                person_count += len(result.poses)
                for event in result.reported_events or ():
                    print_event(event, result.source, use_stderr=outputs.uses_stdout)
                outputs.write(result)
                if stop_event.is_set():
                    break
            # A stop request is the normal end of a live source.
            is_complete = source.live or not stop_event.is_set() or frame_count == source.length
        except InputError as error:
            failure = error
            is_complete = isinstance(error, UnreadFilesError)
            if frame_count == 0 or (outputs.has_existing_file and not is_complete):
                sinks.discard_all()
                raise
        elapsed_seconds = time.perf_counter() - start_time
        if frame_count == 0:
            raise KeyboardInterrupt("interrupted; earlier output is unchanged")

    person_count_text = f"{person_count} {'person' if person_count == 1 else 'people'}"
    summary = (
        person_count_text
        if frame_count == 1
        else f"{frame_count} frames, {person_count / frame_count:.1f} people a frame, "
        f"{frame_count / elapsed_seconds:.1f} frames a second"
    )
    click.echo(f"{source.name}: {summary}{outputs.format_saved_path()}", err=outputs.uses_stdout)
    if failure is not None:
        raise failure
    if not is_complete:
        raise KeyboardInterrupt(f"interrupted after {frame_count} frames")


def _create_tracker(settings: dict[str, Any]) -> Tracker:
    from edgepose.tracking.tracker import Tracker  # imports Numba, which an untracked run may not need

    return Tracker(**settings)


def _create_box_estimator(estimator: PoseEstimator, boxes_path: Path, source: Source) -> Callable[[Frame], Poses]:
    from edgepose.datasets.labels import normalize_id
    from edgepose.datasets.results import read_boxes
    from edgepose.evaluation.predictions import estimate_in_detected_boxes
    from edgepose.media.sources.files import Files, ImageFile

    detections = read_boxes(boxes_path)
    is_keyed_by_name = isinstance(source, (Files, ImageFile))
    if is_keyed_by_name and detections and not any(normalize_id(path.stem) in detections for path in source.files):
        raise InputError(f"no image_id in {boxes_path} is the name of an image in {source.name}, without its suffix")

    def estimate_frame(frame: Frame) -> Poses:
        image_id = normalize_id(Path(frame.source).stem if is_keyed_by_name else frame.index)
        return estimate_in_detected_boxes(estimator, frame.pixels, detections.get(image_id))

    return estimate_frame
