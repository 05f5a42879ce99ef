"""Running ROS tests in isolation, and fakes of the message packages that have no build outside ROS."""

import importlib.util
import os
import shutil
import subprocess
import sys
import types
from dataclasses import make_dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SKELETON_CONSTANTS = (
    "NOSE NECK RIGHT_SHOULDER RIGHT_ELBOW RIGHT_WRIST LEFT_SHOULDER LEFT_ELBOW LEFT_WRIST RIGHT_HIP RIGHT_KNEE "
    "RIGHT_ANKLE LEFT_HIP LEFT_KNEE LEFT_ANKLE LEFT_EYE RIGHT_EYE LEFT_EAR RIGHT_EAR"
)


def run_in_network_namespace(module, log_directory, *arguments):
    """Run `module` as a script in a network namespace that has only loopback."""
    if not importlib.util.find_spec("rclpy"):
        pytest.skip("needs rclpy")
    unshare_command = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*unshare_command, "true"]).returncode:
        pytest.skip("needs unshare, ip, and the right to make a network namespace")
    # Shared memory would reach outside the namespace, and a killed run leaves it locked.
    environment = {**os.environ, "ROS_LOG_DIR": str(log_directory), "FASTDDS_BUILTIN_TRANSPORTS": "UDPv4"}
    command = [*unshare_command, sys.executable, "-m", module, *arguments]
    subprocess.run(command, env=environment, cwd=ROOT, check=True, timeout=240)


def create_fake_hri_modules():
    """Return modules by name, with the fields of hri_msgs 2.3 and tf2_msgs. Like those, they check field types."""
    from std_msgs.msg import Header

    def define_message(name, **field_types):
        def check_types(message):
            assert {key: type(value) for key, value in vars(message).items()} == field_types

        return make_dataclass(name, field_types.items(), namespace={"__post_init__": check_types})

    corners = dict.fromkeys(("xmin", "ymin", "xmax", "ymax"), float)
    hri_module = types.SimpleNamespace(
        IdsList=define_message("IdsList", header=Header, ids=list),
        NormalizedPointOfInterest2D=define_message("NormalizedPointOfInterest2D", x=float, y=float, c=float),
        NormalizedRegionOfInterest2D=define_message("NormalizedRegionOfInterest2D", header=Header, c=float, **corners),
        Skeleton2D=define_message("Skeleton2D", header=Header, skeleton=list),
    )
    for index, name in enumerate(SKELETON_CONSTANTS.split()):
        setattr(hri_module.Skeleton2D, name, index)
    tf2_module = types.SimpleNamespace(TFMessage=define_message("TFMessage", transforms=list))
    return {"hri_msgs.msg": hri_module, "tf2_msgs.msg": tf2_module}
