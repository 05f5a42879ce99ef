"""Output sinks for JSON lines, CSV, images, videos and a window. Each file is valid at all times."""

from __future__ import annotations

import errno
import json
import logging
import math
import os
import sys
import time
import zlib
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Callable, Iterator, Mapping, Sequence

import cv2

from edgepose._system.dependencies import wrap_import_errors
from edgepose._system.files import (
    check_outputs_not_inputs,
    generate_numbered_paths,
    replace_atomically,
    sync_directory,
    wrap_write_errors,
)
from edgepose._system.output_kinds import SIGNATURE
from edgepose._system.scratch import create_scratch, remove_stale_scratch
from edgepose.core.arrays import Array, Pixels
from edgepose.errors import OutputError
from edgepose.media.images.reading import can_write_image, encode_image
from edgepose.media.sinks import table
from edgepose.media.sources.base import Source

log = logging.getLogger(__name__)

VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".avi")
_MAX_WINDOW_SIZE = (720, 1280)
_SYNC_SECONDS = 1.0
_MAX_LINE_BYTES = 1 << 22  # bytes
_PNG_HEADER_BYTES = 33

WriteImage = Callable[[Pixels, str, float], None]  # arguments: BGR image, source name, time in seconds
CompletionCheck = Callable[[], bool]  # called on close; only a complete output may replace an existing one


def _format_json_line(record: Mapping[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":")) + "\n"


def _assume_complete() -> bool:
    return True


def _find_partial_path(path: Path) -> Path:
    return next(
        candidate
        for candidate in generate_numbered_paths(path.with_suffix(f".partial{path.suffix}"))
        if not candidate.exists()
    )


@contextmanager
def _reserve_result_path(path: Path, is_complete: CompletionCheck) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on exit. An incomplete output never replaces an existing file."""

    def select_destination() -> Path:
        if is_complete() or not path.is_file():
            return path
        partial_path = _find_partial_path(path)
        log.warning("%s is unchanged; the partial output is in %s", path, partial_path)
        return partial_path

    with replace_atomically(path, select_destination) as temporary_path:
        yield temporary_path


@contextmanager
def open_json_lines_sink(
    path: Path | None, live: bool, is_complete: CompletionCheck = _assume_complete
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that writes one JSON object per line to `path`, or to stdout if `path` is None."""
    if path is None:
        yield lambda record: print(_format_json_line(record), end="", flush=True)
    elif live and (path.is_file() or not path.exists()):
        with closing(_JsonLinesAppender(path)) as appender:
            yield appender.append
    else:
        with _reserve_result_path(path, is_complete) as temporary_path, temporary_path.open("w", buffering=1) as file:
            yield lambda record: file.writelines([_format_json_line(record)])


@contextmanager
def open_csv_sink(
    path: Path | None,
    keypoint_names: Sequence[str],
    angle_names: Sequence[str],
    live: bool,
    is_complete: CompletionCheck = _assume_complete,
) -> Iterator[Callable[[Mapping[str, Any], Mapping[str, Array]], None]]:
    """Write a row for each person and frame to `path`, or to stdout. If `live`, use the next unused file name."""
    with ExitStack() as stack:
        file = sys.stdout
        if path is not None:
            destination = stack.enter_context(
                _reserve_recording_path(path) if live else _reserve_result_path(path, is_complete)
            )
            stack.enter_context(wrap_write_errors(path))
            file = stack.enter_context(destination.open("w", encoding="utf-8", errors="replace", newline=""))
        file.write(table.format_header(keypoint_names, angle_names))
        yield lambda record, angles: print(table.format_rows(record, angles), end="", file=file, flush=True)


