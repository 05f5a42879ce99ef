"""The cascade's pose network: (people, 5K + 1, H, W) maps, which docs/formats.md specifies."""

from __future__ import annotations

from typing import ClassVar, Sequence

import numpy as np

from edgepose.core.arrays import Array, Floats, Shape
from edgepose.core.crops import Crops
from edgepose.core.poses import Poses
from edgepose.core.spec import ModelSpec
from edgepose.decoders.base import TOP_DOWN_DEFAULTS, Family
from edgepose.decoders.extracts import DecodedKeypoints

MAPS_PER_KEYPOINT = 5  # location, x offset, y offset, expected OKS and visibility


class PoseNetworkFamily(Family):
    defaults: ClassVar = {
        **TOP_DOWN_DEFAULTS, "input_size": (192, 128), "size_multiple": 32, "pad_value": 128, "box_padding": 1.2,
        "stride": 8, "cell_origin": 3.5, "threshold": 0.55, "joint_threshold": 0.15, "nms_oks": 0.75,
        "box_score_power": 0.3,
    }  # fmt: skip
    extraction = "keypoints"

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.is_shoulder, self.is_hip = (
            np.array([part in name.lower() for name in spec.skeleton.joints]) for part in ("shoulder", "hip")
        )
        # Multiplying keypoints by these weights gives the vector from the hips' centre to the shoulders' centre.
        shoulder_weights, hip_weights = (mask / max(mask.sum(), 1) for mask in (self.is_shoulder, self.is_hip))
        self.torso_weights = (shoulder_weights - hip_weights).astype(np.float32)

    def fits(self, shapes: Sequence[Shape]) -> bool:
        return [shape[1:-2] for shape in shapes] == [(MAPS_PER_KEYPOINT * self.joints + 1,)]

    def decode(self, outputs: Sequence[Floats] | DecodedKeypoints, placement: Crops, threshold: float) -> Poses:
        decoded = outputs if isinstance(outputs, DecodedKeypoints) else self._decode_maps(outputs[0], len(placement))
        points = decoded.keypoints[..., :2] * self.spec.stride + self.spec.cell_origin
        return placement.poses(points, decoded.keypoints[..., 2], decoded.scores)

    def _decode_maps(self, maps: Floats, person_count: int) -> DecodedKeypoints:
        from edgepose.decoders.subpixel import decode_keypoints

        keypoints = np.empty((person_count, self.joints, 3), np.float32)
        scores = np.empty(person_count, np.float32)
        decode_keypoints(maps, self.spec.joint_threshold, keypoints, scores)
        return DecodedKeypoints(keypoints, scores)

    def select_quarter_turns(self, poses: Poses) -> Array:
        """Return the quarter turns that make head-down people, and horizontal people in wide boxes, upright.

        The network finds the torso's direction in such a crop, but often swaps the left and right keypoints.
        """
        quarter_turns = super().select_quarter_turns(poses)
        torsos = self.torso_weights @ poses.keypoints
        for index, ((dx, dy), (left, top, right, bottom)) in enumerate(zip(torsos.tolist(), poses.boxes.tolist())):
            is_horizontal = abs(dx) > abs(dy)
            if dy > 0 or (is_horizontal and right - left > bottom - top):
                scores = poses.keypoint_scores[index]
                if scores[self.is_shoulder].any() and scores[self.is_hip].any():
                    quarter_turns[index] = np.sign(dx) if is_horizontal else 2
        return quarter_turns

    def unflip(self, outputs: Sequence[Floats]) -> Sequence[Floats]:
        order = [
            field * self.joints + keypoint
            for field in range(MAPS_PER_KEYPOINT)
            for keypoint in self.spec.skeleton.mirrored()
        ]
        maps = outputs[0][:, [*order, -1], :, ::-1]
        maps[:, self.joints : 2 * self.joints] *= -1
        return (maps,)
