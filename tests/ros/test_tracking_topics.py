"""The node's tracker parameters, locks and ROS4HRI topics, against a real rclpy."""

import collections
import dataclasses
import sys
import time
from unittest import mock

import cv2
import numpy as np
import pytest

import edgepose
from edgepose.model_files.paths import SAMPLES_DIRECTORY
from tests.support.ros import create_fake_hri_modules, run_in_network_namespace


def check_invalid_parameters():
    from rclpy.parameter import Parameter

    from edgepose.ros.node import PoseNode

    for overrides, expected in (
        ({"max_age": "long"}, "max_age must be a float, got 'long'"),
        ({"ros4hri": True, "track": False}, "track must be true"),
        ({"ros4hri": True}, "apt install ros-.ROS_DISTRO-hri-msgs"),
    ):
        parameters = [Parameter(name, value=value) for name, value in {"backend": "onnxruntime", **overrides}.items()]
        with mock.patch.dict(sys.modules, {"hri_msgs.msg": None}), pytest.raises(edgepose.EdgePoseError) as failure:
            PoseNode(parameter_overrides=parameters, namespace="invalid")
        failure.match(expected)


def run_node_client():
    import rclpy
    from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
    from sensor_msgs.msg import CameraInfo, Image
    from std_msgs.msg import Header, Int32, Int32MultiArray

    from edgepose.ros import node as node_module

    sys.modules.update(create_fake_hri_modules())
    received = collections.defaultdict(list)

    class RecordingNode(node_module.PoseNode):
        def create_publisher(self, message_type, topic, qos, **options):
            """Advertise a fake type's topic with a real type, and record its messages."""
            if not dataclasses.is_dataclass(message_type):
                return super().create_publisher(message_type, topic, qos, **options)
            publisher = super().create_publisher(Header, topic, qos, **options)
            publisher.publish = received[topic].append
            return publisher

    parameters = ["backend:=onnxruntime", "ros4hri:=true", "max_age:=7", "beta:=-1.0"]
    rclpy.init(args=["--ros-args", *(word for parameter in parameters for word in ("-p", parameter))])
    tracker = mock.Mock(wraps=edgepose.Tracker())
    with mock.patch.object(node_module, "Tracker", return_value=tracker) as tracker_class:
        node = RecordingNode()
    settings = tracker_class.call_args.kwargs
    assert settings["max_age"] == 7 and settings["smooth"] is True and "beta" not in settings

    def wait_until(is_ready, publisher=None, message=None):
        deadline = time.monotonic() + 60
        while not is_ready():
            assert time.monotonic() < deadline, "the node published no matching result"
            if publisher is not None:
                publisher.publish(message)
            rclpy.spin_once(node, timeout_sec=0.05)

    # Each message must fit one datagram.
    frame = cv2.resize(
        edgepose.read_image(SAMPLES_DIRECTORY / "astronaut.jpg"), (120, 128), interpolation=cv2.INTER_AREA
    )
    frame[:, :22] = 128
    header = Header(frame_id="eye")
    header.stamp.sec = 1234
    image = Image(header=header, height=128, width=120, step=360, encoding="bgr8", data=frame.tobytes())
    millimetres = np.full((64, 60), 2000, np.uint16).tobytes()
    node._on_depth(Image(header=header, height=64, width=60, step=120, encoding="16UC1", data=millimetres))
    node._on_camera_info(CameraInfo(height=128, width=120, k=[100.0, 0, 60, 0, 100, 64, 0, 0, 1]))
    image_publisher = node.create_publisher(Image, "/image", qos_profile_sensor_data)
    id_lists = received["/humans/bodies/tracked"]
    wait_until(lambda: id_lists, image_publisher, image)
    assert np.array_equal(tracker.update.call_args.kwargs["frame"], frame)
    (body_id,) = id_lists[0].ids
    namespace = f"/humans/bodies/{body_id}"
    crops = []
    node.create_subscription(Image, f"{namespace}/cropped", crops.append, 1)
    wait_until(lambda: crops, image_publisher, image)
    region = received[f"{namespace}/roi"][-1]
    nose = received[f"{namespace}/skeleton2d"][-1].skeleton[0]
    assert region.header == crops[0].header == header
    assert crops[0].width == pytest.approx(120 * (region.xmax - region.xmin), abs=3)
    assert (nose.x, nose.y) == pytest.approx((56 / 120, 31 / 128), abs=0.04)
    assert [transform.child_frame_id for transform in received["/tf"][-1].transforms] == [f"body_{body_id}"]

    lock_lists = []
    latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    node.create_subscription(Int32MultiArray, "/edgepose/locked_ids", lock_lists.append, latched_qos)
    lock_publisher = node.create_publisher(Int32, "/edgepose/lock", 10)
    unlock_publisher = node.create_publisher(Int32, "/edgepose/unlock", 10)
    wait_until(lambda: lock_lists and lock_publisher.get_subscription_count())
    for publisher, track_id, expected in ((lock_publisher, 9, []), (lock_publisher, 1, [1]), (unlock_publisher, 1, [])):
        lock_lists.clear()
        publisher.publish(Int32(data=track_id))
        wait_until(lambda: lock_lists)
        assert list(lock_lists[0].data) == expected
    tracker.lock.assert_called_with(1)
    tracker.unlock.assert_called_once_with(1)

    wait_until(lambda: not id_lists[-1].ids)
    assert not [publisher for publisher in node.publishers if body_id in publisher.topic_name]
    wait_until(lambda: not node.count_publishers(f"{namespace}/roi"))
    wait_until(lambda: id_lists[-1].ids == [body_id], image_publisher, image)
    node.destroy_node()
    rclpy.shutdown()


@pytest.mark.slow
def test_the_node_locks_ids_and_publishes_bodies_until_they_leave(tmp_path):
    run_in_network_namespace("tests.ros.test_tracking_topics", tmp_path)


if __name__ == "__main__":
    import rclpy

    rclpy.init()
    check_invalid_parameters()
    rclpy.shutdown()
    run_node_client()
