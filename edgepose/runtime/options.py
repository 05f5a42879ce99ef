"""The arguments of `PoseEstimator` and `Tracker`, as the command line and the ROS node offer them."""

from __future__ import annotations

from typing import NamedTuple

from edgepose.backends import BACKENDS

COMPUTE_PRECISIONS = ("auto", "fp32")


class Option(NamedTuple):
    kind: type
    metavar: str
    help: str
    is_path: bool = False


ESTIMATOR_OPTIONS = {
    "model": Option(str, "FILE|NAME", "An .engine, .onnx or checkpoint file. The default is the bundled model.", True),
    "recipe": Option(str, "FILE|NAME", "A TOML recipe that describes another project's model.", True),
    "detector": Option(str, "FILE|NAME", "Finds a top-down model's boxes. For people, the default is 'bundled'.", True),
    "detector_recipe": Option(str, "FILE|NAME", "A TOML recipe that describes the detector.", True),
    "hands": Option(str, "FILE|NAME", "A top-down hand model, which adds 21 keypoints at each wrist.", True),
    "hands_recipe": Option(str, "FILE|NAME", "A TOML recipe that describes the hand model.", True),
    "threshold": Option(float, "SCORE", "The lowest person score to keep, from 0 to 1."),
    "refine": Option(int, "N", "Refine at most this many people per frame. The others keep the detector's keypoints."),
    "tile": Option(int, "PIXELS", "Also search in tiles this large, for small people."),
    "backend": Option(str, "|".join(["auto", *BACKENDS]), "The inference library. The default is the fastest here."),
    "precision": Option(str, "|".join(COMPUTE_PRECISIONS), "fp32 forbids FP16, bfloat16 and INT8."),
}

# An option that is not given is not passed, so the defaults are those of `Tracker`.
TRACKER_OPTIONS = {
    "max_age": Option(float, "SECONDS", "A person keeps their id through an absence of up to this long."),
    "smooth": Option(bool, "", "--no-smooth tracks without smoothing the keypoints."),
    "min_cutoff": Option(float, "HZ", "The smoothing's cutoff at rest. Lower it for steadier keypoints."),
    "beta": Option(float, "GAIN", "How quickly the cutoff rises with motion. Raise it to follow smaller motion."),
}
