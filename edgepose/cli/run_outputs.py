"""The outputs of `edgepose run`: their options, their checks, and writing a result to each."""

from __future__ import annotations

import functools
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Sequence

import click

from edgepose._system.files import check_outputs_not_inputs
from edgepose._system.output_kinds import IMAGE, LABELS, POSES, TABLE, VIDEO
from edgepose.cli.options import add_rotation_options
from edgepose.cli.outputs import STDOUT, OutputPath, check_outputs
from edgepose.errors import InputError, OutputError

if TYPE_CHECKING:
    from edgepose.media.sinks.group import SinkGroup, Write
    from edgepose.media.sinks.writers import CompletionCheck, WriteImage
    from edgepose.media.sources.base import Source
    from edgepose.runtime.estimator import PoseEstimator
    from edgepose.runtime.streaming import PosedFrame

_OPTIONS = (
    click.option(
        "--save",
        type=OutputPath(IMAGE, VIDEO),
        metavar="OUT",
        help="Draw the skeletons into an image, a directory or a video.",
    ),
    click.option("--show", is_flag=True, help="Draw the skeletons in a window. Q closes it."),
    click.option(
        "--json",
        "json_path",
        type=OutputPath(POSES),
        metavar="OUT|-",
        help="Write one JSON line per frame; - is stdout.",
    ),
    click.option(
        "--csv", "csv_path", type=OutputPath(TABLE), metavar="OUT|-", help="Write one row per person and frame."
    ),
    click.option("--angles", is_flag=True, help="Add the elbow, shoulder, hip and knee angles to --csv."),
    click.option(
        "--labels-out",
        "labels_path",
        type=OutputPath(LABELS),
        metavar="OUT",
        help="Write model-labelled training data: COCO for .json, YOLO pose for .yaml.",
    ),
    click.option("--blur-faces", is_flag=True, help="Blur faces in every image that is saved or shown."),
    add_rotation_options,
)


@dataclass(frozen=True)
class OutputOptions:
    save: Path | None
    show: bool
    json_path: Path | None
    csv_path: Path | None
    angles: bool
    labels_path: Path | None
    blur_faces: bool
    split: float | None
    max_size: int | None


