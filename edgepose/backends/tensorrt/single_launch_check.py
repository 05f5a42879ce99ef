"""Validation of the single launch against the host decoders, per device and engine pair, before it is used."""

from __future__ import annotations

import logging
from contextlib import closing
from dataclasses import replace
from enum import Enum
from typing import Collection, Iterator, Protocol, Sequence

import numpy as np

from edgepose.backends.tensorrt import path_checks
from edgepose.backends.tensorrt.device_runner import DeviceRunner
from edgepose.backends.tensorrt.path_checks import LANDSCAPE_SIZE, PORTRAIT_SIZE
from edgepose.backends.tensorrt.shared_engine import SharedEngine
from edgepose.backends.tensorrt.single_launch import SingleLaunch, supports_single_launch
from edgepose.core.arrays import Floats, Pixels
from edgepose.core.crops import Crops
from edgepose.core.letterbox import Letterbox
from edgepose.core.yuv import to_bgr
from edgepose.decoders.centroid.person_detector import PersonDetectorFamily
from edgepose.decoders.pose_network import PoseNetworkFamily
from edgepose.errors import BackendError

log = logging.getLogger(__name__)

PATH_NAME = "the single launch"
# The first case sets the batch size. A graph is then captured, replayed, and replayed again after another shape.
_TEST_CASES = (
    (LANDSCAPE_SIZE, "bgr"),
    (LANDSCAPE_SIZE, "rgb"),
    (LANDSCAPE_SIZE, "nv12"),
    (LANDSCAPE_SIZE, "i420"),
    (PORTRAIT_SIZE, "nv12"),
    (LANDSCAPE_SIZE, "bgr"),
)
_CROP_COUNT = 2
_THRESHOLD = 1e-6  # so that a model for hands or animals also detects boxes in these images


class CheckableRunner(DeviceRunner, Protocol):
    """A `DeviceRunner` that also gives its identity, for the cache of results, and its tensors, for comparison."""

    engine: SharedEngine | None

    @property
    def fast_paths(self) -> Collection[Enum]: ...
    def run(self) -> Sequence[Floats]: ...
    def download_inputs(self) -> Sequence[Pixels]: ...
    def get_raw_outputs(self) -> Sequence[Floats]: ...


def create_single_launch(detector: CheckableRunner, pose_network: CheckableRunner) -> SingleLaunch | None:
    """Fuse `detector` and `pose_network`, or return None if they are unsupported or fail validation."""
    if not supports_single_launch(detector, pose_network):
        return None
    assert detector.engine is not None and pose_network.engine is not None
    errors = detector.engine.single_launch_errors  # shared, so that workers neither validate nor warn again
    key = pose_network.engine.digest
    if key not in errors:
        errors[key] = validate_single_launch(detector, pose_network)
        if errors[key]:
            message = "running %s without %s, which failed a check on this device: %s"
            log.warning(message, detector.engine.source, PATH_NAME, errors[key])
    return None if errors[key] else SingleLaunch(detector, pose_network)


def validate_single_launch(detector: CheckableRunner, pose_network: CheckableRunner) -> str:
    """Return the validation error of the single launch of `detector` and `pose_network`, or "" if it passes."""

    def validate() -> dict[str, BackendError | str]:
        try:
            with closing(SingleLaunch(detector, pose_network, _THRESHOLD)) as launch:
                return {PATH_NAME: next(_find_mismatches(launch, detector, pose_network), "")}
        except BackendError as error:
            return {PATH_NAME: path_checks.detach_error(error)}

    settings = [
        (runner.engine and runner.engine.digest, runner.spec.to_json(), [path.value for path in runner.fast_paths])
        for runner in (detector, pose_network)
    ]
    return path_checks.run_cached_validation(validate, [PATH_NAME], b"", settings)[PATH_NAME]


def _find_mismatches(launch: SingleLaunch, detector: CheckableRunner, pose_network: CheckableRunner) -> Iterator[str]:
    """Yield each stage's mismatch with the host. Both read the device's intermediates, so errors do not add up."""
    box_decoder = PersonDetectorFamily(replace(detector.spec, candidate_threshold=0.0))
    keypoint_decoder = PoseNetworkFamily(pose_network.spec)
    for index, (size, pixel_format) in enumerate(_TEST_CASES):
        frame = path_checks.load_sample_frame(index, size, pixel_format)
        rgb = pixel_format == "rgb"
        letterbox = Letterbox.fit(size, detector.spec)
        launch.load_frame(frame, letterbox, rgb, _THRESHOLD)
        result = launch.run(_CROP_COUNT)

        (detector_input,) = detector.download_inputs()
        expected_input = np.empty_like(detector_input)
        letterbox.fill(expected_input[0], to_bgr(frame), rgb)
        if not path_checks.are_pixels_close(expected_input, detector_input):
            yield "the detector's input differs from OpenCV's"
        maps = [output.copy() for output in detector.get_raw_outputs()]
        if result is None:
            if all(np.isfinite(output).all() for output in (*maps, *pose_network.get_raw_outputs())):
                yield "finite outputs were reported as NaN or infinity"
            continue  # a model error, which the pipeline reports
        if not path_checks.are_outputs_close(detector.run(), maps):
            yield "the detector's output differs from that of a separate launch"
        expected = box_decoder.detect(maps, letterbox, _THRESHOLD, len(result.boxes))
        expected = expected[np.flatnonzero((expected.boxes[:, 2:] > expected.boxes[:, :2]).all(1))]
        if not (
            path_checks.are_scores_close(expected.scores, result.box_scores)
            and path_checks.are_positions_close(expected.boxes, result.boxes)
        ):
            yield "the boxes differ from those that the CPU decodes"

        count = len(result.poses)
        if not count:
            continue
        crops = Crops(result.boxes[:count].astype(float), pose_network.spec)
        crop_input = pose_network.download_inputs()[0][:count]
        expected_input = np.empty_like(crop_input)
        crops.fill([expected_input], to_bgr(frame), rgb)
        if not path_checks.are_pixels_close(expected_input, crop_input):
            yield "the crops differ from OpenCV's"
        maps = [pose_network.get_raw_outputs()[0][:count].copy()]
        if not path_checks.are_outputs_close([pose_network.run()[0][:count]], maps):
            yield "the pose network's output differs from that of a separate launch"
        if not path_checks.are_poses_close(keypoint_decoder.decode(maps, crops, 0.0), result.poses):
            yield "the keypoints differ from those that the CPU decodes"
