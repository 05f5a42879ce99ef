"""The body topics of REP-155 (ROS4HRI), under `/humans/bodies`."""

from __future__ import annotations

import random
import string
import time
from dataclasses import dataclass
from typing import Any

from hri_msgs.msg import IdsList, NormalizedRegionOfInterest2D, Skeleton2D
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from tf2_msgs.msg import TFMessage

from edgepose.core.arrays import Array, Pixels
from edgepose.core.poses import Poses
from edgepose.core.skeletons import Skeleton
from edgepose.ros import hri_messages

_NAMESPACE = "/humans/bodies"
_BODY_TOPICS = {"roi": NormalizedRegionOfInterest2D, "cropped": Image, "skeleton2d": Skeleton2D}
# Subscribers must discover a new publisher, so a body outlasts a few missed frames.
_BODY_TIMEOUT_SECONDS = 1.0
_EXPIRY_PERIOD_SECONDS = 0.25
_ID_PREFIX_LENGTH = 5


@dataclass
class _Body:
    publishers: dict[str, Any]
    last_seen_time: float = 0.0


class BodyTopics:
    """Publishes each confirmed track as a body, and destroys the publishers of bodies that have gone."""

    def __init__(self, node: Any, skeleton: Skeleton, steady_clock: Any) -> None:
        self._node = node
        self._indices = hri_messages.index_body_keypoints(skeleton)
        # Ids must differ between nodes and restarts, and no part of a ROS 2 topic name may start with a digit.
        self._id_prefix = "".join(random.choices(string.ascii_lowercase, k=_ID_PREFIX_LENGTH))
        self._bodies: dict[str, _Body] = {}
        self._frame_id = ""
        self._ids_publisher = node.create_publisher(IdsList, f"{_NAMESPACE}/tracked", 1)
        self._transform_publisher = node.create_publisher(TFMessage, "/tf", 10)
        node.create_timer(_EXPIRY_PERIOD_SECONDS, self._remove_expired_bodies, clock=steady_clock)

    def publish_bodies(self, header: Any, frame: Pixels, poses: Poses, points: Array | None) -> None:
        """Publish the tracked `poses` of the BGR `frame`. `points` is (N, K, 3) in metres, or None without depth."""
        self._frame_id = header.frame_id
        frame_size = (frame.shape[0], frame.shape[1])
        transforms = []
        for person_index, person in enumerate(poses):
            if person.id is None or person.id < 0:
                continue
            body_id = f"{self._id_prefix}{person.id}"
            publishers = self._refresh_body(body_id).publishers
            publishers["roi"].publish(hri_messages.build_region(header, person, frame_size))
            publishers["skeleton2d"].publish(hri_messages.build_skeleton(header, person, self._indices, frame_size))
            if publishers["cropped"].get_subscription_count():
                publishers["cropped"].publish(hri_messages.build_cropped_image(header, person, frame))
            if points is not None:
                transform = hri_messages.build_body_transform(header, body_id, points[person_index], self._indices)
                transforms += [] if transform is None else [transform]
        if transforms:
            self._transform_publisher.publish(TFMessage(transforms=transforms))
        self._ids_publisher.publish(IdsList(header=header, ids=list(self._bodies)))

    def _refresh_body(self, body_id: str) -> _Body:
        """Return the body with `body_id`, advertised if it is new, and restart its timeout."""
        if body_id not in self._bodies:
            publishers = {
                topic: self._node.create_publisher(message_type, f"{_NAMESPACE}/{body_id}/{topic}", 1)
                for topic, message_type in _BODY_TOPICS.items()
            }
            self._bodies[body_id] = _Body(publishers)
        body = self._bodies[body_id]
        body.last_seen_time = time.monotonic()
        return body

    def _remove_expired_bodies(self) -> None:
        """Destroy the publishers of absent bodies. A timer calls it, so that bodies also expire when images stop."""
        min_time = time.monotonic() - _BODY_TIMEOUT_SECONDS
        expired_ids = [body_id for body_id, body in self._bodies.items() if body.last_seen_time < min_time]
        for body_id in expired_ids:
            for publisher in self._bodies.pop(body_id).publishers.values():
                self._node.destroy_publisher(publisher)
        if expired_ids:
            header = Header(stamp=self._node.get_clock().now().to_msg(), frame_id=self._frame_id)
            self._ids_publisher.publish(IdsList(header=header, ids=list(self._bodies)))
