import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgepose
from edgepose import InputError, PoseEstimator, Poses, Tracker, draw
from edgepose.core.skeletons import BUILT_IN_SKELETONS, Skeleton
from edgepose.core.spec import ModelSpec
from tests.support.models import change_constant, write_edited_hourglass
from tests.support.people import create_standing_poses


def test_the_bundled_model_finds_the_astronaut(estimator, person_frame):
    poses = estimator(person_frame)
    assert len(poses) == 1 and poses.ids is None and poses.keypoints.dtype == np.float32
    assert poses[0]["nose"][:2] == pytest.approx((425, 189), abs=12)
    assert poses[0]["left_shoulder"].x > poses[0]["right_shoulder"].x
    with pytest.raises(edgepose.EdgePoseError, match="left_wrist"):
        poses[0]["left wrist"]


def test_a_result_survives_later_calls_and_the_frame_is_untouched(estimator, person_frame):
    frame = person_frame.copy()
    poses = estimator(frame)
    expected_keypoints = poses.keypoints.copy()
    estimator(frame[:, ::-1])
    assert (draw(frame, poses) != person_frame).any()
    assert np.array_equal(poses.keypoints, expected_keypoints) and np.array_equal(frame, person_frame)


@pytest.mark.parametrize("level", [0, 128, 255])
def test_a_blank_frame_gives_an_empty_result_that_everything_accepts(estimator, level):
    frame = np.full((480, 640, 3), level, np.uint8)
    poses = estimator(frame)
    assert poses.keypoints.shape == (0, 17, 2) and not poses and list(poses) == []
    assert np.array_equal(draw(frame, poses), frame)
    assert json.loads(json.dumps(Tracker().update(poses).to_dict()))["people"] == []


@given(height=st.integers(1, 3000), width=st.integers(1, 60), upright=st.booleans())
def test_any_frame_shape_works(estimator, height, width, upright):
    frame = np.zeros((height, width, 3) if upright else (width, height, 3), np.uint8)
    assert len(estimator(frame)) == 0


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (None, "None"),
        ("photo.jpg", "read_image"),
        (np.zeros((0, 9, 3), np.uint8), "empty"),
        (np.zeros((9, 9), np.uint8), "shape"),
        (np.zeros((9, 9, 3), np.float32), "uint8"),
        (np.broadcast_to(np.uint8(0), (9000, 9000, 3)), "exceeds the maximum"),
    ],
)
def test_invalid_frame_raises_specific_error(estimator, frame, message):
    with pytest.raises(InputError, match=message):
        estimator(frame)


@pytest.mark.parametrize(
    "options",
    [
        {"threshold": 30},
        {"threshold": np.nan},
        {"backend": "cuda"},
        {"model": 3},
        {"model": "ds-hourglass", "detector": "bundled"},
        {"tile": 8},
    ],
)
def test_invalid_option_raises_edgepose_error(options):
    with pytest.raises(edgepose.EdgePoseError):
        PoseEstimator(**{"backend": "onnxruntime", **options})


def test_closed_estimator_raises(person_frame):
    with PoseEstimator(backend="onnxruntime", threshold=0) as estimator:
        assert estimator(person_frame).scores.min() < estimator.model.threshold / 2
    estimator.close()
    with pytest.raises(InputError, match="closed"):
        estimator(person_frame)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_in_the_output_is_an_error_and_never_a_keypoint(tmp_path, person_frame, value):
    path = write_edited_hourglass(
        tmp_path / "m.onnx", lambda model, convs: change_constant(model, convs[-1].input[2], lambda b: b + value)
    )
    with pytest.raises(edgepose.NonFiniteOutputError):
        PoseEstimator(path, backend="onnxruntime")(person_frame)


def test_undetected_keypoint_is_not_drawn():
    poses = create_standing_poses((200, 200))
    poses.keypoints[0, 9] = 0
    poses.keypoint_scores[0, 9] = 0
    image = draw(np.zeros((400, 400, 3), np.uint8), poses, min_score=0)
    assert image[100:, 150:].any() and not image[:90].any() and not image[:, :140].any()


def test_poses_index_like_arrays_and_check_their_shapes():
    poses = create_standing_poses((100, 200), (300, 200), (500, 200))
    assert [person.box[0] for person in poses[poses.boxes[:, 0] > 200]] == [poses[1].box[0], poses[-1].box[0]]
    with pytest.raises(InputError, match=r"keypoints has shape \(2, 17, 2\); expected \(3, 17, 2\)"):
        Poses(poses.keypoints[:2], poses.keypoint_scores, poses.scores, poses.boxes)


def test_built_in_trees_follow_the_paper():
    assert {name: BUILT_IN_SKELETONS[name].parents for name in ("coco17", "mpii16", "lsp14")} == {
        "coco17": (17, 0, 0, 1, 2, 17, 17, 5, 6, 7, 8, 17, 17, 11, 12, 13, 14),
        "mpii16": (1, 2, 16, 16, 3, 4, 16, 16, 16, 8, 11, 12, 16, 16, 13, 14),
        "lsp14": (1, 2, 14, 14, 3, 4, 7, 8, 14, 14, 9, 10, 14, 12),
    }
    assert BUILT_IN_SKELETONS["mpii16"].mirrored() == (5, 4, 3, 2, 1, 0, 6, 7, 8, 9, 15, 14, 13, 12, 11, 10)


@pytest.mark.integration
@given(st.lists(st.text(min_size=1), min_size=1, max_size=12, unique=True), st.randoms())
def test_skeleton_round_trip(names, rng):
    parents = {name: rng.choice(names[:index]) for index, name in enumerate(names) if index % 3}
    spec = ModelSpec(Skeleton.from_dict({"joints": names, "parents": parents}))
    assert ModelSpec.from_stored(spec.to_json(), "") == spec


def test_cyclic_skeleton_and_newer_format_are_rejected():
    with pytest.raises(InputError, match="loop"):
        Skeleton.from_dict({"joints": ["a", "b"], "parents": {"a": "b", "b": "a"}})
    with pytest.raises(edgepose.ModelError, match="upgrade"):
        ModelSpec.from_stored({**ModelSpec().to_dict(), "format_version": 99}, "")


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        ("import edgepose, edgepose.cli", "numba cv2 onnxruntime torch"),
        (
            "from edgepose import PoseEstimator; PoseEstimator(backend='onnxruntime')",
            "torch onnx tensorrt_rtx pycuda scipy.linalg numba.np.arraymath",
        ),
    ],
)
def test_heavy_libraries_are_imported_only_when_needed(estimator, code, forbidden_modules):
    """`estimator` has filled the cache, as any first load does."""
    check = f"{code}\nimport sys; assert not set(sys.modules) & set({forbidden_modules.split()})"
    subprocess.run([sys.executable, "-c", check], check=True)
