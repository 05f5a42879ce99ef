"""`PoseEstimator` and the commands, on an end-to-end file."""

import json

import cv2
import numpy as np
import pytest

from edgepose import InputError, PoseEstimator, convert
from edgepose.backends.openvino import OpenVINO
from edgepose.backends.tensorrt.runner import FastPath
from tests.support.end_to_end_files import FRAME_SIZE, get_end_to_end_path, resize_to_frame, run_plain_onnxruntime
from tests.support.exports import write_yolo_model
from tests.support.people import build_coco_document, write_video
from tests.support.service import run_server


@pytest.fixture(scope="module")
def model_path(shared_files):
    return get_end_to_end_path(shared_files)


@pytest.fixture(scope="module")
def frame(person_frame):
    return resize_to_frame(person_frame)


@pytest.fixture(scope="module")
def end_to_end(model_path):
    with PoseEstimator(model_path, backend="onnxruntime") as loaded:
        yield loaded


def assert_same_poses(poses, path, frame):
    keypoints, scores = run_plain_onnxruntime(path, frame)
    assert len(poses) == len(scores) == 1
    np.testing.assert_allclose(poses.keypoints, keypoints, atol=0.1, rtol=0)
    np.testing.assert_allclose(poses.scores, scores, atol=1e-3)


@pytest.mark.parametrize(
    ("precision", "float_input"),
    [("fp32", False), ("fp32", True), ("fp16", False), pytest.param("int8", False, marks=pytest.mark.slow)],
)
def test_the_default_cpu_backend_equals_plain_onnxruntime(shared_files, frame, precision, float_input):
    path = get_end_to_end_path(shared_files, precision, float_input)
    with PoseEstimator(path) as estimator:
        if estimator.backend == "tensorrt":
            pytest.skip("the default backend is not a CPU's")
        assert estimator.backend == "onnxruntime"
        assert_same_poses(estimator(frame), path, frame)


@pytest.mark.slow
@pytest.mark.parametrize("float_input", [False, True])
def test_openvino_keeps_fp32_on_a_cpu_with_bfloat16(shared_files, frame, monkeypatch, float_input):
    pytest.importorskip("openvino")
    monkeypatch.setattr(OpenVINO, "has_bfloat16", lambda self: True)
    path = get_end_to_end_path(shared_files, float_input=float_input)
    with PoseEstimator(path, backend="openvino") as estimator:
        assert estimator.precision == "fp32"
        assert_same_poses(estimator(frame), path, frame)


@pytest.mark.parametrize("float_input", [False, True])
def test_tensorrt_replays_one_graph_per_frame(fake, tmp_path, tiny_cascade, frame, float_input, caplog):
    path = tmp_path / "whole.onnx"
    options = {"frame": (64, 96), "max_people": 1, "float_input": float_input}
    convert(tiny_cascade, path, end_to_end=True, verify=False, **options)
    frame = cv2.resize(frame, (96, 64))
    planes = cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420)
    with PoseEstimator(path, backend="tensorrt") as estimator:
        assert FastPath.GRAPHS in estimator.model.runner.fast_paths and "without" not in caplog.text
        yuv_poses = estimator(planes, color="i420")
        estimator.batch([frame] * 2)
        fake.cuda.launches = 0
        assert_same_poses(estimator(frame), path, frame)
        assert fake.cuda.launches == 1
    assert_same_poses(yuv_poses, path, cv2.cvtColor(planes, cv2.COLOR_YUV2BGR_I420))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_an_engine_on_a_real_gpu(real_gpu, real_builder, tmp_path, estimator, person_frame, precision):
    """At 4K, FP16 would round coordinates to 2 pixels and overflow their squares."""
    path = tmp_path / "whole.engine"
    assert convert(None, path, end_to_end=True, frame="4k", max_people=2, precision=precision).engine_verified
    frame = cv2.resize(person_frame, (3840, 2160))
    with PoseEstimator(path) as engine:
        assert FastPath.GRAPHS in engine.model.runner.fast_paths
        (poses, *_, replayed_poses) = engine.batch([frame] * 3)
    assert len(poses) == len(estimator(frame)) == 1 and replayed_poses.to_dict() == poses.to_dict()
    assert (poses.keypoints != poses.keypoints.astype(np.float16)).mean() > 0.9


def test_every_pixel_format_and_batch(end_to_end, frame):
    expected = end_to_end(frame).to_dict()
    assert end_to_end(frame[..., ::-1], color="rgb").to_dict() == expected
    planes = cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420)
    assert (
        end_to_end(planes, color="i420").to_dict() == end_to_end(cv2.cvtColor(planes, cv2.COLOR_YUV2BGR_I420)).to_dict()
    )
    first, empty = end_to_end.batch([frame, np.zeros_like(frame)])
    assert first.to_dict() == expected and len(empty) == 0


