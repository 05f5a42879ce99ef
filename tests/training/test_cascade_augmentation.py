"""The inverted and legs-only samples of the cascade's two tasks."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from edgepose.training.data import read_training_labels
from edgepose.training.random_sampler import RANDOM_VALUES_PER_ROW
from edgepose.training.tasks import detector, pose
from tests.support.people import write_stick_figure_dataset

CPU = torch.device("cpu")
MEMORY_BUDGET = 1 << 30
FIRST_SAMPLE_ID = 1000  # above every padding value

pytestmark = pytest.mark.parametrize("module", [pose, detector], ids=["pose", "detector"])


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return read_training_labels([write_stick_figure_dataset(tmp_path_factory.mktemp("data"))], None, "train", None)


@pytest.fixture
def draw_samples(module, monkeypatch):
    """Draws crops or mosaic tiles whose pixels hold their source x, their source y and their sample's id."""
    monkeypatch.setattr(module, "apply_color_jitter", lambda images, *_: images)

    def draw(labels, count, size):
        samples = SimpleNamespace()
        if module is pose:
            task = pose.PoseTask(labels, (size, size), 1.2, MEMORY_BUDGET, CPU)
            task._apply_cutout = lambda crops, *_: crops
        else:
            task = detector.DetectorTask(labels, size, size, MEMORY_BUDGET, CPU)
            task._encode_targets = lambda *people: people

        def sample_coordinates(image_indices, x, y, broadcast):
            sample_ids = broadcast(FIRST_SAMPLE_ID + torch.arange(count)).expand_as(x).float()
            return torch.stack([x, y, sample_ids], -1)

        def record_frame_tops(sampler, probability, boxes, keypoints, sample_frame_tops=task._sample_frame_tops):
            samples.source_keypoints = keypoints
            samples.has_person = keypoints[..., 2].any(1)
            samples.frame_tops = sample_frame_tops(sampler, probability, boxes, keypoints)
            return samples.frame_tops

        task.cache.sample_pixels = sample_coordinates
        task._sample_frame_tops = record_frame_tops
        task.prepare_step(0, count)
        random_values = torch.rand(count, RANDOM_VALUES_PER_ROW, generator=torch.Generator().manual_seed(0))
        images, (points, labelled, _) = task.create_batch(random_values, torch.tensor(0.0))
        samples.images = images.repeat_interleave(task.random_rows_per_sample, 0)
        samples.points = points.reshape(count, -1, 17, 2)[:, 0]  # each image has one person
        samples.labelled = labelled.reshape(count, -1, 17)[:, 0]
        return samples

    return draw


def assert_share(flags, probability):
    deviation = math.sqrt(probability * (1 - probability) / len(flags))
    assert flags.float().mean().item() == pytest.approx(probability, abs=4 * deviation)


@pytest.mark.parametrize("constant", ["_INVERSION_PROBABILITY", "_LEGS_ONLY_PROBABILITY"])
def test_keypoints_stay_on_the_pixels_that_they_label(module, labels, draw_samples, monkeypatch, constant):
    monkeypatch.setattr(module, constant, 1.0)
    samples = draw_samples(labels, 48, 128)
    flip_indices = labels.skeleton.mirrored()
    errors = []
    for index, keypoint in samples.labelled.nonzero().tolist():
        x, y = samples.points[index, keypoint].floor().long().tolist()
        patch = samples.images[index, max(y, 0) : y + 2, max(x, 0) : x + 2]
        if min(x, y) < 0 or patch.shape[:2] != (2, 2) or (patch[..., 2] != FIRST_SAMPLE_ID + index).any():
            continue
        axes = torch.stack([patch[0, 1, :2] - patch[0, 0, :2], patch[1, 0, :2] - patch[0, 0, :2]])
        source_point = patch[0, 0, :2] + samples.points[index, keypoint].frac() @ axes
        source_keypoint = flip_indices[keypoint] if axes.det() < 0 else keypoint
        errors.append((source_point - samples.source_keypoints[index, source_keypoint, :2]).norm())
    assert len(errors) > 80 and max(errors) < 0.01


def test_nothing_above_the_cut_is_visible_or_labelled(module, labels, draw_samples, monkeypatch):
    monkeypatch.setattr(module, "_LEGS_ONLY_PROBABILITY", 1.0)
    samples = draw_samples(labels, 48, 128)
    assert torch.equal(samples.frame_tops > 0, samples.has_person)
    flip_indices = list(labels.skeleton.mirrored())
    for index, top in enumerate(samples.frame_tops):
        pixels = samples.images[index]
        assert (pixels[pixels[..., 2] == FIRST_SAMPLE_ID + index][:, 1] > top - 1).all()
        is_above = samples.source_keypoints[index, :, 1] < top
        labelled = samples.labelled[index]
        assert not (labelled & is_above).any() or not (labelled[flip_indices] & is_above).any()
    assert not samples.labelled[:, :7].any()  # the head and the shoulders
    assert samples.labelled[:, 13:].sum() > 48


def test_shares_match_their_constants(module, labels, draw_samples):
    samples = draw_samples(labels, 4000, 32)
    assert_share(samples.frame_tops[samples.has_person] > 0, module._LEGS_ONLY_PROBABILITY)
    points = samples.points[samples.has_person]
    dx, dy = (points[:, 0] - points[:, 15:].mean(1)).T
    # An inversion is 180 degrees, plus 144 times a product of two uniform values. This is the part within 45 of 180.
    head_down_fraction = 45 / 144 * (1 - np.log(45 / 144))
    assert_share(dy > dx.abs(), head_down_fraction * module._INVERSION_PROBABILITY)


def test_skeleton_without_knees_gets_no_legs_only_samples(module, labels, draw_samples, monkeypatch):
    monkeypatch.setattr(module, "_LEGS_ONLY_PROBABILITY", 1.0)
    names = tuple(name.replace("knee", "wheel") for name in labels.skeleton.joints)
    samples = draw_samples(replace(labels, skeleton=replace(labels.skeleton, joints=names)), 200, 32)
    assert samples.has_person.any() and not samples.frame_tops.any()
