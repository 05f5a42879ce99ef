"""Subpixel refinement of heatmap peaks."""

from __future__ import annotations

import math

import numpy as np

from edgepose._system.jit import compile_kernel
from edgepose.core.arrays import Array, Floats, Size
from edgepose.core.spec import REFINEMENTS

_PARABOLA, _PLAIN, _DARK, _UDP = (REFINEMENTS.index(name) for name in ("parabola", "plain", "dark", "udp"))
BLUR_TAPS = np.exp(-(np.arange(-5.0, 6.0) ** 2) / 8)  # DARK's blur: 11 taps, sigma 2
BLUR_TAPS /= BLUR_TAPS.sum()
PARABOLA_LOG_FLOOR = 1e-4
DARK_LOG_FLOOR = 1e-10
UDP_LOG_FLOOR = 5e-4
MIN_DETERMINANT = 1e-12
PLAIN_SHIFT = 0.25  # cells
VISIBILITY_EPSILON = 1e-3


@compile_kernel
def compute_parabola_offset(before: float, peak: float, after: float) -> float:
    """Return the vertex offset, in cells, of a parabola through the three log values. It is exact for a Gaussian."""
    low = math.log(max(before, PARABOLA_LOG_FLOOR))
    high = math.log(max(after, PARABOLA_LOG_FLOOR))
    curvature = low - 2.0 * math.log(peak) + high
    return 0.5 * (low - high) / curvature if curvature < 0.0 else 0.0


@compile_kernel
def _find_argmax(heatmap: Floats) -> tuple[int, int]:
    best = heatmap[0, 0]
    best_row = 0
    best_column = 0
    for row in range(heatmap.shape[0]):
        # Few rows exceed the current maximum, and this branch-free loop vectorises.
        exceeds_best = np.int32(0)
        for column in range(heatmap.shape[1]):
            exceeds_best |= np.int32(heatmap[row, column] > best)
        if exceeds_best:
            for column in range(heatmap.shape[1]):
                if heatmap[row, column] > best:
                    best = heatmap[row, column]
                    best_row = row
                    best_column = column
    return best_row, best_column


@compile_kernel
def _compute_blurred_logs(heatmap: Floats, row: int, column: int, min_value: float, logs: Floats) -> None:
    """Fill `logs` with the log of the blurred `heatmap` in the 5x5 cells around (`row`, `column`)."""
    height, width = heatmap.shape
    radius = len(BLUR_TAPS) // 2
    horizontal_blur = np.zeros((5 + 2 * radius, 5))
    for y in range(max(row - 2 - radius, 0), min(row + 3 + radius, height)):
        for dx in range(5):
            center = min(max(column + dx - 2, 0), width - 1)
            for x in range(max(center - radius, 0), min(center + radius + 1, width)):
                horizontal_blur[y - row + 2 + radius, dx] += BLUR_TAPS[x - center + radius] * heatmap[y, x]
    for dy in range(5):
        first_row = min(max(row + dy - 2, 0), height - 1) - row + 2
        for dx in range(5):
            total = 0.0
            for tap in range(len(BLUR_TAPS)):
                total += BLUR_TAPS[tap] * horizontal_blur[first_row + tap, dx]
            logs[dy, dx] = math.log(max(total, min_value))


@compile_kernel
def _compute_newton_step(logs: Floats, udp: bool) -> tuple[float, float]:
    dx = (logs[2, 3] - logs[2, 1]) / 2
    dy = (logs[3, 2] - logs[1, 2]) / 2
    if udp:
        dxx = logs[2, 3] - 2 * logs[2, 2] + logs[2, 1]
        dyy = logs[3, 2] - 2 * logs[2, 2] + logs[1, 2]
        dxy = (logs[3, 3] + logs[1, 1] + 2 * logs[2, 2] - logs[2, 3] - logs[2, 1] - logs[3, 2] - logs[1, 2]) / 2
    else:
        dxx = (logs[2, 4] - 2 * logs[2, 2] + logs[2, 0]) / 4
        dyy = (logs[4, 2] - 2 * logs[2, 2] + logs[0, 2]) / 4
        dxy = (logs[3, 3] - logs[1, 3] - logs[3, 1] + logs[1, 1]) / 4
    determinant = dxx * dyy - dxy * dxy
    if abs(determinant) < MIN_DETERMINANT:
        return 0.0, 0.0
    x = (dxy * dy - dyy * dx) / determinant
    y = (dxy * dx - dxx * dy) / determinant
    # A flat map makes the step arbitrarily long, so discard a step beyond the blur radius.
    return (x, y) if max(abs(x), abs(y)) <= len(BLUR_TAPS) // 2 else (0.0, 0.0)


