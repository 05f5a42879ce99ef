"""The node against a real rclpy, in a network namespace that has only loopback."""

import json
import os
import socket
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest

import edgepose
from edgepose.model_files.paths import SAMPLES_DIRECTORY
from tests.support.ros import run_in_network_namespace


def run_node_client(transport):
    import rclpy
    from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
    from rclpy.qos import qos_profile_sensor_data
    from sensor_msgs.msg import CameraInfo, CompressedImage, Image, PointCloud2, RegionOfInterest
    from std_msgs.msg import Header
    from visualization_msgs.msg import MarkerArray

    from edgepose.ros.messages import KEYPOINT_DTYPE

    compressed = "false" if transport == "raw" else "true"
    image_topic = "/camera/colour/compressed" if transport == "image_transport" else "/camera/colour"
    arguments = (
        f"-m edgepose.ros.node --ros-args -p model:=ds-hourglass -r image:=/camera/colour -p compressed:={compressed}"
    )
    process = subprocess.Popen([sys.executable, *arguments.split(), "-p", f"use_sim_time:={compressed}"])
    rclpy.init()
    node = rclpy.create_node("test")
    clouds = []
    markers = []
    node.create_subscription(PointCloud2, "/edgepose/poses", clouds.append, 10)
    node.create_subscription(MarkerArray, "/edgepose/markers", markers.append, 10)
    reports = []
    node.create_subscription(DiagnosticArray, "/diagnostics", lambda message: reports.extend(message.status), 10)
    person_frame = np.pad(
        edgepose.read_image(SAMPLES_DIRECTORY / "astronaut.jpg"), ((0, 0), (0, 32), (0, 0)), constant_values=128
    )
    # Each message fits one datagram. A burst of fragments overflows the socket's buffer, and best effort never resends.
    person_frame = cv2.resize(person_frame, (128, 128), interpolation=cv2.INTER_AREA)
    person_frame[:, :22] = 128  # at this size the bundled model detects the flag as a person
    header = Header(frame_id="eye")
    header.stamp.sec = 1234
    if compressed == "true":
        image = CompressedImage(header=header, format="png", data=cv2.imencode(".png", person_frame)[1].tobytes())
        corrupt_image = CompressedImage(header=header, format="png", data=b"junk")
    else:
        padded = np.pad(person_frame[..., ::-1], ((0, 0), (0, 4), (0, 0)))
        image = Image(header=header, height=128, width=128, step=132 * 3, encoding="rgb8", data=padded.tobytes())
        corrupt_image = Image(header=header, height=128, width=128, step=384, encoding="bgr8", data=b"junk")
    millimetres = np.full((64, 64), 2000, np.uint16).tobytes()
    depth = Image(header=header, height=64, width=64, step=128, encoding="16UC1", data=millimetres)
    info = CameraInfo(header=header, height=300, width=400, k=[250.0, 0, 150, 0, 250, 150, 0, 0, 1])
    info.p = [200.0, 0.0, 168.0, 0.0, 0.0, 200.0, 148.0, 0.0, 0.0, 0.0, 1.0, 0.0]
    info.roi = RegionOfInterest(x_offset=40, y_offset=20, width=256, height=256)
    topics = ((image_topic, image), ("/depth", depth), ("/camera_info", info))
    image_publisher, depth_publisher, info_publisher = (
        node.create_publisher(type(message), name, qos_profile_sensor_data) for name, message in topics
    )

    def wait_for_keypoints(is_ready, *messages):
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline and process.poll() is None:
            for publisher, message in messages:
                publisher.publish(message)
                for _ in range(4):
                    rclpy.spin_once(node, timeout_sec=0.03)
            if clouds and markers and is_ready(np.frombuffer(clouds[-1].data, KEYPOINT_DTYPE)):
                return np.frombuffer(clouds[-1].data, KEYPOINT_DTYPE).reshape(clouds[-1].height, clouds[-1].width)
        raise AssertionError("the node published no matching result")

    try:
        keypoints_2d = wait_for_keypoints(
            lambda keypoints: (keypoints["id"] > 0).any(), (image_publisher, corrupt_image), (image_publisher, image)
        )
        assert keypoints_2d.shape == (1, 17) and np.isnan(keypoints_2d["z"]).all() and keypoints_2d["id"][0, 0] == 1
        assert (keypoints_2d["u"][0, 0], keypoints_2d["v"][0, 0]) == pytest.approx((56, 31), abs=4)
        assert clouds[-1].header == header == markers[-1].markers[1].header and markers[-1].markers[1].points
        messages_with_depth = (
            (image_publisher, corrupt_image),
            (info_publisher, info),
            (depth_publisher, depth),
            (image_publisher, image),
        )
        nose = wait_for_keypoints(lambda keypoints: np.isfinite(keypoints["z"][0]), *messages_with_depth)[0, 0]
        assert (nose["x"], nose["y"], nose["z"]) == pytest.approx(((nose["u"] - 64) / 50, (nose["v"] - 64) / 50, 2))
        wait_for_keypoints(
            lambda _: any("image message" in report.message for report in reports), (image_publisher, corrupt_image)
        )
        wait_for_keypoints(lambda _: reports[-1].level == DiagnosticStatus.OK, (image_publisher, image))
        assert reports[-1].name == "edgepose" and {pair.key: pair.value for pair in reports[-1].values}["people"] == "1"
        assert reports[-1].hardware_id == socket.gethostname() or os.path.exists("/proc/device-tree/serial-number")
    finally:
        process.terminate()
    assert process.wait(30) == 0


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["raw", "image_transport", "compressed_base_topic"])
def test_the_node_publishes_poses_markers_and_3d_keypoints(tmp_path, transport):
    run_in_network_namespace("tests.ros.test_node", tmp_path, transport)


@pytest.mark.parametrize("version", [1, 2])
def test_run_reads_bags(cli, tmp_path, person_frame, version):
    pytest.importorskip("rosbags")
    from rosbags import rosbag1, rosbag2, typesys

    store = typesys.get_typestore(typesys.Stores.ROS1_NOETIC if version == 1 else typesys.Stores.ROS2_HUMBLE)
    message_types = store.types
    path = tmp_path / ("walk.bag" if version == 1 else "walk")
    with rosbag1.Writer(path) if version == 1 else rosbag2.Writer(path, version=8) as writer:
        for topic in ("/left", "/right"):
            connection = writer.add_connection(topic, "sensor_msgs/msg/Image", typestore=store)
            for second in (7, 8, 9):
                timestamp = message_types["builtin_interfaces/msg/Time"](second, 0)
                header = message_types["std_msgs/msg/Header"](*[0] * (version == 1), timestamp, "eye")
                pixels = person_frame.ravel() * np.uint8(topic == "/right")
                message = message_types["sensor_msgs/msg/Image"](
                    header, *person_frame.shape[:2], "bgr8", 0, person_frame.strides[0], pixels
                )
                serialise = store.serialize_ros1 if version == 1 else store.serialize_cdr
                writer.write(connection, second * 10**9, serialise(message, connection.msgtype))
    assert "/left, /right" in cli.refused("run", path)
    lines = map(json.loads, cli.succeeds("run", path, "--topic", "/right", "--json", "-").splitlines())
    assert [(line["time"], len(line["people"])) for line in lines] == [(7, 1), (8, 1), (9, 1)]


if __name__ == "__main__":
    run_node_client(sys.argv[1])
