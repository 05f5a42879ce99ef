"""The detectors on synthetic poses."""

from dataclasses import replace

import numpy as np
import pytest

from edgepose import (
    EventMonitor,
    FallDetector,
    InputError,
    Poses,
    RaisedHandDetector,
    RepetitionCounter,
    Skeleton,
    TrackEvent,
    WaveDetector,
    joint_angles,
)
from edgepose.core.skeletons import COCO17, HAND21, MPII16
from tests.support.animation import move_left_arm, rotate_keypoints
from tests.support.people import STANDING_KEYPOINTS, create_standing_poses

at_all_scales = pytest.mark.parametrize(("fps", "height"), [(5, 900), (15, 60), (60, 250)])


def create_poses(keypoints, height=200, track_id=4):
    return replace(create_standing_poses((0, 0)), keypoints=[keypoints * height + 500], ids=[track_id])


def detect_events(detector, animate, seconds, fps=15, height=200, transform=lambda poses, time: poses):
    """Run `detector` on the keypoints that `animate` returns for each time, with noise of 0.5% of the height."""
    rng = np.random.default_rng(0)
    return [
        event
        for time in np.arange(0, seconds, 1 / fps)
        for event in detector.update(
            transform(create_poses(animate(time) + rng.normal(0, 0.005, (17, 2)), height), time), time
        )
    ]


def animate_tilt(times, degrees, pivot_name="left_ankle", names=COCO17.joints):
    return lambda time: rotate_keypoints(STANDING_KEYPOINTS, pivot_name, names, np.interp(time, times, degrees))


def animate_wave(time):
    return move_left_arm(STANDING_KEYPOINTS, 50, 100 + 25 * np.sin(2 * np.pi * 1.2 * time))


def animate_knee(time, max_degrees=100):
    return rotate_keypoints(
        STANDING_KEYPOINTS, "left_knee", ["left_ankle"], max_degrees * np.sin(np.pi * time / 2) ** 2
    )


FALL = animate_tilt([1, 1.6], [0, 90])


@at_all_scales
def test_each_fall_is_reported_once(fps, height):
    animate = animate_tilt([1, 1.6, 6, 7, 9, 9.6], [0, 90, 90, 0, 0, -90])
    events = detect_events(FallDetector(), animate, 13, fps, height)
    assert [(event.kind, event.id) for event in events] == [("fall", 4)] * 2
    assert [event.timestamp for event in events] == pytest.approx([2.5, 10.5], abs=0.35)


@pytest.mark.parametrize(
    "animate",
    [
        animate_tilt([0], [90]),
        animate_tilt([1, 11], [0, 90]),
        animate_tilt([1, 1.5, 1.8, 2.2], [0, 90, 90, 0]),
        animate_tilt([1, 1.6], [0, 90], "left_hip", COCO17.joints[:11]),
        lambda time: STANDING_KEYPOINTS / (1 + time),
    ],
    ids=["already lying", "slow", "stumble", "bending over", "receding"],
)
def test_other_movements_are_not_falls(animate):
    assert detect_events(FallDetector(), animate, 14) == []


def test_a_fall_along_the_line_of_sight_is_reported():
    def animate(time):
        return (STANDING_KEYPOINTS - (0, 0.5)) * (1, np.interp(time, [1, 1.6], [1, 0.25]))

    assert len(detect_events(FallDetector(), animate, 4)) == 1


@pytest.mark.parametrize(("last_time", "expected_count"), [(1.2, 0), (1.8, 1)])
def test_a_person_who_disappears_has_fallen_only_if_last_seen_down(last_time, expected_count):
    events = detect_events(FallDetector(), FALL, 5, transform=lambda poses, time: poses[: int(time < last_time)])
    assert len(events) == expected_count


@at_all_scales
def test_a_raised_hand_is_reported_once_per_raise_and_is_not_a_wave(fps, height):
    def animate(time):
        return move_left_arm(STANDING_KEYPOINTS, np.interp(time % 5, [0.5, 1, 3, 3.5], [0, 150, 150, 0]), 0)

    events = detect_events(EventMonitor("raised-hand,wave"), animate, 10, fps, height)
    assert [(event.kind, event.side) for event in events] == [("raised-hand", "left")] * 2


@at_all_scales
def test_a_long_wave_is_one_event_and_a_later_wave_is_another(fps, height):
    def animate(time):
        return STANDING_KEYPOINTS if 5 < time < 7 else animate_wave(time)

    events = detect_events(WaveDetector(), animate, 11, fps, height)
    assert [(event.kind, event.side, event.timestamp > 7) for event in events] == [
        ("wave", "left", False),
        ("wave", "left", True),
    ]


def test_swinging_a_lowered_arm_or_lying_with_a_raised_one_is_no_gesture():
    def swing_arm(time):
        return move_left_arm(STANDING_KEYPOINTS, 40 * np.sin(8 * time), 30)

    def lie_down(time):
        return rotate_keypoints(move_left_arm(STANDING_KEYPOINTS, 80, 0), "left_hip", COCO17.joints, -90)

    for animate in (swing_arm, lie_down):
        assert detect_events(EventMonitor(["raised-hand", "wave"]), animate, 4) == []