def add_output_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the output options to `command`, which receives them as its parameter `output_options`."""

    @functools.wraps(command)
    def call_command(**options: Any) -> None:
        values = {field.name: options.pop(field.name) for field in fields(OutputOptions)}
        command(output_options=OutputOptions(**values), **options)

    return functools.reduce(lambda decorated, add_option: add_option(decorated), reversed(_OPTIONS), call_command)


class RunOutputs:
    """The outputs of one run. The constructor checks them against `source` and `inputs`, and writes nothing."""

    def __init__(
        self, options: OutputOptions, source: Source, inputs: Sequence[Path], is_complete: CompletionCheck
    ) -> None:
        from edgepose.datasets.writing import check_labels_path
        from edgepose.media.sinks import writers

        self._options = options
        self._source = source
        self._is_complete = is_complete
        self._write_json: Write | None = None
        self._write_csv: Write | None = None
        self._write_labels: Write | None = None
        self._frame_writers: list[Write] = []
        save = options.save
        json_path = options.json_path
        csv_path = options.csv_path
        self._frame_sink = None if save is None else _create_frame_sink(save, source, inputs, is_complete)
        if json_path == csv_path == STDOUT:
            raise InputError("--json and --csv are both -, which is stdout; use a file path for one of them")
        if options.angles and not csv_path:
            raise InputError("--angles adds columns to --csv; add --csv FILE")
        if options.labels_path:
            check_labels_path(options.labels_path)
        check_outputs([json_path, csv_path, options.labels_path, None if save and save.is_dir() else save], inputs)
        self._json_sink = writers.open_json_lines_sink(_get_file_path(json_path), source.live, is_complete)
        if options.split or options.max_size:
            self._enable_rotation()
        self.has_existing_file = any(
            path and path.is_file() for path in map(_get_file_path, (save, json_path, csv_path))
        )
        self.uses_stdout = STDOUT in (json_path, csv_path)
        self.needs_frames = bool(save or options.show)
        self.blurs_faces = options.blur_faces and (self.needs_frames or options.labels_path is not None)

    def _enable_rotation(self) -> None:
        from edgepose.media.sinks import writers
        from edgepose.media.sinks.segments import RotatingRecorder

        options = self._options
        json_path = _get_file_path(options.json_path)
        if options.csv_path:
            raise InputError("--split and --max-size do not apply to --csv; use --json for a long recording")
        if not (self._source.live and (options.save or json_path)):
            raise InputError("--split and --max-size apply only to a camera's --save or --json FILE; remove them")
        recorder = RotatingRecorder(options.split, options.max_size)
        if options.save:
            self._frame_sink = recorder.open_series(
                options.save, lambda path: writers.open_video_sink(path, self._source)
            )
        if json_path:
            self._json_sink = recorder.open_series(
                json_path, lambda path: writers.open_json_lines_sink(path, live=True)
            )

    def open(self, sinks: SinkGroup, estimator: PoseEstimator, request_stop: Callable[[], None]) -> None:
        """Open each output in `sinks`, which closes them. The window's quit key calls `request_stop`."""
        from edgepose.cli.run_labels import open_result_labels_sink
        from edgepose.media.sinks import writers

        options = self._options
        if options.show:
            self._frame_writers.append(sinks.open(writers.open_window_sink(request_stop, self._source.length == 1)))
        if options.json_path:
            self._write_json = sinks.open(self._json_sink)
        if options.csv_path:
            self._write_csv = sinks.open(self._create_csv_sink(estimator))
        if options.labels_path:
            self._write_labels = sinks.open(open_result_labels_sink(options.labels_path, self._source, estimator))
        if self._frame_sink:
            self._frame_writers.append(sinks.open(self._frame_sink))

    def _create_csv_sink(self, estimator: PoseEstimator) -> ContextManager[Write]:
        from edgepose.analytics.angles import joint_angles
        from edgepose.core.poses import Poses
        from edgepose.media.sinks import writers

        skeleton = estimator.skeleton
        angle_names = list(joint_angles(Poses.empty(skeleton))) if self._options.angles else []
        if self._options.angles and not angle_names:
            raise InputError(f"--angles needs arm or leg keypoints, and skeleton {skeleton.name!r} has none; remove it")
        path = _get_file_path(self._options.csv_path)
        return writers.open_csv_sink(path, skeleton.joints, angle_names, self._source.live, self._is_complete)

    def write(self, result: PosedFrame) -> None:
        from edgepose.analytics.angles import joint_angles
        from edgepose.media.drawing import draw

        record = result.to_dict() if self._write_json or self._write_csv else {}
        if self._write_json:
            self._write_json(record)
        if self._write_csv:
            self._write_csv(record, joint_angles(result.poses) if self._options.angles else {})
        if self._write_labels:
            self._write_labels(result)
        if self._frame_writers:
            annotated_frame = draw(result.frame, result.poses)
            for write_frame in self._frame_writers:
                write_frame(annotated_frame, result.source, result.time)

    def format_saved_path(self) -> str:
        """Return the end of the summary line. It is empty if the sink chose the path, as the sink has logged it."""
        options = self._options
        is_renamed = self.has_existing_file and (self._source.live or not self._is_complete())
        is_path_known = options.save and not (is_renamed or options.split or options.max_size)
        return f"; saved {options.save}" if is_path_known else ""


def _get_file_path(path: Path | None) -> Path | None:
    return None if path == STDOUT else path


def _create_frame_sink(
    output_path: Path, source: Source, inputs: Sequence[Path], is_complete: CompletionCheck
) -> ContextManager[WriteImage]:
    from edgepose.media.images.reading import can_write_image
    from edgepose.media.sinks import writers
    from edgepose.media.sources.files import Files, ImageFile

    if isinstance(source, Files) and source.has_videos:
        raise OutputError("--save takes images, or one video; run each video separately")
    if isinstance(source, ImageFile) and source.length == 1 and not output_path.is_dir():
        if not can_write_image(output_path):
            raise OutputError(f"cannot save an image as {output_path}; use the suffix .jpg or .png")
        return writers.open_image_sink(output_path)
    if output_path.suffix.lower() in writers.VIDEO_SUFFIXES and not output_path.is_dir():
        return writers.open_video_sink(output_path, source, is_complete)
    if not isinstance(source, (Files, ImageFile)):
        raise OutputError(
            f"cannot save a video as {output_path}; the suffix must be one of {', '.join(writers.VIDEO_SUFFIXES)}"
        )
    if output_path.is_file() or (can_write_image(output_path) and not output_path.is_dir()):
        raise OutputError(
            f"{source.name} has several frames and cannot be saved as {output_path}; use a directory or .mp4"
        )
    output_paths = [writers.get_image_output_path(output_path, path) for path in source.files]
    check_outputs(output_paths[:1], [])
    check_outputs_not_inputs(output_paths, inputs)
    return writers.open_image_directory_sink(output_path, inputs, is_complete)
