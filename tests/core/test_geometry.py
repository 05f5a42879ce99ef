"""Coordinate transforms: a spot at a known position must be decoded at that position."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from edgepose import InputError, ModelSpec
from edgepose.calibration.images import Sample
from edgepose.core.crops import Crops
from edgepose.core.letterbox import Letterbox
from edgepose.decoders import create_spec
from edgepose.evaluation.tta import FlipTta, MultiScaleTta
from edgepose.pipeline.single_network import Pipeline
from tests.support.models import RedSpotRunner, make_red_spot_image

TOP_DOWN = ModelSpec(
    decoder="heatmap", multi_person=False, input_size=(256, 192), fit_to_frame=False, pad_value=0, max_batch=4
)
FUSION = replace(TOP_DOWN, small_inputs=(2, 4), guide_limits=(128.0, 64.0), interpolation="cubic")


@pytest.mark.parametrize("input_size", ["448", "256x256", "256x192"])
@pytest.mark.parametrize("size", [(1080, 1920), (480, 640), (640, 480), (479, 641)])
def test_letterbox_round_trip_is_unbiased(size, input_size):
    spec = ModelSpec().resized(input_size)
    pipeline = Pipeline(RedSpotRunner(spec))
    pixel_size = max(np.divide(size, spec.input_size))
    points = np.random.default_rng(0).uniform(0.15, 0.85, (8, 2)) * size[::-1]
    errors = (
        np.array(
            [pipeline(make_red_spot_image(size, x, y, 6 * pixel_size)).keypoints[0, 0] - (x, y) for x, y in points]
        )
        / pixel_size
    )
    assert np.abs(errors).max() < 0.15
    assert np.abs(errors.mean(0)).max() < 0.03


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"refinement": "parabola"}, 0.15),
        ({"refinement": "plain", "cell_origin": 0.0}, 1.6),
        ({"refinement": "dark", "cell_origin": 0.0}, 0.65),
        ({"refinement": "udp", "cell_origin": 0.0}, 0.15),
        ({"decoder": "simcc"}, 1.0),
        ({"interpolation": "cubic"}, 0.2),
    ],
)
def test_crop_round_trip(changes, tolerance, flip):
    runner = RedSpotRunner(replace(TOP_DOWN, **changes))
    pipeline = Pipeline(FlipTta(runner) if flip else runner)
    for (x, y), box in (((300.3, 200.7), (250, 120, 380, 330)), ((501.6, 640.2), (100, 50, 900, 1000))):
        pixel_size = 1.25 * max((box[3] - box[1]) / 256, (box[2] - box[0]) / 192)
        keypoint = pipeline(make_red_spot_image((1080, 1000), x, y, 8 * pixel_size), [box]).keypoints[0, 0]
        assert np.abs(keypoint - (x, y)).max() / pixel_size < tolerance


@pytest.mark.parametrize("turn", [-1, 1, 2])
@pytest.mark.parametrize("spec", [TOP_DOWN, replace(TOP_DOWN, interpolation="cubic")])
def test_rotated_crop_matches_crop_of_rotated_frame_and_round_trips(spec, turn):
    frame = make_red_spot_image((600, 1000), 701.6, 240.2, 25)
    x1, y1, x2, y2 = (100.0, 150, 900, 450)
    crops = Crops(np.array([[x1, y1, x2, y2]]), spec, turns=np.array([turn]))
    crop = np.empty((1, 256, 192, 3), np.uint8)
    crops.fill([crop], frame)
    box = {
        -1: (599 - y2, x1, 599 - y1, x2),
        1: (y1, 999 - x2, y2, 999 - x1),
        2: (999 - x2, 599 - y2, 999 - x1, 599 - y1),
    }[turn]
    expected = np.empty_like(crop)
    Crops(np.array([box]), spec).fill([expected], np.rot90(frame, turn).copy())
    spot, upright_spot = (
        np.average(np.indices((256, 192)).reshape(2, -1)[::-1], 1, image[0, ..., 2].ravel())
        for image in (crop, expected)
    )
    np.testing.assert_allclose(spot, upright_spot, atol=1.1)  # a window's middle lies half a pixel off centre
    poses = crops.poses(np.tile(spot, (1, 17, 1)), np.ones((1, 17)))
    np.testing.assert_allclose(poses.keypoints[0, 0], (701.6, 240.2), atol=0.3)


def test_flip_and_multi_scale_testing_keep_positions():
    pipeline = Pipeline(MultiScaleTta(FlipTta(RedSpotRunner(ModelSpec())), [0.7, 1, 1.3]))
    np.testing.assert_allclose(
        pipeline(make_red_spot_image((480, 640), 401.3, 133.8, 12)).keypoints[0, 0], (401.3, 133.8), atol=0.4
    )


@pytest.mark.parametrize("count", [0, 1, 4, 5, 13])
def test_more_boxes_than_the_batch_give_one_pose_per_box_in_order(count):
    xs = 60.0 + 120 * np.random.default_rng(count).permutation(13)
    frame = np.max([make_red_spot_image((200, 1600), x, 100, 4) for x in xs], 0)
    pipeline = Pipeline(RedSpotRunner(TOP_DOWN))
    pipeline(frame, [(x - 30, 40, x + 40, 140) for x in xs[::-1]])
    poses = pipeline(frame, [(x - 30, 40, x + 40, 140) for x in xs[:count]])
    assert poses.keypoints.shape == (count, 17, 2)
    np.testing.assert_allclose(poses.keypoints[:, 0, 0], xs[:count], atol=0.2)


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[50, 50, 10, 90]], "inverted"),
        ([[0, 0, 9, 9], [0, np.nan, 9, 9]], "box 1.*NaN"),
        ([[5, 5, 5, 5]], "no size"),
        ([[1, 2, 3]], "shape"),
        ("left", "numbers"),
        ([[0, 0, 9, 9]] * 1001, "limit"),
        (None, "top-down"),
    ],
)
def test_invalid_boxes_raise_specific_errors(boxes, message):
    with pytest.raises(InputError, match=message):
        Pipeline(RedSpotRunner(TOP_DOWN))(np.zeros((99, 99, 3), np.uint8), boxes)


@pytest.mark.parametrize("spec", [TOP_DOWN, FUSION])
def test_box_may_exceed_frame_and_scores_zero_outside_it(spec):
    poses = Pipeline(RedSpotRunner(spec))(
        make_red_spot_image((99, 99), 20, 30, 3), [[-40, -40, 60, 80], [105, 0, 900, 990]]
    )
    np.testing.assert_allclose(poses.keypoints[0, 0], (20, 30), atol=0.2)
    assert poses.scores[0] > 0.5 and poses.scores[1] == 0


@pytest.mark.parametrize(("height", "guides"), [(40, [0, 1]), (64, [0, 1]), (65, [1, 0]), (128, [1, 0]), (600, [0, 0])])
def test_fusion_inputs_share_one_grid_and_flag_the_persons_size(height, guides):
    runner = RedSpotRunner(FUSION)
    spot = make_red_spot_image((900, 900), 450 + height / 9, 450, height / 14)
    Pipeline(runner)(spot, [[440, 450 - height / 2, 460, 450 + height / 2]])
    large, *small = (batch[0] for batch in runner.batches[0])
    assert [np.unique(image[..., 3]).tolist() for image in small] == [[flag] for flag in guides]
    for divisor, image in zip((2, 4), small):
        assert np.abs(image[..., 2].astype(int) - large[::divisor, ::divisor, 2]).max() <= 8


@pytest.mark.parametrize(("spec", "boxes"), [(ModelSpec(), None), (FUSION, np.array([[200.0, 50, 600, 500]]))])
def test_bgr_rgb_and_calibration_all_feed_the_network_the_same_bytes(person_frame, spec, boxes):
    runner = RedSpotRunner(spec)
    pipeline = Pipeline(runner)
    pipeline(person_frame, boxes)
    pipeline(person_frame[..., ::-1], boxes, color="rgb")
    (calibration,) = Sample("", person_frame, boxes).iter_network_inputs(spec)
    for bgr, rgb, calibrated in zip(*runner.batches, calibration):
        assert np.array_equal(bgr, rgb) and np.array_equal(bgr, calibrated)


@pytest.mark.parametrize("factor", [1, 2, 3, 5])
@pytest.mark.parametrize("size", [(360, 640), (45, 77)])
def test_integer_factor_resize_matches_bilinear(size, factor):
    frame = np.random.default_rng(0).integers(0, 256, (*np.multiply(size, factor), 3), np.uint8)
    canvas = np.empty((*size, 3), np.uint8)
    Letterbox(frame.shape[:2], size, size, 0).fill(canvas, frame)
    assert np.array_equal(canvas, cv2.resize(frame, size[::-1]))


SIZES = st.tuples(st.integers(1, 5000), st.integers(1, 5000))


@given(SIZES, st.sampled_from(["centroid", "finder", "yolo", "yolox"]), st.sampled_from(["640", "256x448"]))
@example((99, 640), "yolo", "640")
def test_letterbox_fits_preserves_aspect_ratio_and_maps_edges(size, family, input_size):
    spec = create_spec(family).resized(input_size)
    box = Letterbox.fit(size, spec)
    scaled, padded, corner = map(np.array, (box.scaled_size, box.input_size, box.corner))
    assert (scaled == spec.input_size).any() and (padded <= spec.input_size).all() and not (padded % 32).any()
    assert np.abs(scaled - np.multiply(size, np.divide(spec.input_size, size).min())).max() < 1
    min_size = np.minimum(scaled + spec.letterbox_margin, spec.input_size)
    assert (padded >= min_size).all() and (not spec.fit_to_frame or (padded - min_size < spec.size_multiple).all())
    assert (corner == (padded - scaled) // 2 * (family == "yolo")).all()
    for origin in (-0.5, 0):
        edges = box.to_frame(np.array([corner, corner + scaled])[:, ::-1] + origin, origin)
        np.testing.assert_allclose(edges - origin, [(0, 0), size[::-1]], atol=1e-6)


@given(st.tuples(st.integers(2, 300), st.integers(2, 300)))
def test_input_outside_image_is_padding(size):
    box = Letterbox.fit(size, create_spec("yolo").resized("96x96"))
    canvas = np.zeros((96, 96, 3), np.uint8)
    box.fill(canvas, np.full((*size, 3), 7, np.uint8))
    top, left = box.corner
    height, width = box.scaled_size
    assert (canvas[top : top + height, left : left + width] == 7).all() and (canvas == 114).sum() == 3 * (
        96**2 - height * width
    )
