"""Print the turn and speed that would keep a robot behind one person, and never behind anyone else.

python examples/follow_person.py [SOURCE [HORIZONTAL_FIELD_OF_VIEW_IN_DEGREES]]
"""

from __future__ import annotations

import math
import sys

import numpy as np

from edgepose import Person, PoseEstimator, Tracker, estimate_distances

TARGET_DISTANCE = 1.5  # metres
FULL_SPEED_ERROR = 2.0  # metres from the target distance at which the speed is 1


def build_camera_matrix(width: int, height: int, field_of_view: float) -> list[list[float]]:
    """Return approximate intrinsics. A calibrated camera's own are better."""
    focal_length = width / 2 / math.tan(math.radians(field_of_view) / 2)
    return [[focal_length, 0, width / 2], [0, focal_length, height / 2], [0, 0, 1]]


def compute_steering(person: Person, distance: float, width: int) -> tuple[float, float]:
    """Return the turn rate (left is positive) and the forward speed, each from -1 to 1."""
    centre = float(person.box[0] + person.box[2]) / 2
    speed = 0.0 if math.isnan(distance) else (distance - TARGET_DISTANCE) / FULL_SPEED_ERROR
    return float(np.clip(1 - 2 * centre / width, -1, 1)), float(np.clip(speed, -1, 1))


def main(source: str = "0", field_of_view: str = "70") -> None:
    tracker = Tracker()
    target_id = None
    with PoseEstimator() as estimator:
        for result in estimator.stream(source, track=tracker):
            height, width = result.size
            # With a depth camera, pass its image as the third argument.
            distances = estimate_distances(result.poses, build_camera_matrix(width, height, float(field_of_view)))
            people = {person.id: (person, distance) for person, distance in zip(result.poses, distances)}
            if target_id is None:
                candidates = {key: distance for key, (_, distance) in people.items() if key != -1 and distance > 0}
                if candidates:
                    target_id = min(candidates, key=candidates.get)
                    tracker.lock(target_id)  # the id now outlasts any absence
            if target_id not in people:
                print("stop")
                continue
            person, distance = people[target_id]
            turn_rate, speed = compute_steering(person, distance, width)
            print(f"person {target_id}: turn {turn_rate:+.2f} speed {speed:+.2f} at {distance:.1f} m")


if __name__ == "__main__":
    main(*sys.argv[1:])
