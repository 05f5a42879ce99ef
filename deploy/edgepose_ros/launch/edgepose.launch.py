"""Starts the edgepose node: ros2 launch edgepose_ros edgepose.launch.py image:=/camera/color/image_raw"""

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

TOPICS = ("image", "depth", "camera_info")
PARAMETERS = {
    "model": "",
    "backend": "auto",
    "detector": "",
    "recipe": "",
    "detector_recipe": "",
    "hands": "",
    "hands_recipe": "",
    "precision": "",
    "refine": -1,
    "threshold": -1.0,
    "tile": 0,
    "track": True,
    "max_age": -1.0,
    "smooth": True,
    "min_cutoff": -1.0,
    "beta": -1.0,
    "events": "",
    "repetitions": "",
    "ros4hri": False,
    "compressed": False,
    "depth_tolerance": 0.1,
    "use_sim_time": False,
}


def generate_launch_description() -> LaunchDescription:
    node_defaults = {"executable": "edgepose-ros", "node_name": "edgepose", "namespace": ""}
    defaults = {**node_defaults, **{topic: topic for topic in TOPICS}, **PARAMETERS}
    node = Node(
        executable=LaunchConfiguration("executable"),
        name=LaunchConfiguration("node_name"),
        namespace=LaunchConfiguration("namespace"),
        remappings=[(topic, LaunchConfiguration(topic)) for topic in TOPICS],
        parameters=[
            {
                name: ParameterValue(LaunchConfiguration(name), value_type=type(value))
                for name, value in PARAMETERS.items()
            }
        ],
        output="screen",
    )
    arguments = [DeclareLaunchArgument(name, default_value=str(value)) for name, value in defaults.items()]
    return LaunchDescription([*arguments, node])
