"""A run preserves its checkpoints after invalid input, a full disk or an interrupt."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import cv2
import pytest

torch = pytest.importorskip("torch")

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from edgepose.training.trainer import Trainer
from tests.support.files import HOURGLASS_CHECKPOINT
from tests.support.people import write_stick_figure_dataset

SMALL_OPTIONS = ("--network", "single", "--stages", 1, "--size", 64, "--crop", 64, "--batch", 2, "--validations", 1)


@pytest.fixture
def labels(tmp_path):
    return write_stick_figure_dataset(tmp_path / "data", count=2)


@pytest.fixture
def command(tmp_path, labels):
    return ("train", "--labels", labels, "-o", tmp_path / "run", *SMALL_OPTIONS)


@pytest.fixture
def limit_file_size():
    """Yield a function that makes writes beyond `byte_count` fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda byte_count: resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def get_saved_step(directory):
    return torch.load(directory / "last.pt")["edgepose_run"]["position"]["step"]


def call_before_step(monkeypatch, step_index, action):
    def run_step(self, step, progress, original=Trainer.run_step):
        if step == step_index:
            action()
        return original(self, step, progress)

    monkeypatch.setattr(Trainer, "run_step", run_step)


@pytest.mark.parametrize("resume", [(), ("--resume",)])
@pytest.mark.parametrize("is_input", [True, False])
def test_an_earlier_best_checkpoint_is_not_replaced(cli, tmp_path, labels, resume, is_input):
    best = tmp_path / "run/best.pt"
    best.parent.mkdir()
    shutil.copy(HOURGLASS_CHECKPOINT, best)
    options = ("--init", best if is_input else "ds-hourglass", "--steps", 1, *SMALL_OPTIONS[4:], *resume)
    assert str(best) in cli.refused("train", "--labels", labels, "-o", best.parent, *options)
    assert best.read_bytes() == HOURGLASS_CHECKPOINT.read_bytes()


def test_a_resumed_run_does_not_replace_its_initial_checkpoint(cli, tmp_path, command):
    cli.succeeds(*command, "--steps", 1)
    (tmp_path / "link.pt").symlink_to(tmp_path / "run/best.pt")
    for initial in ("run/best.pt", "run/last.pt", "link.pt"):
        assert "input" in cli.refused(*command, "--steps", 2, "--resume", "--init", tmp_path / initial)


@pytest.mark.integration
def test_a_resumed_run_keeps_a_better_checkpoint_that_is_newer_than_its_state(cli, tmp_path, command, monkeypatch):
    from edgepose.training.validation import ValidationResult, Validator

    scores = iter([1.0, 9.0, 5.0])
    monkeypatch.setattr(Validator, "validate", lambda *_: ValidationResult(next(scores), {}, [0.2], ""))
    cli.succeeds(*command, "--steps", 1)
    stale_state = (tmp_path / "run/last.pt").read_bytes()
    cli.succeeds(*command, "--steps", 2, "--resume")
    expected = (tmp_path / "run/best.pt").read_bytes()
    (tmp_path / "run/last.pt").write_bytes(stale_state)
    cli.succeeds(*command, "--steps", 3, "--resume")
    assert (tmp_path / "run/best.pt").read_bytes() == expected


