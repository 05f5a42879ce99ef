"""Hands from a body's arms. The hand network is synthetic: all its keypoints lie at the reddest pixel of its crop."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

from edgepose import EdgePoseError, InputError, PoseEstimator, Poses, Tracker, draw
from edgepose.core.skeletons import AP10K, COCO17, HALPE26, MPII16, WHOLEBODY133, add_hand_keypoints
from edgepose.pipeline.hands import HandEstimator, HandLocator
from tests.support.exports import write_red_simcc_model
from tests.support.models import write_recipe

LEFT_HAND = slice(17, 38)
RIGHT_HAND = slice(38, 59)
ARMS = {
    "left_shoulder": (360, 100), "left_elbow": (360, 193), "left_wrist": (360, 266),
    "right_shoulder": (240, 100), "right_elbow": (240, 193), "right_wrist": (240, 266),
}  # fmt: skip


def make_body(**overrides):
    """Return a person 500 pixels tall, whose hands are 54 long. A keypoint that is None is not found."""
    points = [{**ARMS, **overrides}.get(name) for name in COCO17.joints]
    scores = [point is not None for point in points]
    return Poses([[point or (0, 0) for point in points]], [scores], [0.9], [[200, 50, 400, 550]])


def make_frame(*red_points):
    frame = np.zeros((600, 600, 3), np.uint8)
    for point in red_points:
        cv2.circle(frame, point, 3, (0, 0, 255), cv2.FILLED)
    return frame


@pytest.fixture(scope="module")
def hand_options(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hands")
    return {
        "hands": write_red_simcc_model(directory / "hand.onnx", 21, (64, 64)),
        "hands_recipe": write_recipe(directory / "hand.toml", decoder="simcc"),
    }


@pytest.fixture(scope="module")
def hands_estimator(hand_options):
    with PoseEstimator(backend="onnxruntime", **hand_options) as shared:
        yield shared


@pytest.fixture
def add_hands(hands_estimator):
    return HandEstimator(hands_estimator.model.all_stages[-1], COCO17).add_hands


@pytest.mark.parametrize("body", [COCO17, HALPE26, MPII16])
def test_skeleton_has_whole_body_hand_names(body):
    skeleton = add_hand_keypoints(body)
    assert skeleton.joints == body.joints + WHOLEBODY133.joints[91:]
    assert skeleton.to_dict()["parents"]["right_hand_root"] == "right_wrist"
    assert len(skeleton.limbs) == len(body.limbs) + 42 and len(skeleton.mirror_pairs) == len(body.mirror_pairs) + 21


def test_box_extends_the_forearm():
    boxes, lengths = HandLocator(COCO17).compute_boxes(make_body(right_wrist=(167, 193)))
    assert lengths == pytest.approx(np.full((1, 2), 54))
    assert (boxes[0, :, :2] + boxes[0, :, 2:]) / 2 == pytest.approx(np.array([[360, 293], [140, 193]]))


def test_foreshortened_forearm_keeps_box_size():
    boxes, _ = HandLocator(COCO17).compute_boxes(make_body(left_wrist=(360, 195)))
    assert boxes[0, 0, 2] - boxes[0, 0, 0] == pytest.approx(boxes[0, 1, 2] - boxes[0, 1, 0])


def test_hands_are_assigned_to_their_frames_and_sides(add_hands):
    frames = [make_frame((365, 290)), make_frame((365, 290)), make_frame((230, 280))]
    left, nobody, right = add_hands(frames, [make_body(), Poses.empty(), make_body()])
    assert nobody.keypoints.shape == (0, 59, 2)
    assert left[0]["left_thumb4"][:2] == pytest.approx((365, 290), abs=4)
    assert right[0]["right_thumb4"][:2] == pytest.approx((230, 280), abs=4)
    assert left.keypoint_scores[0, LEFT_HAND].all() and not left.keypoint_scores[0, RIGHT_HAND].any()
    assert right.keypoint_scores[0, RIGHT_HAND].all() and not right.keypoint_scores[0, LEFT_HAND].any()


@pytest.mark.parametrize(("missing_name", "is_found"), [("left_wrist", False), ("left_elbow", True)])
def test_hand_requires_wrist_but_not_elbow(add_hands, missing_name, is_found):
    (poses,) = add_hands([make_frame((360, 230))], [make_body(**{missing_name: None})])
    assert poses.keypoint_scores[0, LEFT_HAND].any() == is_found


def test_one_hand_in_two_crops_goes_to_the_nearer_wrist(add_hands):
    (poses,) = add_hands([make_frame((295, 275))], [make_body(left_wrist=(315, 255), right_wrist=(290, 260))])
    assert poses.keypoint_scores[0, RIGHT_HAND].all() and not poses.keypoint_scores[0, LEFT_HAND].any()


def test_track_survives_moving_and_vanishing_hands(add_hands):
    frames = [make_frame((340, 280), (220, 280)), make_frame((380, 300), (260, 300)), make_frame()] * 2
    tracker = Tracker()
    results = [tracker.update(poses, index / 30) for index, poses in enumerate(add_hands(frames, [make_body()] * 6))]
    assert [poses.ids.tolist() for poses in results[2:]] == [[1]] * 4


@pytest.fixture(scope="module")
def marked_frame(estimator, sample_path):
    """A grey image of a person, with a red mark at each wrist."""
    frame = cv2.cvtColor(cv2.imread(str(sample_path.with_name("cameraman.jpg")), 0), cv2.COLOR_GRAY2BGR)
    for wrist in estimator(frame).keypoints[0, 9:11].round().astype(int).tolist():
        cv2.circle(frame, wrist, 3, (0, 0, 255), cv2.FILLED)
    return frame


def test_one_call_gives_the_same_body_with_hands(estimator, hands_estimator, marked_frame):
    body = estimator(marked_frame)
    poses = hands_estimator(marked_frame)
    assert np.array_equal(poses.keypoints[:, :17], body.keypoints) and np.array_equal(poses.scores, body.scores)
    assert poses.keypoint_scores[0, 17:].any()
    assert Poses.from_json(poses.to_dict()).skeleton == poses.skeleton == hands_estimator.skeleton
    without_hands = replace(poses, keypoint_scores=poses.keypoint_scores * (np.arange(59) < 17))
    assert (draw(marked_frame, poses) != draw(marked_frame, without_hands)).any()
    from_rgb = hands_estimator(marked_frame[..., ::-1], color="rgb")
    assert from_rgb.keypoint_scores == pytest.approx(poses.keypoint_scores, abs=1e-3)
    assert hands_estimator(marked_frame, body.boxes).keypoint_scores[0, 17:].any()
    model_copy = hands_estimator.model.copy(1, False)
    assert model_copy(marked_frame, None, model_copy.threshold).keypoints == pytest.approx(poses.keypoints, abs=0.1)
    model_copy.close()


@pytest.mark.parametrize("find_every", [1, 2])
def test_stream_gives_tracked_hands(hands_estimator, marked_frame, find_every):
    results = list(hands_estimator.stream([marked_frame] * 4, track=True, find_every=find_every))
    assert [result.poses.keypoint_scores[0, 17:].any() for result in results] == [True] * 4
    assert results[-1].poses.ids[0] == 1


def test_run_writes_hands(cli, hand_options, marked_frame, tmp_path):
    cv2.imwrite(str(tmp_path / "person.png"), marked_frame)
    flags = ["--hands", hand_options["hands"], "--hands-recipe", hand_options["hands_recipe"]]
    record = json.loads(cli.succeeds("run", tmp_path / "person.png", *flags, "--backend", "onnxruntime", "--json", "-"))
    assert record["keypoint_names"][17] == "left_hand_root" and any(record["people"][0]["keypoint_scores"][17:])


@pytest.mark.parametrize(
    ("options", "message"), [({"hands": "bundled"}, "model of 21 keypoints"), ({"hands_recipe": "x"}, "no hands model")]
)
def test_invalid_hand_model_is_rejected(options, message):
    with pytest.raises(EdgePoseError, match=message):
        PoseEstimator(backend="onnxruntime", **options)


@pytest.mark.parametrize(("body", "message"), [(AP10K, "wrists and elbows"), (WHOLEBODY133, "already has hand")])
def test_unsuitable_body_is_rejected(hands_estimator, body, message):
    with pytest.raises(InputError, match=message):
        HandEstimator(hands_estimator.model.all_stages[-1], body)
