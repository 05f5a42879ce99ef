"""`FallDetector`. Distances are in torso lengths, measured while the person was upright."""

from __future__ import annotations

import collections
from typing import NamedTuple

from edgepose.analytics.body import Body, compute_tilt, list_paired_names
from edgepose.analytics.debounce import Debouncer
from edgepose.analytics.events import MIN_KEYPOINT_SCORE, EventDetector, PoseEvent, check_positive

_MAX_UPRIGHT_TILT = 35  # degrees of the torso from the vertical
_MIN_LYING_TILT = 60
_MIN_STAYING_DOWN_TILT = 40  # hysteresis, for someone who props themselves up or slumps against furniture
_MAX_LYING_HIP_HEIGHT = 0.75  # above the ankles; it is about 1.6 for someone who stands or bends over
_MIN_HIP_DROP = 0.75
# A body that lies along the line of sight is not tilted in the image. It is foreshortened instead.
_MAX_FORESHORTENED_TORSO = 0.6
_MAX_FORESHORTENED_HEIGHT = 1.0  # of the shoulders above the ankles; it is about 2.6 for someone who stands
_MIN_SHOULDER_DROP = 1.3
_MIN_OBSERVED_SECONDS = 0.15  # so that one bad pose before an occlusion is not a fall
_CANCEL_SECONDS = 0.3
_RECOVERY_SECONDS = 1.0


class _Posture(NamedTuple):
    timestamp: float
    shoulder_y: float
    hip_y: float
    ankle_y: float | None  # of the lower ankle
    torso_length: float
    tilt: float


class _FallState:
    def __init__(self) -> None:
        self.upright_postures: collections.deque[_Posture] = collections.deque()
        self.reference: _Posture | None = None  # the upright posture before the current fall
        self.down_time = 0.0
        self.is_down = False  # when last seen
        self.is_reported = False
        self.cancellation = Debouncer(_CANCEL_SECONDS, 0)
        self.recovery = Debouncer(_RECOVERY_SECONDS, 0)


class FallDetector(EventDetector[_FallState]):
    """Report a "fall" when an upright person goes down quickly and stays down. It is not a safety device.

    It needs shoulders and hips, and a camera whose image is upright. A person must get up before their next fall.

    Args:
        max_fall_seconds: The longest time from upright to lying that counts as a fall.
        min_down_seconds: How long the person must stay down. The event is delayed by this time.
        min_score: Keypoints that score less are ignored.
    """

    def __init__(
        self, *, max_fall_seconds: float = 2.0, min_down_seconds: float = 1.0, min_score: float = MIN_KEYPOINT_SCORE
    ) -> None:
        check_positive(max_fall_seconds=max_fall_seconds, min_down_seconds=min_down_seconds)
        super().__init__("fall detection", list_paired_names("shoulder", "hip"), _FallState, min_score)
        self._max_fall_seconds = max_fall_seconds
        self._min_down_seconds = min_down_seconds

    def _detect_events(self, state: _FallState, body: Body, timestamp: float) -> list[PoseEvent]:
        posture = _measure_posture(body, timestamp)
        if posture is None:
            return []
        history = state.upright_postures
        while history and timestamp - history[0].timestamp > self._max_fall_seconds:
            history.popleft()
        reference = state.reference or min(history, key=lambda upright: upright.shoulder_y, default=None)
        min_tilt = _MIN_STAYING_DOWN_TILT if state.is_down else _MIN_LYING_TILT
        is_down = reference is not None and _is_down(posture, reference, min_tilt)
        is_upright = not is_down and posture.tilt < _MAX_UPRIGHT_TILT
        if is_upright and (not history or timestamp > history[-1].timestamp):  # a stopped clock expires nothing
            history.append(posture)

        state.cancellation.add_sample(not is_down, timestamp)
        state.recovery.add_sample(is_upright, timestamp)
        if (state.recovery if state.is_reported else state.cancellation).is_set:
            state.reference = None
            state.is_reported = False
        if is_down and state.reference is None:
            state.reference = reference
            state.down_time = timestamp
        state.is_down = is_down and timestamp - state.down_time >= _MIN_OBSERVED_SECONDS
        return []

    def _detect_timed_events(self, state: _FallState, track_id: int, timestamp: float) -> list[PoseEvent]:
        # Models often miss a person on the floor, so one who was last seen down is taken to stay down.
        if not state.is_down or state.is_reported or timestamp - state.down_time < self._min_down_seconds:
            return []
        state.is_reported = True
        return [PoseEvent("fall", track_id, timestamp)]


def _measure_posture(body: Body, timestamp: float) -> _Posture | None:
    shoulder = body.get_midpoint("shoulder")
    hip = body.get_midpoint("hip")
    if shoulder is None or hip is None or shoulder == hip:
        return None
    ankle_y = max((body.points[name].imag for name in list_paired_names("ankle") if name in body.points), default=None)
    return _Posture(timestamp, shoulder.imag, hip.imag, ankle_y, abs(shoulder - hip), compute_tilt(shoulder - hip))


def _is_down(posture: _Posture, upright: _Posture, min_tilt: float) -> bool:
    """Return whether `posture` is a lying one, for the person whose earlier posture was `upright`."""
    unit = upright.torso_length
    if posture.tilt > min_tilt:
        if posture.ankle_y is None:
            return posture.hip_y - upright.hip_y > _MIN_HIP_DROP * unit
        return posture.ankle_y - posture.hip_y < _MAX_LYING_HIP_HEIGHT * unit
    return (
        posture.ankle_y is not None
        and posture.torso_length < _MAX_FORESHORTENED_TORSO * unit
        and posture.ankle_y - posture.shoulder_y < _MAX_FORESHORTENED_HEIGHT * unit
        and posture.shoulder_y - upright.shoulder_y > _MIN_SHOULDER_DROP * unit
    )
