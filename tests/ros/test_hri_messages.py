import runpy
import sys
import types
from dataclasses import astuple, replace

import numpy as np
import pytest

Header = pytest.importorskip("std_msgs.msg").Header

from scipy.spatial.transform import Rotation

from edgepose import InputError, Poses
from edgepose.core.skeletons import BOX_CORNERS, COCO17, LSP14
from tests.support.people import STANDING_KEYPOINTS, create_standing_poses
from tests.support.ros import ROOT, create_fake_hri_modules

FRAME_SIZE = (400, 800)


@pytest.fixture
def messages(monkeypatch):
    monkeypatch.setitem(sys.modules, "hri_msgs.msg", create_fake_hri_modules()["hri_msgs.msg"])
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "edgepose/ros/hri_messages.py")))


def build_skeleton_rows(messages, poses):
    skeleton = messages.build_skeleton(Header(), poses[0], messages.index_body_keypoints(poses.skeleton), FRAME_SIZE)
    return np.array([astuple(point) for point in skeleton.skeleton])


def test_the_skeleton_is_normalised_and_in_the_order_of_hri_msgs(messages):
    poses = replace(create_standing_poses((300, 200)), keypoint_scores=np.linspace(0.2, 1, 17)[None])
    rows = build_skeleton_rows(messages, poses)
    coco_rows = np.column_stack([(poses.keypoints[0] + 0.5) / (800, 400), poses.keypoint_scores[0]])
    coco_indices = [0, 6, 8, 10, 5, 7, 9, 12, 14, 16, 11, 13, 15, 1, 2, 3, 4]
    assert np.delete(rows, 1, 0) == pytest.approx(coco_rows[coco_indices])
    assert rows[1] == pytest.approx([300.5 / 800, 140.5 / 400, coco_rows[5, 2]])


def test_what_lies_outside_the_frame_is_clipped(messages):
    poses = create_standing_poses((300, 320))
    rows = build_skeleton_rows(messages, poses)
    assert np.flatnonzero(rows[:, 2] == 0).tolist() == [10, 13] and rows[[10, 13], 1].tolist() == [1, 1]
    person = replace(poses, boxes=[[-20, 99.5, 199.5, 450]])[0]
    region = messages.build_region(Header(), person, FRAME_SIZE)
    assert (region.xmin, region.ymin, region.xmax, region.ymax, region.c) == pytest.approx((0, 0.25, 0.25, 1, 0.8))
    frame = np.random.default_rng(0).integers(0, 256, (*FRAME_SIZE, 3), np.uint8)
    image = messages.build_cropped_image(Header(), person, frame)
    assert (image.height, image.width, image.step, image.encoding) == (300, 201, 603, "bgr8")
    assert bytes(image.data) == frame[100:, :201].tobytes()


def test_other_skeletons_are_matched_by_name(messages):
    poses = Poses(np.full((1, 14, 2), 9), np.ones((1, 14)), [1], np.zeros((1, 4)), skeleton=LSP14)
    assert build_skeleton_rows(messages, poses)[:, 2].tolist() == [0] + [1] * 13 + [0] * 4
    with pytest.raises(InputError, match="shoulders and hips"):
        messages.index_body_keypoints(BOX_CORNERS)


@pytest.mark.parametrize("turn_degrees", [0, 90, 180, 235])
def test_the_body_frame_is_between_the_hips_with_x_forward_and_z_up(messages, turn_degrees):
    turn = Rotation.from_euler("y", turn_degrees, degrees=True)
    points = turn.apply(np.pad(STANDING_KEYPOINTS, ((0, 0), (0, 1)))) + (1, 0, 3)
    indices = messages.index_body_keypoints(COCO17)
    message = messages.build_body_transform(Header(frame_id="eye"), "a1", points, indices)
    translation = message.transform.translation
    rotation = message.transform.rotation
    assert (message.header.frame_id, message.child_frame_id) == ("eye", "body_a1")
    assert (translation.x, translation.y, translation.z) == pytest.approx((1, 0.03, 3))
    axes = Rotation.from_quat([rotation.x, rotation.y, rotation.z, rotation.w]).apply(np.eye(3))
    assert axes == pytest.approx(turn.apply([(0, 0, -1), (1, 0, 0), (0, -1, 0)]), abs=1e-6)
    points[11] = np.nan
    assert messages.build_body_transform(Header(), "a1", points, indices) is None
