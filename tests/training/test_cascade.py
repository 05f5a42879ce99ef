import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from edgepose import PoseEstimator, read_image
from edgepose.core.crops import Crops
from edgepose.core.letterbox import Letterbox
from edgepose.core.skeletons import COCO17, LSP14, MPII16
from edgepose.datasets.formats import read_labels
from edgepose.decoders import FAMILIES
from edgepose.model_files.paths import ModelKind, resolve_model_path
from edgepose.networks.checkpoint import load_checkpoint, read_checkpoint_file
from edgepose.networks.depthwise import DepthwiseConv
from edgepose.networks.registry import create_cascade_specs
from edgepose.training.data import read_training_labels
from edgepose.training.image_cache import ImageCache
from edgepose.training.loop import RUN_KEY
from edgepose.training.random_sampler import RANDOM_VALUES_PER_ROW
from edgepose.training.tasks.detector import DetectorTask
from edgepose.training.tasks.pose import PoseTask
from edgepose.training.validation import ValidationResult, Validator
from tests.support.people import write_stick_figure_dataset

CPU = torch.device("cpu")
MEMORY_BUDGET = 1 << 30
DETECTOR_SPEC, POSE_SPEC = create_cascade_specs(COCO17)
SMALL_OPTIONS = ("--batch", 4, "--crop", 128, "--size", 128, "--validations", 1)


@pytest.fixture
def labels_path(tmp_path):
    return write_stick_figure_dataset(tmp_path / "data")


@pytest.fixture
def labels(labels_path):
    return read_training_labels([labels_path], None, "train", None)


