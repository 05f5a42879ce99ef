"""`RepetitionCounter`."""

from __future__ import annotations

import cmath
import math

from edgepose.analytics.angles import DEFAULT_TRIPLETS
from edgepose.analytics.body import Body
from edgepose.analytics.debounce import MAX_SAMPLE_GAP_SECONDS, Debouncer
from edgepose.analytics.events import EventDetector, PoseEvent, check_positive
from edgepose.errors import InputError

# The rest and peak thresholds in degrees. Walking, or carrying something, stays short of each peak.
_DEFAULT_THRESHOLDS = {"elbow": (140, 80), "shoulder": (45, 80), "hip": (150, 110), "knee": (150, 110)}
_MIN_PEAK_SECONDS = 0.1  # so that one frame's outlier is not a peak
_MIN_SECONDS = 0.45  # from rest to rest
# A limb moves continuously, whereas a misplaced keypoint jumps. Frames closer than 0.1 s get that interval's limit.
_MAX_DEGREES_PER_SECOND = 600
_MIN_JUMP_INTERVAL = 0.1
_MAX_OUTLIER_SECONDS = 0.25
_MIN_SEGMENT_LENGTH = 0.2  # in torso lengths; a shorter segment points at the camera, and its direction is noise


class _RepetitionState:
    def __init__(self) -> None:
        self.count = 0
        self.rest_time = -math.inf
        self.peak = Debouncer(_MIN_PEAK_SECONDS, math.inf)
        self._degrees = math.nan  # of the last accepted sample
        self._accepted_time = -math.inf
        self._sample_time = -math.inf

    def accept_angle(self, degrees: float, timestamp: float) -> bool:
        """Return whether `degrees` is not an outlier. A lasting jump, or a gap, discards the current repetition."""
        interval = timestamp - self._sample_time
        self._sample_time = timestamp
        is_jump = abs(degrees - self._degrees) > _MAX_DEGREES_PER_SECOND * max(interval, _MIN_JUMP_INTERVAL)
        if is_jump and timestamp - self._accepted_time <= _MAX_OUTLIER_SECONDS:
            return False
        if is_jump or interval > MAX_SAMPLE_GAP_SECONDS:
            self.rest_time = -math.inf
        self._degrees = degrees
        self._accepted_time = timestamp
        return True


class RepetitionCounter(EventDetector[_RepetitionState]):
    """Report a "repetition" whenever a joint angle goes from rest, past a peak, and back to rest.

    The angle is measured in the image, so the camera must see the joint from the side of its movement.

    Args:
        angle: One of the default angles of `joint_angles`, such as "left_knee", or any name for `hinge`.
        thresholds: The (rest, peak) angles in degrees, which the joint must pass. The defaults are (150, 110) for a
            knee or hip, (140, 80) for an elbow and (45, 80) for a shoulder.
        hinge: Three keypoint names, with the vertex in the middle, for a custom angle. It needs `thresholds`.
        max_seconds: The longest time from rest to rest that counts as a repetition.
        min_score: Keypoints that score less are ignored. The default excludes the guessed ones of a hidden limb.
    """

    def __init__(
        self,
        angle: str,
        thresholds: tuple[float, float] | None = None,
        *,
        hinge: tuple[str, str, str] | None = None,
        max_seconds: float = 6.0,
        min_score: float = 0.5,
    ) -> None:
        check_positive(max_seconds=max_seconds)
        if hinge is None:
            if angle not in DEFAULT_TRIPLETS:
                raise InputError(f"a repetition's angle must be one of {', '.join(DEFAULT_TRIPLETS)}, got {angle!r}")
            hinge = DEFAULT_TRIPLETS[angle]
            thresholds = thresholds or _DEFAULT_THRESHOLDS[angle.partition("_")[2]]
        if len(hinge) != 3 or len(set(hinge)) != 3:
            raise InputError(f"hinge must name three different keypoints, got {hinge!r}")
        if thresholds is None or len(thresholds) != 2 or not 0 < min(thresholds) < max(thresholds) < 180:
            raise InputError(
                f"the thresholds of {angle} must be two different angles between 0 and 180 degrees, got {thresholds!r}"
            )
        super().__init__(f"counting repetitions of {angle}", hinge, _RepetitionState, min_score)
        self._angle = angle
        self._hinge = hinge
        self._rest_angle, self._peak_angle = thresholds
        self._max_seconds = max_seconds

    def _measure_angle(self, body: Body) -> float | None:
        first, vertex, last = (body.points.get(name) for name in self._hinge)
        if first is None or vertex is None or last is None:
            return None
        if min(abs(first - vertex), abs(last - vertex)) <= _MIN_SEGMENT_LENGTH * body.estimate_torso_length():
            return None
        return abs(math.degrees(cmath.phase((last - vertex) / (first - vertex))))

    def _detect_events(self, state: _RepetitionState, body: Body, timestamp: float) -> list[PoseEvent]:
        degrees = self._measure_angle(body)
        if degrees is None or not state.accept_angle(degrees, timestamp):
            return []
        progress = (degrees - self._rest_angle) / (self._peak_angle - self._rest_angle)
        state.peak.add_sample(progress >= 1, timestamp)
        if progress > 0:
            return []
        is_complete = state.peak.is_set and _MIN_SECONDS <= timestamp - state.rest_time <= self._max_seconds
        state.peak.is_set = False
        state.rest_time = timestamp
        if not is_complete:
            return []
        state.count += 1
        return [PoseEvent("repetition", body.id, timestamp, angle=self._angle, count=state.count)]
