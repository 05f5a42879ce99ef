"""`edgepose eval`."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, Mapping, Sequence

import click

from edgepose._system.output_kinds import PLOT
from edgepose.cli.options import (
    PATH,
    add_estimator_options,
    add_tracker_options,
    classes_option,
    images_option,
    json_option,
    list_model_inputs,
    pop_tracker_settings,
    write_report,
)
from edgepose.cli.outputs import OutputPath, check_outputs
from edgepose.errors import InputError, OutputError

if TYPE_CHECKING:
    from edgepose.core.poses import Poses
    from edgepose.datasets.labels import Labels
    from edgepose.evaluation.predictions import Estimate
    from edgepose.runtime.estimator import PoseEstimator

log = logging.getLogger(__name__)

_METRICS = ("coco", "pckh", "pck", "mpii-map", "lowres", "tracking")


def _parse_floats(context: click.Context, option: click.Parameter, text: str | None) -> list[float]:
    try:
        return [float(part) for part in text.split(",")] if text else []
    except ValueError as error:
        raise click.BadParameter(f"must be comma-separated numbers, such as 0.7,1,1.3, got {text!r}") from error


@click.command("eval")
@click.option("--labels", "labels_path", type=PATH, required=True, help="COCO, YOLO-pose, MPII, LSP or MOT labels.")
@images_option
@classes_option
@add_estimator_options("hands", "hands_recipe")
@add_tracker_options
@click.option("--predictions", type=PATH, help="Score these COCO, MPII or MOT results instead of a model.")
@click.option("--metric", type=click.Choice(_METRICS), help="The default is tracking for MOT labels, and else coco.")
@click.option("--split", type=click.Choice(["train", "val"]), default="val", help="For labels with both splits.")
@click.option("--boxes", type=PATH, help="A COCO detections file. A top-down model otherwise gets the labelled boxes.")
@click.option("--flip", is_flag=True, help="Average with the horizontally flipped image.")
@click.option(
    "--test-scales",
    "scales",
    callback=_parse_floats,
    metavar="0.7,1,1.3",
    help="Average over these input scales.",
)
@click.option("--plot", type=OutputPath(PLOT), metavar="OUT.png", help="For lowres: plot AP against size.")
@json_option
def evaluate(
    labels_path: Path,
    images: Path | None,
    classes: Sequence[str],
    predictions: Path | None,
    metric: str | None,
    split: str,
    plot: Path | None,
    json_path: Path | None,
    **options: Any,
) -> None:
    """Score a model, or a file of predictions, against labels.

    MOT labels are a gt.txt, a sequence's directory or a directory of sequences. Only they take --threshold and the
    tracker's options.
    """
    from edgepose.datasets.formats import read_labels
    from edgepose.datasets.mot_sequences import is_mot_path, read_sequences
    from edgepose.datasets.results import read_predictions

    metric = metric or ("tracking" if is_mot_path(labels_path) else "coco")
    tracker_settings = pop_tracker_settings(options)
    if plot is not None and (metric != "lowres" or plot.suffix.lower() not in (".png", ".svg", ".pdf")):
        raise OutputError(f"--plot requires --metric lowres and a .png, .svg or .pdf path, got {metric} and {plot}")
    if (metric == "tracking") != is_mot_path(labels_path):
        raise InputError(
            f"--metric {metric} cannot score {labels_path}; "
            "tracking takes a MOT gt.txt or directory, and the other metrics take a file of keypoint labels"
        )
    if metric == "tracking":
        from edgepose.cli.evaluate_tracking import evaluate_tracking

        keypoint_options = [options.pop(name) for name in ("boxes", "flip", "scales")]
        if any(keypoint_options):
            raise InputError("--boxes, --flip and --test-scales do not apply to tracking; remove them")
        sequences = read_sequences(labels_path, images, classes)
        evaluate_tracking(sequences, predictions, json_path, tracker_settings, options)
        return
    if options.pop("threshold") is not None or tracker_settings:
        raise InputError(f"--threshold and the tracker's options apply only to MOT labels, got --metric {metric}")
    labels = read_labels(labels_path, images, split, classes)
    inputs = [labels_path, predictions, options["boxes"], *list_model_inputs(options), *labels.files]
    check_outputs([json_path, plot], inputs)
    labels.require_people()
    if predictions is None:
        scores = _score_model(labels, metric, **options)
    elif metric == "lowres" or any(value for name, value in options.items() if value != "auto"):
        raise InputError("--predictions runs no model; remove --metric lowres and model options (--model, --flip)")
    else:
        scores = _score_predictions(metric, labels, read_predictions(predictions, labels))
        log.info("%s", labels.format_summary())
    if plot is not None:
        from edgepose.evaluation.lowres import plot_lowres

        plot_lowres({Path(options["model"] or "bundled").name: scores}, plot)
    write_report({"metric": metric, "images": len(labels.images), **scores}, _format_scores(scores), json_path)


def _score_predictions(metric: str, labels: Labels, predictions: Sequence[Poses]) -> dict[str, Any]:
    from edgepose.evaluation.mpii_map import compute_mpii_map_scores
    from edgepose.evaluation.pck import compute_pck_scores, compute_pckh_scores

    _warn_about_keypoint_order(labels, predictions)
    if metric == "coco":
        from edgepose.evaluation.coco import compute_coco_scores

        return compute_coco_scores(labels, predictions)
    return {"pckh": compute_pckh_scores, "pck": compute_pck_scores, "mpii-map": compute_mpii_map_scores}[metric](
        labels, predictions
    )


def _warn_about_keypoint_order(labels: Labels, predictions: Sequence[Poses]) -> None:
    from edgepose.evaluation.keypoint_order import find_misordered_keypoints

    misordered = find_misordered_keypoints(labels, predictions)
    if len(misordered) > 1:
        label_index, predicted_index = next(iter(misordered.items()))
        names = labels.skeleton.joints
        log.warning(
            "%s seems to have its keypoints in another order than the predictions: %d of them lie at another "
            "keypoint, such as %s at the predicted %s; correct kpt_names, or the COCO category's keypoints",
            labels.source, len(misordered), names[label_index], names[predicted_index],
        )  # fmt: skip


def _score_model(
    labels: Labels, metric: str, boxes: Path | None, flip: bool, scales: Sequence[float], **options: Any
) -> dict[str, Any]:
    from edgepose.core.poses import Poses
    from edgepose.datasets.results import read_boxes
    from edgepose.evaluation.keypoint_subset import find_keypoint_subset, select_keypoints
    from edgepose.evaluation.predictions import predict_poses
    from edgepose.evaluation.tta import FlipTta, MultiScaleTta
    from edgepose.pipeline.top_down import COCO_MAX_DETECTIONS, TopDownPipeline
    from edgepose.runtime.estimator import PoseEstimator

    labels.require_images()
    if (boxes and options["detector"]) or (metric == "lowres" and (boxes or options["detector"])):
        raise InputError("choose one source of boxes: --boxes, --detector, or the labels, which lowres always uses")
    detections = None if boxes is None else read_boxes(boxes)
    with PoseEstimator(**options) as estimator:
        estimator.threshold = 0.0
        subset = None if metric == "lowres" else find_keypoint_subset(labels.skeleton, estimator.skeleton)
        if subset is None:
            labels = labels.remap_to_skeleton(estimator.skeleton, "the model")
        requests_detector = any(options[name] is not None for name in ("detector", "tile", "refine"))
        has_added_detector = requests_detector and not estimator.spec.multi_person
        if metric == "coco" and has_added_detector and isinstance(estimator.model, TopDownPipeline):
            estimator.model.max_box_count = COCO_MAX_DETECTIONS
        stages = estimator.model_stages
        for stage in stages if flip else ():
            stage.set_runner(FlipTta(stage.runner))
        if scales:
            stages.first.set_runner(MultiScaleTta(stages.first.runner, scales))
        if metric != "lowres":
            # Reject invalid labels before inference.
            _score_predictions(metric, labels, [Poses.empty(labels.skeleton)] * len(labels.images))
        log.info("%s", labels.format_summary())
        if metric == "lowres":
            from edgepose.evaluation.lowres import compute_lowres_scores

            return compute_lowres_scores(labels, stages.last)
        needs_boxes = not (estimator.spec.multi_person or requests_detector) or (
            stages.pose is not None and _should_use_labelled_boxes(labels) and not (scales or requests_detector)
        )
        estimate = _adapt_end_to_end(estimator) if estimator.spec.is_end_to_end else estimator
        predictions = predict_poses(labels, estimate, needs_boxes, detections)
        if subset is not None:
            predictions = [select_keypoints(poses, subset, labels.skeleton) for poses in predictions]
        scores = _score_predictions(metric, labels, predictions)
    if estimator.spec.multi_person and not (boxes or needs_boxes):
        return scores
    return {**scores, "boxes": "detected" if boxes or not needs_boxes else "labelled"}


def _adapt_end_to_end(estimator: PoseEstimator) -> Estimate:
    """Return a function that letterboxes each image to the frame size of the end-to-end `estimator`."""
    from edgepose.pipeline.end_to_end import estimate_letterboxed

    spec = estimator.spec
    if spec.threshold > 0:
        log.warning("this model omits people below %.3g, which lowers AP; convert with `threshold=0`", spec.threshold)
    return lambda image, boxes: estimate_letterboxed(lambda frame: estimator(frame, boxes), image, spec.input_size)


def _should_use_labelled_boxes(labels: Labels) -> bool:
    """Return whether to evaluate only the pose network, on the boxes in `labels`.

    Labels that omit people cannot evaluate a detector. MPII's windows are much wider than the pose network's boxes.
    """
    return not labels.is_exhaustively_annotated and all(
        person.window is None for image in labels.images for person in image.people
    )


def _format_scores(scores: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in scores.items():
        if isinstance(value, Mapping):
            yield name.replace("_", " ")
            yield from _format_scores(value, "  ")
        else:
            formatted_value = f"{value:.2f}" if isinstance(value, float) else "-" if value is None else value
            yield f"{indent + name:<18}{formatted_value:>8}"
