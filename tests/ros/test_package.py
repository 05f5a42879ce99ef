import os
import re
import runpy
import shutil
import subprocess
import sys
import types
from dataclasses import field, make_dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from edgepose.runtime.options import ESTIMATOR_OPTIONS, TRACKER_OPTIONS
from tests.support.media import require_program
from tests.support.people import create_standing_poses

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_colcon_builds_the_package_and_its_executable_starts_the_node(tmp_path):
    shutil.copytree(ROOT / "deploy/edgepose_ros", tmp_path / "src/edgepose_ros")
    subprocess.run([require_program("colcon"), "build"], cwd=tmp_path, check=True)
    installed = tmp_path / "install/edgepose_ros"
    assert (installed / "share/ament_index/resource_index/packages/edgepose_ros").is_file()
    assert (installed / "share/edgepose_ros/launch/edgepose.launch.py").is_file()

    def start_node():
        command = [installed / "lib/edgepose_ros/node", "--ros-args", "a b"]
        return subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)

    assert "activate the venv" in start_node().stderr
    (tmp_path / "edgepose-ros").write_text('#!/bin/sh\nprintf "%s|" "$@"')
    os.chmod(tmp_path / "edgepose-ros", 0o755)
    assert start_node().stdout == "--ros-args|a b|"


def test_the_launch_file_offers_the_nodes_parameters_with_its_defaults():
    node_defaults = dict(
        re.findall(r'\bdeclare_read_only\("(\w+)", ([^)]+)\)', (ROOT / "edgepose/ros/node.py").read_text())
    )
    launch_defaults = dict(
        re.findall(r'^    "(\w+)": (.+),$', (ROOT / "deploy/edgepose.launch.py").read_text(), re.MULTILINE)
    )
    assert (
        launch_defaults.keys() == {*node_defaults, *ESTIMATOR_OPTIONS, *TRACKER_OPTIONS, "use_sim_time"}
        and node_defaults.items() <= launch_defaults.items()
    )


def test_the_launch_file_passes_the_name_namespace_and_clock_to_the_node(monkeypatch):
    """launch has no build outside ROS. The fakes return their arguments."""
    fake_launch = types.SimpleNamespace(
        LaunchDescription=list,
        DeclareLaunchArgument=lambda name, default_value: (name, default_value),
        LaunchConfiguration=lambda name: f"$({name})",
        Node=dict,
        ParameterValue=lambda value, value_type: (value, value_type),
    )
    for module in ("launch", "launch.actions", "launch.substitutions"):
        monkeypatch.setitem(sys.modules, module, fake_launch)
    for module in ("launch_ros.actions", "launch_ros.parameter_descriptions"):
        monkeypatch.setitem(sys.modules, module, fake_launch)
    *arguments, node = runpy.run_path(str(ROOT / "deploy/edgepose.launch.py"))["generate_launch_description"]()
    assert {("node_name", "edgepose"), ("namespace", ""), ("use_sim_time", "False")} <= set(arguments)
    assert (node["name"], node["namespace"]) == ("$(node_name)", "$(namespace)")
    assert node["parameters"][0]["use_sim_time"] == ("$(use_sim_time)", bool)


@pytest.mark.skipif(sys.version_info < (3, 10), reason="the fake messages need dataclasses with slots")
def test_detections(monkeypatch):
    """vision_msgs has no build outside ROS. The fake has version 4's fields, and rejects any others."""
    geometry = pytest.importorskip("geometry_msgs.msg")
    message_types = types.SimpleNamespace()

    def define_message(name, **fields):
        members = [(key, field_type, field(default_factory=field_type)) for key, field_type in fields.items()]
        setattr(message_types, name, make_dataclass(name, members, slots=True))

    define_message("Point2D", x=float, y=float)
    define_message("Pose2D", position=message_types.Point2D, theta=float)
    define_message("BoundingBox2D", center=message_types.Pose2D, size_x=float, size_y=float)
    define_message("ObjectHypothesis", class_id=str, score=float)
    define_message(
        "ObjectHypothesisWithPose", hypothesis=message_types.ObjectHypothesis, pose=geometry.PoseWithCovariance
    )
    define_message("Detection2D", header=object, results=list, bbox=message_types.BoundingBox2D, id=str)
    define_message("Detection2DArray", header=object, detections=list)
    monkeypatch.setitem(sys.modules, "vision_msgs.msg", message_types)
    build_detections = runpy.run_path(str(ROOT / "edgepose/ros/detections.py"))["build_detections"]

    poses = replace(create_standing_poses((200, 100), (400, 100)), ids=[3, -1])
    points = np.full((2, 17, 3), np.nan)
    points[0, :3] = [(0, 1, 2), (0, 1, 2), (9, 9, 9)]
    tracked, untracked = build_detections("header", poses, points).detections
    assert (tracked.id, untracked.id, tracked.header, tracked.results[0].hypothesis.class_id) == (
        "3",
        "",
        "header",
        "person",
    )
    assert (tracked.bbox.center.position.x, tracked.bbox.size_x, tracked.bbox.size_y) == pytest.approx((200, 84, 194))
    assert tracked.results[0].pose.pose.position.z == 2 and np.isnan(untracked.results[0].pose.pose.position.z)


def test_unconfirmed_tracks_get_unique_marker_ids():
    header = pytest.importorskip("std_msgs.msg").Header()
    from edgepose.ros.messages import build_skeleton_markers

    poses = replace(create_standing_poses((0, 0), (1, 1), (2, 2)), ids=[-1, 2, -1])
    assert len({marker.id for marker in build_skeleton_markers(header, poses, np.ones((3, 17, 3))).markers[1:]}) == 3


def test_markers_expire():
    header = pytest.importorskip("std_msgs.msg").Header()
    from edgepose.ros.messages import build_skeleton_markers

    _, marker = build_skeleton_markers(header, create_standing_poses((0, 0)), np.ones((1, 17, 3))).markers
    assert marker.lifetime.sec == 2


def test_the_hardware_id_is_the_device_serial_number(tmp_path, monkeypatch):
    timestamp = pytest.importorskip("diagnostic_msgs.msg").DiagnosticArray().header.stamp
    from edgepose.ros import diagnostics

    (tmp_path / "serial-number").write_text("1421022012345\0")
    monkeypatch.setattr(diagnostics, "_SERIAL_NUMBER_FILE", tmp_path / "serial-number", raising=False)
    (status,) = diagnostics.Diagnostics("edgepose", "tensorrt").build_report(timestamp).status
    assert status.hardware_id == "1421022012345"
    assert {pair.key: pair.value for pair in status.values}["backend"] == "tensorrt"
