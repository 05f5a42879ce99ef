"""Blurring faces, in one image or through a sequence of frames."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from edgepose.core.arrays import Array, Pixels, Shape
from edgepose.core.frames import validate_host_frame
from edgepose.core.poses import Poses
from edgepose.core.yuv import YuvFrame
from edgepose.errors import InputError
from edgepose.media.faces import locate_faces
from edgepose.media.sources.base import DEFAULT_FRAME_RATE, Frame

_MIN_SCORE_RATIO = 0.25  # a false detection costs a blurred patch, and a missed one shows a face
_CELLS_PER_DIAMETER = 4  # so a face keeps about 2 x 3 mean colours, whatever its size
_HOLD_SECONDS = 0.5
_MIN_HOLD_FRAMES = 3  # at a low frame rate
_GROWTH_PER_SECOND = 2.0  # of a held region, in radii
_FACE_RADIUS_RATIO = 0.7  # the part of a region's radius that is face, not margin
_MAX_MATCH_DISTANCE = 1.5  # in radii
_MAX_MATCH_RADIUS_RATIO = 2.0
_THUMBNAIL_SIDE = 16
_MAX_SCENE_DIFFERENCE = 24  # the median, in 8-bit levels, between consecutive frames of one scene


def blur_regions(frame: Pixels, regions: Array) -> Pixels:
    """Return a copy of `frame` in which each circle of the (M, 3) `regions` is interpolated from a few mean colours.

    A convolution could be inverted in part. This discards the detail instead.
    """
    canvas = np.array(frame, order="C")
    for x, y, radius in regions.tolist():
        left = max(0, math.floor(x - radius))
        top = max(0, math.floor(y - radius))
        patch = canvas[top : max(0, math.ceil(y + radius) + 1), left : max(0, math.ceil(x + radius) + 1)]
        if not patch.size:
            continue
        height, width = patch.shape[:2]
        cell_counts = [max(1, int(_CELLS_PER_DIAMETER * length / (2 * radius))) for length in (width, height)]
        cells = cv2.resize(patch, np.minimum(cell_counts, _CELLS_PER_DIAMETER).tolist(), interpolation=cv2.INTER_AREA)
        half_chords = np.sqrt(np.maximum(radius**2 - (np.arange(top, top + height) - y) ** 2, 0))
        mask = np.abs(np.arange(left, left + width) - x) < half_chords[:, None]
        patch[:] = cv2.copyTo(cv2.resize(cells, (width, height)), mask.view(np.uint8), patch.copy())
    return canvas


@dataclass(frozen=True)
class _Face:
    center: complex  # x + iy, in pixels
    radius: float
    time: float  # of the last detection
    velocity: complex = 0j  # pixels per second
    missed_count: int = 0

    def predict_region(self, time: float) -> tuple[float, float, float]:
        """Return a circle that covers the face at `time`, whether it has stopped or kept its velocity."""
        seconds = min(max(time - self.time, 0.0), _HOLD_SECONDS)
        half_motion = self.velocity * seconds / 2
        center = self.center + half_motion
        return center.real, center.imag, self.radius * (1 + _GROWTH_PER_SECOND * seconds) + abs(half_motion)


class FaceBlur:
    """Blur the faces in one camera's or video's frames. A face that the model misses stays covered for half a second.

    Give it `PoseEstimator.candidates`, so that uncertain people are covered too. It needs no tracker.

    Examples:
        >>> from edgepose import FaceBlur, PoseEstimator, read_image
        >>> frame = read_image("photo.jpg")
        >>> with PoseEstimator() as estimator:
        ...     blurred = FaceBlur()(frame, estimator.candidates(frame))
        >>> bool((blurred != frame).any())
        True
    """

    def __init__(self) -> None:
        self._faces: list[_Face] = []
        self._time = 0.0

    def __call__(self, frame: Pixels, poses: Poses, timestamp: float | None = None) -> Pixels:
        """Return a copy of `frame` with the faces of `poses`, and those of recent frames, blurred.

        Args:
            frame: A uint8 (height, width, 3) array, in any channel order.
            poses: Poses in the frame's pixel coordinates.
            timestamp: The frame's time in seconds. Without it, frames are taken to be 30 a second.

        Raises:
            InputError: The frame or the timestamp is malformed, or the skeleton has neither a head nor shoulders.
        """
        return blur_regions(validate_host_frame(frame), self.update_regions(poses, timestamp))

    def update_regions(self, poses: Poses, timestamp: float | None = None) -> Array:
        """Advance one frame, as a call does, and return the circles to cover: (M, 3) x, y and radius in pixels."""
        time = self._time + 1 / DEFAULT_FRAME_RATE if timestamp is None else timestamp
        if not (isinstance(time, numbers.Real) and math.isfinite(time)):
            raise InputError(f"timestamp must be a finite number of seconds, got {timestamp!r}")
        self._time = time
        detected = [_Face(complex(x, y), radius, time) for x, y, radius in locate_faces(poses).tolist()]
        matches = _match_faces(self._faces, detected)
        held = []
        regions = []
        for previous_index, previous in enumerate(self._faces):
            if previous_index in matches:
                face = detected[matches[previous_index]]
                motion = face.center - previous.center
                if time > previous.time:
                    detected[matches[previous_index]] = replace(face, velocity=motion / (time - previous.time))
                # The match may be a false detection beside a missed face.
                if abs(motion) + _FACE_RADIUS_RATIO * previous.radius > face.radius:
                    regions.append(previous.predict_region(time))
            elif previous.missed_count < _MIN_HOLD_FRAMES or 0 < time - previous.time <= _HOLD_SECONDS:
                held.append(replace(previous, missed_count=previous.missed_count + 1))
        self._faces = held + detected
        regions += [face.predict_region(time) for face in self._faces]
        return np.array(regions, np.float64).reshape(-1, 3)


def _match_faces(previous_faces: list[_Face], faces: list[_Face]) -> dict[int, int]:
    """Map indices of `previous_faces` to indices of `faces`, one to one and nearest first."""
    pairs = sorted(
        (abs(face.center - previous.center), previous_index, index)
        for previous_index, previous in enumerate(previous_faces)
        for index, face in enumerate(faces)
        if abs(face.center - previous.center) < _MAX_MATCH_DISTANCE * previous.radius
        and 1 / _MAX_MATCH_RADIUS_RATIO < face.radius / previous.radius < _MAX_MATCH_RADIUS_RATIO
    )
    matches: dict[int, int] = {}
    for _, previous_index, index in pairs:
        if previous_index not in matches and index not in matches.values():
            matches[previous_index] = index
    return matches


class _Scene(NamedTuple):
    source: str
    shape: Shape
    thumbnail: Array


class StreamFaceLocator:
    """Locate the regions to blur in the frames of a source, which may be several cameras or several files."""

    def __init__(self, is_live: bool) -> None:
        self._is_live = is_live
        self._blurs: dict[str, FaceBlur] = {}
        self._scene: _Scene | None = None

    def update_regions(self, frame: Frame, poses: Poses) -> Array:
        """Return the (M, 3) circles to cover in `frame`. `poses` are in the pixels of `frame.pixels`."""
        if not self._is_live and self._detect_new_scene(frame):
            self._blurs.clear()
        blur = self._blurs.setdefault(frame.source if self._is_live else "", FaceBlur())
        return blur.update_regions(poses, frame.time)

    def _detect_new_scene(self, frame: Frame) -> bool:
        """Return whether `frame` starts an unrelated file. The images of a directory may be a video's frames."""
        previous_scene = self._scene
        pixels = frame.pixels.planes[0] if isinstance(frame.pixels, YuvFrame) else frame.pixels
        row_step, column_step = (max(1, length // _THUMBNAIL_SIDE) for length in frame.size)
        scene = self._scene = _Scene(frame.source, pixels.shape, pixels[::row_step, ::column_step].astype(np.int16))
        if previous_scene is None or previous_scene.source == scene.source:
            return False
        if previous_scene.shape != scene.shape:
            return True
        return bool(np.median(np.abs(scene.thumbnail - previous_scene.thumbnail)) > _MAX_SCENE_DIFFERENCE)


def get_min_face_score(threshold: float, model_threshold: float) -> float:
    """Return the lowest score of a person whose face is blurred. A high `threshold` for results does not raise it."""
    return _MIN_SCORE_RATIO * min(threshold, model_threshold)
