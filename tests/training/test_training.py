import json
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.support.files import HOURGLASS_CHECKPOINT

torch = pytest.importorskip("torch")

from edgepose import PoseEstimator, read_image
from edgepose.core.letterbox import Letterbox
from edgepose.core.spec import ModelSpec
from edgepose.datasets.formats import read_labels
from edgepose.decoders.centroid import decoder
from edgepose.decoders.centroid.family import Centroid
from edgepose.evaluation.coco import compute_coco_scores
from edgepose.networks.checkpoint import load_checkpoint
from edgepose.training.presets import Preset, get_lr_multiplier, get_preset
from edgepose.training.tasks.heatmap_targets import encode_targets
from edgepose.training.tasks.hourglass import HourglassTask
from tests.support.people import write_stick_figure_dataset

SMALL_OPTIONS = ("--network", "single", "--stages", 1, "--size", 128, "--crop", 128, "--batch", 2, "--validations", 1)


@pytest.fixture
def labels(tmp_path):
    return write_stick_figure_dataset(tmp_path / "data")


def load_weights(path):
    return load_checkpoint(path).network.state_dict()


def get_saved_step(path):
    return torch.load(path)["edgepose_run"]["position"]["step"] if path.exists() else 0


@pytest.mark.slow
@pytest.mark.parametrize("tree", ["hierarchical", "flat"])
def test_encoded_labels_decode_to_at_least_97_ap(data, tree, monkeypatch):
    monkeypatch.setattr(decoder, "_MIN_KEYPOINTS", 0)
    labels = read_labels(data / "data/coco-dev/annotations.json")
    spec = ModelSpec(tree=tree).resized(512)
    centroid_decoder = Centroid(spec)
    predictions = []
    for image in labels.images:
        letterbox = Letterbox.fit(image.size, spec)
        scale = 1 / np.array(letterbox.frame_pixels_per_input_pixel)
        people = image.scored_people
        keypoints = np.array([person.joints for person in people]).reshape(-1, 17, 3)
        points = keypoints[..., :2] * scale + (scale - 1) / 2
        sizes = scale[0] * np.sqrt([max(np.prod(person.box[2:] - person.box[:2]), 1.0) for person in people])
        heatmaps, offsets, _ = encode_targets(
            torch.tensor(points[None]).float(),
            torch.tensor(keypoints[None, ..., 2] > 0),
            torch.tensor(sizes[None]).float(),
            letterbox.input_size,
            spec,
            Preset(),
        )
        predictions.append(centroid_decoder.decode([heatmaps.numpy(), offsets.numpy()], letterbox, 0))
    score = compute_coco_scores(labels, predictions)["AP"]
    print(f"{tree}: {score:.2f} AP")
    assert score >= 97


def test_learning_rate_schedules_follow_progress():
    paper = get_preset("paper", ModelSpec())
    assert [get_lr_multiplier(paper, 9999, epoch / 250) for epoch in (149, 150, 170, 200, 230)] == [
        1,
        1 / 2,
        1 / 4,
        1 / 8,
        1 / 16,
    ]
    assert [get_lr_multiplier(Preset(), 9999, progress) for progress in (0.25, 0.625, 1)] == [1, 0.5, 0]


@pytest.mark.slow
@pytest.mark.parametrize("single_person", [False, True])
def test_a_small_model_learns_its_poses_then_converts_and_runs(cli, tmp_path, labels, single_person):
    options = (
        ("--single-person", "--size", "64x64", "--batch", 8, "--steps", 200)
        if single_person
        else ("--batch", 4, "--steps", 300)
    )
    cli.succeeds(
        "train", "--labels", labels, "-o", tmp_path / "run", *SMALL_OPTIONS, *options, "--learning-rate", 0.006
    )
    assert list((tmp_path / "run/tensorboard").iterdir())
    cli.succeeds(
        "convert", tmp_path / "run/best.pt", "-o", tmp_path / "m.onnx", "--check-images", labels, "--tolerance", 3
    )
    assert (
        json.loads(cli.succeeds("eval", "--labels", labels, "--model", tmp_path / "m.onnx", "--json", "-"))["AP50"] > 90
    )
    image = read_labels(labels).images[0]
    poses = PoseEstimator(tmp_path / "m.onnx")(
        read_image(image.path), boxes=[image.people[0].box] if single_person else None
    )
    assert np.median(np.abs(poses.keypoints[0, :, 1] - image.people[0].joints[:, 1])) < 2


@pytest.mark.slow
def test_a_killed_run_resumes_to_exactly_the_same_weights(cli, tmp_path, labels):
    def build_command(run_name):
        return [
            str(argument)
            for argument in ("train", "--labels", labels, "-o", tmp_path / run_name, *SMALL_OPTIONS, "--steps", 40)
        ]

    process = subprocess.Popen([sys.executable, "-m", "edgepose", *build_command("killed"), "--save-seconds", "0"])
    while get_saved_step(tmp_path / "killed/last.pt") < 5:
        assert process.poll() is None
        time.sleep(0.02)
    process.kill()
    process.wait()
    assert get_saved_step(tmp_path / "killed/last.pt") < 40
    assert "--resume" in cli.refused(*build_command("killed"))
    assert "different seed" in cli.refused(*build_command("killed"), "--resume", "--seed", 1)
    cli.succeeds(*build_command("killed"), "--resume")
    cli.succeeds(*build_command("uninterrupted"))
    torch.testing.assert_close(
        load_weights(tmp_path / "killed/last.pt"), load_weights(tmp_path / "uninterrupted/last.pt"), rtol=0, atol=0
    )