def test_a_higher_threshold_filters_and_zero_keeps_no_unused_row(model_path, end_to_end, frame):
    with PoseEstimator(model_path, backend="onnxruntime", threshold=1.0) as estimator:
        assert len(estimator(frame)) == 0
        estimator.threshold = 0.0
        assert len(estimator(frame)) == len(end_to_end(frame)) == 1


def test_classes_match_the_source(tmp_path):
    source_path = write_yolo_model(tmp_path / "yolo.onnx", names=("cat", "dog"))
    with PoseEstimator(source_path, backend="onnxruntime") as source:
        size = source.spec.input_size
        frame = np.random.default_rng(0).integers(0, 256, (size[0] // 32, size[1] // 32, 3), np.uint8)
        frame = frame.repeat(32, 0).repeat(32, 1)
        expected = source(frame)
    convert(source_path, tmp_path / "whole.onnx", end_to_end=True, frame=size, max_people=50, verify=False)
    with PoseEstimator(tmp_path / "whole.onnx", backend="onnxruntime") as estimator:
        assert estimator(frame).classes.tolist() == expected.classes.tolist()
    assert set(expected.classes) == {0, 1}


def test_run_tracks_a_video(cli, tmp_path, model_path, frame):
    write_video(tmp_path / "clip.mp4", [frame] * 4)
    output = cli.succeeds("run", tmp_path / "clip.mp4", "--model", model_path, "--track", "--json", "-")
    records = [json.loads(line) for line in output.splitlines()]
    assert len(records) == 4 and [person["id"] for person in records[-1]["people"]] == [1]


def test_a_large_jpeg_is_not_decoded_at_a_reduced_size(cli, tmp_path, model_path, frame):
    cv2.imwrite(str(tmp_path / "large.jpg"), cv2.resize(frame, None, fx=2, fy=2))
    assert "the frame is 360x640" in cli.refused("run", tmp_path / "large.jpg", "--model", model_path, "--json", "-")


def test_eval_letterboxes_images_of_other_sizes(cli, tmp_path, model_path, estimator, person_frame):
    cv2.imwrite(str(tmp_path / "a.png"), person_frame)
    document = build_coco_document({"a.png": (person_frame.shape[:2], estimator(person_frame).keypoints)})
    (tmp_path / "labels.json").write_text(json.dumps(document))
    arguments = ["eval", "--labels", tmp_path / "labels.json", "--model", model_path]
    result = cli(*arguments, "--json", "-")
    assert json.loads(result.out)["AP50"] == pytest.approx(100) and "--threshold 0" in result.err
    assert cli(*arguments, "--flip").status == 2


@pytest.mark.integration
def test_bench_uses_the_files_frame_size(cli, model_path):
    result = json.loads(cli.succeeds("bench", "--model", model_path, "--runs", 1, "--json", "-"))
    assert (tuple(result["frame"]), result["people_a_frame"]) == (FRAME_SIZE, 1)


def test_serve_answers_an_upload_of_the_wrong_size_with_the_reason(end_to_end, frame):
    pytest.importorskip("aiohttp")
    with run_server(end_to_end, {}) as client:
        status, body = client.send_request("/poses", cv2.imencode(".png", frame)[1].tobytes())
        assert status == 200 and len(json.loads(body)["people"]) == 1
        status, body = client.send_request("/poses", cv2.imencode(".png", frame[1:])[1].tobytes())
        assert status == 400 and b"takes only 180x320" in body


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tile", 256], "--tile does not apply"),
        (["--refine", 1], "--refine does not apply"),
        (["--detector", "bundled"], "--detector does not apply"),
        (["--hands", "bundled"], "--hands does not apply"),
        (["--threshold", 0.01], "--threshold must be at least"),
        (["--find-every", 2], "needs a cascade"),
        (["--blur-faces", "--save", "blurred.jpg"], "--blur-faces cannot use an end-to-end model"),
        ([], "takes only 180x320 (HxW); resize the frame, or convert the original model with --frame 512x480"),
    ],
)
def test_run_refuses_in_one_line(cli, tmp_path, monkeypatch, model_path, sample_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in cli.refused("run", sample_path, "--model", model_path, *arguments)
    assert not list(tmp_path.iterdir())


def test_boxes_and_use_as_a_detector_are_refused(end_to_end, model_path, tiny_cascade, frame):
    with pytest.raises(InputError, match="remove boxes"):
        end_to_end(frame, [[0, 0, 50, 50]])
    with pytest.raises(InputError, match="`detector` cannot be an end-to-end model"):
        PoseEstimator(tiny_cascade, detector=model_path, backend="onnxruntime")


@pytest.mark.parametrize("removed_bytes", [10, 100_000])
def test_a_truncated_file_is_refused(cli, tmp_path, model_path, sample_path, removed_bytes):
    (tmp_path / "short.onnx").write_bytes(model_path.read_bytes()[:-removed_bytes])
    assert "truncated" in cli.refused("run", sample_path, "--model", tmp_path / "short.onnx")
