"""A model's false positive and detection rates on coco-dev, at default settings.

python -m benchmarks.default_model [MODEL]
"""

from __future__ import annotations

import sys
from typing import Iterator

import numpy as np

from benchmarks.data import load_coco_dev
from edgepose import PoseEstimator, Poses, read_image
from edgepose.core.arrays import Array
from edgepose.datasets.labels import ImageAnnotation, PersonAnnotation

_TORSO = [5, 6, 11, 12]
_FACE = [0, 1, 2]
_LOWER_BODY = slice(11, None)
_MAX_RELATIVE_ERROR = 0.1  # as a fraction of the box's long side


def _count_false_positives(poses: Poses, image: ImageAnnotation) -> int:
    """Return the number of `poses` whose centroid is outside every annotated box of `image`."""
    centroids = (poses.keypoints * poses.keypoint_scores[..., None]).sum(1) / poses.keypoint_scores.sum(1)[
        :, None
    ].clip(1e-6)
    boxes = np.array([person.box for person in image.people])[:, None]
    return int((~((centroids >= boxes[..., :2]) & (centroids <= boxes[..., 2:])).all(2).any(0)).sum())


def _is_detected(poses: Poses, person: PersonAnnotation, points: Array, keypoint_indices: list[int]) -> bool:
    errors = np.linalg.norm(poses.keypoints[:, keypoint_indices] - points[keypoint_indices], axis=2)
    is_accurate = (errors < _MAX_RELATIVE_ERROR * max(person.box[2:] - person.box[:2])) & (
        poses.keypoint_scores[:, keypoint_indices] > 0
    )
    return bool(is_accurate.all(1).any())


def _detect_rotated(
    estimator: PoseEstimator, frame: Array, image: ImageAnnotation, rotations: list[int]
) -> Iterator[bool]:
    """Yield whether the person is detected in `frame` after each of `rotations`, in quarter turns.

    Yield nothing unless `image` has a single upright person whose body is fully annotated.
    """
    person, *others = image.scored_people
    height, width = frame.shape[:2]
    x, y = person.joints[:, :2].T
    box_width, box_height = person.box[2:] - person.box[:2]
    if not others and person.labelled[5:].all() and box_height > 1.3 * box_width and y[5] < y[11] < y[15]:
        points = {1: (y, width - 1 - x), 3: (height - 1 - y, x)}
        for quarter_turns in rotations:
            yield _is_detected(
                estimator(np.rot90(frame, quarter_turns)), person, np.stack(points[quarter_turns], 1), _TORSO
            )


def _is_close_up(person: PersonAnnotation, frame: Array) -> bool:
    area_fraction = np.prod(person.box[2:] - person.box[:2]) / np.prod(frame.shape[:2])
    return bool(person.labelled[_FACE].all() and not person.labelled[_LOWER_BODY].any() and area_fraction >= 0.2)


def main(model: str | None = None) -> None:
    estimator = PoseEstimator(model)
    pose_count = 0
    false_positive_count = 0
    rotated = []
    close_ups = []
    for image in load_coco_dev().images:
        frame = read_image(image.path)
        poses = estimator(frame)
        pose_count += len(poses)
        false_positive_count += _count_false_positives(poses, image)
        if image.scored_people:
            rotated += _detect_rotated(estimator, frame, image, [1, 3])
        close_up_people = (person for person in image.scored_people if _is_close_up(person, frame))
        close_ups += [_is_detected(poses, person, person.joints[:, :2], [0]) for person in close_up_people]
    print(f"{false_positive_count / pose_count:.1%} of {pose_count} skeletons lie in no labelled box")
    print(f"{np.mean(rotated):.1%} of {len(rotated)} people turned a quarter are found, shoulders and hips in place")
    print(f"{np.mean(close_ups):.1%} of {len(close_ups)} close-ups are found, nose in place")


if __name__ == "__main__":
    main(*sys.argv[1:])
