"""The batches of DS-Hourglass and HRNet."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from edgepose import read_image
from edgepose.core.spec import ModelSpec
from edgepose.datasets.labels import PersonAnnotation
from edgepose.networks.registry import create_named_spec
from edgepose.pipeline.single_network import Pipeline
from edgepose.training.augmentation import subsample_images
from edgepose.training.data import read_training_labels
from edgepose.training.image_cache import ImageCache
from edgepose.training.presets import Preset, get_preset
from edgepose.training.random_sampler import RANDOM_VALUES_PER_ROW
from edgepose.training.tasks.hourglass import HourglassTask
from edgepose.training.tasks.top_down import TopDownTask
from tests.support.models import RedSpotRunner
from tests.support.people import write_stick_figure_dataset

CPU = torch.device("cpu")
MEMORY_BUDGET = 1 << 30
HOURGLASS_SPEC = ModelSpec().resized(128)
HRNET_SPEC = create_named_spec("hrnet-w4", size="128x96")
FUSION_SPEC = create_named_spec("hrnet-w4-fusion", size="256x192")
NO_AUGMENTATION = Preset(zoom=(1, 1), rotation=0, shift=0, photometric=False, sigma=4.0)


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return read_training_labels([write_stick_figure_dataset(tmp_path_factory.mktemp("data"))], None, "train", None)


def create_task(labels, spec, preset, memory_budget=MEMORY_BUDGET):
    return (HourglassTask if spec.multi_person else TopDownTask)(labels, spec, preset, memory_budget, CPU)


def create_batch(task, batch_size, step=1):
    task.prepare_step(step, batch_size)
    generator = torch.Generator().manual_seed(step)
    random_values = torch.rand(task.get_random_row_count(batch_size), RANDOM_VALUES_PER_ROW, generator=generator)
    return task.create_batch(random_values, torch.tensor(0.0))


def sample_source_coordinates(image_indices, x, y, broadcast, *_):
    return torch.stack([x, y, broadcast(image_indices).expand_as(x).float()], -1)


def compute_jacobians(coordinates):
    """Return the (N, 2, 2) source pixels per crop pixel, at the center of each crop of source `coordinates`."""
    row = coordinates.shape[1] // 2
    column = coordinates.shape[2] // 2
    neighbors = torch.stack([coordinates[:, row, column + 1], coordinates[:, row + 1, column]], 2)
    return (neighbors - coordinates[:, row, column, :, None])[:, :2]


@pytest.mark.parametrize("preset_name", ["fast", "paper"])
@pytest.mark.parametrize("spec", [HOURGLASS_SPEC, HRNET_SPEC], ids=["hourglass", "hrnet"])
def test_augmentation_transforms_pixels_and_targets_identically(labels, spec, preset_name):
    task = create_task(labels, spec, replace(get_preset(preset_name, spec), crop=128, photometric=False))
    task.cache.sample_pixels = sample_source_coordinates
    crops, (heatmaps, *_) = create_batch(task, 32)
    flip_flags = []
    for crop, heatmap in zip(crops.numpy(), heatmaps[:, 9].numpy()):
        y, x = (
            int(index * spec.stride + spec.cell_origin) for index in np.unravel_index(heatmap.argmax(), heatmap.shape)
        )
        patch = crop[y : y + 2, x : x + 2]
        jacobian = np.stack([patch[0, 1] - patch[0, 0], patch[1, 0] - patch[0, 0]])[:, :2]
        if heatmap.max() < 0.8 or np.ptp(patch[..., 2]) or np.abs(jacobian).max() > 8:  # absent, or on a tile's edge
            continue
        determinant = np.linalg.det(jacobian)
        wrist = labels.images[int(patch[0, 0, 2])].people[0].joints[10 if determinant < 0 else 9, :2]
        assert np.linalg.norm(wrist - patch[0, 0, :2]) < spec.stride * abs(determinant) ** 0.5
        flip_flags.append(determinant < 0)
    assert len(flip_flags) > 15 and 0 < sum(flip_flags) < len(flip_flags)


@pytest.mark.parametrize(
    ("spec", "max_degrees", "rotated_fraction", "zoom_range"),
    [(HOURGLASS_SPEC, 40, 1.0, (0.7, 1.3)), (create_named_spec("hrnet-w4", size="64x64"), 45, 0.6, (0.74, 1.54))],
    ids=["hourglass", "hrnet"],
)
def test_paper_presets_sample_the_papers_rotations_and_scales(labels, spec, max_degrees, rotated_fraction, zoom_range):
    preset = replace(get_preset("paper", spec), crop=64, half_body_chance=0)
    task = create_task(labels.with_images(labels.images[:1]), spec, preset)
    task.cache.sample_pixels = sample_source_coordinates
    jacobians = compute_jacobians(create_batch(task, 200)[0])
    degrees = torch.atan2(jacobians[:, 0, 1], jacobians[:, 1, 1]).rad2deg().abs()
    assert max_degrees - 2 < degrees.max() < max_degrees + 0.01
    assert (degrees > 0.01).float().mean() == pytest.approx(rotated_fraction, abs=0.1)
    box = labels.images[0].people[0].box
    inference_scale = (58.5 if spec.multi_person else 64 / spec.box_padding) / (box[3] - box[1])
    zooms = jacobians.det().abs().rsqrt() / inference_scale
    assert [zooms.min(), zooms.max()] == pytest.approx(zoom_range, rel=0.03)


def test_half_body_crops_center_on_the_upper_or_lower_keypoints(labels):
    task = create_task(labels.with_images(labels.images[:1]), HRNET_SPEC, replace(NO_AUGMENTATION, half_body_chance=1))
    task.cache.sample_pixels = sample_source_coordinates
    centers = create_batch(task, 16)[0][:, 64, 48, :2].numpy()
    points = labels.images[0].people[0].joints[:, :2]
    is_upper, is_lower = (np.abs(centers - half.mean(0)).max(1) < 0.01 for half in (points[:11], points[11:]))
    assert (is_upper | is_lower).all() and is_upper.any() and is_lower.any()


def test_crop_sizes_cycle_at_a_constant_batch_area(labels):
    task = create_task(labels, HOURGLASS_SPEC, Preset(crop=128))
    assert [create_batch(task, 9, step)[0].shape[:2] for step in range(3)] == [(36, 64), (9, 128), (4, 192)]


def test_the_valid_mask_excludes_crowds(labels):
    crowd = PersonAnnotation.create(np.zeros((17, 3)), [10, 20, 50, 100], crowd=True)
    image = replace(labels.images[0], people=[*labels.images[0].people, crowd])
    task = create_task(labels.with_images([image]), HOURGLASS_SPEC, replace(NO_AUGMENTATION, crop=128))
    task.cache.sample_pixels = sample_source_coordinates
    crops, (_, valid_mask, _, _) = create_batch(task, 8)
    x, y, _ = crops.unbind(-1)
    in_crowd = (x > 10) & (x < 50) & (y > 20) & (y < 100)
    crowd_fractions = torch.nn.functional.avg_pool2d(in_crowd[:, None].float(), HOURGLASS_SPEC.stride)
    assert valid_mask[crowd_fractions == 1].unique().tolist() == [0]
    assert valid_mask[crowd_fractions == 0].unique().tolist() == [1]


def test_images_without_people_fill_a_tenth_of_the_crops(labels):
    images = [labels.images[0], *(replace(image, people=[]) for image in labels.images[1:])]
    task = create_task(labels.with_images(images), HOURGLASS_SPEC, replace(NO_AUGMENTATION, crop=64, mosaic=False))
    _, (heatmaps, *_) = create_batch(task, 200)
    assert (heatmaps.amax((1, 2, 3)) == 0).float().mean() == pytest.approx(0.1, abs=0.05)


@pytest.mark.parametrize("spec", [HOURGLASS_SPEC, HRNET_SPEC], ids=["hourglass", "hrnet"])
def test_a_task_over_its_memory_budget_samples_only_the_loaded_shard(labels, spec):
    task = create_task(labels, spec, replace(NO_AUGMENTATION, crop=64, crop_jitter=0), 4 * 128 * 128 * 6)
    task.cache.sample_pixels = sample_source_coordinates
    for step, expected_indices in ((0, {0, 2, 4, 6}), (100, {1, 3, 5, 7})):
        crops, _ = create_batch(task, 40, step)
        is_padding = (crops == spec.pad_value).all(-1)
        assert set(crops[~is_padding][:, 2].unique().tolist()) == expected_indices


def test_training_and_inference_create_the_same_fusion_inputs(labels):
    image = labels.images[0]
    task = create_task(labels.with_images([image]), FUSION_SPEC, NO_AUGMENTATION)
    task._can_flip = False
    runner = RedSpotRunner(FUSION_SPEC)
    Pipeline(runner)(read_image(image.path), [image.people[0].box])
    inputs = task.create_inputs(*create_batch(task, 1))
    assert len(inputs) == len(runner.batches[0]) == 3
    for training_input, inference_input in zip(inputs, runner.batches[0]):
        assert np.abs(training_input.numpy() - inference_input).mean() < 0.5
        assert np.array_equal(training_input[..., 3:], inference_input[..., 3:])


def test_shrink_chance_removes_detail_and_sets_the_guide(labels):
    original_crops, _ = create_batch(create_task(labels, FUSION_SPEC, NO_AUGMENTATION), 8)
    task = create_task(labels, FUSION_SPEC, replace(NO_AUGMENTATION, shrink_chance=1))
    crops, targets = create_batch(task, 8)
    is_small = targets[2] <= 64
    gradients, original_gradients = (batch.diff(dim=2).square().mean((1, 2, 3)) for batch in (crops, original_crops))
    assert is_small.any() and (gradients < 0.7 * original_gradients)[is_small].all()
    assert torch.equal(task.create_inputs(crops, targets)[2][:, 0, 0, 3].bool(), is_small)


@pytest.mark.parametrize("step", [2, 4])
def test_the_subsampling_filter_is_centered_and_removes_aliasing(step):
    columns = torch.arange(16.0)
    images = (columns + 50 * (columns % 2)).view(1, 1, 16, 1).expand(2, 16, 16, 3)
    filtered, unfiltered = subsample_images(images, step, torch.tensor([True, False]))[:, 0, 1:, 0]
    assert torch.equal(unfiltered, columns[step::step])
    assert torch.equal(filtered, columns[step::step] + 25)


@pytest.mark.parametrize(("scale", "size"), [(1.0, 128), (0.5, 128), (0.4, 64), (0.2, 32), (0.01, 32)])
def test_the_cache_reads_the_largest_pyramid_level_that_does_not_alias(labels, scale, size):
    cache = ImageCache(labels.images, np.ones(len(labels.images)), MEMORY_BUDGET, CPU, level_count=3)
    cache.load_shard(0)
    y, x = torch.meshgrid([(torch.arange(size) + 0.5) * 128 / size - 0.5] * 2, indexing="ij")
    (pixels,) = cache.sample_pixels(torch.tensor([3]), x[None], y[None], lambda values: values, torch.tensor([scale]))
    expected = cv2.resize(read_image(labels.images[3].path), (size, size), interpolation=cv2.INTER_AREA)
    assert np.abs(pixels.numpy() - expected).max() <= 1


def test_bicubic_samples_match_opencv(labels):
    cache = ImageCache(labels.images, np.ones(len(labels.images)), MEMORY_BUDGET, CPU)
    cache.load_shard(0)
    x, y = torch.randint(127 * 32, (2, 1, 64, 64), generator=torch.Generator().manual_seed(0)) / 32
    (pixels,) = cache.sample_pixels(torch.tensor([3]), x, y, lambda values: values, is_cubic=True)
    image = read_image(labels.images[3].path)
    expected = cv2.remap(image, x[0].numpy(), y[0].numpy(), cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    assert np.abs(pixels.numpy() - expected).max() <= 1