def create_batch(task, batch_size):
    task.prepare_step(0, batch_size)
    random_values = torch.rand(
        batch_size * task.random_rows_per_sample, RANDOM_VALUES_PER_ROW, generator=torch.Generator().manual_seed(0)
    )
    return task.create_batch(random_values, torch.tensor(0.0))


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (5, 1), (5, 2), (3, 2)])
def test_cpu_depthwise_gradients_match_torch(size, stride):
    layer = DepthwiseConv(6, size, stride)
    inputs = torch.randn(2, 6, 7, 10, requires_grad=True)
    results = []
    for training in (True, False):
        results.append(torch.autograd.grad(layer.train(training)(inputs).square().sum(), (inputs, layer.weight)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_image_cache_over_budget_loads_every_image_by_shard(labels):
    cache = ImageCache(labels.images, np.ones(len(labels.images)), 4 * 128 * 128 * 3, CPU)
    assert cache.shard_count == 3
    for image_index, image in enumerate(labels.images):
        cache.load_shard(image_index % cache.shard_count)
        rows, columns = torch.meshgrid(torch.arange(128.0), torch.arange(128.0), indexing="ij")
        (pixels,) = cache.sample_pixels(torch.tensor(image_index), columns[None], rows[None], lambda value: value)
        assert np.array_equal(pixels, read_image(image.path))


def sample_source_coordinates(image_indices, x, y, broadcast):
    return torch.stack([x, y, broadcast(image_indices).expand_as(x).float()], -1)


def test_pose_crop_keypoints_match_source_coordinates(labels, monkeypatch):
    monkeypatch.setattr("edgepose.training.tasks.pose.apply_color_jitter", lambda images, *_: images)
    task = PoseTask(labels, POSE_SPEC.input_size, POSE_SPEC.box_padding, MEMORY_BUDGET, CPU)
    task.cache.sample_pixels = sample_source_coordinates
    task._apply_cutout = lambda crops, *_: crops
    crops, (points, labelled, _) = create_batch(task, 40)
    flip_flags = []
    for crop, (x, y) in zip(crops[labelled[:, 9]], points[labelled[:, 9], 9].round().long()):
        if 0 <= x < 128 and 0 <= y < 192:
            wrists = labels.images[int(crop[y, x, 2])].people[0].joints[9:11, :2]
            errors = np.linalg.norm(wrists - crop[y, x, :2].numpy(), axis=1)
            is_flipped = np.linalg.det([crop[96, 65, :2] - crop[96, 64, :2], crop[97, 64, :2] - crop[96, 64, :2]]) < 0
            assert errors[int(is_flipped)] < 1
            flip_flags.append(is_flipped)
    assert len(flip_flags) > 20 and 0 < sum(flip_flags) < len(flip_flags)


def test_pose_decoder_matches_the_decoding_in_the_loss(labels):
    task = PoseTask(labels, POSE_SPEC.input_size, POSE_SPEC.box_padding, MEMORY_BUDGET, CPU)
    maps = 3 * torch.randn(2, 86, 24, 16, generator=torch.Generator().manual_seed(0))
    crops = Crops(np.array([[0.0, 0, 128, 192]] * 2), POSE_SPEC)
    points = (
        FAMILIES["refiner"](POSE_SPEC).decode([maps.numpy()], crops, 0).keypoints - crops.origins[0]
    ) / crops.steps[0]
    losses = task.compute_losses(
        [maps, maps], [torch.tensor(points).float(), torch.ones(2, 17, dtype=bool), torch.full((2,), 50.0)]
    )
    assert losses[task.loss_names.index("oks")] < 1e-4


def test_mosaic_keypoints_match_source_coordinates(labels, monkeypatch):
    monkeypatch.setattr("edgepose.training.tasks.detector.apply_color_jitter", lambda images, *_: images)
    task = DetectorTask(labels, 256, 256, MEMORY_BUDGET, CPU)
    task.cache.sample_pixels = sample_source_coordinates
    task._encode_targets = lambda *people: people
    mosaics, (points, visible, _) = create_batch(task, 48)
    tiles = set()
    errors = []
    for mosaic, person in visible[..., 9].nonzero().tolist():
        x, y = points[mosaic, person, 9].round().long()
        *source_point, image_index = mosaics[mosaic, y, x].tolist()
        wrists = labels.images[round(image_index)].people[0].joints[9:11, :2]
        errors.append(np.linalg.norm(wrists - source_point, axis=1).min())
        tiles.add(4 * person // points.shape[1])
    assert tiles == {0, 1, 2, 3} and max(errors) < 1.5


def test_detector_targets_decode_to_the_annotated_people(labels):
    task = DetectorTask(labels, 256, 256, MEMORY_BUDGET, CPU)
    recorded_people = []
    task._encode_targets = lambda *people, encode_targets=task._encode_targets: (
        recorded_people.extend(people),
        encode_targets(*people),
    )[1]
    _, (heatmaps, _, offsets, _, box_distances, _) = create_batch(task, 8)
    decoder = FAMILIES["finder"](DETECTOR_SPEC)
    errors = []
    for crop, (points, visible, boxes) in enumerate(zip(*recorded_people)):
        maps = (heatmaps[crop], offsets[crop].flatten(2), (box_distances[crop] / 32).log())
        outputs = [values.permute(2, 0, 1)[None].contiguous().numpy() for values in maps]
        poses = decoder.decode(outputs, Letterbox((256, 256), (256, 256), (256, 256), 128), 0.5)
        assert len(poses) == visible.any(1).sum()
        for keypoints, box in zip(points[visible.all(1)].numpy(), boxes[visible.all(1)].numpy()):
            nearest = np.abs(poses.boxes - box).max(1).argmin()
            assert np.abs(poses.boxes[nearest] - box).max() < 1.1
            errors.append(np.linalg.norm(poses.keypoints[nearest] - keypoints, axis=1))
    assert len(errors) > 5 and np.median(errors) < 0.1


def test_skeleton_adaptation_matches_keypoint_weights_by_name():
    old = load_checkpoint(resolve_model_path(None, ModelKind.CHECKPOINT))
    new = old.adapt_to_spec(create_cascade_specs(LSP14)[0])
    image = torch.randn(1, 3, 64, 64)
    old_index = COCO17.joints.index("left_knee")
    new_index = LSP14.joints.index("left_knee")
    (old_maps,) = old.refiner.network(image)
    (new_maps,) = new.refiner.network(image)
    torch.testing.assert_close(
        new_maps[:, [*range(new_index, 70, 14), -1]], old_maps[:, [*range(old_index, 85, 17), -1]]
    )
    for channels, old_channels, maps, old_maps in zip(
        ([new_index, -1], [2 * new_index + 1], [3]),
        ([old_index, -1], [2 * old_index + 1], [3]),
        new.network(image),
        old.network(image),
    ):
        torch.testing.assert_close(maps[:, channels], old_maps[:, old_channels])


@pytest.mark.integration
def test_one_command_trains_both_networks_and_resumes_exactly(cli, tmp_path, labels_path, monkeypatch):
    from edgepose.training.trainer import Trainer

    def run_training(run_name, *options):
        return cli(
            "train",
            "--labels",
            labels_path,
            "-o",
            tmp_path / run_name,
            *SMALL_OPTIONS,
            "--steps",
            3,
            "--save-seconds",
            0,
            *options,
        )

    def interrupt_at_step_2(self, step, progress, original_step=Trainer.run_step):
        if step == 2:
            raise KeyboardInterrupt
        return original_step(self, step, progress)

    assert run_training("uninterrupted").status == 0
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_step", interrupt_at_step_2)
        assert run_training("resumed").status == 130
    # Fewer validations than already done, but the final one still runs.
    assert run_training("resumed", "--resume", "--validations", 1).status == 0
    paths = (
        resolve_model_path(None, ModelKind.CHECKPOINT),
        tmp_path / "uninterrupted/best.pt",
        tmp_path / "resumed/best.pt",
    )
    for start, uninterrupted, resumed in zip(*(load_checkpoint(checkpoint_path).parts for checkpoint_path in paths)):
        torch.testing.assert_close(uninterrupted.network.state_dict(), resumed.network.state_dict(), rtol=0, atol=0)
        assert not torch.equal(start.network.mix.conv.weight, uninterrupted.network.mix.conv.weight)
    assert PoseEstimator(tmp_path / "uninterrupted/best.pt", backend="onnxruntime").spec.input_size == (128, 128)


@pytest.mark.integration
@pytest.mark.parametrize(("scores", "expected_fraction"), [([1.0, 2.0], 0.5), ([2.0, 1.0], 1.0)])
def test_interpolated_weights_are_saved_if_they_validate_better(
    cli, tmp_path, labels_path, monkeypatch, scores, expected_fraction
):
    remaining_scores = iter(scores)
    monkeypatch.setattr(Validator, "validate", lambda *_: ValidationResult(next(remaining_scores), {}, [0.25, 0.5], ""))
    cli.succeeds(
        "train",
        "--labels",
        labels_path,
        "--val-labels",
        labels_path,
        "-o",
        tmp_path / "run",
        *SMALL_OPTIONS,
        "--steps",
        2,
    )
    paths = resolve_model_path(None, ModelKind.CHECKPOINT), tmp_path / "run/last.pt", tmp_path / "run/best.pt"
    for parts in zip(*(load_checkpoint(checkpoint_path).parts for checkpoint_path in paths)):
        start, last, best = (part.network.mix.conv.weight for part in parts)
        assert not torch.equal(start, last)
        torch.testing.assert_close(best - start, expected_fraction * (last - start), rtol=0, atol=1e-7)
    assert torch.equal(parts[1].network.maps.weight, parts[2].network.maps.weight)


@pytest.mark.integration
def test_lsp_evaluation_uses_annotated_boxes_unless_only_the_detector_runs(cli, tmp_path, data):
    from scipy.io import loadmat, savemat

    savemat(tmp_path / "joints.mat", {"joints": loadmat(data / "data/lsp/joints.mat")["joints"][..., :20]})
    load_checkpoint(resolve_model_path(None, ModelKind.CHECKPOINT)).adapt_to_spec(create_cascade_specs(LSP14)[0]).save(
        tmp_path / "a.pt"
    )
    labels = "--labels", tmp_path / "joints.mat", "--images", data / "data/lsp/images"
    command = (
        "eval",
        *labels,
        "--model",
        tmp_path / "a.pt",
        "--backend",
        "onnxruntime",
        "--metric",
        "pck",
        "--json",
        "-",
    )
    box_scores, detector_scores = (json.loads(cli.succeeds(*command, *options)) for options in ((), ("--refine", 0)))
    assert box_scores["boxes"] == "labelled" and "boxes" not in detector_scores
    assert box_scores["PCK@0.2"] > detector_scores["PCK@0.2"]


@pytest.mark.integration
def test_pose_network_validation_ignores_mpii_windows(cli, tmp_path, data):
    images = read_labels(data / "data/lsp/joints.mat", None, "train").images[:12]
    order = [LSP14.joints.index(name) if name in LSP14.joints else None for name in MPII16.joints]
    scores = []
    for scale in (1, 8):
        entries = [
            {
                "image": image.path.name, "center": [80, 80], "scale": scale,
                "joints": [[0, 0] if index is None else image.people[0].joints[index, :2].tolist() for index in order],
                "joints_vis": [int(index is not None) for index in order],
            }
            for image in images
        ]  # fmt: skip
        (tmp_path / "mpii.json").write_text(json.dumps(entries))
        labels = ("--labels", tmp_path / "mpii.json", "--images", images[0].path.parent)
        run = tmp_path / str(scale)
        cli.succeeds("train", *labels, "-o", run, *SMALL_OPTIONS, "--steps", 1)
        scores.append(read_checkpoint_file(run / "last.pt")[RUN_KEY]["position"]["best_score"])
    assert scores[0] == scores[1] > 0


@pytest.mark.integration
@pytest.mark.parametrize(("only", "expected_changes"), [("finder", [True, False]), ("refiner", [False, True])])
def test_only_option_trains_one_network(cli, tmp_path, labels_path, only, expected_changes):
    cli.succeeds("train", "--labels", labels_path, "-o", tmp_path / "run", *SMALL_OPTIONS, "--steps", 2, "--only", only)
    paths = resolve_model_path(None, ModelKind.CHECKPOINT), tmp_path / "run/best.pt"
    parts = zip(*(load_checkpoint(checkpoint_path).parts for checkpoint_path in paths))
    assert [
        not torch.equal(old.network.mix.conv.weight, new.network.mix.conv.weight) for old, new in parts
    ] == expected_changes
    assert "--only" in cli.refused(
        "train", "--labels", labels_path, "-o", tmp_path / "ds", "--network", "ds", "--only", only
    )


@pytest.mark.integration
@pytest.mark.parametrize("options", [("--stages", 1), ("--tree", "flat"), ("--single-person",), ("--network", "ds")])
def test_ds_hourglass_options_select_it_with_init_bundled(cli, tmp_path, labels_path, options):
    cli.succeeds(
        "train",
        "--labels",
        labels_path,
        "-o",
        tmp_path / "run",
        "--init",
        "bundled",
        *SMALL_OPTIONS,
        "--steps",
        1,
        *options,
    )
    assert (
        json.loads(cli.succeeds("info", tmp_path / "run/best.pt", "--json", "-"))["spec"]["architecture"] == "hourglass"
    )
