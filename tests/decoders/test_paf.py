"""Decoding of part affinity fields, on rendered maps of known people."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.paf_maps import arrange_people, render_maps
from benchmarks.plain_paf import decode_plainly
from edgepose import FAMILIES, InputError
from edgepose.core.letterbox import Letterbox
from edgepose.core.poses import MAX_PEOPLE
from edgepose.core.skeletons import BODY25, OPENPOSE18, TRTPOSE18
from edgepose.decoders import create_spec

MAP_SIZE = (46, 54)
LETTERBOX = Letterbox((736, 864), (368, 432), (368, 432), 0)


def create_family(skeleton=OPENPOSE18):
    decoder = "trt_pose" if skeleton is TRTPOSE18 else "paf"
    return FAMILIES[decoder](create_spec(decoder, skeleton=skeleton))


def render_outputs(people, skeleton=OPENPOSE18):
    """Return the outputs as each project arranges them: trt_pose has two, with no background, and y before x."""
    maps = render_maps(people, skeleton, MAP_SIZE)[None]
    if skeleton is not TRTPOSE18:
        return [maps]
    return [maps[:, :18], np.ascontiguousarray(maps[:, 19 + (np.arange(42) ^ 1)])]


def convert_to_frame_pixels(cells):
    return 16 * cells + 7.5


def sort_by_position(keypoints):
    return keypoints[np.argsort(keypoints[:, 0] @ (1, 10))]


@pytest.mark.parametrize("skeleton", [OPENPOSE18, BODY25, TRTPOSE18], ids=lambda skeleton: skeleton.name)
@pytest.mark.parametrize("person_count", [1, 20])
def test_rendered_people_are_recovered(skeleton, person_count):
    people = arrange_people(skeleton, person_count)
    poses = create_family(skeleton).decode(render_outputs(people, skeleton), LETTERBOX, 0.1)
    np.testing.assert_allclose(sort_by_position(poses.keypoints), convert_to_frame_pixels(people), atol=0.05)


def test_grouping_matches_the_plain_decoder():
    outputs = render_outputs(arrange_people(OPENPOSE18, 12))
    poses = create_family().decode(outputs, LETTERBOX, 0.1)
    expected = decode_plainly(outputs[0][0], LETTERBOX)
    half_cell = 8.01  # the plain decoder does not refine peaks
    np.testing.assert_allclose(sort_by_position(poses.keypoints), sort_by_position(expected.keypoints), atol=half_cell)


def test_crossed_arms_follow_fields_instead_of_distance():
    people = arrange_people(OPENPOSE18, 4)[[0, 3]]
    wrist = OPENPOSE18.joints.index("left_wrist")
    people[:, wrist] = people[::-1, wrist] + [(0, 3), (0, -6)]
    poses = create_family().decode(render_outputs(people), LETTERBOX, 0.1)
    np.testing.assert_allclose(sort_by_position(poses.keypoints), convert_to_frame_pixels(people), atol=0.05)


def test_undetected_keypoint_scores_zero_at_its_parent():
    outputs = render_outputs(arrange_people(OPENPOSE18, 1))
    outputs[0][0, OPENPOSE18.joints.index("left_wrist")] = 0
    (person,) = create_family().decode(outputs, LETTERBOX, 0.1)
    assert person["left_wrist"] == (*person["left_elbow"][:2], 0)


def test_separate_outputs_decode_in_either_order():
    (maps,) = render_outputs(arrange_people(OPENPOSE18, 1))
    family = create_family()
    expected = family.decode([maps], LETTERBOX, 0.1)
    for outputs in ([maps[:, :19], maps[:, 19:]], [maps[:, 19:], maps[:, :19]], [maps[:, 19:], maps[:, :18]]):
        assert family.fits([output.shape for output in outputs])
        np.testing.assert_array_equal(family.decode(outputs, LETTERBOX, 0.1).keypoints, expected.keypoints)


@pytest.mark.parametrize("skeleton", [OPENPOSE18, BODY25, TRTPOSE18], ids=lambda skeleton: skeleton.name)
def test_unflip_recovers_the_maps_of_the_original_image(skeleton):
    people = arrange_people(skeleton, 1) + 0.013
    people[0, skeleton.joints.index("left_wrist")] += (5, -7)
    flipped_people = people[:, list(skeleton.mirrored())] * (-1, 1) + (MAP_SIZE[1] - 1, 0)
    unflipped = create_family(skeleton).unflip(render_outputs(flipped_people, skeleton))
    for output, expected in zip(unflipped, render_outputs(people, skeleton)):
        np.testing.assert_allclose(output, expected, atol=1e-5)


def test_unflip_rejects_asymmetric_limbs():
    skeleton = replace(OPENPOSE18, limbs=OPENPOSE18.limbs[1:])
    with pytest.raises(InputError, match="limb neck-left_hip"):
        create_family(skeleton).unflip(render_outputs(arrange_people(skeleton, 1), skeleton))


@pytest.mark.parametrize("pattern", ["noise", "lattice"])
def test_maps_full_of_peaks_need_bounded_memory(pattern):
    maps = np.random.default_rng(0).random((1, 57, 256, 256), np.float32)
    if pattern == "lattice":  # the most peaks that a map can hold
        maps[:, :18, ::2, ::2] += 1
    family = create_family()
    family.decode([np.zeros_like(maps)], LETTERBOX, 0.0)  # loads the kernels
    tracemalloc.start()
    poses = family.decode([maps], LETTERBOX, 0.0)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0 < len(poses) <= MAX_PEOPLE and np.isfinite(poses.keypoints).all()
    assert peak_bytes < 5e6


MISFITS = {
    "swapped x and y": (lambda maps: maps[:, [*range(19), *(19 + (np.arange(38) ^ 1))]], "x and y are swapped"),
    "limb order": (lambda maps: maps[:, [*range(19), *np.roll(np.arange(19, 57), 2)]], "another order"),
    "limb direction": (lambda maps: np.concatenate([maps[:, :19], -maps[:, 19:]], 1), "direction"),
    "keypoint order": (lambda maps: maps[:, [*range(17, -1, -1), *range(18, 57)]], "another order"),
    "fields first": (lambda maps: np.roll(maps, 38, 1), "heatmaps must come before"),
    "input too large": (lambda maps: maps * 255, "mean or std"),
    "input too small": (lambda maps: maps / 255, "no keypoint"),
}


@pytest.mark.parametrize("name", MISFITS)
def test_misfit_is_described(name):
    transform, expected = MISFITS[name]
    (maps,) = render_outputs(arrange_people(OPENPOSE18, 1))
    assert create_family().describe_misfit([maps]) is None
    assert expected in create_family().describe_misfit([transform(maps)])
