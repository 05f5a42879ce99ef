"""A ROS 2 node: images in, poses and RViz markers out. docs/robots.md lists its topics and parameters."""

from __future__ import annotations

import collections
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable

import rclpy
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.clock import Clock, ClockType
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy, qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, PointCloud2
from visualization_msgs.msg import MarkerArray

from edgepose.analytics.depth import compute_rays, joints_3d
from edgepose.core.arrays import Array, Size
from edgepose.core.poses import Poses
from edgepose.errors import EdgePoseError, InputError, MissingDependencyError, NonFiniteOutputError
from edgepose.media.images.ros_messages import decode_depth_message, decode_image_message, get_timestamp_seconds
from edgepose.ros.camera_info import compute_camera_matrix, is_calibrated
from edgepose.ros.events import EventPublisher
from edgepose.ros.messages import build_point_cloud, build_skeleton_markers
from edgepose.ros.tracking import advertise_locks, declare_tracker_settings
from edgepose.runtime.estimator import PoseEstimator
from edgepose.runtime.options import ESTIMATOR_OPTIONS
from edgepose.tracking.tracker import Tracker

if TYPE_CHECKING:
    from edgepose.ros.diagnostics import Diagnostics
    from edgepose.ros.hri import BodyTopics

# Sensor QoS with a queue depth of 1, so that a slow model always gets the latest image.
_LATEST_ONLY_QOS = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
_COMPRESSED_SUFFIX = "/compressed"


