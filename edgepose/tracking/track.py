"""`Track`: what the tracker remembers of one person."""

from __future__ import annotations

import numpy as np

from edgepose.core.arrays import Array, Shape
from edgepose.tracking.appearance import VIEW_COUNT, blend_view
from edgepose.tracking.association import correct_track
from edgepose.tracking.body_parts import PART_COUNT
from edgepose.tracking.detections import Detections
from edgepose.tracking.motion import VALUE, X, Y, create_state
from edgepose.tracking.smoothing import KeypointSmoother

NO_ID = -1
# A tentative track is confirmed after this many frames or, at low frame rates, this many seconds.
_CONFIRMATION_FRAMES = 4
_CONFIRMATION_SECONDS = 0.095  # a tenth, less the jitter of timestamps
_MIN_STRONG_HITS = 2
_MARGINAL_CONFIRMATION_SECONDS = 3.0  # with scores near the threshold, as those of shadows and reflections are
_MIN_CLEAR_SHARE = 0.5
_VIEW_INTERVAL = 0.5  # seconds between the first views that a gallery stores


class Track:
    """A person who was first seen as row `index` of `detections`, at `now` seconds."""

    def __init__(self, detections: Detections, index: int, now: float, smoother: KeypointSmoother) -> None:
        self.id = NO_ID
        self.smoother = smoother
        self.state = create_state(detections.boxes[index])
        self.pose = detections.body_poses[index] - (*detections.boxes[index, :2], 0)
        self.gallery = np.zeros((VIEW_COUNT, PART_COUNT, 4))
        self.first_seen_time = now
        self.last_seen_time = now
        self.last_clear_time = now  # when most of the body was last visible
        self.hit_count = 0  # frames with a confident detection
        self.strong_hit_count = 0
        self.is_lost = False
        self.is_ambiguous = False  # whether it may yet prove to be a lost person
        self.next_comparison_time = now  # when to compare it with the lost tracks
        # The scores of its first detection against the motion of the tracks that were then undetected, by their ids.
        self.origin_scores: dict[int, float] = {}
        self._stored_view_count = 0
        self._latest_slot = 0
        self._view_age = 0.0

    def add_detection(self, detections: Detections, index: int, now: float) -> None:
        """Update the motion and the appearance with row `index` of `detections`, at `now` seconds."""
        elapsed = now - self.last_seen_time
        self.last_seen_time = now
        correct_track(self.state, self.pose, detections.boxes[index], detections.body_poses[index], elapsed)
        if not detections.is_confident[index]:
            return
        self.hit_count += 1
        self.strong_hit_count += bool(detections.is_strong[index])
        if detections.has_frame:
            if (
                blend_view(self.gallery, detections.views[index], detections.is_clear[index], elapsed)
                >= _MIN_CLEAR_SHARE
            ):
                self.last_clear_time = now
            self._view_age += elapsed
            if self._view_age >= _VIEW_INTERVAL:
                self._view_age = 0.0
                self._store_view()

    def is_established(self) -> bool:
        """Return whether the track has had enough detections to get an id."""
        duration = self.last_seen_time - self.first_seen_time
        if self.strong_hit_count < _MIN_STRONG_HITS:
            return self.hit_count > 1 and duration >= _MARGINAL_CONFIRMATION_SECONDS
        return self.hit_count >= _CONFIRMATION_FRAMES or duration >= _CONFIRMATION_SECONDS

    def is_outside(self, frame_size: Shape) -> bool:
        """Return whether the predicted centre is outside a frame of `frame_size`, (height, width) in pixels."""
        return not (0 <= self.state[X, VALUE] < frame_size[1] and 0 <= self.state[Y, VALUE] < frame_size[0])

    def get_latest_views(self) -> Array:
        """Return the running average and the last stored view."""
        return self.gallery[[0, self._latest_slot]]

    def _store_view(self) -> None:
        """Copy the running average into the gallery, where slot n is overwritten once in 2 ** n calls."""
        self._stored_view_count += 1
        count = self._stored_view_count
        # The gallery thus spans minutes, and holds the person from several sides and under several lights.
        slot = count if count < VIEW_COUNT else min((count & -count).bit_length(), VIEW_COUNT - 1)
        self.gallery[slot] = self.gallery[0]
        self._latest_slot = slot

    def inherit(self, earlier: Track) -> None:
        """Take over the id and the history of `earlier`, a lost track of the same person."""
        self.id = earlier.id
        self.is_lost = earlier.is_lost
        self.first_seen_time = earlier.first_seen_time
        self.origin_scores = earlier.origin_scores
        self.gallery[1:] = earlier.gallery[1:]
        self._latest_slot = 0
        self._stored_view_count = earlier._stored_view_count
