"""The samples that verify every conversion, generated from the images that ship with edgepose."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator, Sequence

import cv2
import numpy as np

from edgepose.calibration.images import Sample
from edgepose.core.arrays import Array, Pixels, Size
from edgepose.core.spec import ModelSpec
from edgepose.media.images.reading import read_image
from edgepose.model_files.paths import SAMPLES_DIRECTORY

# The person box in each image (model-labelled), as fractions of its width and height.
_PERSON_BOXES = {
    "astronaut.jpg": (0.04, 0.03, 0.76, 1.0),
    "cameraman.jpg": (0.0, 0.12, 0.64, 1.0),
    "admiral.jpg": (0.0, 0.02, 1.0, 1.0),
}
_GRIDS = ((1, 2), (2, 2), (2, 3), (3, 4), (1, 2), (2, 3))  # rows and columns of tiles in a mosaic
_WIDE_GRIDS = ((1, 2), (2, 4)) * 3
_MOSAIC_COUNT = 24
_MIN_TILE_SIZE = 160
_MOSAIC_WIDTH = 640


def generate_check_samples(spec: ModelSpec) -> list[Sample]:
    """Return mosaics at varied scales, rotations and exposures, and the white and black frames that risk overflow."""
    samples = list(_generate_mosaics(spec, _GRIDS * (_MOSAIC_COUNT // len(_GRIDS))))
    boxes = None if spec.multi_person else np.array([[160.0, 160.0, 480.0, 480.0]])
    return samples + _make_flat_samples((_MOSAIC_WIDTH, _MOSAIC_WIDTH), boxes)


def generate_frame_samples(frame_size: Size, max_people: int) -> list[Sample]:
    """Return the check samples of an end-to-end file: mosaics of up to `max_people` people, and two flat frames.

    They have the aspect ratio of `frame_size` (height, width), and are no larger than the other mosaics.
    """
    scale = min(1.0, _MOSAIC_WIDTH / max(frame_size))
    height, width = (round(length * scale) for length in frame_size)
    short_side = min(height, width)
    max_row_count = max(1, short_side // _MIN_TILE_SIZE)  # along the short side
    rng = np.random.default_rng(0)
    source_images = _read_source_images()
    samples = []
    for index in range(_MOSAIC_COUNT):
        tile_size = short_side // (1 + index // len(source_images) % max_row_count)
        cell_size = np.array([height, width]) // (np.array([height, width]) // tile_size)
        cells = rng.permutation(list(np.ndindex(height // tile_size, width // tile_size)))[:max_people]
        image = np.full((height, width, 3), 128, np.uint8)
        for cell_index, cell in enumerate(cells):
            top, left = cell * cell_size + rng.integers(cell_size - tile_size + 1)
            tile, _ = _make_tile(*source_images[(index + cell_index) % len(source_images)], tile_size, rng)
            image[top : top + tile_size, left : left + tile_size] = tile
        samples.append(Sample(f"sample {index + 1}", image, None, True))
    return samples + _make_flat_samples((height, width), None)


def _make_flat_samples(size: Size, boxes: Array | None) -> list[Sample]:
    levels = {"a white frame": 255, "a black frame": 0}
    return [Sample(name, np.full((*size, 3), level, np.uint8), boxes, True) for name, level in levels.items()]


def _read_source_images() -> list[tuple[Pixels, Array]]:
    return [(read_image(SAMPLES_DIRECTORY / name), np.array(box)) for name, box in _PERSON_BOXES.items()]


def load_single_person_samples(spec: ModelSpec) -> Iterator[Sample]:
    """Yield the unmodified sample images, which contain one person each."""
    for name, box in _PERSON_BOXES.items():
        source_image = read_image(SAMPLES_DIRECTORY / name)
        yield Sample(
            name, source_image, None if spec.multi_person else np.array([box]) * (source_image.shape[1::-1] * 2), True
        )


def generate_wide_samples(spec: ModelSpec) -> list[Sample]:
    """Return a few 16:9 mosaics, the aspect ratio used to warm up a model."""
    padding = ((0, _MOSAIC_WIDTH * 9 // 16 - _MOSAIC_WIDTH // 2), (0, 0), (0, 0))
    return [
        replace(sample, image=np.pad(sample.image, padding, constant_values=128))
        for sample in _generate_mosaics(spec, _WIDE_GRIDS)
    ]


def _generate_mosaics(spec: ModelSpec, grids: Sequence[Size]) -> Iterator[Sample]:
    rng = np.random.default_rng(0)
    source_images = _read_source_images()
    for index, (rows, columns) in enumerate(grids):
        tile_size = _MOSAIC_WIDTH // columns
        tiles = [
            _make_tile(*source_images[(index + cell) % len(source_images)], tile_size, rng)
            for cell in range(rows * columns)
        ]
        image = np.vstack([np.hstack([tile for tile, _ in tiles[row * columns :][:columns]]) for row in range(rows)])
        corners = np.array([(column, row) * 2 for row in range(rows) for column in range(columns)]) * tile_size
        boxes = (corners + [box for _, box in tiles])[:3]
        yield Sample(f"sample {index + 1}", image, None if spec.multi_person else boxes, True)


def _make_tile(source_image: Pixels, box: Array, tile_size: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Randomly augment `source_image` into a square of `tile_size` pixels. Return it and the transformed `box`."""
    height = round(tile_size * rng.uniform(0.65, 1.0))
    width = round(height * source_image.shape[1] / source_image.shape[0])
    resized = cv2.convertScaleAbs(
        cv2.resize(source_image, (width, height), interpolation=cv2.INTER_AREA), alpha=rng.uniform(0.7, 1.15)
    )
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-12, 12), 1.0)
    if rng.random() < 0.5:
        matrix = matrix @ np.array([[-1, 0, width], [0, 1, 0], [0, 0, 1]])
    matrix[:, 2] += rng.uniform(0, 1, 2) * (tile_size - width, tile_size - height)
    corners = cv2.transform((box[[[0, 1], [2, 1], [0, 3], [2, 3]]] * (width, height))[None], matrix)[0]
    tile = cv2.warpAffine(resized, matrix, (tile_size, tile_size), borderValue=(128, 128, 128))
    return tile, np.concatenate([corners.min(0), corners.max(0)])
