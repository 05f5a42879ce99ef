"""Tracking with frames: appearance, camera motion, re-identification and locks."""

import gc
import itertools
import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest

from benchmarks.tracking import count_frames_by_id
from edgepose import InputError, Poses, Tracker
from edgepose.core.skeletons import BUILT_IN_SKELETONS, COCO17, create_numbered_skeleton
from edgepose.core.yuv import YuvFrame
from edgepose.tracking.assignment import solve_assignment
from edgepose.tracking.detections import Detections
from tests.support.scenes import BLACK, BLACK_T_SHIRT, GREEN, RED, create_background, render_scene

BACKGROUND = create_background()


class Scene:
    """A tracker that is updated at 10 fps."""

    def __init__(self, **options):
        self.tracker = Tracker(**options)
        self.time = 0.0
        self.events = []

    def show(self, people, seconds=0.1, background=BACKGROUND):
        """Show `people`, a map of x positions to outfits, for `seconds`, and return their last ids."""
        poses, frame = render_scene(background, [((x, 180), outfit) for x, outfit in people.items()])
        for _ in range(round(10 * seconds)):
            ids = self.tracker.update(poses, self.time, frame=frame).ids.tolist()
            self.events += [(event.kind, event.id) for event in self.tracker.events]
            self.time += 0.1
        return ids


@pytest.mark.parametrize(
    ("max_age", "absence", "outfit", "expected_id"),
    [(None, 8, RED, 1), (None, 3, GREEN, 2), (None, 11, RED, 2), (2, 3, RED, 2), (30, 25, RED, 1)],
)
def test_person_is_recognised_elsewhere_within_max_age(max_age, absence, outfit, expected_id):
    scene = Scene(max_age=max_age)
    scene.show({200: RED}, 1)
    scene.show({}, absence)
    assert scene.show({600: outfit}, 1) == [expected_id]
    assert (("started", 2) in scene.events) == (expected_id == 2)


def test_people_who_swap_positions_while_hidden_keep_their_ids():
    scene = Scene()
    scene.show({300: RED, 420: GREEN}, 1)
    scene.show({}, 1)
    assert scene.show({300: GREEN, 420: RED}, 0.5) == [2, 1]


@pytest.mark.parametrize(("max_age", "bystander_count", "keeps_id"), [(None, 1, True), (None, 3, False), (10, 3, True)])
def test_leaving_a_crowd_ends_the_track_unless_max_age_is_set(max_age, bystander_count, keeps_id):
    scene = Scene(max_age=max_age)
    bystanders = dict.fromkeys(range(100, 100 + 150 * bystander_count, 150), GREEN)
    for x in range(700, 960, 20):
        scene.show({x: RED, **bystanders})
    scene.show(bystanders, 3)
    assert (scene.show({880: RED, **bystanders}, 1)[0] == 1) == keeps_id


@pytest.mark.parametrize(("outfit", "stranger"), [(RED, GREEN), (BLACK, BLACK_T_SHIRT), (BLACK_T_SHIRT, BLACK)])
@pytest.mark.parametrize("time_step", [0, 3600, -3600])
def test_locked_id_returns_to_its_owner_and_to_no_stranger(outfit, stranger, time_step):
    scene = Scene()
    scene.show({200: outfit}, 2)
    scene.tracker.lock(1)
    scene.show({}, 1)
    scene.time += time_step
    assert scene.show({200: stranger}, 4) == [2]
    assert scene.show({200: stranger, 700: outfit}, 1) == [2, 1]
    assert scene.events == [("started", 1), ("lost", 1), ("started", 2), ("recovered", 1)]


def test_appearance_is_not_updated_during_an_overlap():
    scene = Scene()
    scene.show({300: RED}, 1)
    scene.tracker.lock(1)
    for x in range(500, 300, -10):
        scene.show({300: RED, x: GREEN})
    scene.show({300: RED, 305: GREEN}, 6)
    scene.show({}, 12)
    assert scene.show({600: GREEN}, 3) != [1]
    assert scene.show({200: RED}, 1) == [1]


def test_track_that_was_obscured_does_not_continue_as_another_person():
    scene = Scene()
    scene.show({300: RED}, 1)
    poses, frame = render_scene(BACKGROUND, [((300, 180), RED)])
    for _ in range(8):
        scene.tracker.update(replace(poses, keypoint_scores=poses.keypoint_scores / 4), scene.time, frame=frame)
        scene.time += 0.1
    assert scene.show({300: GREEN}, 0.5) == [2]


def test_identical_people_keep_their_ids_when_the_camera_pans_by_their_spacing():
    panorama = create_background(width=1440)
    scene = Scene()
    for offset in [0, 0, 0, 0, 70, 140, 210, 210]:
        people = {x - offset: BLACK for x in (400, 470, 540)}
        assert scene.show(people, background=panorama[:, offset : offset + 960]) == [1, 2, 3]


