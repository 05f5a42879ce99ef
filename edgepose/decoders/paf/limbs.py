"""Scoring of candidate limbs, by the line integral of a part affinity field between two peaks."""

from __future__ import annotations

import math

from edgepose._system.jit import allow_in_kernels, compile_kernel
from edgepose.core.arrays import Floats, Ints
from edgepose.decoders.centroid.peaks import X, Y

# The columns of a topology, which has one row per limb: its two keypoints, and the channels of its field.
START, END, X_CHANNEL, Y_CHANNEL = range(4)

_MIN_SAMPLE_COUNT = 10
_MIN_ALIGNMENT = 0.05
_MAX_UNALIGNED_FRACTION = 0.2
_MIN_LENGTH = 1e-3  # cells


@allow_in_kernels
def _integrate_field(
    fields: Floats, x_channel: int, y_channel: int, x: float, y: float, dx: float, dy: float, length: float,
    sample_count: int,
) -> float:  # fmt: skip
    """Return the mean component of a field along the segment from (`x`, `y`) by (`dx`, `dy`), of `length` cells.

    The result is 0 if the field does not follow the segment. Both ends must lie within half a cell of the map.
    """
    step = 1.0 / (sample_count - 1)
    first_index = sample_count // 3  # between two people the field is weakest in the middle, so this exits sooner
    total = 0.0
    unaligned_count = 0
    for index in range(first_index, first_index + sample_count):
        fraction = step * (index if index < sample_count else index - sample_count)
        row = int(y + fraction * dy + 0.5)
        column = int(x + fraction * dx + 0.5)
        projection = fields[x_channel, row, column] * dx + fields[y_channel, row, column] * dy
        total += projection
        unaligned_count += projection <= _MIN_ALIGNMENT * length
        if unaligned_count > _MAX_UNALIGNED_FRACTION * sample_count:
            return 0.0
    return total / (length * sample_count)


@compile_kernel
def score_limbs(fields: Floats, topology: Ints, peaks: Floats, counts: Ints, pairs: Ints, scores: Floats) -> int:
    """List the pairs of `peaks` that the (2L, H, W) `fields` connect, and return their count.

    `pairs` (N, 2) receives indices into the flattened (K, capacity) peaks, and `scores` (N,) their positive scores.
    N must be at least L times the square of the highest of `counts`.
    """
    capacity = peaks.shape[1]
    max_length = max(fields.shape[1], fields.shape[2]) / 2  # a longer limb is penalised, as it may join two people
    pair_count = 0
    for limb in range(len(topology)):
        start = topology[limb, START]
        end = topology[limb, END]
        x_channel = topology[limb, X_CHANNEL]
        y_channel = topology[limb, Y_CHANNEL]
        for start_peak in range(counts[start]):
            x = peaks[start, start_peak, X]
            y = peaks[start, start_peak, Y]
            for end_peak in range(counts[end]):
                dx = peaks[end, end_peak, X] - x
                dy = peaks[end, end_peak, Y] - y
                length = max(math.sqrt(dx * dx + dy * dy), _MIN_LENGTH)
                score = _integrate_field(fields, x_channel, y_channel, x, y, dx, dy, length, _MIN_SAMPLE_COUNT)
                # Samples more than a cell apart can miss every gap in a row of people.
                if score > 0.0 and length > _MIN_SAMPLE_COUNT - 1:
                    score = _integrate_field(fields, x_channel, y_channel, x, y, dx, dy, length, int(length) + 2)
                score += min(max_length / length - 1.0, 0.0)
                if score > 0.0:
                    pairs[pair_count, 0] = start * capacity + start_peak
                    pairs[pair_count, 1] = end * capacity + end_peak
                    scores[pair_count] = score
                    pair_count += 1
    return pair_count
