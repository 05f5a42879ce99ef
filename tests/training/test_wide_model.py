"""scripts/train-wide-model from training to scoring, and a wide model on each backend."""

import importlib.util
import runpy
import sys
from pathlib import Path

import cv2
import pytest

torch = pytest.importorskip("torch")

from edgepose import PoseEstimator, convert, read_image
from edgepose.calibration.calibrate import MIN_IMAGES
from edgepose.core.skeletons import COCO17
from edgepose.graph.models import read_graphs
from edgepose.networks.checkpoint import load_checkpoint
from edgepose.training.start import NetworkOptions
from tests.backends.test_single_launch import assert_same_poses, build_engine, create_crowd, reset_counters
from tests.support.people import write_stick_figure_dataset

SCRIPT_PATH = Path(__file__).parents[2] / "scripts/train-wide-model"


@pytest.fixture
def run_script(cli, tmp_path, sample_path, monkeypatch):
    """Runs the script, and its commands in this process. Each command with --compile fails."""
    labels_path = write_stick_figure_dataset(tmp_path / "data", count=2)
    (tmp_path / "calibration").mkdir()
    person = read_image(sample_path)
    for index in range(MIN_IMAGES):
        image = person[: 500 - 5 * index, 2 * index :]
        cv2.imwrite(str(tmp_path / f"calibration/{index}.jpg"), cv2.hconcat([image, image]))

    def run_in_process(*arguments):
        return 1 if "--compile" in arguments else cli(*arguments[2:]).status

    def run(*options):
        arguments = (
            SCRIPT_PATH, "--labels", labels_path, "--score-labels", labels_path, "--calibration-images",
            tmp_path / "calibration", "-o", tmp_path / "output", "--batch", 2, *options,
            "--", "--steps", 1, "--learning-rate", 1e-5, "--freeze-batch-norm",
        )  # fmt: skip
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        main = runpy.run_path(str(SCRIPT_PATH))["main"]
        main.__globals__["run_python"] = run_in_process
        main()

    return run


@pytest.mark.slow
@pytest.mark.integration
def test_script_writes_no_model_files_under_the_minimum_ap(run_script, tmp_path):
    output_directory = tmp_path / "output"
    with pytest.raises(SystemExit, match="3"):
        run_script("--min-ap", 101, "--distill-minutes", 1)
    assert sorted(path.name for path in output_directory.iterdir()) == ["distilled", "wide"]
    assert load_checkpoint(output_directory / "distilled/best.pt").refiner.spec.width == 32
    assert (output_directory / "distilled/scores.json").exists()


@pytest.mark.slow
@pytest.mark.integration
def test_wide_model_runs_on_each_backend(install_fake, tmp_path):
    NetworkOptions(pose_width=2, pose_size="256x192").build(COCO17, None).save(tmp_path / "wide.pt")
    onnx_path = tmp_path / "wide.onnx"
    convert(tmp_path / "wide.pt", onnx_path, precision="fp32", verify=False)
    frame = create_crowd(2)
    with PoseEstimator(onnx_path, backend="onnxruntime") as estimator:
        expected = estimator(frame)
    assert len(expected) == 2
    if importlib.util.find_spec("openvino"):
        with PoseEstimator(onnx_path, backend="openvino", precision="fp32") as estimator:
            assert_same_poses(estimator(frame), expected)
    desktop = install_fake("fake-desktop")
    with PoseEstimator(build_engine(tmp_path, read_graphs(onnx_path.read_bytes(), onnx_path))) as engine:
        assert engine.model.is_fused
        for _ in range(4):
            reset_counters(desktop.cuda)
            poses = engine(frame)
    assert (desktop.cuda.launches, desktop.cuda.synchronizations) == (1, 1)
    assert_same_poses(poses, expected)


def test_script_checks_its_last_inputs_before_training(run_script, tmp_path, capfd):
    for option in ("--score-labels", "--calibration-images"):
        with pytest.raises(SystemExit, match="2"):
            run_script(option, tmp_path / "missing")
        assert f"error: {option}" in capfd.readouterr().err
    assert not (tmp_path / "output").exists()
