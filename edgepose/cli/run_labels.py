"""`edgepose run --labels-out`: deciding which file, if any, holds each result's image."""

from __future__ import annotations

import functools
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterator

from edgepose.core.arrays import Pixels
from edgepose.datasets.writing import LabelledImage, open_labels_sink
from edgepose.media.images.reading import count_frames, is_image, read_image
from edgepose.media.sources.base import Source
from edgepose.runtime.estimator import PoseEstimator
from edgepose.runtime.streaming import PosedFrame


@contextmanager
def open_result_labels_sink(
    path: Path, source: Source, estimator: PoseEstimator
) -> Iterator[Callable[[PosedFrame], None]]:
    """Yield a function that adds a result from `source` to the labels at `path`."""
    source_paths = {str(source_path): source_path for source_path in source.files}
    labelled_paths: set[Path] = set()
    holds_one_image = functools.lru_cache(1)(_holds_one_image)

    with open_labels_sink(path, estimator.skeleton, estimator.spec.classes) as add_image:

        def add_result(result: PosedFrame) -> None:
            source_path = source_paths.get(result.source)
            name = Path(result.source).stem
            size = result.full_size or result.size
            if source_path is None or not holds_one_image(source_path):
                add_image(LabelledImage(f"{name}_{result.index:06}", size, result.poses, None, lambda: result.frame))
                return
            if source_path.resolve() in labelled_paths:  # a duplicate could end up in both training and validation
                return
            labelled_paths.add(source_path.resolve())
            is_blurred = result.face_regions is not None

            def read_pixels() -> Pixels:
                return result.frame if is_blurred or size == result.size else read_image(source_path)

            add_image(LabelledImage(name, size, result.poses, None if is_blurred else source_path, read_pixels))

        yield add_result


def _holds_one_image(path: Path) -> bool:
    return path.is_file() and is_image(path) and count_frames(path) == 1
