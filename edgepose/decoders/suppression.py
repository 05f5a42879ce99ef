"""Greedy duplicate suppression, in plain Python that Numba kernels can also compile."""

from __future__ import annotations

from typing import Any, Callable

from edgepose.core.arrays import Ints


def suppress_greedily(ranking: Ints, is_duplicate: Callable[..., bool], arguments: tuple[Any, ...]) -> int:
    """Move the indices in `ranking` (best first) that are not duplicates to its front, and return their count.

    `is_duplicate(candidate, kept, *arguments)` compares one index with the non-empty array of those kept so far.
    """
    kept_count = 0
    for candidate in ranking:
        if kept_count == 0 or not is_duplicate(candidate, ranking[:kept_count], *arguments):
            ranking[kept_count] = candidate
            kept_count += 1
    return kept_count
