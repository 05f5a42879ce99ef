"""Thread counts that fit the cores per process."""

from __future__ import annotations

import os

import cv2
import torch

from edgepose._system.processor import get_usable_core_count

_MAX_DECODER_COUNT = 16


def _get_core_count() -> int:
    """Return the number of usable cores per process. `torchrun` starts `LOCAL_WORLD_SIZE` processes here."""
    return max(1, get_usable_core_count() // int(os.getenv("LOCAL_WORLD_SIZE", "1")))


def get_decoder_count() -> int:
    """Return the number of threads that may decode images."""
    return min(_MAX_DECODER_COUNT, _get_core_count())


def limit_thread_pools() -> None:
    """Shrink torch's and OpenCV's pools to this process's cores. A smaller `OMP_NUM_THREADS` still applies."""
    thread_count = min(torch.get_num_threads(), _get_core_count())
    torch.set_num_threads(thread_count)
    cv2.setNumThreads(min(cv2.getNumThreads(), thread_count))
