"""Creating a tracker loads every kernel signature that tracking uses."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
import cv2
import numpy as np
from edgepose import Poses, Tracker
from edgepose.core.yuv import YuvFrame

def count_signatures():
    modules = [module for name, module in sys.modules.items() if name.startswith("edgepose.tracking.")]
    kernels = [value for module in modules for value in vars(module).values() if hasattr(value, "py_func")]
    return {kernel.__name__: len(kernel.signatures) for kernel in kernels}

assert not any(count_signatures().values()), "the import loaded kernels"
Tracker()
expected_counts = count_signatures()
assert any(expected_counts.values())

random = np.random.default_rng(0)
scene = cv2.resize(random.integers(0, 256, (30, 80, 3), np.uint8), (640, 240))
offsets = np.arange(5)[:, None] * 60
keypoints = random.uniform((10, 20), (50, 200), (5, 17, 2)) + (offsets * (1, 0))[:, None]
people = Poses(keypoints, np.ones((5, 17)), np.ones(5), (10, 20, 50, 200) + offsets * (1, 0, 1, 0))
for layout in ("bgr", "nv12", "i420", "padded", None):
    for is_writable in (False, True):
        tracker = Tracker(max_age=10, min_cutoff=1, beta=1)
        for index, person_count in enumerate([0, 1, 1, 1, 4, 4, 4, 5, 5, 5, 0, 0, 5, 5, 5]):
            frame = scene[:, 4 * index : 4 * index + 320].copy()
            if layout not in ("bgr", None):
                frame = cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420)
            frame.flags.writeable = is_writable
            if layout == "padded":
                frame = YuvFrame((frame[:240, :300], frame[240:, :300]))
            color = layout if layout in ("nv12", "i420") else "bgr"
            tracker.update(people[:person_count], index / 4, frame=frame if layout else None, color=color)
        assert tracker.live_ids
assert count_signatures() == expected_counts, (count_signatures(), expected_counts)
"""


@pytest.mark.slow
def test_updates_compile_no_kernel():
    """It runs in a new process, because other tests load kernels into this one."""
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
