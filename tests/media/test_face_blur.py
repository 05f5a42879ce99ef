import copy
import email
import json
import pickle
from dataclasses import replace

import cv2
import numpy as np
import pytest

import edgepose
from edgepose import FaceBlur, InputError, Poses, Skeleton
from edgepose.core.skeletons import BUILT_IN_SKELETONS, COCO17, HAND21, is_human_body
from edgepose.media.face_blur import StreamFaceLocator, blur_regions
from edgepose.media.sources.base import Frame
from edgepose.runtime import streaming
from tests.support.service import run_serve_command, wait_until

# A person whose head is 30 pixels wide, with the face's centre at (200, 100).
POSITIONS = {
    "nose": (200, 104), "left_eye": (206, 98), "right_eye": (194, 98), "left_ear": (215, 100), "right_ear": (185, 100),
    "head_top": (200, 78), "head": (200, 78), "neck": (200, 125), "upper_neck": (200, 122),
    "left_shoulder": (227, 130), "right_shoulder": (173, 130), "left_hip": (217, 211), "right_hip": (183, 211),
}  # fmt: skip
FACE_OUTLINE = np.array([(200, 82), (200, 122), (185, 100), (215, 100), (190, 116), (210, 116)])
NOISE = np.random.default_rng(0).choice(np.array([0, 255], np.uint8), (480, 640, 3))
NOISE.flags.writeable = False
SAMPLE_FACE = np.s_[90:160, 190:260]  # in the sample image


def create_poses(skeleton=COCO17, unseen=()):
    is_seen = [name in POSITIONS and not name.endswith(unseen) for name in skeleton.joints]
    keypoints = [POSITIONS[name] if seen else (0, 0) for name, seen in zip(skeleton.joints, is_seen)]
    return Poses([keypoints], [np.array(is_seen) * 0.9], [0.9], [[165, 75, 235, 400]], skeleton=skeleton)


def is_covered(blurred, points=FACE_OUTLINE):
    return bool((blurred != NOISE).any(2)[points[:, 1], points[:, 0]].all())


def measure_detail(image):
    return cv2.Laplacian(cv2.GaussianBlur(image, (5, 5), 0), cv2.CV_32F).std()


@pytest.mark.parametrize("name", [name for name, skeleton in BUILT_IN_SKELETONS.items() if is_human_body(skeleton)])
def test_the_whole_face_and_little_else_is_covered(name):
    blurred = FaceBlur()(NOISE, create_poses(BUILT_IN_SKELETONS[name]))
    assert is_covered(blurred)
    assert (blurred != NOISE).any(2).sum() < 100**2
    assert (blurred[170:] == NOISE[170:]).all()


@pytest.mark.parametrize(
    "unseen",
    [("nose", "eye"), ("nose", "eye", "ear"), ("nose", "eye", "ear", "hip"), ("nose", "eye", "ear", "shoulder")],
)
def test_a_face_with_unseen_keypoints_is_covered(unseen):
    assert is_covered(FaceBlur()(NOISE, create_poses(unseen=unseen)))


def test_the_unseen_face_of_a_lying_person_is_covered():
    poses = create_poses(unseen=("nose", "eye", "ear"))
    lying = replace(poses, keypoints=poses.keypoints[..., ::-1], boxes=poses.boxes[:, [1, 0, 3, 2]])
    assert is_covered(FaceBlur()(NOISE, lying), FACE_OUTLINE[:, ::-1])


def test_a_skeleton_needs_a_head_or_shoulders():
    torso = Skeleton.from_dict({"joints": ["left_shoulder", "right_shoulder"]})
    assert is_covered(FaceBlur()(NOISE, create_poses(torso)))
    with pytest.raises(InputError, match="hand21"):
        FaceBlur()(NOISE, Poses.empty(HAND21))


def test_a_non_finite_keypoint_does_not_uncover_the_face():
    poses = create_poses()
    poses.keypoints[0, 0] = np.nan
    assert is_covered(FaceBlur()(NOISE, poses))


@pytest.mark.parametrize("region", [(320, 240, 8), (320, 240, 60), (320, 240, 230), (0, 0, 90), (650, 240, 100)])
def test_at_most_four_colors_across_survive_at_any_size(region):
    x, y, radius = region
    blurred = blur_regions(NOISE, np.array([region, (-500, -500, 10)], float))
    rows, columns = np.indices(NOISE.shape[:2])
    assert (blurred != NOISE).any(2)[np.hypot(columns - x, rows - y) < radius - 1].all()
    half_side = int(0.7 * radius)
    square = blurred[max(0, y - half_side) : y + half_side, max(0, x - half_side) : x + half_side, 0]
    assert np.linalg.svd(square.astype(float), compute_uv=False)[4] < 0.01 * square.mean() * max(square.shape)


@pytest.mark.parametrize(("rate", "step"), [(30, 0), (30, 25), (1, 0)])
def test_a_face_stays_covered_through_missed_frames(rate, step):
    blur = FaceBlur()
    for index in range(5):
        poses = create_poses().shifted(step * index, 0) if index < 2 else Poses.empty()
        assert is_covered(blur(NOISE, poses, index / rate), FACE_OUTLINE + np.array([step * index, 0]))
    assert (blur(NOISE, Poses.empty(), 10.0) == NOISE).all()


def test_a_missed_face_beside_a_detected_one_stays_covered():
    blur = FaceBlur()
    neighbor = create_poses().shifted(40, 0)
    blur(NOISE, Poses.concatenate([create_poses(), neighbor]))
    assert all(is_covered(blur(NOISE, neighbor)) for _ in range(10))


