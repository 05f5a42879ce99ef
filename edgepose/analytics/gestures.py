"""`RaisedHandDetector` and `WaveDetector`. Distances are in torso lengths, about 50 cm for an adult."""

from __future__ import annotations

import math
from typing import Dict, Iterator, NamedTuple

from edgepose.analytics.body import SIDES, Body, compute_tilt, list_paired_names
from edgepose.analytics.debounce import MAX_SAMPLE_GAP_SECONDS, Debouncer
from edgepose.analytics.events import MIN_KEYPOINT_SCORE, EventDetector, PoseEvent, check_positive

_ARM_KEYPOINTS = list_paired_names("shoulder", "elbow", "wrist")
_MAX_TORSO_TILT = 50  # degrees; the arms of someone who lies or bends over are not signals
_MAX_FOREARM_LENGTH = 0.8  # it is about 0.5, so a longer one has a misplaced keypoint
# Heights of the wrist above the shoulder.
_RAISED_HEIGHT = 0.4  # about eye level, so that a hand at the mouth or ear is not raised
_LOWERED_HEIGHT = 0.2
_MIN_WAVE_HEIGHT = -0.2  # a runner's hands swing below this
_MAX_RAISED_FOREARM_TILT = 45  # degrees; a forearm that rests on the head is flatter
_LOWERED_SECONDS = 0.5
_MIN_FOREARM_RISE = 0.15  # from the elbow to the wrist
_MIN_STROKE_DEGREES = 25
_MIN_STROKE_SECONDS = 0.11  # a keypoint that returns sooner has flickered
_WAVE_STROKE_COUNT = 4


class _Arm(NamedTuple):
    side: str
    wrist_height: float
    forearm: complex  # from the elbow to the wrist


def _measure_arms(body: Body) -> Iterator[_Arm]:
    """Yield the fully visible arms of `body`, if it is upright."""
    torso = body.get_torso()
    unit = body.estimate_torso_length()
    if not unit or (torso and compute_tilt(torso) > _MAX_TORSO_TILT):
        return
    for side in SIDES:
        shoulder, elbow, wrist = (body.points.get(f"{side}_{part}") for part in ("shoulder", "elbow", "wrist"))
        if shoulder is None or elbow is None or wrist is None:
            continue
        if abs(wrist - elbow) <= _MAX_FOREARM_LENGTH * unit:
            yield _Arm(side, (shoulder - wrist).imag / unit, (wrist - elbow) / unit)


class RaisedHandDetector(EventDetector[Dict[str, Debouncer]]):
    """Report a "raised-hand" when a wrist stays at eye level or above, with the forearm pointing up.

    It needs shoulders, elbows and wrists. A hand must be lowered before its next event.

    Args:
        min_hold_seconds: How long the hand must stay raised. The event is delayed by this time.
        min_score: Keypoints that score less are ignored.
    """

    def __init__(self, *, min_hold_seconds: float = 0.5, min_score: float = MIN_KEYPOINT_SCORE) -> None:
        check_positive(min_hold_seconds=min_hold_seconds)
        super().__init__(
            "raised-hand detection",
            _ARM_KEYPOINTS,
            lambda: {side: Debouncer(min_hold_seconds, _LOWERED_SECONDS) for side in SIDES},
            min_score,
        )

    def _detect_events(self, state: dict[str, Debouncer], body: Body, timestamp: float) -> list[PoseEvent]:
        events = []
        for arm in _measure_arms(body):
            if state[arm.side].is_set:
                is_raised = arm.wrist_height > _LOWERED_HEIGHT
            else:
                is_raised = arm.wrist_height > _RAISED_HEIGHT and compute_tilt(arm.forearm) < _MAX_RAISED_FOREARM_TILT
            if state[arm.side].add_sample(is_raised, timestamp):
                events.append(PoseEvent("raised-hand", body.id, timestamp, side=arm.side))
        return events


class _WaveState:
    """The recent strokes of one hand. A stroke is a rotation of the forearm in one direction."""

    def __init__(self) -> None:
        self.stroke_count = 0
        self.stroke_time = -math.inf
        self._direction = 0
        self._min_tilt = math.inf
        self._max_tilt = -math.inf
        self._sample_time = -math.inf

    def add_tilt(self, tilt: float, timestamp: float) -> bool:
        """Record the forearm's signed `tilt`, in degrees, and return whether it starts a stroke."""
        if timestamp - self._sample_time > MAX_SAMPLE_GAP_SECONDS:
            self._restart_range(tilt, 0)
        self._sample_time = timestamp
        self._min_tilt = min(self._min_tilt, tilt)
        self._max_tilt = max(self._max_tilt, tilt)
        if self._direction <= 0 and tilt - self._min_tilt > _MIN_STROKE_DEGREES:
            self._restart_range(tilt, 1)
        elif self._direction >= 0 and self._max_tilt - tilt > _MIN_STROKE_DEGREES:
            self._restart_range(tilt, -1)
        else:
            return False
        return True

    def discard_strokes(self) -> None:
        """Discard an incomplete wave. A reported one continues, so that a dip of the hand does not repeat its event."""
        self._sample_time = -math.inf
        if self.stroke_count < _WAVE_STROKE_COUNT:
            self.stroke_count = 0

    def _restart_range(self, tilt: float, direction: int) -> None:
        self._direction = direction
        self._min_tilt = self._max_tilt = tilt


class WaveDetector(EventDetector[Dict[str, _WaveState]]):
    """Report a "wave" when a hand, at shoulder level or above, makes four strokes from side to side.

    It needs shoulders, elbows and wrists, so it cannot see a wave of the fingers alone. One event covers a whole wave.

    Args:
        max_stroke_seconds: The longest time that one stroke may take. A longer pause ends the wave.
        min_score: Keypoints that score less are ignored.
    """

    def __init__(self, *, max_stroke_seconds: float = 1.2, min_score: float = MIN_KEYPOINT_SCORE) -> None:
        check_positive(max_stroke_seconds=max_stroke_seconds)
        super().__init__("wave detection", _ARM_KEYPOINTS, lambda: {side: _WaveState() for side in SIDES}, min_score)
        self._max_stroke_seconds = max_stroke_seconds

    def _detect_events(self, state: dict[str, _WaveState], body: Body, timestamp: float) -> list[PoseEvent]:
        events = []
        for arm in _measure_arms(body):
            hand = state[arm.side]
            if arm.wrist_height < _MIN_WAVE_HEIGHT or -arm.forearm.imag < _MIN_FOREARM_RISE:
                hand.discard_strokes()
                continue
            if not hand.add_tilt(math.copysign(compute_tilt(arm.forearm), arm.forearm.real), timestamp):
                continue
            interval = timestamp - hand.stroke_time
            if interval > self._max_stroke_seconds:
                hand.stroke_count = 1
            elif interval < _MIN_STROKE_SECONDS and hand.stroke_count < _WAVE_STROKE_COUNT:
                hand.stroke_count = max(hand.stroke_count - 1, 0)
            else:
                hand.stroke_count += 1
            hand.stroke_time = timestamp
            if hand.stroke_count == _WAVE_STROKE_COUNT:
                events.append(PoseEvent("wave", body.id, timestamp, side=arm.side))
        return events
