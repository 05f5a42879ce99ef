"""Scoring a checkpoint on the validation images, and setting its default thresholds from the same poses."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Mapping, Sequence

import numpy as np

from edgepose.core.arrays import Array
from edgepose.core.poses import Poses
from edgepose.datasets.labels import Labels
from edgepose.evaluation.coco import compute_coco_scores
from edgepose.evaluation.predictions import predict_poses
from edgepose.networks.checkpoint import Checkpoint
from edgepose.networks.runner import TorchRunner
from edgepose.pipeline.base import PosePipeline
from edgepose.pipeline.single_network import Pipeline
from edgepose.pipeline.top_down import TopDownPipeline
from edgepose.training.matching import MIN_OKS, Matches, match_poses
from edgepose.training.thresholds import choose_threshold, choose_threshold_by_recall, lower_threshold

_MIN_PERSON_COUNT = 50  # a smaller validation set is supplemented with training images, for the thresholds only
_MAX_SECOND_PASS_IMAGES = 150


@dataclass(frozen=True)
class ValidationResult:
    ap: float  # in percent; it ranks checkpoints
    scores: Mapping[str, float | None]  # for TensorBoard
    thresholds: Sequence[float]  # one for each network
    summary: str  # the default threshold, with its precision and recall


class _RecordingPipeline(Pipeline):
    """Keeps the last frame's detections, because a cascade returns only the product of its two scores."""

    def detect_people(self, *arguments: Any, **options: Any) -> list[Poses]:
        detections = super().detect_people(*arguments, **options)
        self._detections = detections[-1]
        return detections

    def get_box_scores(self, boxes: Array) -> Array:
        """Return the score of the detection that each of the (N, 4) `boxes` came from."""
        if not len(boxes):
            return np.zeros(0)
        distances = np.abs(boxes[:, None] - self.family.person_boxes(self._detections)).sum(2)
        return np.asarray(self._detections.scores[distances.argmin(1)])


class Validator:
    def __init__(self, validation: Labels, training: Labels, start: Checkpoint) -> None:
        """`validation` may be `training` itself. `start` supplies the thresholds from before the run."""
        self._initial_thresholds = start.parts.map(lambda part: part.spec.threshold)
        self._is_held_out = validation is not training
        self._supplement = _select_supplement(validation, training)
        self._labels = validation
        if start.refiner:  # the pose network trains on person boxes, and MPII's windows are much wider
            self._labels = validation.with_people(lambda person: replace(person, window=None))

    def validate(self, checkpoint: Checkpoint) -> ValidationResult:
        """Score `checkpoint`, and choose the thresholds that it should be saved with."""
        parts = checkpoint.with_thresholds(self._initial_thresholds).parts
        runners = parts.map(lambda part: TorchRunner(part.network, part.spec))
        model: PosePipeline = _RecordingPipeline(runners.first)
        if runners.pose is not None:
            model = TopDownPipeline(model.stages.first, Pipeline(runners.pose))

        labels = self._labels
        if checkpoint.refiner and not labels.is_exhaustively_annotated:
            # AP measures the pose network on the annotated boxes, but the thresholds apply to the whole cascade.
            predictions = predict_poses(labels, model, needs_boxes=True)
            stride = math.ceil(len(labels.images) / _MAX_SECOND_PASS_IMAGES)
            _, matches = _predict_and_match(model, labels.with_images(labels.images[::stride]))
        else:
            predictions, matches = _predict_and_match(model, labels)
        all_scores = compute_coco_scores(labels, predictions)
        scores = {name: all_scores[name] for name in ("AP", "AP50", "AP_medium", "AP_large")}

        all_matches = matches
        if self._supplement.images:
            all_matches = Matches.concatenate([matches, _predict_and_match(model, self._supplement)[1]])
        if model.spec.multi_person and labels.is_exhaustively_annotated:
            threshold = choose_threshold(all_matches, model.threshold, self._is_held_out)
        else:
            threshold = choose_threshold_by_recall(all_matches, model.threshold)
        thresholds = [threshold]
        box_threshold = 0.0
        if checkpoint.refiner:
            is_detected = all_matches.is_true & (all_matches.scores >= threshold)
            box_threshold = lower_threshold(all_matches.box_scores[is_detected], self._initial_thresholds.first)
            box_factor = box_threshold**checkpoint.refiner.spec.box_score_power
            # `ScoringRule.default_threshold` is the product of `box_factor` and the pose network's threshold.
            threshold = min(threshold, box_factor)
            thresholds = [box_threshold, threshold / box_factor if box_factor else self._initial_thresholds.last]

        is_returned = (matches.scores >= threshold) & (matches.box_scores >= box_threshold)
        true_count = int(matches.is_true[is_returned].sum())
        precision = 100 * true_count / max(1, int(is_returned.sum()))
        recall = 100 * true_count / max(1, matches.person_count)
        summary = (
            f"the default threshold {threshold:.3f}: precision {precision:.1f}%, recall {recall:.1f}% "
            f"({true_count} of {matches.person_count} validation people at OKS {MIN_OKS}"
            f"{'' if model.spec.multi_person else ', in the labelled boxes'})"
        )
        scores.update(threshold=threshold, precision=precision, recall=recall)
        return ValidationResult(scores["AP"] or 0.0, scores, thresholds, summary)


def _select_supplement(validation: Labels, training: Labels) -> Labels:
    """Return enough `training` images, in a fixed random order, to bring `validation` to `_MIN_PERSON_COUNT` people."""
    person_count = sum(len(image.scored_people) for image in validation.images)
    images = []
    for index in np.random.default_rng(0).permutation(len(training.images)):
        if validation is training or person_count >= _MIN_PERSON_COUNT:
            break
        images.append(training.images[index])
        person_count += len(training.images[index].scored_people)
    return training.with_images(images)


def _predict_and_match(model: PosePipeline, labels: Labels) -> tuple[list[Poses], Matches]:
    """Run `model` at threshold 0 on `labels`' images. A top-down model gets the labelled boxes."""
    box_scores = []

    def estimate_poses(frame: Any, boxes: Any) -> Poses:
        poses = model(frame, boxes)
        detector = model.stages.first
        assert isinstance(detector, _RecordingPipeline)
        box_scores.append(np.ones(len(poses)) if detector is model else detector.get_box_scores(poses.boxes))
        return poses

    predictions = predict_poses(labels, estimate_poses, needs_boxes=not model.spec.multi_person)
    per_image = zip(labels.images, predictions, box_scores)
    return predictions, Matches.concatenate(
        [match_poses(*values, labels.is_exhaustively_annotated) for values in per_image]
    )
