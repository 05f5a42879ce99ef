"""`convert --separate-files`: a cascade as two ordinary ONNX files."""

import shutil

import onnx
import pytest

from edgepose import PoseEstimator, convert
from edgepose.conversion import convert as conversion
from edgepose.errors import OutputError
from edgepose.model_files.onnx_file import OnnxNetwork

pytestmark = pytest.mark.usefixtures("few_scenes")


def test_the_two_files_are_ordinary_and_give_the_same_poses(cli, tmp_path, estimator, person_frame):
    pose_path = tmp_path / "pose.onnx"
    detector_path = tmp_path / "pose.detector.onnx"
    output = cli.succeeds("convert", "-o", pose_path, "--separate-files", "--precision", "fp32", "--no-verify")
    assert output.endswith(f"wrote {detector_path}\nwrote {pose_path}\n")
    for path, decoder in ((pose_path, "refiner"), (detector_path, "finder")):
        onnx.checker.check_model(str(path))
        network = OnnxNetwork.parse(path.read_bytes())
        assert (network.spec.decoder, network.embedded) == (decoder, {})
    with PoseEstimator(pose_path, detector=detector_path, backend="onnxruntime") as separate:
        assert separate.threshold == estimator.threshold
        poses = separate(person_frame)
    assert len(poses) == 1 and poses.to_dict() == estimator(person_frame).to_dict()


def test_a_single_network_is_one_file(tmp_path):
    report = convert("ds-hourglass", tmp_path / "pose.onnx", separate_files=True, precision="fp32", verify=False)
    assert report.detector_output is None and [path.name for path in tmp_path.iterdir()] == ["pose.onnx"]


def test_an_engine_is_refused(cli, tmp_path):
    assert "requires an .onnx output" in cli.refused("convert", "-o", tmp_path / "a.engine", "--separate-files")


def test_the_detector_file_replaces_no_input_and_no_foreign_file(cli, tmp_path, tiny_cascade):
    detector_path = shutil.copy(tiny_cascade, tmp_path / "pose.detector.onnx")
    arguments = ["-o", tmp_path / "pose.onnx", "--separate-files"]
    assert "is also an input" in cli.refused("convert", detector_path, *arguments)
    with pytest.raises(OutputError, match="is also an input"):
        convert(detector_path, tmp_path / "pose.onnx", separate_files=True)
    foreign_model = tiny_cascade.read_bytes().replace(b"edgepose.spec", b"somebody.else")
    detector_path.write_bytes(foreign_model)
    assert "would replace" in cli.refused("convert", tiny_cascade, *arguments)
    assert list(tmp_path.iterdir()) == [detector_path] and detector_path.read_bytes() == foreign_model


def test_a_failed_write_of_the_detector_keeps_the_earlier_pose_network(tmp_path, tiny_cascade, monkeypatch):
    pose_path = shutil.copy(tiny_cascade, tmp_path / "pose.onnx")
    check_destination = conversion._check_destination

    def check_then_block_detector(*arguments):
        destination = check_destination(*arguments)
        (tmp_path / "pose.detector.onnx").mkdir()
        return destination

    monkeypatch.setattr(conversion, "_check_destination", check_then_block_detector)
    with pytest.raises(OutputError, match="cannot write"):
        convert(tiny_cascade, pose_path, separate_files=True, verify=False)
    assert pose_path.read_bytes() == tiny_cascade.read_bytes()
