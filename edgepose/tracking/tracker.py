"""`Tracker`: stable person ids and smoothed keypoints."""

from __future__ import annotations

import itertools
import math
import time
from dataclasses import replace
from typing import Any

import numpy as np

from edgepose.core.arrays import Array, Shape
from edgepose.core.frames import DeviceFrame, check_frames
from edgepose.core.poses import Poses
from edgepose.core.skeletons import Skeleton
from edgepose.errors import InputError
from edgepose.tracking.assignment import solve_assignment
from edgepose.tracking.association import LOST_SECONDS, score_absence, score_pairs
from edgepose.tracking.camera import CameraMotionEstimator
from edgepose.tracking.detections import Detections
from edgepose.tracking.events import EventKind, TrackEvent
from edgepose.tracking.motion import predict_state, score_motion, transform_state
from edgepose.tracking.reidentification import CROWD_SIZE, reidentify_tracks
from edgepose.tracking.smoothing import DEFAULT_BETA, DEFAULT_MIN_CUTOFF, KeypointSmoother
from edgepose.tracking.track import NO_ID, Track
from edgepose.tracking.warm_up import warm_up_kernels

DEFAULT_MAX_AGE = 10.0  # seconds
# The default where a returning person cannot be told from the next to pass: on motion alone, or at the edge of a crowd.
_SHORT_MAX_AGE = 1.0  # seconds

_MAX_TRACKS = 500
_TENTATIVE_MAX_AGE = 0.15  # seconds
_OUTAGE_SECONDS = 3.0  # a longer interval between frames leaves positions unknown


