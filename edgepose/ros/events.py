"""The node's `~/events` topic."""

from __future__ import annotations

import json
import time
from typing import Any, Sequence

from std_msgs.msg import String

from edgepose.analytics.monitor import EventMonitor
from edgepose.core.poses import Poses
from edgepose.core.skeletons import Skeleton
from edgepose.media.images.ros_messages import get_timestamp_seconds
from edgepose.tracking.events import TrackEvent

_QUEUE_DEPTH = 100


class EventPublisher:
    """Publishes each event as a JSON object. `events` and `repetitions` are those of `EventMonitor`."""

    def __init__(self, node: Any, events: str, repetitions: str, skeleton: Skeleton) -> None:
        self._monitor = EventMonitor(events, repetitions)
        self._monitor.check_skeleton(skeleton)
        self._publisher = node.create_publisher(String, "~/events", _QUEUE_DEPTH)

    def publish_events(self, image_message: Any, poses: Poses, track_events: Sequence[TrackEvent]) -> None:
        """Publish the events that `poses`, estimated from `image_message`, confirm."""
        timestamp = get_timestamp_seconds(image_message) or time.monotonic()
        for event in self._monitor.update(poses, timestamp, track_events):
            record = {**event.to_dict(), "frame_id": image_message.header.frame_id}
            self._publisher.publish(String(data=json.dumps(record)))
