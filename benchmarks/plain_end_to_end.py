"""Run an end-to-end file in plain ONNX Runtime, with no edgepose import.

python -m benchmarks.plain_end_to_end MODEL OUTPUT.npz IMAGE...
"""

from __future__ import annotations

import os
import sys
from typing import Any

import cv2
import numpy as np
import onnxruntime

_PAD_VALUE = (128,) * 3


def open_session(path: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def pad_image(image: Any, height: int, width: int) -> Any:
    """Pad `image` at the bottom and the right to `height` and `width`, so that its coordinates stay valid."""
    bottom = height - image.shape[0]
    right = width - image.shape[1]
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=_PAD_VALUE)


def main(model_path: str, output_path: str, *image_paths: str) -> None:
    session = open_session(model_path)
    height, width = session.get_inputs()[0].shape[1:3]
    results = [session.run(None, {"frame": pad_image(cv2.imread(path), height, width)[None]}) for path in image_paths]
    names = [output.name for output in session.get_outputs()]
    np.savez(output_path, **{name: np.concatenate(values) for name, values in zip(names, zip(*results))})


if __name__ == "__main__":
    main(*sys.argv[1:])