class Tracker:
    """Track the people in one camera's frames.

    People in the first frame have ids at once. A later track is tentative, with id -1, until it has been seen in four
    frames or for a tenth of a second. That takes up to 3 seconds if it scores little, or resembles a lost person.

    The first tracker in a process loads the kernels, or compiles them after an install, so that no `update` stalls.

    Args:
        max_age: A person keeps their id through an absence of up to this many seconds. The default is 10. It is 1
            if `update` gets no frame, and for someone who walks out of a scene with three or more other people.
        smooth: False gives ids alone, and leaves the keypoints as they were found.
        min_cutoff: The smoothing's cutoff at rest, in Hz. Lower it for steadier joints.
        beta: How quickly the cutoff rises with motion. Raise it to follow smaller motion.

    Raises:
        InputError: `max_age` or `beta` is negative, or `min_cutoff` is not positive.

    Examples:
        >>> from edgepose import PoseEstimator, Tracker, read_image
        >>> tracker = Tracker()
        >>> frame = read_image("photo.jpg")
        >>> with PoseEstimator() as estimator:
        ...     poses = estimator(frame)
        >>> tracker.update(poses, 0.0, frame=frame).ids.tolist()
        [1]
        >>> tracker.events
        (TrackEvent(kind='started', id=1, timestamp=0.0),)
    """

    def __init__(
        self,
        *,
        max_age: float | None = None,
        smooth: bool = True,
        min_cutoff: float = DEFAULT_MIN_CUTOFF,
        beta: float = DEFAULT_BETA,
    ) -> None:
        # The comparisons are negated so that NaN fails them.
        if max_age is not None and not max_age >= 0:
            raise InputError(f"max_age must be at least 0 seconds, got {max_age!r}")
        if not min_cutoff > 0:
            raise InputError(f"min_cutoff must be greater than 0 Hz, got {min_cutoff!r}")
        if not beta >= 0:
            raise InputError(f"beta must be at least 0, got {beta!r}")
        self._max_age = max_age
        self._smooth = smooth
        self._min_cutoff = float(min_cutoff)  # an int would compile another kernel signature
        self._beta = float(beta)
        self._tracks: list[Track] = []
        self._ids = itertools.count(1)
        self._locked_ids: set[int] = set()
        self._events: list[TrackEvent] = []
        self._camera = CameraMotionEstimator()
        self._skeleton: Skeleton | None = None
        self._time = -math.inf
        warm_up_kernels()

    @property
    def live_ids(self) -> list[int]:
        """The ids of confirmed tracks that are in view, locked, or absent for less than `max_age`."""
        return [track.id for track in self._tracks if track.id != NO_ID]

    @property
    def events(self) -> tuple[TrackEvent, ...]:
        """The events of the last update."""
        return tuple(self._events)

    def lock(self, track_id: int) -> None:
        """Remember the person with `track_id` until `unlock`, however long they are absent.

        Once lost, they are recovered only by a close match of appearance, so `update` needs the frames.

        Raises:
            InputError: `track_id` is not in `live_ids`.
        """
        if track_id not in self.live_ids:
            raise InputError(f"track_id must be one of the live ids {self.live_ids}, got {track_id!r}")
        self._locked_ids.add(track_id)

    def unlock(self, track_id: int) -> None:
        """Let the track with `track_id` expire after `max_age` again. An id that is not locked is ignored."""
        self._locked_ids.discard(track_id)

    def fresh(self) -> Tracker:
        """Return a tracker with the same settings and no tracks, for another camera."""
        return Tracker(max_age=self._max_age, smooth=self._smooth, min_cutoff=self._min_cutoff, beta=self._beta)

    def update(
        self,
        poses: Poses,
        timestamp: float | None = None,
        *,
        frame: Any = None,
        color: str = "bgr",
        threshold: float = 0.0,
    ) -> Poses:
        """Return `poses` in the same order, with `ids` and smoothed keypoints.

        Args:
            poses: The people in the next frame.
            timestamp: When the frame was taken, in seconds. The default, now, suits a camera but not a file.
            frame: The image whose pixels `poses` are in, with nothing drawn on it. Without it, or if it is in GPU
                memory, people are matched by motion alone.
            color: The pixel format of `frame`: "bgr", "rgb", "nv12" or "i420".
            threshold: Lower-scoring poses keep a track alive but start none, as in ByteTrack, and are not returned.

        Raises:
            InputError: The timestamp is NaN or infinite, or `frame` is not an image in the format `color`.
        """
        now = time.monotonic() if timestamp is None else float(timestamp)
        if not math.isfinite(now):
            raise InputError(f"timestamp must be a finite time in seconds, got {timestamp!r}")
        is_rgb = False
        if frame is not None:
            (frame,), is_rgb = check_frames([frame], color)
            frame = None if isinstance(frame, DeviceFrame) else frame
        detections = Detections(poses, frame, is_rgb, threshold)

        self._events = []
        previous_time = self._time
        self._time = now
        is_first_frame = not 0 <= now - previous_time < _OUTAGE_SECONDS
        self._expire_tracks(previous_time, poses, detections.frame_size)
        self._predict_tracks(now - previous_time, self._camera.estimate_transform(frame, detections.corners))
        matches = self._match_tracks(detections, previous_time) if len(poses) else {}
        for index, track in matches.items():
            track.add_detection(detections, index, now)
        for index in range(len(poses)):
            if index not in matches and detections.is_confident[index]:
                matches[index] = self._start_track(detections, index)
        matches = dict(sorted(matches.items()))
        self._assign_ids(list(matches.values()), detections, is_first_frame)
        self._update_lost_states()
        return self._build_poses(poses, detections, matches)

    __call__ = update

    def _emit_event(self, kind: EventKind, track: Track) -> None:
        if track.id != NO_ID:
            self._events.append(TrackEvent(kind, track.id, self._time))

    def _expire_tracks(self, previous_time: float, poses: Poses, frame_size: Shape | None) -> None:
        """End the tracks that are too old, belong to another skeleton than `poses`, or exceed `_MAX_TRACKS`."""
        is_crowded = len(self.live_ids) >= CROWD_SIZE
        interval = self._time - previous_time
        is_new_skeleton = len(poses) > 0 and poses.skeleton is not self._skeleton and poses.skeleton != self._skeleton
        if is_new_skeleton:
            self._skeleton = poses.skeleton
            self._locked_ids.clear()
        excess_count = len(self._tracks) - _MAX_TRACKS
        live_tracks = []
        for track in self._tracks:
            max_age = self._max_age
            if max_age is None:
                is_recognisable = frame_size is not None and not (is_crowded and track.is_outside(frame_size))
                max_age = DEFAULT_MAX_AGE if is_recognisable else _SHORT_MAX_AGE
            age_limit = min(max_age, _TENTATIVE_MAX_AGE) if track.id == NO_ID else max_age
            # A track seen in the previous frame is alive at any frame rate.
            is_current = track.last_seen_time == previous_time and interval < _OUTAGE_SECONDS
            is_alive = is_current or self._time - track.last_seen_time <= age_limit
            # Time goes backwards when a bag or a simulation restarts.
            if track.id in self._locked_ids:
                if interval < 0:
                    track.first_seen_time = track.last_seen_time = self._time - DEFAULT_MAX_AGE
                live_tracks.append(track)
            elif is_alive and interval >= 0 and not is_new_skeleton and excess_count <= 0:
                live_tracks.append(track)
            else:
                excess_count -= 1
                self._emit_event("ended", track)
        self._tracks = live_tracks

    def _predict_tracks(self, interval: float, camera_transform: Array | None) -> None:
        for track in self._tracks:
            # After `DEFAULT_MAX_AGE`, a prediction says nothing, and further steps could only diverge.
            if self._time - track.last_seen_time - interval <= DEFAULT_MAX_AGE or interval < 0:
                predict_state(track.state, DEFAULT_MAX_AGE if interval < 0 else min(interval, DEFAULT_MAX_AGE))
                if camera_transform is not None:
                    transform_state(track.state, camera_transform)

    def _match_tracks(self, detections: Detections, previous_time: float) -> dict[int, Track]:
        """Return the track for each matched row of `detections`."""
        tracks = self._tracks
        if not tracks:
            return {}
        # A track seen in the previous frame is not absent, at any frame rate short of an outage.
        latest_time = previous_time if 0 <= self._time - previous_time < _OUTAGE_SECONDS else self._time
        scores = score_pairs(
            np.array([track.state for track in tracks]),
            np.array([track.pose for track in tracks]),
            np.array([track.gallery for track in tracks]),
            np.array([latest_time - track.last_seen_time for track in tracks]),
            np.array([latest_time - track.last_clear_time for track in tracks]),
            np.array([track.id in self._locked_ids for track in tracks]),
            detections.boxes,
            detections.body_poses,
            detections.views,
            detections.is_confident,
            detections.layout.flip_indices,
            detections.layout.part_weights,
            detections.has_frame,
        )
        # Match confirmed tracks first, so that a tentative duplicate cannot take their detections.
        is_confirmed = np.array([track.id != NO_ID for track in tracks])
        columns = solve_assignment(scores * is_confirmed)
        if not is_confirmed.all():
            columns = np.maximum(columns, solve_assignment(scores * ~is_confirmed * (columns < 0)[:, None]))
        return {index: tracks[column] for index, column in enumerate(columns.tolist()) if column >= 0}

    def _start_track(self, detections: Detections, index: int) -> Track:
        smoother = KeypointSmoother(detections.keypoints.shape[1], self._min_cutoff, self._beta)
        track = Track(detections, index, self._time, smoother)
        track.add_detection(detections, index, self._time)
        for other in self._tracks:
            if other.id != NO_ID and other.last_seen_time < self._time:
                motion_score = score_motion(other.state, detections.boxes[index], 0.0, math.inf)
                prior = score_absence(self._time - other.last_seen_time)
                track.origin_scores[other.id] = motion_score + prior
        self._tracks.append(track)
        return track

    def _assign_ids(self, tracks: list[Track], detections: Detections, is_first_frame: bool) -> None:
        """Give each confirmed track in `tracks` the id of a lost track of the same person, or else a new id."""
        now = self._time
        confirmed_tracks = [track for track in tracks if track.id != NO_ID or is_first_frame or track.is_established()]
        candidates = [track for track in confirmed_tracks if track.origin_scores and now >= track.next_comparison_time]
        if candidates and detections.has_frame:
            weights = detections.layout.part_weights
            for track, earlier in reidentify_tracks(candidates, self._tracks, self._locked_ids, weights, now):
                self._emit_event("ended", track)
                track.inherit(earlier)
                self._tracks.remove(earlier)
        for track in confirmed_tracks:
            if track.id == NO_ID and not (track.is_ambiguous and detections.has_frame):
                track.id = next(self._ids)
                self._emit_event("started", track)

    def _update_lost_states(self) -> None:
        for track in self._tracks:
            is_lost = self._time - track.last_seen_time >= LOST_SECONDS
            if is_lost != track.is_lost:
                track.is_lost = is_lost
                self._emit_event("lost" if is_lost else "recovered", track)

    def _build_poses(self, poses: Poses, detections: Detections, matches: dict[int, Track]) -> Poses:
        """Return the rows of `poses` that are confident, given their tracks in `matches`."""
        rows = [index for index in matches if detections.is_confident[index]]
        poses = poses if len(rows) == len(poses) else poses[rows]
        keypoints = poses.keypoints.copy()
        if self._smooth:
            for row, index in enumerate(rows):
                smoother = matches[index].smoother
                keypoints[row] = smoother(detections.keypoints[index], detections.keypoint_scores[index], self._time)
        return replace(poses, keypoints=keypoints, ids=np.array([matches[index].id for index in rows], np.int64))
