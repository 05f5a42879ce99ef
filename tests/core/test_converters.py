import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest

import edgepose
from edgepose import InputError, Poses, Skeleton
from edgepose.core.skeletons import AP10K, COCO17
from edgepose.runtime.streaming import PosedFrame
from tests.support.people import create_standing_poses

TWO_CLASSES = replace(create_standing_poses((100, 200), (300, 200)), classes=[2, 0])
BIRD = Skeleton.from_dict({"joints": ["beak", "LWing", "RWing"]})


def create_poses(skeleton, count=1):
    keypoints = np.arange(count * len(skeleton) * 2).reshape(count, len(skeleton), 2)
    return Poses(keypoints, np.ones(keypoints.shape[:2]), np.ones(count), np.ones((count, 4)), None, skeleton)


def test_from_json_keeps_classes():
    assert Poses.from_json(json.dumps(TWO_CLASSES.to_dict())).classes.tolist() == [2, 0]


def test_to_coco_keeps_classes():
    assert [entry["category_id"] for entry in TWO_CLASSES.to_coco(1)] == [3, 1]
    assert [entry["category_id"] for entry in TWO_CLASSES.to_coco(1, [7, 8, 20])] == [20, 7]
    with pytest.raises(InputError, match="none for class 2"):
        TWO_CLASSES.to_coco(1, [7])


def test_to_supervision_keeps_classes():
    pytest.importorskip("supervision")
    assert TWO_CLASSES.to_supervision().class_id.tolist() == [2, 0]


def test_ros_detections_keep_classes(monkeypatch):
    messages = MagicMock(ObjectHypothesisWithPose=MagicMock, Detection2D=MagicMock)
    messages.Detection2DArray = lambda header: MagicMock(detections=[])
    monkeypatch.setitem(sys.modules, "vision_msgs.msg", messages)
    detections = runpy.run_path(str(Path(edgepose.__file__).parent / "ros/detections.py"))["build_detections"]

    def get_class_ids(*class_names):
        message = detections(None, TWO_CLASSES, None, *class_names)
        return [detection.results[0].hypothesis.class_id for detection in message.detections]

    assert get_class_ids() == ["2", "0"]
    assert get_class_ids(["cat", "dog", "hen"]) == ["hen", "cat"]


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize("skeleton", [BIRD, AP10K, COCO17], ids=lambda skeleton: skeleton.name)
def test_record_preserves_keypoint_names_and_time(skeleton, count):
    expected = create_poses(skeleton, count)
    record = PosedFrame(np.zeros((4, 4, 3), np.uint8), expected, 3, 1.5, "clip.mp4", 0).to_dict()
    poses = Poses.from_json(json.dumps(record))
    assert poses.skeleton == skeleton
    assert poses.time == poses[:1].time == poses.to_dict()["time"] == 1.5
    np.testing.assert_array_equal(poses.keypoints, expected.keypoints)


def test_records_without_keypoint_names_still_read():
    assert Poses.from_json({"people": create_poses(COCO17).to_dict()["people"]}).skeleton == COCO17
    assert Poses.from_json({"people": create_poses(BIRD).to_dict()["people"]}, BIRD).skeleton == BIRD


def test_skeleton_argument_is_matched_by_name():
    skeleton = Skeleton.from_dict({"joints": ["right_wing", "beak", "left_wing"]})
    assert Poses.from_json(create_poses(BIRD).to_dict(), skeleton).keypoints[0, :, 0].tolist() == [4, 0, 2]
    with pytest.raises(InputError, match="not those of skeleton coco17"):
        Poses.from_json(create_poses(AP10K).to_dict(), COCO17)


def test_supervision_detections_have_confirmed_tracks_only():
    pytest.importorskip("supervision")
    detections = replace(TWO_CLASSES, ids=[5, -1]).to_supervision_detections()
    assert (detections.tracker_id.tolist(), detections.class_id.tolist()) == ([5], [2])
    assert (detections.xyxy == TWO_CLASSES.boxes[:1]).all() and detections.confidence == TWO_CLASSES.scores[:1]
    assert len(replace(TWO_CLASSES, ids=[-1, -1]).to_supervision_detections().tracker_id) == 0
    untracked = replace(TWO_CLASSES, ids=None).to_supervision_detections()
    assert len(untracked) == 2 and untracked.tracker_id is None
