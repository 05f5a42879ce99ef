"""Synthetic frames of people in plain clothes, with their poses."""

import cv2
import numpy as np

from tests.support.people import create_standing_poses

# BGR colours of the top, the forearms and the trousers.
RED = ((40, 40, 200), (40, 40, 200), (120, 70, 40))
GREEN = ((60, 170, 60), (60, 170, 60), (150, 150, 150))
BLACK = ((20, 20, 20), (20, 20, 20), (20, 20, 20))
BLACK_T_SHIRT = ((20, 20, 20), (120, 150, 210), (20, 20, 20))
_LIMBS = ([(5, 7), (6, 8), (5, 6)], [(7, 9), (8, 10)], [(11, 13), (12, 14), (13, 15), (14, 16)])


def create_background(height=360, width=960):
    noise = np.random.default_rng(0).integers(60, 200, (height // 24, width // 24, 3), np.uint8)
    return cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)


def render_scene(background, people, height=200.0):
    """Return the poses and the frame of `people`, a list of (x, y) positions with outfits, from back to front."""
    poses = create_standing_poses(*(position for position, _ in people), height=height)
    frame = background.copy()
    for points, (_, outfit) in zip(poses.keypoints.round().astype(np.int32), people):
        cv2.circle(frame, points[0].tolist(), round(0.1 * height), (30, 40, 60), -1)
        cv2.fillConvexPoly(frame, points[[5, 6, 12, 11]], outfit[0])
        for color, limbs in zip(outfit, _LIMBS):
            cv2.polylines(frame, list(points[np.array(limbs)]), False, color, round(0.07 * height))
    return poses, frame
