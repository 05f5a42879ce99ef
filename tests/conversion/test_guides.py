"""The files, commands and snippets of the README and of each guide, as they are written."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgepose.conversion import convert as conversion
from edgepose.conversion.verification.samples import load_single_person_samples
from edgepose.core.skeletons import TRTPOSE18
from edgepose.model_files.zoo import ZOO
from tests.support.exports import make_zip_archive, write_red_simcc_model
from tests.support.guides import PAGES, ROOT, list_blocks, list_commands
from tests.support.paf import write_constant_paf_model
from tests.support.people import build_coco_document, write_video
from tests.support.service import run_serve_command, wait_until

# The starts of the commands that are not run here, by the reason. Every other command is.
NOT_RUN = {
    "installs packages, as tests/cli/test_install.py and `make test-jetson` do": (
        "pip install", "sudo apt install", "python3 -m venv", ". .venv/bin/activate", "export PATH=",
    ),
    "makes a venv, and `make test` is what runs this file": ("make demo", "make test"),
    "needs root and systemd": ("printf 'SOURCE=", "sudo cp deploy/", "sudo systemctl", "journalctl"),
    "needs a camera and a display": ("edgepose run csi://0",),
    "builds engines in processes of its own, as tests/cli/test_self_test.py does": ("edgepose doctor --self-test",),
    "is Ultralytics' own, and the test data has its result": ("yolo export",),
}  # fmt: skip
SKIPPED = tuple(start for starts in NOT_RUN.values() for start in starts)


@pytest.fixture
def run_guide(cli, tmp_path, sample_path, monkeypatch, few_scenes, request):
    """Writes a page's files and runs its commands. It gives back the other Python blocks.

    `added` holds further options for a subcommand, to make it brief.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copy(sample_path, "photo.jpg")

    def run_command(added, program, *arguments):
        assert program == "edgepose", "run it here, or add it to NOT_RUN"
        if "pose.engine" in arguments:
            request.getfixturevalue("dla_board")
        if arguments[0] == "serve":
            with run_serve_command(arguments[1:], tmp_path / "serve.log") as client:
                wait_until(lambda: client.get_json("/poses")["cameras"][0]["people"])
        elif "--predictions" in arguments:  # it runs no model, and refuses model options
            cli.succeeds(*arguments)
        else:
            cli.succeeds(*arguments, *added.get(arguments[0], ()))
        for option, value in zip(arguments, arguments[1:]):
            assert option not in ("-o", "--save", "--json") or Path(value).exists()

    def run(page, after_files=lambda: None, **added):
        for _, name, body in list_blocks(page):
            if name:
                Path(name).write_text(body)
        after_files()
        for command in list_commands(page):
            if not command.startswith(SKIPPED):
                run_command(added, *shlex.split(command, comments=True))
        return [body for language, name, body in list_blocks(page) if language == "python" and not name]

    return run


@pytest.fixture
def media(tmp_path, person_frame):
    """clip.mp4 and photos/, of one person. It gives back the frame."""
    frame = cv2.resize(person_frame, (320, 176), interpolation=cv2.INTER_AREA)
    write_video(tmp_path / "clip.mp4", [frame] * 3)
    (tmp_path / "photos").mkdir()
    for name in ("1.jpg", "2.jpg"):
        cv2.imwrite(str(tmp_path / "photos" / name), frame)
    return frame


@pytest.fixture
def unverified(monkeypatch):
    """Options for `convert`. Verifying a cascade takes many seconds, and has tests of its own."""
    monkeypatch.setattr(conversion, "generate_check_samples", lambda spec: [next(load_single_person_samples(spec))])
    return ["--no-verify"]


def test_no_command_is_overlooked():
    """A guide that needs other programs has its own test file, which declares `GUIDE = "NAME.md"`."""
    pages_run_here = set(re.findall(r'run_guide\("(\S+)"', Path(__file__).read_text()))
    test_sources = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert pages_run_here | set(re.findall(r'^GUIDE = "(\S+)"', test_sources, re.MULTILINE)) == set(PAGES)
    for name, page in PAGES.items():
        other_languages = set() if name in pages_run_here else {"cmake", "cpp", "json", "text"}
        assert {language for language, _, _ in list_blocks(name)} <= {"sh", "python", "toml", *other_languages}
        prose = re.sub(r"```\w+\n.*?```", "", page.read_text(), flags=re.DOTALL)
        assert not re.search(r"\n\n    |```", prose), f"put the commands of {name} in sh blocks"
    commands = [command for name in PAGES for command in list_commands(name)]
    assert [start for start in SKIPPED if not any(command.startswith(start) for command in commands)] == []


@pytest.mark.slow
def test_the_readme(run_guide, media, unverified):
    """tests/test_examples.py runs its snippet."""
    run_guide("README.md", convert=unverified)


@pytest.mark.slow
def test_a_first_run_on_a_jetson(run_guide, unverified):
    run_guide("jetson.md", lambda: Path("conversion").symlink_to(ROOT / "conversion"), convert=unverified)


def test_a_video_or_a_directory_of_images(run_guide, media):
    for snippet in run_guide("video-and-photos.md"):
        exec(snippet, {})
    assert len(Path("quick.jsonl").read_text().splitlines()) == len(Path("clip.jsonl").read_text().splitlines()) == 3
    assert sorted(path.name for path in Path("drawn").iterdir()) == ["1.jpg", "2.jpg"]


