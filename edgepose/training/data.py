"""Reading and validating training annotations, so that every error is raised before the first step."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Sequence

from edgepose._system.progress import show_progress
from edgepose.core.skeletons import Skeleton
from edgepose.datasets.formats import read_labels
from edgepose.datasets.labels import ImageAnnotation, Labels
from edgepose.media.images.reading import read_frames, read_image_size
from edgepose.training.threads import get_decoder_count

log = logging.getLogger(__name__)

_MIN_VALIDATION_STRIDE = 20
_TARGET_VALIDATION_IMAGES = 150
_MIN_IMAGES_TO_SPLIT = 100


def read_training_labels(
    paths: Sequence[Path],
    image_directory: Path | None,
    split: str,
    skeleton: Skeleton | None,
    classes: Sequence[str] = (),
) -> Labels:
    """Merge the annotation files at `paths`, in `skeleton`'s keypoint order, and decode and measure every image."""
    parts = [read_labels(path, image_directory, split, classes) for path in paths]
    skeleton = skeleton or parts[0].skeleton
    images: list[ImageAnnotation] = []
    for part in parts:
        part = part.remap_to_skeleton(skeleton, f"skeleton {skeleton.name}")
        part.require_people()
        part.require_images()
        executor = ThreadPoolExecutor(get_decoder_count())
        try:
            images += show_progress(executor.map(_check_image, part.images), "checking images", len(part.images))
        finally:
            executor.shutdown(cancel_futures=True)
    notes = [*(f"with {part.source}" for part in parts[1:]), *(note for part in parts for note in part.notes)]
    validation_sources = tuple(path for part in parts for path in part.validation_sources)
    is_exhaustively_annotated = all(part.is_exhaustively_annotated for part in parts)
    return Labels(parts[0].source, skeleton, images, is_exhaustively_annotated, tuple(notes), validation_sources)


def _check_image(image: ImageAnnotation) -> ImageAnnotation:
    """Return `image` with its size. Raise `InputError` if it cannot be decoded, or is not of the labelled size."""
    size = read_image_size(image.path)
    image.require_size(size)
    with closing(read_frames(image.path, enough_side=1)) as frames:  # decodes a whole JPEG, at 1/8 scale
        next(frames)
    return replace(image, size=size)


def report_matched_keypoints(old: Skeleton, new: Skeleton) -> None:
    """Warn if `new` has keypoint names that `old` lacks, since those are trained from scratch."""
    matched_count = len(set(new.joints) & set(old.joints))
    if matched_count < len(new):
        log.warning(
            "%d of %d keypoints matched the checkpoint's by name, and the others start untrained; if it has them, "
            "name them in kpt_names, the COCO category's keypoints or `skeleton`, from: %s",
            matched_count, len(new), ", ".join(old.joints),
        )  # fmt: skip


def split_train_validation(labels: Labels) -> tuple[Labels, Labels]:
    """Split `labels` into training and validation sets with no common image.

    Below `_MIN_IMAGES_TO_SPLIT` images, return `labels` as both.
    """
    paths = list({image.path: None for image in labels.images if image.scored_people})
    if len(paths) < _MIN_IMAGES_TO_SPLIT:
        return labels, labels
    validation_paths = set(paths[:: max(_MIN_VALIDATION_STRIDE, len(paths) // _TARGET_VALIDATION_IMAGES)])
    return (
        labels.with_images(image for image in labels.images if image.path not in validation_paths),
        labels.with_images(image for image in labels.images if image.path in validation_paths),
    )
