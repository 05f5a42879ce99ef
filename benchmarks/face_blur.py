"""The share of coco-dev's labelled faces that `--blur-faces` covers, and the share of the image that it blurs.

python -m benchmarks.face_blur [MODEL]
"""

from __future__ import annotations

import sys

import numpy as np

from benchmarks.data import load_coco_dev
from edgepose import PoseEstimator, read_image
from edgepose.core.arrays import Array, Size
from edgepose.datasets.labels import PersonAnnotation
from edgepose.media.face_blur import blur_regions, get_min_face_score
from edgepose.media.faces import locate_faces

_LARGE_BOX_PIXELS = 100
_FACE_KEYPOINT_COUNT = 5  # the nose, eyes and ears
# From the eyes, in units of the distance between the ears.
_CHIN_OFFSET = 0.8
_HAIRLINE_OFFSET = -0.5


def _compute_blur_mask(size: Size, regions: Array) -> Array:
    """Return which pixels `blur_regions` replaces, by blurring noise of only two levels."""
    noise = np.random.default_rng(0).choice(np.array([0, 255], np.uint8), (*size, 3))
    return np.asarray((blur_regions(noise, regions) != noise).any(2))


def _are_covered(points: Array, mask: Array) -> bool:
    columns, rows = np.clip(points.round().astype(int), 0, np.array(mask.shape[::-1]) - 1).T
    return bool(mask[rows, columns].all())


def _list_face_points(person: PersonAnnotation) -> Array:
    """Return the labelled face keypoints and, if all five are labelled, the estimated chin and hairline."""
    is_labelled = person.labelled[:_FACE_KEYPOINT_COUNT]
    points = person.joints[:_FACE_KEYPOINT_COUNT, :2]
    if not is_labelled.all():
        return points[is_labelled]
    x, y = points[3] - points[4]
    return np.vstack([points, points[1:3].mean(0) + np.outer([_CHIN_OFFSET, _HAIRLINE_OFFSET], [-y, x])])


def main(model: str | None = None) -> None:
    rows = []
    blurred_shares = []
    with PoseEstimator(model) as estimator:
        estimator.load_detector()
        min_score = get_min_face_score(estimator.threshold, estimator.model.threshold)
        for image in load_coco_dev().images:
            frame = read_image(image.path)
            mask = _compute_blur_mask(frame.shape[:2], locate_faces(estimator.model(frame, None, min_score)))
            blurred_shares.append(mask.mean())
            for person in image.scored_people:
                if person.labelled[0]:
                    is_nose_covered = _are_covered(person.joints[:1, :2], mask)
                    is_face_covered = _are_covered(_list_face_points(person), mask)
                    rows.append([*(person.box[2:] - person.box[:2]), is_nose_covered, is_face_covered])
    widths, heights, noses, faces = np.array(rows).T
    is_large = np.maximum(widths, heights) >= _LARGE_BOX_PIXELS
    groups = {
        f"long side of {_LARGE_BOX_PIXELS} px or more": is_large,
        f"height of {_LARGE_BOX_PIXELS} px or more": heights >= _LARGE_BOX_PIXELS,
        f"long side under {_LARGE_BOX_PIXELS} px": ~is_large,
    }
    for name, is_selected in groups.items():
        print(
            f"box with a {name}: {noses[is_selected].sum():.0f} of {is_selected.sum()} noses covered "
            f"({noses[is_selected].mean():.1%}), whole faces {faces[is_selected].mean():.1%}"
        )
    print(f"image area blurred: mean {np.mean(blurred_shares):.1%}, median {np.median(blurred_shares):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
