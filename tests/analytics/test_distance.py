from dataclasses import replace

import cv2
import numpy as np
import pytest

from edgepose import InputError, Poses, estimate_distances
from edgepose.core.skeletons import BOX_CORNERS
from edgepose.datasets.mot import read_track_boxes
from edgepose.media.sources.video_file import VideoFile

CAMERA_MATRIX = np.array([[600, 0, 320], [0, 550, 240], [0, 0, 1]])
# The left keypoints of a person of 1.7 m, from eye to ankle, in metres from the torso's centre. They face the camera.
LEFT_SIDE = np.array(
    [(0.03, -0.48, -0.08), (0.08, -0.45, 0), (0.17, -0.25, 0), (0.2, 0.04, 0), (0.2, 0.28, 0), (0.11, 0.25, 0),
     (0.1, 0.64, 0), (0.1, 1.03, 0)]
)  # fmt: skip
STANDING = np.vstack([(0, -0.44, -0.1), np.stack([LEFT_SIDE, LEFT_SIDE * (-1, 1, 1)], 1).reshape(-1, 3)])
SITTING = STANDING.copy()
SITTING[13:] += (0, -0.39, -0.39)  # the thighs point forward,
SITTING[9:11] += (0, -0.24, -0.24)  # and so do the forearms


def project_person(points, position, turn_degrees=0, visible_count=17):
    rotation = cv2.Rodrigues(np.radians([0.0, turn_degrees, 0.0]))[0]
    projected = (points @ rotation.T + position) @ CAMERA_MATRIX.T
    keypoints = projected[:, :2] / projected[:, 2:]
    keypoints[visible_count:] = 0  # the position of a hidden keypoint is a guess
    scores = np.where(np.arange(17) < visible_count, 0.9, 0.1)
    return Poses(keypoints[None], scores[None], [0.9], np.zeros((1, 4)))


@pytest.mark.parametrize("points", [STANDING, SITTING], ids=["standing", "sitting"])
@pytest.mark.parametrize("turn_degrees", [0, 45, 90, 180])
@pytest.mark.parametrize("visible_count", [17, 13, 9], ids=["whole", "no legs", "above the elbows"])
def test_the_estimate_holds_for_sitting_turning_and_hidden_people(points, turn_degrees, visible_count):
    for position in ((0, 0, 2), (2, 0.5, 6)):
        distances = estimate_distances(project_person(points, position, turn_degrees, visible_count), CAMERA_MATRIX)
        assert distances == pytest.approx([np.linalg.norm(position)], rel=0.1)


def test_a_misplaced_keypoint_changes_little():
    poses = project_person(STANDING, (0, 0, 4))
    poses.keypoints[0, 15] += 300
    assert estimate_distances(poses, CAMERA_MATRIX) == pytest.approx([4], rel=0.03)


def test_depth_is_used_for_those_who_have_it():
    child = project_person(STANDING * 0.6, (-0.5, 0, 2))
    poses = Poses.concatenate([child, project_person(STANDING, (1, 0, 4))])
    depth = np.zeros((240, 320), np.uint16)
    depth[:, :160] = 2000
    depth[150:, :160] = 1500  # a chair in front of the legs
    distances = estimate_distances(poses, CAMERA_MATRIX, depth, frame_size=(480, 640))
    assert distances[0] == pytest.approx(np.hypot(0.5, 2)) and distances[1] == pytest.approx(np.hypot(1, 4), rel=0.03)
    assert estimate_distances(child, CAMERA_MATRIX, body_height=0.6 * 1.7) == pytest.approx(distances[:1], rel=0.03)


@pytest.mark.filterwarnings("error")
def test_too_few_segments_give_nan():
    poses = project_person(STANDING, (0, 0, 4))
    box = Poses([[(0, 0), (9, 9)]], np.ones((1, 2)), [1], np.zeros((1, 4)), skeleton=BOX_CORNERS)
    collapsed = replace(poses, keypoints=poses.keypoints * 0)
    for unusable in (box, collapsed, *(project_person(STANDING, (0, 0, 4), visible_count=count) for count in (0, 4))):
        assert np.isnan(estimate_distances(unusable, CAMERA_MATRIX)).tolist() == [True]
    assert estimate_distances(Poses.empty(), CAMERA_MATRIX).shape == (0,)
    with pytest.raises(InputError, match="body_height"):
        estimate_distances(poses, CAMERA_MATRIX, body_height=0)


@pytest.mark.slow
@pytest.mark.parametrize(("visible_rows", "tolerance"), [(480, 0.1), (200, 0.2)], ids=["whole", "legs hidden"])
def test_the_estimate_agrees_with_the_labelled_heights_of_pedestrians(data, estimator, visible_rows, tolerance):
    compute_ious = pytest.importorskip("motmetrics").distances.boxiou
    directory = data / "data/mot/TUD-Stadtmitte"
    labels = read_track_boxes(directory / "gt.txt")
    focal_length = 10_000  # so long that distance and depth are equal
    errors = []
    for frame in VideoFile(directory / "video.mp4").iterate_frames(range(0, 179, 24)):
        image = frame.image.copy()
        image[visible_rows:] = 110
        poses = estimator(image)
        left, top, width, height = labels.boxes[labels.frames == frame.index + 1].T
        visible_boxes = np.column_stack([left, top, width, np.minimum(height, visible_rows - top)])
        predicted_boxes = np.hstack([poses.boxes[:, :2], poses.boxes[:, 2:] - poses.boxes[:, :2]])
        ious = compute_ious(predicted_boxes[:, None], visible_boxes)
        distances = estimate_distances(poses, [[focal_length, 0, 320], [0, focal_length, 240], [0, 0, 1]])
        expected = 1.7 * focal_length / height[ious.argmax(1)]
        errors += np.abs(distances / expected - 1)[ious.max(1) >= 0.5].tolist()
    assert len(errors) > 25 and np.quantile(errors, 0.9) < tolerance
