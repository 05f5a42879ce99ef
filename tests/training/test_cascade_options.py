"""A cascade's ImageNet start, width, crop size, teacher, compilation, time limit and frozen statistics."""

import json
import sys
from dataclasses import replace
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import safetensors.torch

from edgepose import BackendError, ModelError
from edgepose.core.skeletons import COCO17, LSP14
from edgepose.networks.checkpoint import load_checkpoint, read_checkpoint_file
from edgepose.networks.registry import build_network
from edgepose.training import trainer
from edgepose.training.data import read_training_labels
from edgepose.training.distributed import DistributedContext
from edgepose.training.loop import RUN_KEY, TrainingLimits, TrainingProgress
from edgepose.training.presets import Preset
from edgepose.training.random_sampler import RANDOM_VALUES_PER_ROW
from edgepose.training.start import NetworkOptions, is_fully_trained
from edgepose.training.tasks.base import CELL_ORIGIN, STRIDE
from edgepose.training.tasks.distillation import DistillationTask, compute_distillation_loss
from edgepose.training.tasks.pose import PoseTask
from edgepose.training.validation import ValidationResult, Validator
from tests.support.people import write_stick_figure_dataset

CPU = torch.device("cpu")
# What a cascade's run stored before the settings and the progress gained further fields.
EARLIER_RECIPE = {
    "optimizer": "muon", "learning_rate": 0.0, "warm_up_steps": 100, "drops": [], "drop_factor": 0.5, "epochs": 0,
    "batch": 4, "freeze_stem": False, "only": None, "crop": 64, "crop_jitter": 64, "mosaic": True, "zoom": [0.6, 1.45],
    "rotation": 35.0, "rotation_chance": 0.4, "shift": 0.2, "half_body_chance": 0.0, "shrink_chance": 0.0,
    "photometric": True, "sigma": None, "overlap": "nearest", "balanced_loss": True,
}  # fmt: skip
EARLIER_SETTING_NAMES = ("network", "recipe", "labels", "seed", "number of processes")
EARLIER_PROGRESS_NAMES = ("step", "seconds", "validations", "best_score")


@pytest.fixture(scope="module")
def labels_path(tmp_path_factory):
    return write_stick_figure_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def labels(labels_path):
    return read_training_labels([labels_path], None, "train", None)


@pytest.fixture(scope="module")
def bundled():
    return build_start()


@pytest.fixture
def train_command(labels_path, tmp_path, monkeypatch):
    monkeypatch.setattr(Validator, "validate", lambda *_: ValidationResult(1.0, {}, [0.25, 0.5], ""))
    return ("train", "--labels", labels_path, "-o", tmp_path / "run", "--batch", 4, "--crop", 64, "--validations", 1)


def build_start(**options):
    return NetworkOptions(**options).build(COCO17, None)


@pytest.mark.parametrize("multiplier", [1.25, 2])
def test_widening_preserves_the_function_and_breaks_symmetry(bundled, tmp_path, multiplier):
    build_start(pose_width=multiplier, pose_size="256x192").save(tmp_path / "wide.pt")
    wide = load_checkpoint(tmp_path / "wide.pt")
    assert wide.spec == bundled.spec
    assert wide.refiner.spec == replace(bundled.refiner.spec, width=32 * multiplier, input_size=(256, 192))
    crops = torch.randn(2, 3, 64, 64)
    (maps,) = wide.refiner.network(crops)
    torch.testing.assert_close(maps, bundled.refiner.network(crops)[0], atol=1e-3, rtol=1e-3)
    (gradient,) = torch.autograd.grad(maps.square().sum(), wide.refiner.network.mix.conv.weight)
    copies = gradient[128:]
    assert (copies - gradient[: len(copies)]).norm() > 0.05 * copies.norm()


@pytest.mark.parametrize(("multiplier", "expected_millions"), [(0.5, 0.4), (1, 1.5), (2, 5.8)])
def test_parameter_count_follows_the_width(multiplier, expected_millions):
    network = build_start(init="none", pose_width=multiplier).refiner.network
    assert round(sum(weight.numel() for weight in network.parameters()) / 1e6, 1) == expected_millions


def test_unsupported_stored_width_is_refused(bundled):
    with pytest.raises(ModelError, match="from 16 to 128, got 1000"):
        build_network(replace(bundled.refiner.spec, width=1000))