class _JsonLinesAppender:
    """Append each line to `path` immediately, after those of earlier runs, since live results cannot be recomputed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_sync_time = -math.inf
        self._file: BinaryIO | None = None

    def _open_for_append(self) -> BinaryIO:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        file = self._path.open("a+b", buffering=0)
        sync_directory(self._path.parent)
        tail_offset = file.seek(max(file.seek(0, os.SEEK_END) - _MAX_LINE_BYTES, 0))
        tail = file.read()
        unterminated_line = tail.rpartition(b"\n")[2]
        if unterminated_line.startswith((b'{"frame":', b"\0")):  # a line truncated by a power failure
            file.truncate(tail_offset + len(tail) - len(unterminated_line))
        elif unterminated_line:
            file.write(b"\n")
        return file

    def append(self, record: Mapping[str, Any]) -> None:
        data = _format_json_line(record).encode()
        with wrap_write_errors(self._path, "; the lines so far are kept"):
            file = self._file = self._file or self._open_for_append()
            file_size = file.seek(0, os.SEEK_END)
            if file.write(data) < len(data):
                file.truncate(file_size)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if time.monotonic() - self._last_sync_time > _SYNC_SECONDS:
                os.fsync(file.fileno())
                self._last_sync_time = time.monotonic()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _encode_with_signature(image: Pixels, path: Path) -> bytes:
    """Encode `image` in the format of `path`. A JPEG or PNG gets the `SIGNATURE` comment, which marks it as output."""
    data = encode_image(image, path)
    comment = SIGNATURE.encode()
    if data.startswith(b"\xff\xd8"):
        offset = 4 + int.from_bytes(data[4:6], "big")  # after the JFIF segment
        return data[:offset] + b"\xff\xfe" + (len(comment) + 2).to_bytes(2, "big") + comment + data[offset:]
    if data.startswith(b"\x89PNG"):
        chunk = b"tEXtComment\0" + comment
        framed_chunk = (len(chunk) - 4).to_bytes(4, "big") + chunk + zlib.crc32(chunk).to_bytes(4, "big")
        return data[:_PNG_HEADER_BYTES] + framed_chunk + data[_PNG_HEADER_BYTES:]
    return data


@contextmanager
def open_image_sink(path: Path) -> Iterator[WriteImage]:
    with replace_atomically(path) as temporary_path:

        def write_image(image: Pixels, name: str, time: float) -> None:
            temporary_path.write_bytes(_encode_with_signature(image, path))

        yield write_image


def get_image_output_path(directory: Path, name: str | Path) -> Path:
    path = directory / Path(name).name
    return path if can_write_image(path) else path.with_name(f"{path.name}.jpg")


@contextmanager
def open_image_directory_sink(
    directory: Path, inputs: Sequence[Path] = (), is_complete: CompletionCheck = _assume_complete
) -> Iterator[WriteImage]:
    """Yield a function that writes images to `directory` under their source names, numbering duplicates.

    A new file is written immediately. Existing files are replaced on exit if `is_complete()`; otherwise their
    replacements are named *.partial.*.
    """
    candidate_paths: dict[Path, Iterator[Path]] = {}
    used_paths: set[Path] = set()
    with wrap_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        remove_stale_scratch(directory)
        with create_scratch(directory, is_directory=True) as staging_directory:

            def write_image(image: Pixels, name: str, time: float) -> None:
                requested_path = get_image_output_path(directory, name)
                path = next(
                    candidate
                    for candidate in candidate_paths.setdefault(requested_path, generate_numbered_paths(requested_path))
                    if candidate not in used_paths
                )
                used_paths.add(path)
                with replace_atomically(
                    staging_directory / path.name if path.exists() else path, sweep=False
                ) as temporary_path:
                    temporary_path.write_bytes(_encode_with_signature(image, path))

            yield write_image
            replacements = {staged_path: directory / staged_path.name for staged_path in staging_directory.iterdir()}
            if replacements and not is_complete():
                replacements = {
                    staged_path: _find_partial_path(target_path) for staged_path, target_path in replacements.items()
                }
                log.warning("the existing images in %s are unchanged; the new ones are named *.partial.*", directory)
            check_outputs_not_inputs(replacements.values(), inputs)
            for staged_path, target_path in replacements.items():
                staged_path.replace(target_path)


@contextmanager
def open_video_sink(
    path: Path, source: Source, is_complete: CompletionCheck = _assume_complete
) -> Iterator[WriteImage]:
    """Yield a function that writes H.264 to `path`. A live recording is always playable, and takes an unused name."""
    with wrap_import_errors():
        from edgepose.media.sinks.encoding import VideoWriter

    with _reserve_recording_path(path) if source.live else _reserve_result_path(path, is_complete) as output_path:
        writer = VideoWriter(output_path, source)

        def write_image(image: Pixels, name: str, time: float) -> None:
            with wrap_write_errors(path):
                writer.write(image, time)

        try:
            yield write_image
        except BaseException:
            with suppress(OSError):  # the first failure is the one to report
                writer.close()
            raise
        with wrap_write_errors(path):
            writer.close()


@contextmanager
def _reserve_recording_path(path: Path) -> Iterator[Path]:
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for output_path in generate_numbered_paths(path):
            with suppress(FileExistsError):
                # An existing pipe is reused, since it holds no recording.
                output_path.touch(exist_ok=output_path.exists() and not output_path.is_file())
                break
        sync_directory(path.parent)
    if output_path != path:
        log.warning("%s is kept; recording to %s", path, output_path)
    try:
        yield output_path
    finally:
        if output_path.is_file() and not output_path.stat().st_size:
            output_path.unlink()


@contextmanager
def open_window_sink(close: Callable[[], None], hold: bool) -> Iterator[WriteImage]:
    """Yield a function that shows an image, until a key press if `hold` is set. Q or Escape calls `close`."""
    # Qt aborts the process when there is no display.
    if sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
        raise OutputError("there is no display for `show`; use `save` instead")

    is_sized = False

    def show_image(image: Pixels, name: str, time: float) -> None:
        nonlocal is_sized
        if not is_sized:  # a resizable window opens at a very small size
            scale = min(
                1.0, *(max_dimension / dimension for max_dimension, dimension in zip(_MAX_WINDOW_SIZE, image.shape))
            )
            is_sized = True
            cv2.resizeWindow("edgepose", round(scale * image.shape[1]), round(scale * image.shape[0]))
        cv2.imshow("edgepose", image)
        if cv2.waitKey(0 if hold else 1) in (ord("q"), 27):
            close()

    try:
        cv2.namedWindow("edgepose", cv2.WINDOW_NORMAL | cv2.WINDOW_GUI_NORMAL)
    except cv2.error as error:
        raise OutputError("this OpenCV is a headless build and cannot `show`; use `save` instead") from error
    try:
        yield show_image
    finally:
        cv2.destroyAllWindows()
