"""Reading images from a ROS 1 or ROS 2 bag, without a ROS installation."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generator, Iterator

from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from edgepose.errors import EdgePoseError, InputError, get_first_line
from edgepose.media.images.ros_messages import decode_image_message, get_timestamp_seconds
from edgepose.media.sources.base import Frame, Source, sanitize_frame_rate

_IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")


class Bag(Source):
    def __init__(self, path: Path, topic: str | None = None) -> None:
        is_in_bag_directory = path.suffix != ".bag" and (path.parent / "metadata.yaml").is_file()
        self.name = str(path)
        self._path = path.parent if is_in_bag_directory and path.is_file() else path
        self.files = sorted(self._path.iterdir()) if self._path.is_dir() else [path]
        with self._open_reader() as reader:
            message_counts = {
                name: topic_info.msgcount
                for name, topic_info in reader.topics.items()
                if topic_info.msgtype in _IMAGE_TYPES
            }
            duration_seconds = reader.duration / 1e9
        matching_topics = [name for name in message_counts if name == topic or (topic is None and "depth" not in name)]
        if len(matching_topics) != 1:
            hint = (
                f"choose one of {', '.join(message_counts)} with `topic`"
                if message_counts
                else "it has no image topics"
            )
            raise InputError(f"cannot select an image topic in {path}; {hint}")
        self._topic = matching_topics[0]
        self.length = message_counts[matching_topics[0]]
        self.rate = sanitize_frame_rate((message_counts[self._topic] - 1) / max(duration_seconds, 1e-9))

    @contextmanager
    def _open_reader(self) -> Iterator[Any]:
        try:
            with AnyReader([self._path], default_typestore=get_typestore(Stores.ROS2_HUMBLE)) as reader:
                yield reader
        except EdgePoseError:
            raise
        except Exception as error:  # each storage format has its own exception types
            raise InputError(f"{self.name} is missing, truncated or not a ROS bag ({get_first_line(error)})") from error

    def iterate_frames(self) -> Generator[Frame, None, None]:
        with self._open_reader() as reader:
            messages = reader.messages(reader.topics[self._topic].connections)
            for index, (connection, recorded_ns, data) in enumerate(messages):
                message = reader.deserialize(data, connection.msgtype)
                yield Frame(
                    decode_image_message(message), index, get_timestamp_seconds(message) or recorded_ns / 1e9, self.name
                )