@pytest.mark.integration
def test_timm_mobilenet_starts_both_encoders(bundled, tmp_path, monkeypatch):
    # timm imports torchvision, which MobileNet does not use and PyPI does not provide for torch's CPU build.
    for name in ("", ".datasets", ".ops.misc", ".transforms", ".transforms.functional", ".models.feature_extraction"):
        monkeypatch.setitem(sys.modules, f"torchvision{name}", mock.MagicMock(__spec__=None, ToTensor=object))
    classifier = pytest.importorskip("timm").create_model("mobilenetv4_conv_small")
    images = torch.randn(4, 3, 64, 64)
    classifier(images)  # gives each batch norm layer its own statistics
    expected = classifier.eval().blocks[:4](classifier.bn1(classifier.conv_stem(images)))
    assert expected.std() > 0.01
    safetensors.torch.save_file(classifier.state_dict(), tmp_path / "model.safetensors")
    torch.save(classifier.state_dict(), tmp_path / "pytorch_model.bin")
    for name in ("model.safetensors", "pytorch_model.bin"):
        start = build_start(init=str(tmp_path / name))
        assert not is_fully_trained(start)
        for part, bundled_part in zip(start.parts, bundled.parts):
            torch.testing.assert_close(part.network.eval().trunk(images)[2], expected)
            assert replace(part.spec, threshold=0) == replace(bundled_part.spec, threshold=0)


