from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgepose.decoders.nms import apply_box_nms, apply_pose_nms
from edgepose.decoders.suppression import suppress_greedily
from tests.support.people import create_standing_poses

BOX = st.tuples(st.integers(0, 40), st.integers(0, 40), st.integers(1, 40), st.integers(1, 40))


def compute_iou(a, b):
    intersection = (np.minimum(a[1], b[1]) - np.maximum(a[0], b[0])).clip(0).prod()
    return intersection / ((a[1] - a[0]).prod() + (b[1] - b[0]).prod() - intersection)


@given(st.lists(BOX, max_size=12), st.sampled_from([0.213, 0.457, 0.709]), st.randoms())
def test_box_nms_matches_greedy_reference(boxes, threshold, rng):
    corners = np.array([[(x, y), (x + w, y + h)] for x, y, w, h in boxes], np.float32).reshape(-1, 2, 2)
    scores = np.float32(rng.sample(range(1, 99), len(boxes))) / 100
    expected = []
    for box in np.argsort(-scores):
        if all(compute_iou(corners[box], corners[other]) <= threshold for other in expected):
            expected.append(box)
    assert apply_box_nms(corners, scores, threshold).tolist() == expected


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(0, 1)), min_size=1, max_size=8), st.randoms())
def test_pose_nms_keeps_highest_scoring_pose_per_person(detections, rng):
    scores = np.float32(rng.sample(range(1, 99), len(detections))) / 100
    poses = replace(
        create_standing_poses(*[(300 * person + jitter, 200) for person, jitter in detections]), scores=scores
    )
    person_indices = np.array([person for person, _ in detections])
    best_scores = sorted((scores[person_indices == person].max() for person in set(person_indices)), reverse=True)
    assert apply_pose_nms(poses, 0.8).scores.tolist() == best_scores
    assert apply_pose_nms(poses, 1).scores.tolist() == sorted(scores, reverse=True)


@pytest.mark.parametrize("distance", [3, 10, 30])
def test_pose_nms_threshold_is_coco_oks(distance):
    poses = create_standing_poses((200, 200), (200 + distance, 200))
    area = (poses.boxes[0, 2:] - poses.boxes[0, :2]).prod()
    oks = np.exp(-(distance**2) / (2 * area * (2 * np.array(poses.skeleton.sigmas)) ** 2)).mean()
    assert len(apply_pose_nms(poses, oks - 0.01)) == 1
    assert len(apply_pose_nms(poses, oks + 0.01)) == 2


def test_suppressed_candidate_does_not_suppress_others():
    def is_near(candidate, kept, positions):
        return np.abs(positions[kept] - positions[candidate]).min() <= 1

    ranking = np.array([3, 2, 1, 0])
    kept_count = suppress_greedily(ranking, is_near, (np.array([0, 2, 1, 0]),))
    assert ranking[:kept_count].tolist() == [3, 1]