def test_a_detected_face_leaves_no_trail():
    blur = FaceBlur()
    assert [len(blur.update_regions(create_poses().shifted(5 * index, 0))) for index in range(20)] == [1] * 20


@pytest.mark.parametrize(
    ("is_live", "source", "pixels", "expected_count"),
    [
        (False, "a", 255 - NOISE, 1),
        (False, "b", NOISE, 1),
        (False, "b", 255 - NOISE, 0),
        (False, "b", NOISE[:100], 0),
        (True, "b", NOISE, 0),
    ],
    ids=["same video", "next frame's file", "unrelated image", "another size", "another camera"],
)
def test_regions_are_held_only_within_a_scene(is_live, source, pixels, expected_count):
    locator = StreamFaceLocator(is_live)
    locator.update_regions(Frame(NOISE, 0, 0.0, "a"), create_poses())
    assert len(locator.update_regions(Frame(pixels, 1, 0.03, source), Poses.empty())) == expected_count


def test_a_stream_blurs_a_copy_and_serialises_no_original_pixels(estimator, sample_path):
    frame = edgepose.read_image(sample_path)
    original = frame.copy()
    (result,) = streaming.stream_model([frame], estimator.model, False, 1.0, blur_faces=True)
    assert len(result.poses) == 0
    for item in (pickle.loads(pickle.dumps(result)), copy.copy(result), result):
        assert measure_detail(item.frame[SAMPLE_FACE]) < 0.2 * measure_detail(original[SAMPLE_FACE])
    assert result.frame is result.frame
    assert original[120, 190:260].tobytes() not in pickle.dumps(result)
    assert (frame == original).all()


@pytest.mark.parametrize("find_every", [1, 3])
def test_estimator_stream_blurs_a_newcomer(estimator, sample_path, caplog, find_every):
    frame = edgepose.read_image(sample_path)
    _, result = estimator.stream([np.zeros_like(frame), frame], find_every=find_every, blur_faces=True)
    assert measure_detail(result.frame[SAMPLE_FACE]) < 0.2 * measure_detail(frame[SAMPLE_FACE])
    assert ("detects in every frame" in caplog.text) == (find_every > 1)


@pytest.mark.parametrize("options", [(), ("--track",), ("--find-every", 3)], ids=str)
def test_run_covers_a_newcomer_and_a_missed_frame(cli, tmp_path, monkeypatch, sample_path, options):
    frame = edgepose.read_image(sample_path)
    writer = cv2.VideoWriter(str(tmp_path / "in.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 30, frame.shape[1::-1])
    for image in (np.zeros_like(frame), frame, frame, frame):
        writer.write(image)
    writer.release()
    build_results = streaming._build_results

    def miss_third_frame(estimates, *arguments):
        return build_results(((item, poses[:0] if item.index == 2 else poses) for item, poses in estimates), *arguments)

    monkeypatch.setattr(streaming, "_build_results", miss_third_frame)
    monkeypatch.setattr("edgepose.media.drawing.draw", lambda image, poses: image)
    cli.succeeds("run", tmp_path / "in.avi", "--save", tmp_path / "out.mp4", "--blur-faces", *options)
    capture = cv2.VideoCapture(str(tmp_path / "out.mp4"))
    for image in [capture.read()[1] for _ in range(4)][1:]:
        assert measure_detail(image[SAMPLE_FACE]) < 0.2 * measure_detail(frame[SAMPLE_FACE])
        assert measure_detail(image[380:]) > 0.8 * measure_detail(frame[380:])


def test_run_refuses_to_blur_without_detection(cli, tmp_path, sample_path):
    (tmp_path / "boxes.json").write_text(json.dumps([]))
    arguments = ["--boxes", tmp_path / "boxes.json", "--save", tmp_path / "out.jpg", "--blur-faces"]
    assert "remove --boxes" in cli.refused("run", sample_path, *arguments)


@pytest.mark.integration
def test_serve_blurs_the_page_and_the_recording(tmp_path, sample_path):
    # This threshold reports nobody, so no skeleton is drawn over the face.
    arguments = [sample_path, "--blur-faces", "--record", tmp_path / "recordings", "--threshold", 1]
    with run_serve_command(arguments, tmp_path / "log") as client:

        def get_view_images():
            with client.open("/view") as response:
                header = f"Content-Type: {response.headers['Content-Type']}\r\n\r\n".encode()
                parts = email.message_from_bytes(header + response.read()).get_payload()
            return [part.get_payload(decode=True) for part in parts if part.get_content_type() == "image/jpeg"]

        (jpeg_image,) = wait_until(get_view_images)
        wait_until(lambda: client.get_json("/poses")["cameras"][0].get("frame", 0) > 10)
    (recording_path,) = (tmp_path / "recordings").glob("*.mp4")
    images = [cv2.imdecode(np.frombuffer(jpeg_image, np.uint8), 1), cv2.VideoCapture(str(recording_path)).read()[1]]
    original = edgepose.read_image(sample_path)
    for image in images:
        assert measure_detail(image[SAMPLE_FACE]) < 0.2 * measure_detail(original[SAMPLE_FACE])
        assert measure_detail(image[380:]) > 0.8 * measure_detail(original[380:])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_face_is_blurred_if_its_box_is_not_finite(value):
    assert is_covered(FaceBlur()(NOISE, replace(create_poses(), boxes=np.full((1, 4), value))))