def create_location_maps(points, size, sigma):
    """Return pose network maps whose location logits are Gaussians of `sigma` pixels at the (N, 17, 2) `points`."""
    y, x = (STRIDE * torch.arange(length // STRIDE) + CELL_ORIGIN for length in size)
    distances = (points[..., :1, None] - x).square() + (points[..., 1:, None] - y[:, None]).square()
    maps = torch.zeros(len(points), 86, len(y), len(x))
    maps[:, :17] = -distances / (2 * sigma.view(-1, 1, 1, 1) ** 2)
    return maps


def test_distillation_aligns_crops_of_different_sizes(bundled, labels):
    teacher = replace(bundled.refiner, spec=replace(bundled.refiner.spec, input_size=(256, 192), box_padding=1.3))
    task = DistillationTask(labels, bundled.refiner.spec, teacher, 1 << 30, CPU)
    task.prepare_step(0, 8)
    random_values = torch.rand(8, RANDOM_VALUES_PER_ROW, generator=torch.Generator().manual_seed(0))
    _, (points, labelled, _, teacher_crops, scales) = task.create_batch(random_values, torch.tensor(1.0))
    teacher_points = PoseTask.create_batch(task._teacher_view, random_values, torch.tensor(1.0))[1][0]
    assert teacher_crops.shape == (8, 256, 192, 3)
    teacher_maps = create_location_maps(teacher_points, (256, 192), 8 * scales)
    is_inside = ((points > 0) & (points < torch.tensor([128, 192]))).all(-1)
    teacher_maps[:, 68:85] = torch.where(labelled & is_inside, 10.0, -10.0)[..., None, None]  # the presence logits

    def compute_loss(shift, has_person):
        maps = create_location_maps(points + shift, (192, 128), torch.tensor(8.0))
        return compute_distillation_loss(maps, teacher_maps, scales, has_person)

    aligned_loss = compute_loss(0, labelled.any(1))
    assert aligned_loss < 0.03
    assert all(compute_loss(shift, labelled.any(1)) > 2 * aligned_loss for shift in (-2, 2))
    assert compute_loss(20, torch.zeros(8, dtype=bool)) == 0


@pytest.mark.integration
def test_resuming_requires_the_same_teacher_and_pose_network(cli, train_command, tmp_path):
    build_start(pose_width=1.25, pose_size="96x64").save(tmp_path / "teacher.pt")
    command = (*train_command, "--only", "refiner", "--resume")
    options = ("--teacher", tmp_path / "teacher.pt", "--pose-size", "64x64")
    cli.succeeds(*command, *options, "--steps", 1)
    assert "different teacher" in cli.refused(*command, *options[2:])
    assert "different pose network" in cli.refused(*command, *options[:2])
    cli.succeeds(*command, *options, "--steps", 2)
    assert load_checkpoint(tmp_path / "run/best.pt").refiner.spec.input_size == (64, 64)


@pytest.mark.integration
def test_run_without_the_newer_fields_resumes(cli, train_command, tmp_path):
    cli.succeeds(*train_command, "--steps", 1)
    stored = read_checkpoint_file(tmp_path / "run/last.pt")
    run = stored[RUN_KEY]
    settings = {**run["settings"], "recipe": json.dumps(EARLIER_RECIPE)}
    run["settings"] = {name: settings[name] for name in EARLIER_SETTING_NAMES}
    run["position"] = {name: run["position"][name] for name in EARLIER_PROGRESS_NAMES}
    torch.save(stored, tmp_path / "run/last.pt")
    load_checkpoint(tmp_path / "run/best.pt").save(tmp_path / "run/best.pt")  # without its validation record

    assert "different pose network" in cli.refused(*train_command, "--resume", "--pose-size", "64x64")
    cli.succeeds(*train_command, "--steps", 2, "--resume")
    resumed = read_checkpoint_file(tmp_path / "run/last.pt")[RUN_KEY]
    assert resumed["position"]["step"] == resumed["finder"]["optimizers"][1]["state"][0]["step"] == 2


@pytest.mark.integration
def test_frozen_batch_norm_keeps_its_statistics_and_trains_its_weights(cli, train_command, bundled, tmp_path):
    cli.succeeds(*train_command, "--steps", 2, "--freeze-batch-norm")
    for initial, trained in zip(bundled.parts, load_checkpoint(tmp_path / "run/best.pt").parts):
        torch.testing.assert_close(list(trained.network.buffers()), list(initial.network.buffers()), rtol=0, atol=0)
        assert not torch.equal(trained.network.mix.bn.weight, initial.network.mix.bn.weight)


def create_trainer(labels, only, teacher=None):
    preset = Preset(batch=4, crop=64, only=only)
    return trainer.Trainer(build_start(pose_size="64x64"), labels, preset, DistributedContext(CPU), 0, teacher)


@pytest.mark.slow
def test_compiled_steps_match_eager_steps_without_recompiling(labels, monkeypatch):
    monkeypatch.setattr(trainer, "_COMPILE_BACKEND", "aot_eager")
    monkeypatch.setattr("edgepose.training.state._has_fast_bfloat16", lambda device: False)
    eager = create_trainer(labels, "refiner")
    compiled = create_trainer(labels, "refiner")
    compiled.compile_steps()
    graph_counts = [torch._dynamo.utils.counters["stats"]["unique_graphs"]]
    for step in range(2):
        assert compiled.run_step(step, step / 100) == pytest.approx(eager.run_step(step, step / 100), rel=1e-2)
        graph_counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"] - graph_counts[0])
    assert graph_counts[1:] == [3, 3]  # sampling, the network and the losses


@pytest.mark.integration
def test_compiler_failure_names_the_option(labels, monkeypatch):
    def fail_compilation(graph, inputs):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(trainer, "_COMPILE_BACKEND", fail_compilation)
    compiled = create_trainer(labels, "refiner")
    compiled.compile_steps()
    with pytest.raises(BackendError, match=r"no compiler.*remove `compile`"):
        compiled.run_step(0, 0.0)


@pytest.mark.parametrize(("seconds", "startup_seconds", "expected"), [(40, 40, 0), (70, 40, 0.5), (100, 100, 1)])
def test_startup_uses_the_time_limit_but_not_the_schedule(seconds, startup_seconds, expected):
    progress = TrainingProgress(step=1, seconds=seconds, startup_seconds=startup_seconds)
    assert progress.get_fraction(TrainingLimits(None, 100)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--pose-width", 1.1), "--pose-width must be a multiple of 0.25"),
        (("--pose-width", "nan"), "--pose-width must be a multiple of 0.25"),
        (("--pose-width", 0.5), "at least the initial network's 1"),
        (("--pose-size", "100x100"), "--pose-size: input size 100x100"),
        (("--network", "ds", "--pose-width", 2), "require a cascade"),
        (("--network", "ds", "--compile"), "--compile requires a cascade"),
        (("--network", "ds", "--teacher", "bundled"), "--teacher requires a cascade"),
        (("--teacher", "ds-hourglass"), "has one network"),
        (("--teacher", "bundled", "--only", "finder"), "does not train"),
        (("--init", "none", "--freeze-batch-norm"), "untrained layers"),
    ],
)
def test_invalid_options_are_refused(cli, train_command, options, message):
    assert message in cli.refused(*train_command, *options)


def test_unsuitable_files_are_refused(cli, train_command, bundled, tmp_path):
    bundled.adapt_to_spec(replace(bundled.spec, skeleton=LSP14)).save(tmp_path / "lsp.pt")
    assert "has the keypoints" in cli.refused(*train_command, "--teacher", tmp_path / "lsp.pt")
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"conv_stem.weight": torch.ones(1), "classifier.weight": torch.ones(1)}, path)
    assert "timm's mobilenetv4_conv_small" in cli.refused(*train_command, "--init", path)
    path.write_bytes(path.read_bytes()[:-3])
    assert "truncated" in cli.refused(*train_command, "--init", path)