def test_pixel_formats_give_the_same_appearance_without_conversion():
    poses, frame = render_scene(BACKGROUND, [((200, 180), RED)])
    i420 = YuvFrame.from_array(cv2.cvtColor(frame, cv2.COLOR_BGR2YUV_I420), "i420")
    nv12 = YuvFrame((i420.planes[0], np.dstack(i420.planes[1:]).reshape(180, 960)))
    expected = Detections(poses, frame, False, 0).views
    assert (expected[..., 3] > 0.9).all()
    for pixels, is_rgb in [(frame[..., ::-1], True), (i420, False), (nv12, False)]:
        np.testing.assert_allclose(Detections(poses, pixels, is_rgb, 0).views, expected, atol=0.05)
    Tracker().update(poses, frame=nv12)
    assert not nv12.was_read


@pytest.mark.parametrize("skeleton", [*BUILT_IN_SKELETONS.values(), *map(create_numbered_skeleton, (1, 5))])
def test_any_skeleton_is_tracked_and_recognised(skeleton):
    tracker = Tracker()
    ids = []
    for index, x in enumerate([200] * 5 + [None] * 30 + [500] * 5):
        poses, frame = render_scene(np.full_like(BACKGROUND, 128), [] if x is None else [((x, 180), RED)])
        sources = [
            COCO17.joints.index(name) if name in COCO17.joints else 5 + number % 12
            for number, name in enumerate(skeleton.joints)
        ]
        poses = Poses(
            poses.keypoints[:, sources], poses.keypoint_scores[:, sources], poses.scores, poses.boxes, None, skeleton
        )
        ids += tracker.update(poses, index / 10, frame=frame).ids.tolist()
    assert ids[0] == ids[-1] == 1


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_invalid_coordinates_do_not_disturb_other_people(value):
    poses, frame = render_scene(BACKGROUND, [((200, 180), RED), ((600, 180), GREEN)])
    poses.keypoints[1] = value
    poses.boxes[1] = value
    tracker = Tracker()
    assert [tracker.update(poses, index / 10, frame=frame).ids[0] for index in range(5)] == [1] * 5


def test_missing_boxes_are_taken_from_the_keypoints():
    tracker = Tracker()
    for index in range(5):
        poses, frame = render_scene(BACKGROUND, [((200 + 9 * index, 180), RED), ((600, 180), GREEN)])
        assert tracker.update(replace(poses, boxes=np.zeros((2, 4))), index / 10, frame=frame).ids.tolist() == [1, 2]


def test_invalid_frame_is_rejected():
    with pytest.raises(InputError, match="the frame is float64"):
        Tracker().update(Poses.empty(), frame=np.zeros((8, 8, 3)))


def test_assignment_has_the_best_total():
    rng = np.random.default_rng(0)
    for shape in itertools.product(range(1, 6), repeat=2):
        scores = rng.normal(0.5, 1, shape)
        padded = np.pad(scores.clip(0), [(0, 5 - shape[0]), (0, 5 - shape[1])])
        expected = max(padded[range(5), columns].sum() for columns in itertools.permutations(range(5)))
        pairs = [(row, column) for row, column in enumerate(solve_assignment(scores)) if column >= 0]
        assert len({column for _, column in pairs}) == len(pairs)
        assert sum(scores[pair] for pair in pairs) == pytest.approx(expected)


def test_memory_is_flat_while_people_come_and_go():
    scene = Scene(max_age=1)

    def measure_memory(visit_count):
        for _ in range(visit_count):
            scene.show({200: RED}, 0.3)
            scene.show({}, 1.2)
        scene.events.clear()
        gc.collect()
        return sum(
            statistic.size
            for statistic in tracemalloc.take_snapshot()
            .filter_traces([tracemalloc.Filter(True, "*/edgepose/*")])
            .statistics("filename")
        )

    visit_count = 20
    scene.show({200: RED}, 1)
    tracemalloc.start()
    try:
        before = measure_memory(visit_count)
        after = measure_memory(visit_count)
    finally:
        tracemalloc.stop()
    assert after - before < 1000 * visit_count  # a track takes 5 kB


@pytest.mark.slow
@pytest.mark.parametrize(("name", "person_count"), [("occlusion", 2), ("camera-pan", 3)])
def test_real_clips_keep_their_ids(estimator, data, name, person_count):
    frames = [result.poses for result in estimator.stream(data / f"inputs/tracking/{name}.mp4", track=True)]
    lasting_ids = set(frames[10].ids.tolist()) & set(frames[-1].ids.tolist()) - {-1}
    assert len(lasting_ids) >= person_count, count_frames_by_id(frames)
