"""The node's tracker: its parameters, and the topics that lock and unlock an id."""

from __future__ import annotations

import inspect
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import Int32, Int32MultiArray

from edgepose.errors import InputError
from edgepose.runtime.options import TRACKER_OPTIONS
from edgepose.tracking.tracker import Tracker

_UNSET = -1.0  # a parameter cannot be None, and the launch file cannot import the defaults
_LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def declare_tracker_settings(node: Any) -> dict[str, Any]:
    """Declare a parameter of `node` for each `Tracker` option, and return the keyword arguments that they give."""
    signature = inspect.signature(Tracker)
    settings = {}
    for name, option in TRACKER_OPTIONS.items():
        descriptor = ParameterDescriptor(read_only=True)
        if hasattr(descriptor, "dynamic_typing"):  # Foxy checks no types
            descriptor.dynamic_typing = True  # so that `max_age:=10`, an integer, is accepted
        default = signature.parameters[name].default
        value = node.declare_parameter(name, _UNSET if default is None else default, descriptor).value
        if type(value) not in ((int, float) if option.kind is float else (option.kind,)):
            raise InputError(f"{name} must be a {option.kind.__name__}, got {value!r}")
        if value != _UNSET:
            settings[name] = value
    return settings


def advertise_locks(node: Any, tracker: Tracker) -> None:
    """Subscribe `node` to `~/lock` and `~/unlock`, and answer each request on `~/locked_ids`."""
    locked_ids: set[int] = set()
    publisher = node.create_publisher(Int32MultiArray, "~/locked_ids", _LATCHED_QOS)

    def publish_locked_ids() -> None:
        publisher.publish(Int32MultiArray(data=sorted(locked_ids)))

    def lock_id(message: Any) -> None:
        try:
            tracker.lock(message.data)
            locked_ids.add(message.data)
        except InputError as error:
            node.get_logger().error(f"cannot lock: {error}")
        publish_locked_ids()

    def unlock_id(message: Any) -> None:
        if message.data in locked_ids:
            tracker.unlock(message.data)
            locked_ids.remove(message.data)
        publish_locked_ids()

    node.create_subscription(Int32, "~/lock", lock_id, 10)
    node.create_subscription(Int32, "~/unlock", unlock_id, 10)
    publish_locked_ids()
