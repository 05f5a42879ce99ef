"""Checks of edgepose's dependencies. This module imports none of them."""

from __future__ import annotations

import importlib.metadata
import platform
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Iterator, Mapping

from edgepose._system.dependencies import JETSON_GPU_ACCESS_HINT, get_install_hint, get_load_failure_hint
from edgepose._system.jetpack import get_jetpack_version
from edgepose.backends import BACKENDS
from edgepose.cli.probes import probe_in_subprocess
from edgepose.model_files.paths import CUDA_KERNELS

_RUNTIME_MODULES = {
    "numpy": "arrays",
    "numba": "decoding",
    "cv2": "images and video",
    "PIL": "reading images (Pillow)",
    "av": "video files and network cameras (PyAV)",
    "onnxruntime": "running on the CPU",
}
# Checked through package metadata only, which saves one subprocess per package.
_RUNTIME_DISTRIBUTIONS = {
    "protobuf": "reading ONNX files",
    "tqdm": "progress bars",
    **({"tomli": "recipes"} if sys.version_info < (3, 11) else {}),
}
# Checked by import, because an installed native extension can still fail to load.
_OPTIONAL_NATIVE_MODULES = {
    "pi_heif": "HEIC images",
    **({"pillow_avif": "AVIF images"} if sys.version_info < (3, 9) else {}),
    "aiohttp": "`serve`",
}
_OPTIONAL_DISTRIBUTIONS = {
    "prometheus_client": "`serve`",
    "matplotlib": "`eval`'s plots",
    "onnx": "`convert`, and building engines",
    "torch": "checkpoints and `train`",
    "tensorboard": "`train`",
    "pycocotools": "`eval` and `train`",
    "motmetrics": "`eval` on MOT labels",
    "scipy": "MPII and LSP labels",
    "yaml": "YOLO-pose labels",
    "rosbags": "ROS bags",
}
_DISTRIBUTION_NAMES = {"yaml": "PyYAML", "prometheus_client": "prometheus-client"}


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str
    purpose: str = ""
    install_hint: str = ""
    essential: bool = False


def diagnose_installation() -> list[Finding]:
    jetpack = get_jetpack_version()
    machine = f"JetPack {jetpack}" if jetpack else "not a Jetson"
    findings = [
        Finding(
            "machine", jetpack != 4, f"{machine}, {platform.machine()}, Python {platform.python_version()}",
            "TensorRT 8.5 or later", "flash JetPack 5.1 or later; the Nano and TX2 cannot run it", jetpack == 4,
        )
    ]  # fmt: skip

    modules = {**_RUNTIME_MODULES, **_OPTIONAL_NATIVE_MODULES}
    native_checks = [(name, purpose, get_install_hint(name)) for name, purpose in modules.items()]
    if jetpack:
        gstreamer_hint = (
            f"run `pip uninstall opencv-python opencv-python-headless`; if none is left, {get_install_hint('cv2')}"
        )
        native_checks.append(("GStreamer", "CSI cameras", gstreamer_hint))
    driver_hint = JETSON_GPU_ACCESS_HINT if jetpack else "install NVIDIA's driver"
    native_checks += [
        ("tensorrt", "engines", get_install_hint("tensorrt")),
        ("pycuda", "running engines", get_install_hint("pycuda")),
        ("GPU", "running engines", f"install pycuda, and {driver_hint}"),
    ]
    with ThreadPoolExecutor() as pool:
        findings += pool.map(lambda row: _probe_dependency(*row), native_checks)
    if jetpack:
        findings += _check_jetson_versions({finding.name: finding.detail for finding in findings if finding.ok})

    findings.append(
        Finding(
            "CUDA kernels", CUDA_KERNELS.is_file(), "built" if CUDA_KERNELS.is_file() else "not built",
            "frames in GPU memory", "install edgepose again, with cmake and /usr/local/cuda/bin on PATH",
        )
    )  # fmt: skip
    probed_names = {finding.name for finding in findings}
    backends = {
        name: backend.purpose
        for name, backend in BACKENDS.items()
        if name not in probed_names and backend.is_auto_candidate()
    }
    distributions = {**_RUNTIME_DISTRIBUTIONS, **_OPTIONAL_DISTRIBUTIONS, **backends}
    return findings + [_check_distribution(name, purpose) for name, purpose in distributions.items()]


def _probe_dependency(name: str, purpose: str, default_hint: str) -> Finding:
    is_working, detail = probe_in_subprocess(name)
    hint = "" if is_working else get_load_failure_hint(detail) or default_hint
    return Finding(name, is_working, detail, purpose, hint, name in _RUNTIME_MODULES)


def _check_distribution(name: str, purpose: str) -> Finding:
    """Check `name` through its package metadata, which avoids a slow import."""
    try:
        return Finding(name, True, importlib.metadata.version(_DISTRIBUTION_NAMES.get(name, name)), purpose)
    except importlib.metadata.PackageNotFoundError:
        return Finding(name, False, "not installed", purpose, get_install_hint(name), name in _RUNTIME_DISTRIBUTIONS)


def _check_jetson_versions(versions: Mapping[str, str]) -> Iterator[Finding]:
    """Yield findings on `versions`, by package name, that import but break other features on a Jetson."""
    for name, package, purpose, unsafe_pattern in (
        ("NumPy 1", "numpy", "JetPack's OpenCV", r"[2-9]\."),
        ("power modes", "onnxruntime", "running with CPU cores offline", r"1\.(19|2[0-3])\."),
    ):
        if package in versions:
            is_safe = not re.match(unsafe_pattern, versions[package])
            yield Finding(
                name,
                is_safe,
                f"{package} is {versions[package]}",
                purpose,
                "" if is_safe else get_install_hint(package),
            )