class PoseNode(Node):  # type: ignore[misc]
    def __init__(self, **node_options: Any) -> None:
        super().__init__("edgepose", **node_options)

        def declare_read_only(name: str, default: Any) -> Any:
            return self.declare_parameter(name, default, ParameterDescriptor(read_only=True)).value

        # A ROS parameter cannot be None, so an empty string, a negative number or a tile of 0 means unset.
        unset_values = {
            name: "" if option.kind is str else option.kind(-1) for name, option in ESTIMATOR_OPTIONS.items()
        }
        options = {
            name: declare_read_only(name, value)
            for name, value in {**unset_values, "backend": "auto", "tile": 0}.items()
        }
        options["tile"] = options["tile"] or -1
        self.estimator = PoseEstimator(
            **{name: value for name, value in options.items() if (value if isinstance(value, str) else value >= 0)}
        )
        self.estimator.load_detector()
        self.declare_parameter("joint_names", list(self.estimator.skeleton.joints), ParameterDescriptor(read_only=True))
        tracker_settings = declare_tracker_settings(self)
        self._tracker = Tracker(**tracker_settings) if declare_read_only("track", True) else None
        self._depth_tolerance = declare_read_only("depth_tolerance", 0.1)
        self._camera_info: Any = None
        self._depth_messages: collections.deque[Any] = collections.deque(maxlen=8)

        self._pose_publisher = self.create_publisher(PointCloud2, "~/poses", 10)
        self._marker_publisher = self.create_publisher(MarkerArray, "~/markers", 10)
        self._publish_detections = self._start_detections()
        self._steady_clock = Clock(clock_type=ClockType.STEADY_TIME)  # simulated time can pause
        self._diagnostics = self._start_diagnostics()
        self._body_topics = self._start_body_topics() if declare_read_only("ros4hri", False) else None
        self._events = self._start_events(declare_read_only("events", ""), declare_read_only("repetitions", ""))
        if self._tracker is not None:
            advertise_locks(self, self._tracker)
        # The executor serves subscriptions in this order, so a depth image is stored before its colour image.
        self.create_subscription(CameraInfo, "camera_info", self._on_camera_info, qos_profile_sensor_data)
        self.create_subscription(Image, "depth", self._on_depth, _LATEST_ONLY_QOS)
        if declare_read_only("compressed", False):
            self._subscribe_compressed(self.resolve_topic_name("image"))
        else:
            self.create_subscription(Image, "image", self._on_image, _LATEST_ONLY_QOS)
        self.get_logger().info(f"ready, on {self.estimator.backend}")

    def _subscribe_compressed(self, topic: str) -> None:
        """Subscribe to image_transport's `topic`/compressed, or to `topic` if it carries compressed images itself."""
        if topic.endswith(_COMPRESSED_SUFFIX):
            self.create_subscription(CompressedImage, topic, self._on_image, _LATEST_ONLY_QOS)
            return
        subscription = self.create_subscription(
            CompressedImage, topic + _COMPRESSED_SUFFIX, self._on_image, _LATEST_ONLY_QOS
        )

        # Subscribing to both would give a raw image topic two types, which `ros2 bag record` refuses.
        def check_base_topic() -> None:
            topic_types = {publisher.topic_type for publisher in self.get_publishers_info_by_topic(topic)}
            if "sensor_msgs/msg/CompressedImage" in topic_types:
                timer.cancel()
                self.destroy_subscription(subscription)
                self.create_subscription(CompressedImage, "image", self._on_image, _LATEST_ONLY_QOS)

        timer = self.create_timer(0.5, check_base_topic, clock=self._steady_clock)

    def _start_detections(self) -> Callable[[Any, Poses, Array | None], None] | None:
        """Advertise `~/detections` and return its publishing function, or None if vision_msgs is unavailable."""
        try:
            from edgepose.ros.detections import Detection2DArray, build_detections
        except ImportError:
            self._warn_missing_package("detections", "vision_msgs")
            return None
        publisher = self.create_publisher(Detection2DArray, "~/detections", 10)

        def publish_detections(header: Any, poses: Poses, points: Array | None) -> None:
            if publisher.get_subscription_count():
                publisher.publish(build_detections(header, poses, points, self.estimator.model.spec.classes))

        return publish_detections

    def _start_diagnostics(self) -> Diagnostics | None:
        """Publish `/diagnostics` every second and return its accumulator, or None if diagnostic_msgs is unavailable."""
        try:
            from edgepose.ros.diagnostics import DiagnosticArray, Diagnostics
        except ImportError:
            self._warn_missing_package("diagnostics", "diagnostic_msgs")
            return None
        diagnostics = Diagnostics(self.get_fully_qualified_name()[1:], self.estimator.backend)
        publisher = self.create_publisher(DiagnosticArray, "/diagnostics", 10)

        def publish_report() -> None:
            publisher.publish(diagnostics.build_report(self.get_clock().now().to_msg()))

        self.create_timer(1.0, publish_report, clock=self._steady_clock)
        return diagnostics

    def _start_body_topics(self) -> BodyTopics:
        if self._tracker is None:
            raise InputError("ros4hri publishes tracks, so track must be true, got false")
        try:
            from edgepose.ros.hri import BodyTopics
        except ImportError as error:
            raise MissingDependencyError(
                f"ros4hri needs hri_msgs 2 and tf2_msgs ({error}); "
                "run `sudo apt install ros-$ROS_DISTRO-hri-msgs ros-$ROS_DISTRO-tf2-msgs`, and source ROS again"
            ) from error
        return BodyTopics(self, self.estimator.skeleton, self._steady_clock)

    def _start_events(self, events: str, repetitions: str) -> EventPublisher | None:
        if not (events or repetitions):
            return None
        if self._tracker is None:
            raise InputError("events and repetitions need tracking, so track must be true, got false")
        return EventPublisher(self, events, repetitions, self.estimator.skeleton)

    def _warn_missing_package(self, topic: str, package: str) -> None:
        self.get_logger().warning(f"not publishing {topic}, which need {package} from ROS Humble or later")

    def _on_camera_info(self, message: Any) -> None:
        self._camera_info = message if is_calibrated(message) else None

    def _on_depth(self, message: Any) -> None:
        self._depth_messages.append(message)

    def _on_image(self, message: Any) -> None:
        start_time = time.monotonic()
        try:
            frame = decode_image_message(message)
            if self._tracker is None:
                poses = self.estimator(frame)
            else:
                candidates = self.estimator.candidates(frame)
                timestamp = get_timestamp_seconds(message) or None
                poses = self._tracker.update(candidates, timestamp, frame=frame, threshold=self.estimator.threshold)
                if self._events:
                    self._events.publish_events(message, poses, self._tracker.events)
            camera_matrix = compute_camera_matrix(self._camera_info, frame.shape[:2])
            points = self._compute_3d_keypoints(poses, camera_matrix, frame.shape[:2], get_timestamp_seconds(message))
        except (InputError, NonFiniteOutputError) as error:  # one bad image must not stop the robot
            self.get_logger().error(str(error), throttle_duration_sec=5.0)
            if self._diagnostics:
                self._diagnostics.record_failure(error)
            return
        self._pose_publisher.publish(build_point_cloud(message.header, poses, points))
        if self._marker_publisher.get_subscription_count():
            marker_points = compute_rays(poses, camera_matrix) if points is None else points
            self._marker_publisher.publish(build_skeleton_markers(message.header, poses, marker_points))
        if self._publish_detections:
            self._publish_detections(message.header, poses, points)
        if self._body_topics:
            self._body_topics.publish_bodies(message.header, frame, poses, points)
        if self._diagnostics:
            self._diagnostics.record_frame(time.monotonic() - start_time, len(poses))

    def _compute_3d_keypoints(self, poses: Poses, camera_matrix: Array, size: Size, timestamp: float) -> Array | None:
        depth = min(
            self._depth_messages, key=lambda message: abs(get_timestamp_seconds(message) - timestamp), default=None
        )
        if (
            self._camera_info is None
            or depth is None
            or abs(get_timestamp_seconds(depth) - timestamp) > self._depth_tolerance
        ):
            return None
        return joints_3d(poses, decode_depth_message(depth), camera_matrix, frame_size=size)

    def destroy_node(self) -> None:
        self.estimator.close()
        super().destroy_node()


def main() -> None:
    rclpy.init()
    try:
        node = PoseNode()
        try:
            with suppress(KeyboardInterrupt, ExternalShutdownException):
                rclpy.spin(node)
        except Exception:
            if rclpy.ok():  # a signal during a frame makes publishing fail, which is not an error
                raise
        finally:
            node.destroy_node()
    except EdgePoseError as error:
        print(f"edgepose: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        rclpy.try_shutdown()


if __name__ == "__main__":
    main()
