"""Small end-to-end files of the default model, each converted once per session."""

import cv2
import onnxruntime

from edgepose import convert

FRAME_SIZE = (180, 320)
MAX_PEOPLE = 2


def get_end_to_end_path(shared_files, precision="fp32", float_input=False):
    """Return the path of the default model's file for `FRAME_SIZE` and `MAX_PEOPLE`."""
    options = {"frame": FRAME_SIZE, "max_people": MAX_PEOPLE, "precision": precision, "float_input": float_input}
    return shared_files.get_or_create(
        f"end-to-end-{precision}-{'float' if float_input else 'uint8'}.onnx",
        lambda path: convert(None, path, end_to_end=True, verify=False, **options),
    )


def resize_to_frame(image):
    return cv2.resize(image, FRAME_SIZE[::-1], interpolation=cv2.INTER_AREA)


def run_plain_onnxruntime(path, frame):
    """Return the keypoints (N, K, 2) and the scores (N,) of the used rows, from ONNX Runtime's default kernels."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")  # it affects only INT8 without VNNI
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    is_float = session.get_inputs()[0].type == "tensor(float)"
    batch = frame[None].transpose(0, 3, 1, 2).astype("float32") if is_float else frame[None]
    (keypoints,), (scores,) = session.run(["keypoints", "scores"], {"frame": batch})
    return keypoints[scores > 0], scores[scores > 0]
