"""Send images to the `pose` model on a Triton server, and print one line of JSON for each.

It needs `tritonclient[http]` and OpenCV, but not edgepose.
"""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import closing
from http.client import HTTPException
from pathlib import Path
from typing import Any, Dict

import cv2
import numpy as np
from tritonclient.http import InferenceServerClient, InferenceServerException, InferInput

MODEL_NAME = "pose"
DEFAULT_URL = "127.0.0.1:8000"

Outputs = Dict[str, np.ndarray]


class PoseClient:
    """Connect to the server at `url`, which is HOST:PORT. `options` go to `InferenceServerClient`, as for TLS.

    Use one client for each thread. A result has the arrays `keypoints` (P, K, 2), `keypoint_scores` (P, K), `scores`
    (P,) and `boxes` (P, 4) for P people, in the frame's pixels. A request that the server refuses raises
    `InferenceServerException`.
    """

    def __init__(self, url: str = DEFAULT_URL, **options: Any) -> None:
        self._client = InferenceServerClient(url, **options)
        inputs = self._client.get_model_metadata(MODEL_NAME)["inputs"]
        self._server_decodes_images = any(tensor["name"] == "image" for tensor in inputs)

    def estimate_frame(self, frame: np.ndarray) -> Outputs:
        """Return the people in `frame`, a uint8 (H, W, 3) BGR array, which is sent uncompressed."""
        return self._send_request("frame", frame[np.newaxis])

    def estimate_image(self, data: bytes) -> Outputs:
        """Return the people in the image file `data`. For a native backend, it is decoded here."""
        encoded = np.frombuffer(data, np.uint8)
        if self._server_decodes_images:
            return self._send_request("image", encoded)
        frame = cv2.imdecode(encoded, cv2.IMREAD_COLOR) if data else None
        if frame is None:
            raise ValueError(f"`data` ({len(data)} bytes) is not an image that OpenCV decodes; use JPEG or PNG")
        return self.estimate_frame(frame)

    def _send_request(self, input_name: str, array: np.ndarray) -> Outputs:
        tensor = InferInput(input_name, list(array.shape), "UINT8")
        tensor.set_data_from_numpy(array)
        result = self._client.infer(MODEL_NAME, [tensor])
        is_used = result.as_numpy("scores")[0] > 0
        names = [output["name"] for output in result.get_response()["outputs"]]
        return {name: result.as_numpy(name)[0, is_used] for name in names}

    def close(self) -> None:
        self._client.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path, metavar="IMAGE")
    parser.add_argument("--url", default=DEFAULT_URL, metavar="HOST:PORT", help="default: %(default)s")
    arguments = parser.parse_args()
    subject = arguments.url
    try:
        with closing(PoseClient(arguments.url)) as client:
            for path in arguments.images:
                subject = f"{path} to {arguments.url}"
                outputs = client.estimate_image(path.read_bytes())
                print(json.dumps({"image": str(path), **{name: array.tolist() for name, array in outputs.items()}}))
    except (InferenceServerException, HTTPException, OSError, ValueError) as error:
        print(f"client.py: {subject}: {' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
