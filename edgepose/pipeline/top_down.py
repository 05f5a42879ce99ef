"""The two-stage top-down pipeline: a person detector, and then a pose network on each box."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Sequence

import numpy as np

from edgepose.backends.runner import Runner
from edgepose.core.arrays import Array, Size
from edgepose.core.frames import InputFrame, check_frames
from edgepose.core.letterbox import Letterbox
from edgepose.core.networks import Networks
from edgepose.core.poses import MAX_PEOPLE, Poses
from edgepose.core.scoring import ScoringRule
from edgepose.decoders.nms import apply_pose_nms
from edgepose.errors import InputError, ModelError
from edgepose.pipeline.base import PosePipeline
from edgepose.pipeline.single_network import Pipeline
from edgepose.pipeline.tiling import merge_tile_detections

_MIN_KEYPOINTS = 3
COCO_MAX_DETECTIONS = 20  # per image, in the keypoint metric


class TopDownPipeline(PosePipeline):
    """Run `detector`, then `pose_stage`, and combine their scores by `ScoringRule`."""

    def __init__(self, detector: Pipeline, pose_stage: Pipeline, max_pose_crops: int | None = None) -> None:
        if pose_stage.spec.multi_person:
            raise ModelError(
                f"detector requires a top-down model, but model has decoder={pose_stage.spec.decoder!r} "
                "and multi_person=True; remove detector"
            )
        if not detector.spec.multi_person:
            raise ModelError("the detector is a top-down model; use YOLOX, a multi-person model or 'bundled'")
        if max_pose_crops is not None and detector.spec.skeleton.joints != pose_stage.spec.skeleton.joints:
            raise InputError("refine requires a detector with the pose network's keypoints; remove refine")
        self.detector = detector
        self.pose_stage = pose_stage
        self.spec = detector.spec
        self.max_pose_crops = max_pose_crops
        self._scoring = ScoringRule.from_specs(detector.spec, pose_stage.spec)
        self.threshold = self._scoring.default_threshold
        self._max_crop_count = MAX_PEOPLE if max_pose_crops is None else max_pose_crops
        self.max_box_count: int | None = None  # if set, only this many of the best boxes get poses
        self._fused_runners = (detector.runner, pose_stage.runner)
        self._fused = detector.runner.fuse(pose_stage.runner)
        # Load the kernel before the first frame.
        apply_pose_nms(Poses.empty(pose_stage.spec.skeleton), pose_stage.spec.nms_oks)

    @property
    def stages(self) -> Networks[Pipeline]:
        return Networks(self.detector, self.pose_stage)

    @property
    def is_fused(self) -> bool:
        """Whether a frame runs as one launch. Tiles and test-time augmentation need the host between the networks."""
        has_same_runners = (self.detector.runner, self.pose_stage.runner) == self._fused_runners
        needs_host = self.detector.tiling is not None or self.max_box_count is not None
        return self._fused is not None and has_same_runners and not needs_host

    def copy(self, threads: int, many_shapes: bool) -> TopDownPipeline:
        return TopDownPipeline(
            self.detector.copy(threads, many_shapes), self.pose_stage.copy(threads, many_shapes), self.max_pose_crops
        )

    def batch(
        self, frames: Sequence[Any], boxes: Sequence[Any] | None = None, threshold: float = 0.0, color: str = "bgr"
    ) -> list[Poses]:
        """Return the poses of each of `frames`, with the crops batched across frames."""
        if boxes is not None:
            return self.pose_stage.batch(frames, boxes, color=color)
        frames, rgb = check_frames(frames, color)
        if self.is_fused:
            return [self._estimate_fused(frame, threshold, rgb) for frame in frames]
        return self._estimate_in_stages(frames, threshold, rgb)

    def _estimate_in_stages(self, frames: Sequence[InputFrame], threshold: float, rgb: bool) -> list[Poses]:
        detector = self.detector
        pose_stage = self.pose_stage
        detector_threshold = self._scoring.get_detector_threshold(threshold)
        detections = detector.detect_people(frames, detector_threshold, rgb, self._max_crop_count)
        filtered = [
            self._filter_empty_boxes(self._limit_detections(frame_detections)) for frame_detections in detections
        ]
        crop_poses = pose_stage.estimate_batch_in_boxes(frames, [boxes for _, boxes in filtered], rgb)
        return [
            self._select_poses(
                self._append_detector_poses(poses, frame_detections),
                frame_detections.scores,
                frame_detections.classes,
                threshold,
            )
            for (frame_detections, _), poses in zip(filtered, crop_poses)
        ]

    def _estimate_fused(self, frame: InputFrame, threshold: float, rgb: bool) -> Poses:
        assert self._fused is not None
        detector = self.detector
        pose_stage = self.pose_stage
        letterbox = Letterbox.fit(frame.shape[:2], detector.spec)
        detector_threshold = self._scoring.get_detector_threshold(threshold)
        with detector.lock_runner(), pose_stage.lock_runner():
            uploaded = self._fused.load_frame(frame, letterbox, rgb, detector_threshold)
            detector.on_step("pre-processing")
            result = self._fused.run(self._max_crop_count)
            detector.on_step("network")
            if result is None:  # a NaN: rerun in stages, to report which network produced it
                return self._estimate_in_stages([frame], threshold, rgb)[0]
            box_scores = result.box_scores
            poses = pose_stage.complete_poses(uploaded, result.boxes[: self._max_crop_count], rgb, result.poses)
            if len(poses) < len(box_scores):  # people beyond `max_pose_crops` keep the detector's keypoints
                detections = detector.family.decode(detector.runner.get_raw_outputs(), letterbox, detector_threshold)
                filtered, _ = self._filter_empty_boxes(detections)
                box_scores = np.concatenate([box_scores[: len(poses)], filtered.scores[len(poses) :]])
                poses = self._append_detector_poses(poses, filtered)
        return self._select_poses(poses, box_scores, None, threshold)

    def _limit_detections(self, detections: Poses) -> Poses:
        """Return the best `max_box_count` of `detections`, as each costs a pass of the pose network."""
        if self.max_box_count is None:
            return detections
        return detections[np.argsort(-detections.scores, kind="stable")[: self.max_box_count]]

    def _filter_empty_boxes(self, detections: Poses) -> tuple[Poses, Array]:
        """Return the `detections` with non-empty boxes, and the first `max_pose_crops` of those boxes."""
        boxes = self.detector.family.person_boxes(detections)
        has_area = np.asarray((boxes[:, 2:] > boxes[:, :2]).all(1))
        if not has_area.all():
            detections = detections[has_area]
            boxes = boxes[has_area]
        return detections, boxes[: self.max_pose_crops].astype(float)

    def _append_detector_poses(self, poses: Poses, detections: Poses) -> Poses:
        """Append the `detections` that got no crop, scored at the threshold so that `max_pose_crops` drops nobody."""
        if len(poses) >= len(detections):
            return poses
        pose_stage = self.pose_stage
        uncropped = detections[len(poses) :]
        has_skeleton = (uncropped.keypoint_scores > 0).sum(1) >= min(_MIN_KEYPOINTS, len(pose_stage.spec.skeleton))
        scores = self._scoring.uncropped_pose_score * has_skeleton
        return Poses.concatenate([poses, replace(uncropped, scores=scores)])

    def _select_poses(self, poses: Poses, box_scores: Array, classes: Array | None, threshold: float) -> Poses:
        """Combine the two networks' scores, and return the distinct poses that reach `threshold`."""
        spec = self.pose_stage.spec
        scores = poses.scores * box_scores**self._scoring.box_score_power
        poses = Poses(poses.keypoints, poses.keypoint_scores, scores, poses.boxes, None, poses.skeleton, classes)
        if self.detector.tiling is not None:  # the detector's coarse keypoints can hide duplicates across tiles
            poses = poses[poses.scores >= threshold]
            poses = merge_tile_detections(poses, is_truncated=np.zeros(len(poses), bool))
        return apply_pose_nms(poses, spec.nms_oks, poses.keypoint_scores, threshold)

    def close(self) -> None:
        for stage in self.stages:
            stage.close()


def build_pipeline(runners: Sequence[Runner], max_pose_crops: int | None = None) -> PosePipeline:
    """Create the pipeline for `runners`, one per network. `max_pose_crops` applies only to a two-network model."""
    stages = Networks.from_iterable(runners).map(Pipeline)
    return stages.first if stages.pose is None else TopDownPipeline(stages.first, stages.pose, max_pose_crops)


def warm_up_model(model: PosePipeline, size: Size) -> None:
    """Run a blank frame of `size` (height, width). A top-down model has one input size, which is already warm."""
    if model.spec.multi_person:
        model(np.full((*size, 3), model.spec.pad_value, np.uint8), None, model.threshold)
