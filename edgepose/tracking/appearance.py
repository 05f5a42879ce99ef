"""Appearance: the colour of each visible body part, and the evidence that two appearances are one person's.

A view is a (PART_COUNT, 4) array of log luma, two chroma ratios and a weight, which is 0 for a part that was not seen.
A gallery is a person's (VIEW_COUNT, PART_COUNT, 4) views: a running average, followed by earlier copies of it.
"""

from __future__ import annotations

import math

import numpy as np

from edgepose._system.jit import allow_in_kernels, compile_kernel
from edgepose.core.arrays import Array, Pixels
from edgepose.core.yuv import YuvFrame
from edgepose.tracking.body_parts import PART_COUNT, BodyLayout

VIEW_COUNT = 9
WEIGHT = 3  # a view's column
_SAMPLES_ALONG = 6
_SAMPLES_ACROSS = 3
_SAMPLE_COUNT = _SAMPLES_ALONG * _SAMPLES_ACROSS
_MIN_KEYPOINT_SCORE = 0.3
_FULL_KEYPOINT_SCORE = 0.6
_BOX_MARGIN = 0.1  # of a box's width, at each side, which is mostly background
_DEPTH_MARGIN = 0.1  # body heights; a person whose box ends this much higher in the frame is certainly behind
_BLACK_LEVEL = 24.0  # added to luma, so that noise in dark clothes is no change of colour
_AVERAGING_SECONDS = 0.5
# Standard deviations between two views of one person, and of two people. Shading changes luma, but not chroma ratios.
_LUMA_SIGMA = 0.15
_CHROMA_SIGMA = 0.025
_CHROMA_NOISE = 1.0  # levels
_STRANGER_LUMA_SIGMA = 0.6
_STRANGER_CHROMA_SIGMA = 0.15
_GREY_CHROMA_SIGMA = 0.07  # most clothes are nearly grey, so that agreement on grey is weak evidence
_OUTLIER_PROBABILITY = 0.03  # that a part shows something else, such as a bag or the background
# A third of all clothes are black, whatever tint the camera gives them, which limits what a dark part can prove.
_BLACK_PROBABILITY = 0.3
_MAX_BLACK_LUMA = math.log(40 + _BLACK_LEVEL)
_MAX_EXPOSURE_CHANGE = 0.2  # of log luma, common to all parts
_LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}  # of red and blue


def sample_views(
    frame: Pixels | YuvFrame,
    is_rgb: bool,
    layout: BodyLayout,
    keypoints: Array,
    scores: Array,
    boxes: Array,
    is_occluder: Array,
) -> tuple[Array, Array]:
    """Return a view of each of N people in `frame`, and (N, PART_COUNT) flags of the parts that overlap nobody.

    `keypoints` (N, K, 2), `scores` (N, K) and `boxes` (N, 4) describe the people, and `is_occluder` (N,) selects those
    who can hide others. Only the sampled pixels are read and converted.
    """
    height, width = frame.shape[:2]
    rows, columns, weights, is_clear = _locate_samples(
        keypoints, scores, boxes, is_occluder, layout.segments, layout.segment_shapes, height, width
    )
    if isinstance(frame, YuvFrame):
        luma, *chroma = frame.planes
        chroma = chroma if len(chroma) == 2 else [chroma[0][:, ::2], chroma[0][:, 1::2]]
        planes = [(luma, 0), (chroma[0], 1), (chroma[1], 1)]
        conversion = _YUV_CONVERSIONS[frame.matrix, frame.full_range]
    else:
        planes = [(frame[..., channel], 0) for channel in range(3)]
        conversion = _RGB_CONVERSION if is_rgb else _BGR_CONVERSION
    samples = np.array([_read_pixels(plane, rows, columns, shift) for plane, shift in planes])
    return _average_samples(samples, weights, layout.segments, conversion), is_clear


def _build_yuv_conversion(matrix: str, full_range: bool) -> Array:
    """Return the (3, 4) affine map from Y, U and V samples to the output of `_RGB_CONVERSION`."""
    red, blue = _LUMA_WEIGHTS[matrix]
    luma = np.array([1.0, 0, 0, 0]) if full_range else np.array([1, 0, 0, -16]) * 255 / 219
    chroma_gain = 2 if full_range else 2 * 255 / 224
    blue_row = luma + np.array([0, 1, 0, -128]) * chroma_gain * (1 - blue)
    red_row = luma + np.array([0, 0, 1, -128]) * chroma_gain * (1 - red)
    green_row = (luma - red * red_row - blue * blue_row) / (1 - red - blue)
    return np.asarray(_RGB_CONVERSION @ np.array([red_row, green_row, blue_row, [0, 0, 0, 1]]))


