"""Files and directories as sources of frames."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Generator, Sequence

from edgepose._system.dependencies import wrap_import_errors
from edgepose._system.files import PathLike, as_path, read_bytes
from edgepose.core.arrays import Size
from edgepose.errors import InputError
from edgepose.media.images.reading import (
    IMAGE_SUFFIXES,
    count_frames,
    is_image,
    list_directory,
    read_frames,
    read_image_size,
)
from edgepose.media.sources.base import Frame, Source

if TYPE_CHECKING:
    from edgepose.media.sources.video_file import VideoFile

log = logging.getLogger(__name__)


class UnreadFilesError(InputError):
    """Some files could not be read. Raised after the frames of all other files have been yielded."""


class ImageFile(Source):
    """A still image, an animation or the pages of a TIFF."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.files = [path]
        self.length = count_frames(path)

    def iterate_frames(self) -> Generator[Frame, None, None]:
        time = 0.0
        for index, (image, duration_seconds) in enumerate(read_frames(self.files[0], self.enough_side)):
            yield Frame(image, index, time, self.name, full_size=_read_full_size(self.files[0], self.enough_side))
            time += duration_seconds or 1 / self.rate


class Files(Source):
    """Several files, and the images in directories. Images form one sequence, and each video restarts at index 0."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.name = str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
        self.files: list[Path] = []
        self._skipped_paths: list[Path] = []
        for path in paths:
            images, other_paths = list_directory(path) if path.is_dir() else ([path], [])
            self.files += images
            self._skipped_paths += other_paths
        if not self.files:
            raise InputError(f"{self.name} has no images in it; subdirectories are not searched")
        self.has_videos = not all(map(_is_treated_as_image, self.files))
        self.length = None if self.has_videos else len(self.files)

    def iterate_frames(self) -> Generator[Frame, None, None]:
        failures: list[str] = []
        index = 0
        for path in self.files:
            first_index = index
            try:
                if not _is_treated_as_image(path):
                    yield from open_video(path).iterate_frames()
                    continue
                for image, _duration_seconds in read_frames(path, self.enough_side):
                    yield Frame(image, index, index / self.rate, str(path), 0, _read_full_size(path, self.enough_side))
                    index += 1
            except InputError as error:
                if failures:  # the first failure is reported by `UnreadFilesError`
                    log.warning("%s", error)
                failures.append(str(error))
                index = max(index, first_index + 1)
        if self._skipped_paths:
            log.warning(
                "skipped %d file(s) not named as images, such as %s", len(self._skipped_paths), self._skipped_paths[0]
            )
        if failures:
            raise UnreadFilesError(f"{len(failures)} of {len(self.files)} files could not be read: {failures[0]}")


def _read_full_size(path: Path, min_long_side: int | None) -> Size | None:
    is_jpeg = min_long_side and read_bytes(path, count=2) == b"\xff\xd8"
    return read_image_size(path) if is_jpeg else None


def _is_treated_as_image(path: Path) -> bool:
    """Return True for an image, and for an unreadable file, so that its error is raised when iteration reaches it."""
    try:
        return path.suffix.lower() in IMAGE_SUFFIXES or is_image(path)
    except InputError:
        return True


def open_video(location: Path | str) -> VideoFile:
    with wrap_import_errors():
        from edgepose.media.sources.video_file import VideoFile
    return VideoFile(location)


def open_file(source: PathLike) -> Files | ImageFile | VideoFile:
    """Open `source`, which is the path of an image, a directory of images or a video."""
    path = as_path(source)
    if path.is_dir():
        return Files([path])
    read_bytes(path, count=1)
    return ImageFile(path) if _is_treated_as_image(path) else open_video(path)