@pytest.mark.slow
def test_fine_tuning(run_guide, media, estimator, unverified):
    """The labels are the default model's own."""
    pytest.importorskip("torch")
    for labels, name in (("train.json", "1.jpg"), ("val.json", "2.jpg")):
        Path(labels).write_text(json.dumps(build_coco_document({name: (media.shape[:2], estimator(media).keypoints)})))
    briefly, plainly = ["--steps", 1, "--batch", 2, "--crop", 64, "--validations", 1], ["--backend", "onnxruntime"]
    run_guide("fine-tune.md", train=briefly, convert=[*unverified, "--size", 64], eval=plainly, run=plainly)

    from edgepose import PoseEstimator
    from edgepose.networks.checkpoint import load_checkpoint

    expected_thresholds = [part.spec.threshold for part in load_checkpoint(Path("run/best.pt")).parts]
    with PoseEstimator("pose.onnx", backend="onnxruntime") as converted:
        assert [stage.threshold for stage in converted.model.stages] == expected_thresholds


@pytest.mark.slow
def test_your_own_network(run_guide, request):
    torch = pytest.importorskip("torch")

    def make_weights():
        torch.manual_seed(0)
        network = __import__("network").build()
        network[-1].bias.data[:] = 0.3
        torch.save(network.state_dict(), "weights.pt")

    (snippet,) = run_guide("own-network.md", make_weights)
    request.getfixturevalue("install_fake")("fake-jetpack-5")
    exec(snippet, {})
    del sys.modules["network"]
    assert Path("pose.engine").exists()


@pytest.mark.slow
def test_an_ultralytics_model(run_guide, data):
    run_guide("ultralytics.md", lambda: shutil.copy(data / "models/exports/yolo26n-pose.onnx", "."))


@pytest.mark.slow
def test_an_mmpose_model(run_guide, data, downloads, monkeypatch, tmp_path):
    """The JSON files and the detectors are real, and RTMPose's network is made up."""
    exports = data / "models/exports"
    files = [*(exports / "rtmpose-m").iterdir(), write_red_simcc_model(tmp_path / "end2end.onnx")]
    archive = make_zip_archive({f"20230831/rtmpose_onnx/rtmpose-m/{path.name}": path.read_bytes() for path in files})
    for name, content in (("rtmpose-m", archive), ("yolox-nano", (data / "models/yolox-nano.onnx").read_bytes())):
        monkeypatch.setitem(ZOO, name, ZOO[name]._replace(url=downloads.add_file(name, content)))
    run_guide("mmpose.md", lambda: Path("rtmdet-nano").symlink_to(exports / "rtmdet-nano"))


@pytest.mark.slow
def test_a_trt_pose_model(run_guide, unverified, capfd):
    """The state dict has random weights, and the ONNX file has constant outputs."""
    torch = pytest.importorskip("torch")
    from tests.support.trt_pose import make_trt_pose_state

    def write_models():
        torch.save(make_trt_pose_state(width=32), "resnet18_baseline_att_224x224_A_epoch_249.pth")
        write_constant_paf_model(Path("densenet121.onnx"), TRTPOSE18)

    (snippet,) = run_guide("trt-pose.md", write_models, convert=unverified, run=["--backend", "onnxruntime"])
    shutil.copy("densenet.onnx", "pose.onnx")  # the model that detects a person
    exec(snippet, {})
    assert capfd.readouterr().out.count("a neck at") == 1


def test_zones_lines_and_dwell_times(run_guide, media):
    """One person crosses the frame from left to right, at 10 frames a second."""
    pytest.importorskip("supervision")
    canvas = cv2.copyMakeBorder(media, 0, 0, 0, 320, cv2.BORDER_CONSTANT, value=(128,) * 3)
    write_video(Path("clip.mp4"), [np.roll(canvas, shift, axis=1) for shift in range(0, 400, 16)])
    variables = {}
    for snippet in run_guide("zones.md"):
        exec(snippet, variables)
    assert sorted([variables["line"].in_count, variables["line"].out_count]) == [0, 1]
    assert dict(variables["dwell_seconds"]) == {1: pytest.approx(1.2, abs=0.3)}


@pytest.mark.slow
def test_scoring_tracking(run_guide, media, estimator):
    """The labels and the predictions are the default model's own box, in each of three frames."""
    pytest.importorskip("motmetrics")
    left, top, right, bottom = estimator(media).boxes[0]
    rows = "".join(f"{number},1,{left + 1},{top + 1},{right - left},{bottom - top},1\n" for number in (1, 2, 3))
    for path in map(Path, ("MOT17/train/walk/gt/gt.txt", "lobby/gt.txt", "results/walk.txt")):
        path.parent.mkdir(parents=True)
        path.write_text(rows)
    for video_path in ("MOT17/train/walk/video.mp4", "lobby.mp4"):
        shutil.copy("clip.mp4", video_path)
    run_guide("score-tracking.md", eval=["--backend", "onnxruntime"])
    assert json.loads(Path("scores.json").read_text())["IDF1"] == 100