# Affine maps from a pixel to luma, blue minus luma, and red minus luma.
_RGB_CONVERSION = np.array([[0.299, 0.587, 0.114, 0], [-0.299, -0.587, 0.886, 0], [0.701, -0.587, -0.114, 0]])
_BGR_CONVERSION = np.ascontiguousarray(_RGB_CONVERSION[:, [2, 1, 0, 3]])
_YUV_CONVERSIONS = {
    (matrix, full_range): _build_yuv_conversion(matrix, full_range)
    for matrix in _LUMA_WEIGHTS
    for full_range in (False, True)
}


@compile_kernel
def _locate_samples(
    keypoints: Array,
    scores: Array,
    boxes: Array,
    is_occluder: Array,
    segments: Array,
    shapes: Array,
    height: int,
    width: int,
) -> tuple[Array, Array, Array, Array]:
    """Return the rows, columns and weights of the (N, S, samples) points, and the parts that overlap nobody."""
    shape = (len(boxes), len(segments), _SAMPLE_COUNT)
    rows = np.full(shape, 0)
    columns = np.full(shape, 0)
    weights = np.zeros(shape)
    is_clear = np.full((len(boxes), PART_COUNT), True)
    neighbours = np.full(len(boxes), 0)
    for person in range(len(boxes)):
        neighbour_count = 0
        for other in range(len(boxes)):
            if (
                other != person
                and is_occluder[other]
                and boxes[other, 0] < boxes[person, 2]
                and boxes[person, 0] < boxes[other, 2]
            ):
                neighbours[neighbour_count] = other
                neighbour_count += 1
        size = max(boxes[person, 2] - boxes[person, 0], boxes[person, 3] - boxes[person, 1])
        for segment in range(len(segments)):
            score = 1.0
            for end in range(1, 5):
                score = min(score, scores[person, segments[segment, end]])
            if score <= _MIN_KEYPOINT_SCORE:
                continue
            weight = min((score - _MIN_KEYPOINT_SCORE) / (_FULL_KEYPOINT_SCORE - _MIN_KEYPOINT_SCORE), 1.0)
            start_x, start_y = _get_midpoint(keypoints, person, segments[segment, 1], segments[segment, 2])
            end_x, end_y = _get_midpoint(keypoints, person, segments[segment, 3], segments[segment, 4])
            angle = math.atan2(end_y - start_y, end_x - start_x)
            normal_x = -math.sin(angle) * shapes[segment, 2] * size
            normal_y = math.cos(angle) * shapes[segment, 2] * size
            for sample in range(_SAMPLE_COUNT):
                fraction = (sample // _SAMPLES_ACROSS) / (_SAMPLES_ALONG - 1)
                along = shapes[segment, 0] + fraction * (shapes[segment, 1] - shapes[segment, 0])
                across = 2 * (sample % _SAMPLES_ACROSS) / (_SAMPLES_ACROSS - 1) - 1
                x = start_x + along * (end_x - start_x) + across * normal_x
                y = start_y + along * (end_y - start_y) + across * normal_y
                is_visible = 0 <= x <= width - 1 and 0 <= y <= height - 1
                for neighbour in range(neighbour_count):
                    other = neighbours[neighbour]
                    if _is_inside(boxes, other, x, y):
                        nearness = (boxes[other, 3] - boxes[person, 3]) / size
                        is_visible = is_visible and nearness < 0
                        if nearness > -_DEPTH_MARGIN:
                            is_clear[person, segments[segment, 0]] = False
                if is_visible:
                    rows[person, segment, sample] = int(y + 0.5)
                    columns[person, segment, sample] = int(x + 0.5)
                    weights[person, segment, sample] = weight
    return rows, columns, weights, is_clear


@allow_in_kernels
def _get_midpoint(keypoints: Array, person: int, first: int, second: int) -> tuple[float, float]:
    x = (keypoints[person, first, 0] + keypoints[person, second, 0]) / 2
    y = (keypoints[person, first, 1] + keypoints[person, second, 1]) / 2
    return x, y


@allow_in_kernels
def _is_inside(boxes: Array, index: int, x: float, y: float) -> bool:
    margin = _BOX_MARGIN * (boxes[index, 2] - boxes[index, 0])
    return bool(boxes[index, 0] + margin < x < boxes[index, 2] - margin and boxes[index, 1] < y < boxes[index, 3])


@compile_kernel
def _read_pixels(plane: Pixels, rows: Array, columns: Array, shift: int) -> Array:
    """Return `plane[rows >> shift, columns >> shift]` for 3-D indices, several times faster than NumPy."""
    values = np.empty(rows.shape, np.uint8)
    for index in np.ndindex(rows.shape):
        values[index] = plane[rows[index] >> shift, columns[index] >> shift]
    return values


@compile_kernel
def _average_samples(samples: Array, weights: Array, segments: Array, conversion: Array) -> Array:
    """Return the views of (3, N, S, samples) pixels with `weights`. `conversion` depends on the pixel format."""
    views = np.zeros((len(weights), PART_COUNT, 4))
    color = np.zeros(3)
    for person in range(len(weights)):
        for segment in range(len(segments)):
            for sample in range(_SAMPLE_COUNT):
                weight = weights[person, segment, sample] / _SAMPLE_COUNT
                views[person, segments[segment, 0], WEIGHT] += weight
                for channel in range(3):
                    views[person, segments[segment, 0], channel] += weight * samples[channel, person, segment, sample]
        for part in range(PART_COUNT):
            total = views[person, part, WEIGHT]
            if total == 0:
                continue
            for row in range(3):
                color[row] = conversion[row, 3]
                for channel in range(3):
                    color[row] += conversion[row, channel] * views[person, part, channel] / total
            luma = max(color[0], 0.0) + _BLACK_LEVEL
            views[person, part, 0] = math.log(luma)
            views[person, part, 1] = color[1] / luma
            views[person, part, 2] = color[2] / luma
            views[person, part, WEIGHT] = min(total, 1.0)
    return views


@compile_kernel
def _compare_views(first: Array, second: Array, part_weights: Array) -> float:
    """Return the log likelihood ratio that two views show one person rather than two. It is 0 without a common part."""
    evidence = 0.0
    exposure = _estimate_exposure_change(first, second)
    for part in range(PART_COUNT):
        weight = min(first[part, WEIGHT], second[part, WEIGHT])
        if weight == 0:
            continue
        luma_distance = (first[part, 0] - second[part, 0]) ** 2
        chroma_distance = (first[part, 1] - second[part, 1]) ** 2 + (first[part, 2] - second[part, 2]) ** 2
        saturation = first[part, 1] ** 2 + first[part, 2] ** 2
        stranger_chroma = max(
            _compute_density(chroma_distance, _STRANGER_CHROMA_SIGMA) / _STRANGER_CHROMA_SIGMA,
            _compute_density(saturation, _GREY_CHROMA_SIGMA) / _GREY_CHROMA_SIGMA,
        )
        stranger = stranger_chroma * _compute_density(luma_distance, _STRANGER_LUMA_SIGMA)
        chroma_sigma = _get_chroma_sigma(second, part)
        same_chroma = _compute_density(chroma_distance, chroma_sigma) / chroma_sigma
        same = same_chroma * _compute_density((first[part, 0] - second[part, 0] - exposure) ** 2, _LUMA_SIGMA)
        if second[part, 0] < _MAX_BLACK_LUMA:
            stranger += _BLACK_PROBABILITY * same
        evidence += weight * part_weights[part] * math.log(same / stranger + _OUTLIER_PROBABILITY)
    return evidence


@allow_in_kernels
def _estimate_exposure_change(first: Array, second: Array) -> float:
    """Return the log luma by which all parts of the view `first` are brighter than those of `second`."""
    change = 0.0
    total = 1.0  # a prior of no change, worth one part
    for part in range(PART_COUNT):
        weight = min(first[part, WEIGHT], second[part, WEIGHT])
        change += weight * min(max(first[part, 0] - second[part, 0], -_MAX_EXPOSURE_CHANGE), _MAX_EXPOSURE_CHANGE)
        total += weight
    return change / total


@allow_in_kernels
def _compute_density(squared_distance: float, sigma: float) -> float:
    """Return a heavy-tailed density, as Student's t with 5 degrees of freedom, up to a constant factor."""
    return 1 / (sigma * (1 + squared_distance / (5 * sigma**2)) ** 3)


@allow_in_kernels
def has_parts(view: Array) -> bool:
    """Return whether any part of `view` was seen."""
    total = 0.0
    for part in range(PART_COUNT):
        total += view[part, WEIGHT]
    return total > 0


@allow_in_kernels
def measure_coverage(view: Array, reference: Array) -> float:
    """Return the share, by weight, of the parts in the view `reference` that `view` also has."""
    common = 0.0
    total = 1e-9
    for part in range(PART_COUNT):
        common += min(view[part, WEIGHT], reference[part, WEIGHT])
        total += reference[part, WEIGHT]
    return common / total


@compile_kernel
def compare_with_gallery(view: Array, gallery: Array, part_weights: Array) -> float:
    """Return the log likelihood ratio that `view` shows the person of `gallery`, as a mixture of its views."""
    total = 0.0
    view_count = 0
    for index in range(VIEW_COUNT):
        if has_parts(gallery[index]):
            total += math.exp(_compare_views(view, gallery[index], part_weights))
            view_count += 1
    return math.log(total / view_count) if view_count else 0.0


@compile_kernel
def compare_galleries(candidate: Array, gallery: Array, part_weights: Array) -> float:
    """Return the mean of `compare_with_gallery` over the views of the gallery `candidate`."""
    total = 0.0
    view_count = 0
    for index in range(len(candidate)):
        if has_parts(candidate[index]):
            total += compare_with_gallery(candidate[index], gallery, part_weights)
            view_count += 1
    return total / max(view_count, 1)


@compile_kernel
def measure_mismatch(candidate: Array, gallery: Array, part_weights: Array, min_coverage: float) -> float:
    """Return the distance, in standard deviations, of the part that differs most between two galleries.

    Two people in black may differ only in their sleeves or hair, which a sum over the parts would outvote. The result
    is infinite if `candidate` shows less than the share `min_coverage` of the parts in `gallery`, by weight.
    """
    distances = np.zeros(PART_COUNT)
    counts = np.zeros(PART_COUNT)
    nearest = np.zeros(PART_COUNT)
    for view in candidate:
        for part in range(PART_COUNT):
            nearest[part] = np.inf
        for stored in gallery:
            exposure = _estimate_exposure_change(view, stored)
            for part in range(PART_COUNT):
                if min(view[part, WEIGHT], stored[part, WEIGHT]) >= 0.5:
                    luma = (view[part, 0] - stored[part, 0] - exposure) / _LUMA_SIGMA
                    chroma = math.hypot(view[part, 1] - stored[part, 1], view[part, 2] - stored[part, 2])
                    nearest[part] = min(nearest[part], math.hypot(luma, chroma / _get_chroma_sigma(stored, part)))
        for part in range(PART_COUNT):
            if nearest[part] < np.inf:
                distances[part] += nearest[part]
                counts[part] += 1
    mismatch = 0.0
    shortfall = 0.0
    for part in range(PART_COUNT):
        shortfall += min_coverage * part_weights[part] * gallery[0, part, WEIGHT]
        if counts[part]:
            shortfall -= part_weights[part]
            mismatch = max(mismatch, distances[part] / counts[part])
    return mismatch if shortfall <= 0 else np.inf


@allow_in_kernels
def _get_chroma_sigma(view: Array, part: int) -> float:
    """Return the noise of a part's chroma ratios, to which a few levels of sensor noise add much in the dark."""
    return _CHROMA_SIGMA + _CHROMA_NOISE * math.exp(-view[part, 0])


@compile_kernel
def blend_view(gallery: Array, view: Array, is_clear: Array, elapsed: float) -> float:
    """Add the parts of `view` that `is_clear` selects to the running average of `gallery`, after `elapsed` seconds.

    Return the share of the average's parts, by weight, that were updated.
    """
    updated_weight = 0.0
    stored_weight = 1e-9
    rate = min(1 - math.exp(-elapsed / _AVERAGING_SECONDS), 0.5)
    for part in range(PART_COUNT):
        weight = view[part, WEIGHT]
        if is_clear[part] and weight > 0:
            # The stored weight grows with each frame, so that the first frames are averaged equally.
            total = gallery[0, part, WEIGHT] + weight / 2
            blend = weight / 2 / total if gallery[0, part, WEIGHT] < 1 else rate * weight
            for channel in range(3):
                gallery[0, part, channel] += blend * (view[part, channel] - gallery[0, part, channel])
            gallery[0, part, WEIGHT] = min(total, 1.0)
            updated_weight += weight
        stored_weight += gallery[0, part, WEIGHT]
    return updated_weight / stored_weight
