"""Optimal assignment, by shortest augmenting paths. SciPy has it too, but takes seconds to import on a Jetson."""

from __future__ import annotations

import numpy as np

from edgepose._system.jit import compile_kernel
from edgepose.core.arrays import Array


@compile_kernel
def solve_assignment(scores: Array) -> Array:
    """Return the column for each row of `scores` (R, C), or -1, that maximises the total. Only scores above 0 pair."""
    row_count, real_count = scores.shape
    column_count = real_count + row_count  # the added columns score 0, and stand for no match
    root = column_count
    row_potentials = np.zeros(row_count)
    column_potentials = np.zeros(column_count + 1)
    owners = np.full(column_count + 1, -1)
    predecessors = np.full(column_count, root)
    for new_row in range(row_count):
        owners[root] = new_row
        current = root
        slack = np.full(column_count, np.inf)
        is_visited = np.full(column_count + 1, False)
        while owners[current] >= 0:
            is_visited[current] = True
            row = owners[current]
            step = np.inf
            nearest = root
            for column in range(column_count):
                if is_visited[column]:
                    continue
                gain = scores[row, column] if column < real_count and 0 < scores[row, column] < np.inf else 0.0
                cost = -gain - row_potentials[row] - column_potentials[column]
                if cost < slack[column]:
                    slack[column] = cost
                    predecessors[column] = current
                if slack[column] < step:
                    step = slack[column]
                    nearest = column
            for column in range(column_count + 1):
                if is_visited[column]:
                    row_potentials[owners[column]] += step
                    column_potentials[column] -= step
                else:
                    slack[column] -= step
            current = nearest
        while current != root:
            owners[current] = owners[predecessors[current]]
            current = predecessors[current]
    columns = np.full(row_count, -1)
    for column in range(real_count):
        if owners[column] >= 0 and scores[owners[column], column] > 0:
            columns[owners[column]] = column
    return columns
