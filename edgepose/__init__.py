"""Human pose estimation for Jetson-class devices."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from edgepose.errors import (
    BackendError,
    EdgePoseError,
    EngineMismatchError,
    InputError,
    MissingDependencyError,
    ModelError,
    NonFiniteOutputError,
    OutputError,
    TrainingError,
    VerificationError,
)

if TYPE_CHECKING:
    from edgepose.analytics.angles import joint_angles
    from edgepose.analytics.depth import joints_3d
    from edgepose.analytics.distance import estimate_distances
    from edgepose.analytics.events import PoseEvent
    from edgepose.analytics.falls import FallDetector
    from edgepose.analytics.gestures import RaisedHandDetector, WaveDetector
    from edgepose.analytics.monitor import EventMonitor
    from edgepose.analytics.offline_smoothing import smooth_tracks
    from edgepose.analytics.repetitions import RepetitionCounter
    from edgepose.conversion.convert import convert
    from edgepose.core.poses import Joint, Person, Poses
    from edgepose.core.skeletons import Skeleton
    from edgepose.core.spec import ModelSpec
    from edgepose.decoders import FAMILIES
    from edgepose.decoders.base import Family
    from edgepose.media.drawing import draw
    from edgepose.media.face_blur import FaceBlur
    from edgepose.media.images.reading import read_image
    from edgepose.runtime.estimator import PoseEstimator
    from edgepose.tracking.events import TrackEvent
    from edgepose.tracking.tracker import Tracker

__version__ = "0.1.0"

# ONNX Runtime reads this when it loads, whichever of our dependencies imports it first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `import edgepose` and `--help` do not wait for Numba and OpenCV.
_LAZY_MODULES = {
    "EventMonitor": "analytics.monitor",
    "FAMILIES": "decoders",
    "FaceBlur": "media.face_blur",
    "FallDetector": "analytics.falls",
    "Family": "decoders.base",
    "Joint": "core.poses",
    "ModelSpec": "core.spec",
    "Person": "core.poses",
    "PoseEstimator": "runtime.estimator",
    "PoseEvent": "analytics.events",
    "Poses": "core.poses",
    "RaisedHandDetector": "analytics.gestures",
    "RepetitionCounter": "analytics.repetitions",
    "Skeleton": "core.skeletons",
    "TrackEvent": "tracking.events",
    "Tracker": "tracking.tracker",
    "WaveDetector": "analytics.gestures",
    "convert": "conversion.convert",
    "draw": "media.drawing",
    "estimate_distances": "analytics.distance",
    "joint_angles": "analytics.angles",
    "joints_3d": "analytics.depth",
    "read_image": "media.images.reading",
    "smooth_tracks": "analytics.offline_smoothing",
}

__all__ = [
    "FAMILIES",
    "BackendError",
    "EdgePoseError",
    "EngineMismatchError",
    "EventMonitor",
    "FaceBlur",
    "FallDetector",
    "Family",
    "InputError",
    "Joint",
    "MissingDependencyError",
    "ModelError",
    "ModelSpec",
    "NonFiniteOutputError",
    "OutputError",
    "Person",
    "PoseEstimator",
    "PoseEvent",
    "Poses",
    "RaisedHandDetector",
    "RepetitionCounter",
    "Skeleton",
    "TrackEvent",
    "Tracker",
    "TrainingError",
    "VerificationError",
    "WaveDetector",
    "convert",
    "draw",
    "estimate_distances",
    "joint_angles",
    "joints_3d",
    "read_image",
    "smooth_tracks",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'edgepose' has no attribute {name!r}")
    from edgepose._system.dependencies import wrap_import_errors

    with wrap_import_errors():
        value = getattr(importlib.import_module(f"edgepose.{_LAZY_MODULES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
