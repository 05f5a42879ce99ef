"""Installation hints for missing dependencies."""

from __future__ import annotations

import os
import re
import sys
from contextlib import contextmanager
from typing import Iterator

from edgepose._system.jetpack import get_jetpack_version
from edgepose.errors import MissingDependencyError, get_first_line

_SYSTEM_PACKAGES = "then create the venv with `python3 -m venv --system-site-packages`"
_HINTS = {
    "PIL": "run `pip install pillow`",
    "aiohttp": "run `pip install aiohttp prometheus-client`, which the serve extra holds",
    "av": "run `pip install av`",
    "cv2": "run `pip install opencv-python`; a machine with no desktop also needs `apt install libgl1 libglib2.0-0`",
    "google": "run `pip install protobuf`",
    "matplotlib": "run `pip install matplotlib`",
    "motmetrics": "run `pip install motmetrics`",
    "numba": "run `pip install numba`",
    "numpy": "run `pip install numpy`",
    "onnx": "run `pip install onnx`",
    "onnxruntime": "run `pip install onnxruntime`",
    "openvino": "run `pip install openvino`",
    "pi_heif": "run `pip install pi-heif`",
    "pillow_avif": "run `pip install pillow-avif-plugin`",
    "prometheus_client": "run `pip install prometheus-client`",
    "protobuf": "run `pip install protobuf`",
    "pycocotools": "run `pip install pycocotools`",
    "pycuda": "run `PATH=/usr/local/cuda/bin:$PATH pip install pycuda`; it needs nvcc on PATH to find cuda.h",
    "rosbags": "run `pip install rosbags`",
    "safetensors": "run `pip install safetensors`",
    "scipy": "run `pip install scipy`",
    "supervision": "run `pip install supervision`",
    "tensorboard": "run `pip install tensorboard`",
    "tensorrt": "run `pip install tensorrt`, or `pip install tensorrt-rtx-cu13` for an RTX card",
    "tomli": "run `pip install tomli`",
    "torch": "run `pip install torch`, or convert the checkpoint to ONNX on a machine that has torch",
    "tqdm": "run `pip install tqdm`",
    "yaml": "run `pip install pyyaml`",
}
_JETSON_ONNXRUNTIME = "onnxruntime<1.19" if sys.version_info < (3, 11) else "onnxruntime>=1.32"
_JETSON_HINTS = {
    "cv2": f"run `sudo apt install nvidia-opencv`, {_SYSTEM_PACKAGES}; pip's OpenCV cannot open CSI cameras",
    "numpy": "run `pip install 'numpy<2'`",
    "onnxruntime": f"run `pip install '{_JETSON_ONNXRUNTIME}' 'numpy<2'`; "
    "1.19 to 1.23 abort when a power mode takes CPU cores offline",
    "pycuda": "run `sudo apt install nvidia-cuda-dev python3-dev`, then "
    "`PATH=/usr/local/cuda/bin:$PATH pip install pycuda 'numpy<2'`; it needs nvcc on PATH to find cuda.h",
    "tensorrt": f"run `sudo apt install python3-libnvinfer`, {_SYSTEM_PACKAGES}; pip's TensorRT has no Jetson build",
    "torch": "convert the checkpoint to ONNX on a workstation, and bring the ONNX file here",
}
_DLA_COMPILER_HINT = (
    "run `sudo apt install nvidia-l4t-dla-compiler` on the JetPack 6 host; "
    "a container also needs `--runtime nvidia`, and an image for the host's JetPack"
)
JETSON_GPU_ACCESS_HINT = (
    "add this user to the `video` and `render` groups; "
    'in Docker, pass `--runtime nvidia --group-add "$(stat -c %g /dev/dri/renderD128)"`'
)


def get_install_hint(package: str, on_jetson: bool = False) -> str:
    """Return instructions for installing `package` on this machine, or on a Jetson if `on_jetson`."""
    default_hint = _HINTS.get(package, "run `edgepose doctor`")
    if not on_jetson and get_jetpack_version() is None:
        return default_hint
    # Without the pin, pip may upgrade to NumPy 2, which breaks JetPack's OpenCV.
    return _JETSON_HINTS.get(package) or re.sub(r"(pip install [\w-]+)", r"\1 'numpy<2'", default_hint)


def get_preload_hint(failure: str) -> str | None:
    """Return the fix if the message `failure` says that a library could not get static thread-local storage."""
    library = re.search(r"([^\s(]+): cannot allocate memory in static TLS block", failure)
    if library is None:
        return None
    preloaded = [*os.environ.get("LD_PRELOAD", "").split(), library[1]]
    return f"run `export LD_PRELOAD={':'.join(preloaded)}` first"


def get_load_failure_hint(failure: str) -> str | None:
    """Return the fix if the message `failure` names a shared-library problem that a reinstall would not solve."""
    return _DLA_COMPILER_HINT if "libnvdla_compiler.so" in failure else get_preload_hint(failure)


@contextmanager
def wrap_import_errors() -> Iterator[None]:
    """Convert a third-party `ImportError` into a `MissingDependencyError` with an installation hint."""
    try:
        yield
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        if package == "edgepose":
            raise
        hint = get_load_failure_hint(str(error)) or get_install_hint(package)
        raise MissingDependencyError(
            f"cannot import {package or 'a dependency'} ({get_first_line(error)}): {hint}"
        ) from error