@at_all_scales
def test_repetitions_are_counted(fps, height):
    events = detect_events(EventMonitor(repetitions="left_knee,right_knee"), animate_knee, 6.5, fps, height)
    assert [(event.angle, event.count) for event in events] == [("left_knee", count) for count in (1, 2, 3)]


def test_partial_repetitions_count_only_with_matching_thresholds():
    for settings, expected_count in (("left_knee", 0), ("left_knee:165:140", 2)):
        events = detect_events(EventMonitor(repetitions=settings), lambda time: animate_knee(time, 55), 4.5)
        assert len(events) == expected_count


def test_a_keypoint_that_jumps_is_no_repetition_and_does_not_lose_one():
    assert detect_events(RepetitionCounter("left_knee"), lambda time: animate_knee(int(time)), 6) == []
    events = detect_events(
        RepetitionCounter("left_knee"), lambda time: animate_knee(0 if 0.95 < time < 1.05 else time), 2.5
    )
    assert len(events) == 1


def test_a_custom_hinge_can_rest_at_a_small_angle():
    def animate(time):
        return move_left_arm(STANDING_KEYPOINTS, 120 * np.sin(np.pi * time / 2) ** 2, 0)

    counter = RepetitionCounter("arm", (40, 100), hinge=("left_hip", "left_shoulder", "left_wrist"))
    assert [event.count for event in detect_events(counter, animate, 4.5)] == [1, 2]


@pytest.mark.parametrize("changes", [{"ids": [-1]}, {"keypoint_scores": np.zeros((1, 17))}])
@pytest.mark.parametrize("animate", [FALL, animate_wave, animate_knee])
def test_tentative_tracks_and_unseen_keypoints_are_ignored(animate, changes):
    settings = ("fall,wave,raised-hand", "left_knee")
    assert detect_events(EventMonitor(*settings), animate, 4)
    assert not detect_events(EventMonitor(*settings), animate, 4, transform=lambda poses, _: replace(poses, **changes))


def test_state_is_freed_when_a_track_ends_or_times_out_or_time_restarts():
    detector = RaisedHandDetector()
    for track_id in range(100):
        detector.update(
            create_poses(STANDING_KEYPOINTS, track_id=track_id), track_id, [TrackEvent("ended", track_id - 1, 0)]
        )
    detector.update(Poses.empty(), 1000, ())
    assert list(detector._states) == [99]
    detector.update(create_poses(STANDING_KEYPOINTS), 1001)
    assert list(detector._states) == [4]
    detector.update(Poses.empty(), 0, ())
    assert not detector._states and not detector._last_seen_times


def test_other_body_skeletons_and_spellings_work():
    skeleton = Skeleton.from_dict({"joints": [name.title().replace("_", "") for name in COCO17.joints]})
    assert detect_events(FallDetector(), FALL, 4, transform=lambda poses, _: replace(poses, skeleton=skeleton))
    EventMonitor("fall,wave,raised-hand", "left_knee").check_skeleton(MPII16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FallDetector().update(Poses.empty(HAND21), 0), "needs the keypoints left_shoulder.*'hand21'"),
        (lambda: WaveDetector().update(create_standing_poses((0, 0)), 0), "no track ids"),
        (lambda: WaveDetector().update(Poses.empty(), np.nan), "timestamp"),
        (lambda: FallDetector(min_down_seconds=np.nan), "min_down_seconds"),
        (lambda: RepetitionCounter("neck", hinge=("nose", "left_ear", "left_hip")), "thresholds"),
        (lambda: EventMonitor("jump"), "got 'jump'"),
        (lambda: EventMonitor(repetitions="knee"), "one of left_elbow"),
        (lambda: EventMonitor(repetitions="left_knee:150"), "NAME:REST:PEAK"),
        (lambda: EventMonitor(repetitions="left_knee:150:nan"), "thresholds"),
        (lambda: EventMonitor(repetitions="left_knee,left_knee:150:90"), "once"),
        (lambda: joint_angles(Poses.empty(), points=np.zeros((0, 17, 3)), signed=True), "image plane"),
    ],
)
def test_invalid_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_signed_angle_is_positive_clockwise_and_negated_by_a_mirror():
    keypoints = STANDING_KEYPOINTS.copy()
    keypoints[[5, 7, 9]] = (0, -1), (0, 0), (1, 0)  # from 12 o'clock to 3 o'clock
    assert joint_angles(create_poses(keypoints), signed=True)["left_elbow"] == pytest.approx([90])
    assert joint_angles(create_poses(keypoints * (-1, 1))[0], signed=True)["left_elbow"] == pytest.approx(-90)


@pytest.mark.parametrize("fps", [10, 30])
def test_a_flickering_wrist_is_not_a_wave(fps):
    def animate(time):
        return move_left_arm(STANDING_KEYPOINTS, 50, 80 if round(time * fps) % 5 == 2 else 130)

    assert detect_events(WaveDetector(), animate, 4, fps) == []


def test_a_fast_wave_is_reported():
    assert len(detect_events(WaveDetector(), lambda time: animate_wave(2.5 * time), 2, 30)) == 1


def test_fall_history_does_not_grow_while_the_timestamp_is_constant():
    detector = FallDetector()
    poses = replace(create_standing_poses((100, 50)), ids=[1])
    for _ in range(50):
        detector.update(poses, 5.0)
    assert len(detector._states[1].upright_postures) == 1
