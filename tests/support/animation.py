"""Animations of a pose, and of a real image whose limbs follow that pose."""

import cv2
import numpy as np

from edgepose.core.skeletons import COCO17


def rotate_keypoints(keypoints, pivot_name, names, degrees):
    """Return (17, 2) `keypoints` with those in `names` rotated clockwise about the keypoint `pivot_name`."""
    points = keypoints @ (1, 1j)
    pivot = points[COCO17.joints.index(pivot_name)]
    indices = [COCO17.joints.index(name) for name in names]
    points[indices] = pivot + (points[indices] - pivot) * np.exp(1j * np.radians(degrees))
    return np.column_stack([points.real, points.imag])


def move_left_arm(keypoints, shoulder_degrees, elbow_degrees):
    """Lift the left arm of a person who faces the camera sideways, and bend its elbow upwards."""
    lifted = rotate_keypoints(keypoints, "left_shoulder", ["left_elbow", "left_wrist"], -shoulder_degrees)
    return rotate_keypoints(lifted, "left_elbow", ["left_wrist"], -elbow_degrees)


def warp_left_arm(image, keypoints, moved_keypoints):
    """Return `image` with the left arm cut out at `keypoints`, and pasted at `moved_keypoints`."""
    source = keypoints[[5, 7, 9]] @ (1, 1j)
    target = moved_keypoints[[5, 7, 9]] @ (1, 1j)
    thickness = round(0.5 * abs(source[1] - source[0]))
    masks = np.zeros((2, *image.shape[:2]), np.uint8)
    for index, extension in enumerate((1, 1.35)):  # the forearm's mask includes the hand
        start = source[index]
        end = start + extension * (source[index + 1] - start)
        cv2.line(masks[index], (round(start.real), round(start.imag)), (round(end.real), round(end.imag)), 1, thickness)
    frame = cv2.inpaint(image, masks.max(0), 2, cv2.INPAINT_TELEA)
    for index, mask in enumerate(masks):
        rotation = (target[index + 1] - target[index]) / (source[index + 1] - source[index])
        shift = target[index] - rotation * source[index]
        matrix = np.array([[rotation.real, -rotation.imag, shift.real], [rotation.imag, rotation.real, shift.imag]])
        is_limb = cv2.warpAffine(mask, matrix, image.shape[1::-1]) > 0
        frame[is_limb] = cv2.warpAffine(image, matrix, image.shape[1::-1])[is_limb]
    return frame
