"""The share of upright people that a model detects when the image is rotated, or cropped above the hips.

python -m benchmarks.orientation [MODEL]
"""

from __future__ import annotations

import sys
from typing import Callable

import cv2
import numpy as np

from benchmarks.data import load_coco_dev
from edgepose import PoseEstimator, Poses, read_image
from edgepose.core.arrays import Array
from edgepose.datasets.labels import PersonAnnotation

_MIN_OKS = 0.5
_HIPS = slice(11, 13)
_MARGIN_ABOVE_HIPS = 0.05  # as a fraction of the person's height


def is_upright_and_whole(person: PersonAnnotation) -> bool:
    y = person.joints[:, 1]
    width, height = person.box[2:] - person.box[:2]
    return bool(person.labelled[5:].all() and height > 1.3 * width and y[5] < y[11] < y[15])


def rotate_frame(frame: Array, degrees: float) -> tuple[Array, Array]:
    """Return `frame` rotated anticlockwise on a black canvas that contains it, and the (2, 3) transform."""
    size = np.array(frame.shape[1::-1])
    matrix = cv2.getRotationMatrix2D(((size - 1) / 2).tolist(), degrees, 1)
    rotated_size = np.rint(np.abs(matrix[:, :2]) @ size).astype(int)
    matrix[:, 2] += (rotated_size - size) / 2
    return cv2.warpAffine(frame, matrix, rotated_size.tolist()), matrix


def crop_above_hips(frame: Array, person: PersonAnnotation) -> tuple[Array, Array]:
    """Return the rows of `frame` from just above the hips of `person`, and the (2, 3) transform."""
    top = int(person.joints[_HIPS, 1].min() - _MARGIN_ABOVE_HIPS * (person.box[3] - person.box[1]))
    return frame[top:], np.array([[1, 0, 0], [0, 1, -top]])


def is_detected(estimate: Callable[[Array], Poses], frame: Array, matrix: Array, person: PersonAnnotation) -> bool:
    """Return whether a pose in `frame` has `_MIN_OKS` with the keypoints of `person` that `matrix` maps into it."""
    poses = estimate(frame)
    points = person.joints[:, :2] @ matrix[:, :2].T + matrix[:, 2]
    variances = 8 * person.area * np.square(poses.skeleton.sigmas)
    similarities = np.exp(-np.square(poses.keypoints - points).sum(2) / variances)
    return bool((similarities[:, person.labelled & (points[:, 1] >= 0)].mean(1) >= _MIN_OKS).any())


def main(model: str | None = None) -> None:
    estimator = PoseEstimator(model)
    samples = [
        (read_image(image.path), image.scored_people[0])
        for image in load_coco_dev().images
        if len(image.scored_people) == 1 and is_upright_and_whole(image.scored_people[0])
    ]
    print(f"Of {len(samples)} single, upright, whole people, these are detected at OKS {_MIN_OKS}:")
    for degrees in range(0, 360, 45):
        results = [is_detected(estimator, *rotate_frame(frame, degrees), person) for frame, person in samples]
        print(f"{np.mean(results):.1%} rotated by {degrees} degrees")
    results = [is_detected(estimator, *crop_above_hips(frame, person), person) for frame, person in samples]
    print(f"{np.mean(results):.1%} cropped above the hips")


if __name__ == "__main__":
    main(*sys.argv[1:])
