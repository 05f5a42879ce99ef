"""Print an alert when someone who was upright goes down and stays down. It is an example, not a safety device.

python examples/fall_alert.py [SOURCE]
"""

import sys

from edgepose import FallDetector, PoseEstimator


def main(source: str = "0") -> None:
    detector = FallDetector()
    with PoseEstimator() as estimator:
        for result in estimator.stream(source, track=True):
            for event in detector.update(result.poses, result.time, result.events):
                print(f"{event.timestamp:.1f} s: person {event.id} has fallen")


if __name__ == "__main__":
    main(*sys.argv[1:])
