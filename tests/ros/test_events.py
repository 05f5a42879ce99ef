"""The node's events topic, against a real rclpy."""

import json

import pytest

from edgepose import InputError, read_image
from edgepose.model_files.paths import SAMPLES_DIRECTORY
from tests.support.ros import run_in_network_namespace
from tests.support.service import wait_until


def check_events_topic():
    import rclpy
    from rclpy.parameter import Parameter
    from sensor_msgs.msg import Image
    from std_msgs.msg import String

    from edgepose.ros.node import PoseNode

    def create_node(**parameters):
        values = {"backend": "onnxruntime", **parameters}
        return PoseNode(parameter_overrides=[Parameter(name, value=value) for name, value in values.items()])

    rclpy.init()
    node = create_node(events="tracks,fall", repetitions="left_knee")
    messages = []
    subscription = node.create_subscription(String, "/edgepose/events", messages.append, 10)
    wait_until(subscription.get_publisher_count)
    frame = read_image(SAMPLES_DIRECTORY / "astronaut.jpg")
    height, width = frame.shape[:2]
    image = Image(height=height, width=width, step=3 * width, encoding="bgr8", data=frame.tobytes())
    image.header.stamp.sec = 1234
    image.header.frame_id = "camera"
    node._on_image(image)
    wait_until(lambda: rclpy.spin_once(node, timeout_sec=0.1) or messages)
    assert json.loads(messages[0].data) == {"kind": "track-started", "id": 1, "time": 1234, "frame_id": "camera"}
    node.destroy_node()
    with pytest.raises(InputError, match="track must be true"):
        create_node(events="fall", track=False)
    rclpy.shutdown()


@pytest.mark.slow
def test_the_node_publishes_events(tmp_path):
    run_in_network_namespace("tests.ros.test_events", tmp_path)


if __name__ == "__main__":
    check_events_topic()
