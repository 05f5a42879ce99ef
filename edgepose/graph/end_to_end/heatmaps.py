"""The graph form of `locate_keypoints`: each heatmap's maximum, refined to a fraction of a cell."""

from __future__ import annotations

from typing import Callable

import numpy as np

from edgepose.core.arrays import Array, Size
from edgepose.decoders import subpixel
from edgepose.graph.end_to_end.tensor import Tensor, concatenate

_WINDOW_RADIUS = 2
_BLUR_RADIUS = len(subpixel.BLUR_TAPS) // 2

Window = Callable[[int, int], Tensor]  # the (maps, 1) values at an x and y offset from each map's maximum


def locate_keypoints(heatmaps: Tensor, refinement: str) -> tuple[Tensor, Tensor]:
    """Return the (maps, 2) x and y cells and (maps, 1) values of the maxima of (maps, H, W) `heatmaps`."""
    map_count, height, width = heatmaps.shape
    scores, indices = heatmaps.reshape(map_count, -1).select_top(1)
    rows, columns = divmod(indices.reshape(-1), width)
    positions = np.arange(max(height, width))[:, None]
    cells = concatenate([columns.look_up(positions), rows.look_up(positions)], 1)
    window = _read_window(heatmaps, rows, columns, refinement)
    if refinement == "parabola":
        offsets = _compute_parabola_offsets(window) * _is_inside(cells, (height, width), 1, 1)
    elif refinement == "plain":
        offsets = _compute_gradients(window).apply("Sign") * subpixel.PLAIN_SHIFT
        offsets = offsets * _is_inside(cells, (height, width), 2, 1).reduce("ReduceMin", 1)
    else:
        offsets = _compute_newton_steps(window, refinement == "udp")
        if refinement == "dark":
            offsets = offsets * _is_inside(cells, (height, width), 2, 2).reduce("ReduceMin", 1)
    is_found = scores.is_positive()
    map_centre = (np.array([width, height]) - 1) / 2
    return (cells + offsets) * is_found + (1 - is_found) * map_centre, scores


def _is_inside(cells: Tensor, map_size: Size, leading_margin: int, trailing_margin: int) -> Tensor:
    """Return the (maps, 2) mask of the coordinates of `cells` that are clear of the margins, which are in cells."""
    ends = np.array(map_size[::-1]) - trailing_margin
    return cells.is_above(leading_margin - 1) * cells.is_below(ends)


def _read_window(heatmaps: Tensor, rows: Tensor, columns: Tensor, refinement: str) -> Window:
    """Return the 5x5 values around `rows` and `columns` that `refinement` reads. Edge cells repeat outside the map."""
    taps = subpixel.BLUR_TAPS if refinement in ("dark", "udp") else np.ones(1)
    offsets = np.arange(-_WINDOW_RADIUS, _WINDOW_RADIUS + 1)

    def select_filters(indices: Tensor, length: int) -> Tensor:
        neighbours = indices.look_up((np.arange(length)[:, None] + offsets).clip(0, length - 1), is_index=True)
        return neighbours.look_up(_create_filter_matrix(taps, length))

    row_filters = select_filters(rows, heatmaps.shape[1])
    column_filters = select_filters(columns, heatmaps.shape[2]).transpose(0, 2, 1)
    values = (row_filters @ heatmaps @ column_filters).reshape(len(heatmaps), -1)
    log_floors = {
        "parabola": subpixel.PARABOLA_LOG_FLOOR, "dark": subpixel.DARK_LOG_FLOOR, "udp": subpixel.UDP_LOG_FLOOR,
    }  # fmt: skip
    if refinement in log_floors:
        values = values.maximum(log_floors[refinement]).apply("Log")

    def read_values(x: int, y: int) -> Tensor:
        index = (y + _WINDOW_RADIUS) * len(offsets) + x + _WINDOW_RADIUS
        return values[:, index : index + 1]

    return read_values


def _create_filter_matrix(taps: Array, length: int) -> Array:
    """Return the (length, length) matrix whose row i holds `taps`, centred on column i."""
    diagonals = [tap * np.eye(length, k=index - len(taps) // 2) for index, tap in enumerate(taps)]
    return np.asarray(np.sum(diagonals, 0))


def _compute_gradients(window: Window) -> Tensor:
    return concatenate([window(1, 0) - window(-1, 0), window(0, 1) - window(0, -1)], 1) * 0.5


def _compute_curvatures(window: Window, step: int) -> Tensor:
    """Return the (maps, 2) second derivatives along x and y, from the cells `step` away."""
    sums = concatenate([window(step, 0) + window(-step, 0), window(0, step) + window(0, -step)], 1)
    return (sums - window(0, 0) * 2) / step**2


def _divide_where(numerators: Tensor, denominators: Tensor, mask: Tensor) -> Tensor:
    """Return the quotients where `mask` is 1, and 0 elsewhere, without dividing by 0."""
    return numerators * mask / (denominators * mask + (1 - mask))


def _compute_parabola_offsets(window: Window) -> Tensor:
    concavities = _compute_curvatures(window, 1) * -1
    return _divide_where(_compute_gradients(window), concavities, concavities.is_positive())


def _compute_newton_steps(window: Window, is_udp: bool) -> Tensor:
    gradients = _compute_gradients(window)
    curvatures = _compute_curvatures(window, 1 if is_udp else 2)
    dx = gradients[:, :1]
    dy = gradients[:, 1:]
    dxx = curvatures[:, :1]
    dyy = curvatures[:, 1:]
    diagonal_sums = window(1, 1) + window(-1, -1)
    if is_udp:
        dxy = (diagonal_sums - window(0, 0) * 2 - dxx - dyy) * 0.5
    else:
        dxy = (diagonal_sums - window(1, -1) - window(-1, 1)) * 0.25
    determinants = dxx * dyy - dxy * dxy
    numerators = concatenate([dxy * dy - dyy * dx, dxy * dx - dxx * dy], 1)
    steps = _divide_where(numerators, determinants, abs(determinants).is_at_least(subpixel.MIN_DETERMINANT))
    return steps * (1 - abs(steps).reduce("ReduceMax", 1).is_above(_BLUR_RADIUS))