@pytest.mark.parametrize("option", ["--labels", "--val-labels"])
@pytest.mark.parametrize(
    ("suffix", "flags"), [(".jpg", []), (".jpg", [cv2.IMWRITE_JPEG_PROGRESSIVE, 1]), (".png", []), (".bmp", [])]
)
def test_a_truncated_image_is_found_before_the_first_step(cli, tmp_path, command, option, suffix, flags):
    other_labels = write_stick_figure_dataset(tmp_path / "other", count=2)
    encoded = cv2.imencode(suffix, cv2.imread(str(tmp_path / "other/images/1.png")), flags)[1].tobytes()
    (tmp_path / f"other/images/truncated{suffix}").write_bytes(encoded[: len(encoded) * 3 // 4])
    document = json.loads(other_labels.read_text())
    document["images"][1]["file_name"] = f"truncated{suffix}"
    other_labels.write_text(json.dumps(document))
    assert f"truncated{suffix}" in cli.refused(*command, option, other_labels, "--steps", 1)
    assert not (tmp_path / "run").exists()


def test_an_image_missing_at_the_last_validation_loses_no_steps(cli, tmp_path, command, monkeypatch):
    command = (*command, "--val-labels", write_stick_figure_dataset(tmp_path / "val", count=2), "--steps", 2)
    image = tmp_path / "val/images/1.png"
    call_before_step(monkeypatch, 1, lambda: image.rename(tmp_path / "moved.png"))
    assert cli(*command).status == 2
    assert get_saved_step(tmp_path / "run") == 2
    (tmp_path / "moved.png").rename(image)
    cli.succeeds(*command, "--resume")
    assert (tmp_path / "run/best.pt").exists()


def test_an_error_in_a_step_saves_the_earlier_steps(cli, tmp_path, command, monkeypatch):
    from edgepose import read_image

    call_before_step(monkeypatch, 2, lambda: read_image(tmp_path / "missing.png"))
    assert cli(*command, "--steps", 9).status == 2
    assert get_saved_step(tmp_path / "run") == 2


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(("byte_count", "file_name"), [(100_000, "last.pt"), (1, "events.out.tfevents")])
def test_a_full_disk_gives_a_one_line_error_with_the_file_name(
    tmp_path, command, monkeypatch, limit_file_size, capsys, byte_count, file_name
):
    from edgepose.cli import main

    call_before_step(monkeypatch, 0, lambda: limit_file_size(byte_count))
    with pytest.raises(SystemExit) as exit_info:
        try:
            main([str(argument) for argument in (*command, "--steps", 2)])
        finally:
            limit_file_size(resource.getrlimit(resource.RLIMIT_FSIZE)[1])
    message = capsys.readouterr().err.splitlines()[-1]
    assert exit_info.value.code == 2
    assert message.startswith("edgepose: cannot write") and file_name in message
    assert sorted(os.listdir(tmp_path / "run")) == ["last.pt", "tensorboard"]
    assert get_saved_step(tmp_path / "run") == 0


def test_tensorboard_reads_the_scalars_and_images_of_a_resumed_run(cli, tmp_path, command):
    cli.succeeds(*command, "--steps", 1)
    cli.succeeds(*command, "--steps", 2, "--resume")
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("validation/AP")] == [1, 2]
    assert [event.step for event in events.Images("samples")] == [1, 2]


def test_thread_pools_are_limited_to_the_cores_per_process(cli, command, monkeypatch):
    original_counts = torch.get_num_threads(), cv2.getNumThreads()
    counts = []
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(os.cpu_count()))
    call_before_step(monkeypatch, 0, lambda: counts.extend([torch.get_num_threads(), cv2.getNumThreads()]))
    try:
        torch.set_num_threads(4)
        cv2.setNumThreads(4)
        cli.succeeds(*command, "--steps", 1)
    finally:
        torch.set_num_threads(original_counts[0])
        cv2.setNumThreads(original_counts[1])
    assert counts == [1, 1]


# Locking a mutex twice simulates a long torch operation: it releases the GIL, and no signal interrupts it.
BLOCKED_TRAINING = """
import ctypes, sys
from edgepose.cli import main
from edgepose.training.trainer import Trainer

def block_in_native_code(*_):
    mutex = ctypes.create_string_buffer(64)
    lock = ctypes.CDLL(None).pthread_mutex_lock
    lock(mutex)
    print("blocked", flush=True)
    lock(mutex)

Trainer.run_step = block_in_native_code
main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_second_interrupt_ends_a_step_that_is_in_native_code(tmp_path, command):
    arguments = [sys.executable, "-c", BLOCKED_TRAINING, *map(str, command)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "blocked\n"
            for _ in range(2):
                time.sleep(0.5)
                assert process.poll() is None
                process.send_signal(signal.SIGINT)
            assert process.wait(timeout=10) == 130
        finally:
            process.kill()
        assert "--resume" in process.stderr.read().splitlines()[-1]
    assert get_saved_step(tmp_path / "run") == 0
