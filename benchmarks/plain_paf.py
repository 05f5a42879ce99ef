"""A plain NumPy decoder of part affinity fields, written from Cao et al. (2017), as the reference for edgepose's."""

from __future__ import annotations

import cv2
import numpy as np

from edgepose import Poses
from edgepose.core.arrays import Array
from edgepose.core.letterbox import Letterbox
from edgepose.core.skeletons import OPENPOSE18

_PEAK_THRESHOLD = 0.05  # the same as edgepose's
_SAMPLE_FRACTIONS = np.linspace(0, 1, 10)[:, None]
_MIN_ALIGNMENT = 0.05
_MIN_ALIGNED_FRACTION = 0.8
_MIN_KEYPOINTS = 3
# From the neck outwards, then the two redundant limbs from the shoulders to the ears.
_LIMB_ORDER = (6, 10, 7, 8, 11, 12, 0, 1, 2, 3, 4, 5, 14, 15, 17, 16, 18, 9, 13)


def find_peaks(heatmap: Array) -> Array:
    """Return the (N, x y score) local maxima of `heatmap`."""
    padded = np.pad(heatmap, 1)
    is_peak = heatmap > _PEAK_THRESHOLD
    is_peak &= (heatmap > padded[:-2, 1:-1]) & (heatmap >= padded[2:, 1:-1])
    is_peak &= (heatmap > padded[1:-1, :-2]) & (heatmap >= padded[1:-1, 2:])
    rows, columns = np.nonzero(is_peak)
    return np.column_stack([columns, rows, heatmap[rows, columns]])


def match_peaks(field: Array, starts: Array, ends: Array) -> dict[int, int]:
    """Map indices of `starts` to indices of `ends`, greedily by the line integral of the (2, H, W) `field`."""
    candidates = []
    for start_index, start in enumerate(starts[:, :2]):
        for end_index, end in enumerate(ends[:, :2]):
            length = np.linalg.norm(end - start)
            if length == 0:
                continue
            columns, rows = np.rint(start + _SAMPLE_FRACTIONS * (end - start)).astype(int).T
            alignments = (end - start) / length @ field[:, rows, columns]
            score = alignments.mean() + min(0.5 * field.shape[1] / length - 1, 0)
            if score > 0 and (alignments > _MIN_ALIGNMENT).mean() >= _MIN_ALIGNED_FRACTION:
                candidates.append((score, start_index, end_index))
    matches: dict[int, int] = {}
    for _, start_index, end_index in sorted(candidates, reverse=True):
        if start_index not in matches and end_index not in matches.values():
            matches[start_index] = end_index
    return matches


def decode_plainly(maps: Array, letterbox: Letterbox, upsample: bool = False) -> Poses:
    """Decode OpenPose's (57, H, W) `maps`. `upsample` first resizes them to the input, for more precise peaks."""
    if upsample:
        maps = np.stack(
            [cv2.resize(plane, letterbox.input_size[::-1], interpolation=cv2.INTER_CUBIC) for plane in maps]
        )
    keypoint_count = len(OPENPOSE18)
    peaks = [find_peaks(heatmap) for heatmap in maps[:keypoint_count]]
    fields = maps[keypoint_count + 1 :]
    people: list[dict[int, int]] = []  # each maps a keypoint to the index of its peak
    for limb in _LIMB_ORDER:
        start, end = OPENPOSE18.limbs[limb]
        for start_peak, end_peak in match_peaks(fields[2 * limb : 2 * limb + 2], peaks[start], peaks[end]).items():
            owners = [person for person in people if person.get(start) == start_peak or person.get(end) == end_peak]
            if not owners:
                people.append({start: start_peak, end: end_peak})
            elif len(owners) == 1:
                owners[0].setdefault(start, start_peak)
                owners[0].setdefault(end, end_peak)
            elif owners[0].keys().isdisjoint(owners[1]):
                people.remove(owners[1])
                owners[0].update(owners[1])

    people = [person for person in people if len(person) >= _MIN_KEYPOINTS]
    keypoints = np.zeros((len(people), keypoint_count, 3))
    for person_keypoints, person in zip(keypoints, people):
        detected = np.array([peaks[keypoint][peak] for keypoint, peak in person.items()])
        person_keypoints[:, :2] = detected[:, :2].mean(0)  # the position of undetected keypoints
        person_keypoints[list(person)] = detected
    points = letterbox.to_frame((keypoints[..., :2] + 0.5) * (letterbox.input_size[0] / maps.shape[1]) - 0.5)
    boxes = np.concatenate([points.min(1), points.max(1)], 1)
    return Poses(points, keypoints[..., 2], keypoints[..., 2].mean(1), boxes, None, OPENPOSE18)