@compile_kernel
def locate_keypoints(heatmaps: Floats, corners: Array, map_size: Size, refinement: int, keypoints: Floats) -> None:
    """Fill `keypoints` (maps, x y score) with each map's refined maximum, in cells.

    `heatmaps` may be windows into maps of `map_size`, whose top-left x and y are `corners`.
    """
    map_count, height, width = heatmaps.shape
    logs = np.empty((5, 5), np.float32)
    for index in range(map_count):
        heatmap = heatmaps[index]
        row, column = _find_argmax(heatmap)
        score = heatmap[row, column]
        x = 0.0
        y = 0.0
        if score <= 0:
            keypoints[index, 0] = (map_size[1] - 1) / 2
            keypoints[index, 1] = (map_size[0] - 1) / 2
            keypoints[index, 2] = 0.0
            continue
        if refinement == _PARABOLA:
            if 0 < column < width - 1:
                x = compute_parabola_offset(heatmap[row, column - 1], score, heatmap[row, column + 1])
            if 0 < row < height - 1:
                y = compute_parabola_offset(heatmap[row - 1, column], score, heatmap[row + 1, column])
        elif refinement == _PLAIN and 1 < column < width - 1 and 1 < row < height - 1:
            x = PLAIN_SHIFT * np.sign(heatmap[row, column + 1] - heatmap[row, column - 1])
            y = PLAIN_SHIFT * np.sign(heatmap[row + 1, column] - heatmap[row - 1, column])
        elif refinement == _UDP or (refinement == _DARK and 1 < column < width - 2 and 1 < row < height - 2):
            _compute_blurred_logs(heatmap, row, column, UDP_LOG_FLOOR if refinement == _UDP else DARK_LOG_FLOOR, logs)
            x, y = _compute_newton_step(logs, refinement == _UDP)
        keypoints[index, 0] = corners[index, 0] + column + x
        keypoints[index, 1] = corners[index, 1] + row + y
        keypoints[index, 2] = score


@compile_kernel
def _apply_sigmoid(logit: float) -> float:
    return 0.5 + 0.5 * math.tanh(logit / 2)


@compile_kernel
def decode_keypoints(maps: Floats, min_visibility: float, keypoints: Floats, scores: Floats) -> None:
    """Fill `keypoints` (people, K, x y score), in cells, and `scores`, the expected OKS, from pose network `maps`.

    A local soft-argmax over the 3x3 cells around each keypoint's peak averages the other four fields. A keypoint whose
    visibility is below `min_visibility` gets score 0.
    """
    person_count, keypoint_count, _ = keypoints.shape
    for person in range(person_count):
        person_maps = maps[person]
        oks_sum = 0.0
        visibility_sum = VISIBILITY_EPSILON
        for keypoint in range(keypoint_count):
            row, column = _find_argmax(person_maps[keypoint])
            weight_sum = x = y = quality = visibility = 0.0
            for v in range(max(row - 1, 0), min(row + 2, person_maps.shape[1])):
                for u in range(max(column - 1, 0), min(column + 2, person_maps.shape[2])):
                    weight = math.exp(person_maps[keypoint, v, u] - person_maps[keypoint, row, column])
                    weight_sum += weight
                    x += weight * (u + person_maps[keypoint_count + keypoint, v, u])
                    y += weight * (v + person_maps[2 * keypoint_count + keypoint, v, u])
                    quality += weight * person_maps[3 * keypoint_count + keypoint, v, u]
                    visibility += weight * person_maps[4 * keypoint_count + keypoint, v, u]
            quality = _apply_sigmoid(quality / weight_sum)
            visibility = _apply_sigmoid(visibility / weight_sum)
            keypoints[person, keypoint, 0] = x / weight_sum
            keypoints[person, keypoint, 1] = y / weight_sum
            keypoints[person, keypoint, 2] = quality * visibility if visibility >= min_visibility else 0.0
            oks_sum = oks_sum + quality * visibility
            visibility_sum = visibility_sum + visibility
        logit = 0.0
        for v in range(person_maps.shape[1]):  # with `mean`, loading this kernel would import SciPy
            for u in range(person_maps.shape[2]):
                logit += person_maps[-1, v, u]
        scores[person] = _apply_sigmoid(logit / person_maps[-1].size) * oks_sum / visibility_sum
