"""Matching poses to labels, and the rules that turn the matches into a threshold."""

from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")

from edgepose.core.poses import Poses
from edgepose.core.skeletons import COCO17
from edgepose.datasets.labels import ImageAnnotation, Labels, PersonAnnotation
from edgepose.training.matching import Matches, match_poses
from edgepose.training.thresholds import choose_threshold, choose_threshold_by_recall
from edgepose.training.validation import _select_supplement
from tests.support.people import STANDING_KEYPOINTS

INITIAL_THRESHOLD = 0.45


def make_matches(true_scores, false_scores, missed_count=0):
    scores = np.concatenate([true_scores, false_scores])
    is_true = np.arange(len(scores)) < len(true_scores)
    return Matches(scores, np.ones(len(scores)), is_true, len(true_scores) + missed_count)


def make_person(x):
    return PersonAnnotation.create(np.column_stack([STANDING_KEYPOINTS * 100 + (x, 100), np.full(17, 2)]))


@pytest.mark.parametrize("scale", [0.3, 1.0, 1.3])
def test_the_threshold_follows_the_scores(scale):
    rng = np.random.default_rng(0)
    true_scores = scale * rng.normal(0.6, 0.05, 300)
    false_scores = scale * rng.normal(0.4, 0.05, 900)
    threshold = choose_threshold(make_matches(true_scores, false_scores, 50), INITIAL_THRESHOLD, True)
    assert np.mean(true_scores >= threshold) >= 0.95
    assert np.mean(false_scores >= threshold) <= 0.05


def test_a_few_low_score_true_positives_do_not_admit_many_false_positives():
    true_scores = np.concatenate([np.linspace(0.3, 0.6, 93), np.full(7, 0.02)])
    false_scores = np.linspace(0.01, 0.25, 2000)
    threshold = choose_threshold(make_matches(true_scores, false_scores), INITIAL_THRESHOLD, True)
    assert threshold <= 0.3
    assert np.sum(false_scores >= threshold) < 35


def test_unlabelled_people_do_not_raise_the_threshold():
    labelled_scores = np.linspace(0.55, 0.9, 150)
    unlabelled_scores = np.linspace(0.45, 0.9, 450)
    assert (
        choose_threshold(make_matches(labelled_scores, unlabelled_scores), INITIAL_THRESHOLD, True) <= INITIAL_THRESHOLD
    )


@pytest.mark.parametrize("person_count", [1, 3, 500])
def test_high_scores_without_false_positives_do_not_raise_the_threshold(person_count):
    assert (
        0.4
        <= choose_threshold(make_matches(np.full(person_count, 0.9), []), INITIAL_THRESHOLD, True)
        <= INITIAL_THRESHOLD
    )


def test_without_false_positives_low_scores_lower_the_threshold_but_an_outlier_does_not():
    true_scores = np.append(np.linspace(0.56, 0.9, 27), 0.2)
    assert choose_threshold_by_recall(make_matches(true_scores, []), INITIAL_THRESHOLD) == INITIAL_THRESHOLD
    assert 0.25 < choose_threshold_by_recall(make_matches(true_scores / 2, []), INITIAL_THRESHOLD) <= 0.28


def test_a_tiny_sample_gets_a_margin():
    assert 0.1 < choose_threshold(make_matches([0.3, 0.32], []), INITIAL_THRESHOLD, True) < 0.25


@pytest.mark.parametrize("true_scores", [[], [0.02]])
def test_a_model_with_almost_no_true_positives_keeps_its_threshold(true_scores):
    assert (
        choose_threshold(make_matches(true_scores, np.linspace(0.01, 0.1, 500), 40), INITIAL_THRESHOLD, True)
        == INITIAL_THRESHOLD
    )


@pytest.mark.parametrize(
    ("is_exhaustively_annotated", "expected_scores"), [(True, [0.5, 0.9, 0.7]), (False, [0.5, 0.9])]
)
def test_duplicates_are_false_positives_and_poses_in_ignored_boxes_are_excluded(
    is_exhaustively_annotated, expected_scores
):
    box_only = PersonAnnotation.create(np.zeros((17, 3)), make_person(300).box)
    image = ImageAnnotation(0, Path("0.jpg"), [make_person(100), box_only])
    predicted = [make_person(x) for x in (100, 101, 300, 500)]
    keypoints = np.array([person.joints[:, :2] for person in predicted])
    boxes = np.array([person.box for person in predicted])
    poses = Poses(keypoints, np.ones((4, 17)), np.array([0.5, 0.9, 0.8, 0.7]), boxes, None, COCO17)
    matches = match_poses(image, poses, np.ones(4), is_exhaustively_annotated)
    assert matches.scores == pytest.approx(expected_scores)
    assert matches.scores[matches.is_true] == pytest.approx([0.9])
    assert matches.person_count == 1


@pytest.mark.parametrize(("validation_count", "expected_count"), [(2, 48), (50, 0)])
def test_training_images_supplement_a_small_validation_set(validation_count, expected_count):
    images = [ImageAnnotation(index, Path(f"{index}.jpg"), [make_person(100)]) for index in range(200)]
    training = Labels(Path("labels.json"), COCO17, images[100:])
    validation = training.with_images(images[:validation_count])
    assert len(_select_supplement(validation, training).images) == expected_count