@pytest.mark.integration
def test_a_run_initialized_from_another_samples_new_crops(cli, tmp_path, labels, monkeypatch):
    original = HourglassTask.create_batch
    batches = []
    monkeypatch.setattr(HourglassTask, "create_batch", lambda *inputs: batches.append(original(*inputs)) or batches[-1])

    def get_crop_means(run_name, *options):
        cli.succeeds("train", "--labels", labels, "-o", tmp_path / run_name, *SMALL_OPTIONS, "--steps", 1, *options)
        return batches[-1][0].mean((1, 2, 3)).tolist()

    first = get_crop_means("first")
    second = get_crop_means("second", "--init", tmp_path / "first/last.pt")
    assert second != first
    assert get_crop_means("again", "--init", tmp_path / "first/last.pt") == second
    assert get_crop_means("seeded", "--seed", 3) == get_crop_means(
        "same seed", "--seed", 3, "--init", tmp_path / "first/last.pt"
    )


def test_a_resumed_run_uses_its_original_seed(cli, tmp_path, labels):
    command = ("train", "--labels", labels, "-o", tmp_path / "run", *SMALL_OPTIONS)
    cli.succeeds(*command, "--steps", 1, "--seed", 0)
    cli.succeeds(*command, "--steps", 2, "--resume")
    assert get_saved_step(tmp_path / "run/last.pt") == 2


@pytest.mark.slow
def test_two_processes_train_under_torchrun_within_a_time_budget(tmp_path, labels):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launcher += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    arguments = (
        "-m",
        "edgepose",
        "train",
        "--labels",
        labels,
        "-o",
        tmp_path / "run",
        *SMALL_OPTIONS,
        "--minutes",
        0.05,
    )
    result = subprocess.run(
        ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, *launcher.split(), *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "2 process(es)" in result.stderr, result.stderr
    assert result.stdout.count("wrote") == 1 and get_saved_step(tmp_path / "run/last.pt") > 0


@pytest.mark.integration
@pytest.mark.parametrize(
    "network",
    [
        ("--preset", "paper", *SMALL_OPTIONS),
        ("--preset", "paper", "--network", "hrnet-w4-fusion", "--size", "64x64", "--shrink-chance", 0.5, "--batch", 2),
    ],
)
def test_the_papers_presets_run(cli, tmp_path, labels, network):
    cli.succeeds("train", "--labels", labels, "-o", tmp_path / "run", *network, "--steps", 2, "--validations", 1)
    assert get_saved_step(tmp_path / "run/last.pt") == 2


def test_fine_tuning_to_another_skeleton_can_freeze_the_stem(cli, tmp_path, labels):
    document = json.loads(labels.read_text())
    document["categories"][0]["keypoints"] = ["nose", "beak", "tail"]
    for entry in document["annotations"]:
        del entry["keypoints"][9:]
    labels.write_text(json.dumps(document))
    options = ("--init", "ds-hourglass", "--freeze-stem", "--steps", 2, "--batch", 2, "--crop", 128, "--size", 128)
    cli.succeeds("train", "--labels", labels, "-o", tmp_path / "run", *options, "--validations", 1)
    before = load_weights(HOURGLASS_CHECKPOINT)
    after = load_weights(tmp_path / "run/best.pt")
    assert load_checkpoint(tmp_path / "run/best.pt").spec.skeleton.joints == ("nose", "beak", "tail")
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"hourglasses", "branches"}


def test_a_nan_loss_stops_the_run_and_leaves_the_last_good_checkpoint(cli, tmp_path, labels, monkeypatch):
    original = HourglassTask.compute_losses
    factors = iter([1, 1, 1, np.nan])
    monkeypatch.setattr(HourglassTask, "compute_losses", lambda *inputs: original(*inputs) * next(factors))
    result = cli("train", "--labels", labels, "-o", tmp_path / "run", *SMALL_OPTIONS, "--steps", 9, "--save-seconds", 0)
    assert result.status == 1 and "NaN or infinite at step 4" in result.err
    assert get_saved_step(tmp_path / "run/last.pt") == 3 and load_weights(tmp_path / "run/last.pt")


@pytest.mark.parametrize(
    ("corrupt_labels", "message"),
    [
        (lambda document: document["annotations"][3]["keypoints"].pop(), "17 keypoints need 51"),
        (lambda document: document["images"][2].update(file_name="missing.png"), "1 of the 8 images"),
        (lambda document: document["images"][2].update(width=640), "labels are for 128x640"),
        (lambda document: [entry.update(keypoints=[0] * 51) for entry in document["annotations"]], "no person"),
    ],
)
def test_invalid_labels_are_reported_before_training_starts(cli, tmp_path, labels, corrupt_labels, message):
    document = json.loads(labels.read_text())
    corrupt_labels(document)
    labels.write_text(json.dumps(document))
    assert message in cli.refused("train", "--labels", labels, "-o", tmp_path / "run")
    assert not (tmp_path / "run").exists()
