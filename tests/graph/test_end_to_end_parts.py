"""Each part of the end-to-end graph against the host code that it mirrors, on the same inputs."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from onnx import TensorProto, helper

from edgepose.core.crops import Crops
from edgepose.core.letterbox import Letterbox
from edgepose.core.poses import Poses
from edgepose.core.spec import REFINEMENTS
from edgepose.decoders import create_spec, get_family
from edgepose.decoders.anchors import get_anchor_grid
from edgepose.decoders.nms import apply_box_nms, apply_pose_nms
from edgepose.graph.builder import Builder
from edgepose.graph.end_to_end.candidates import Candidates, suppress_overlapping_boxes, suppress_similar_poses
from edgepose.graph.end_to_end.detectors import decode_detections
from edgepose.graph.end_to_end.keypoints import decode_crop_poses
from edgepose.graph.end_to_end.rotation import select_rotations
from edgepose.graph.end_to_end.sampling import CropWindows, apply_letterbox
from edgepose.graph.end_to_end.tensor import Tensor
from edgepose.graph.session import open_session

BOXES = np.array([[20, 10, 60, 100], [-30, -20, 90, 40], [100, 60, 190, 140], [150, 20, 230, 50.5]])


def evaluate(build, *arrays):
    """Return the values of the tensors that `build` makes from `arrays`, and check their tracked shapes."""
    feeds = {f"input_{index}": np.asarray(array, np.float32) for index, array in enumerate(arrays)}
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in feeds.items()]
    graph = helper.make_graph([], "part", inputs, [])
    builder = Builder(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "part")
    outputs = build(*(Tensor(builder, name, array.shape) for name, array in feeds.items()))
    model = builder.finalize_graph([output.name for output in outputs], [len(output.shape) for output in outputs])
    values = open_session(model.SerializeToString(), "the part").run(None, feeds)
    assert [value.shape for value in values] == [output.shape for output in outputs]
    return values


def create_noise_frame(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def to_nchw(images):
    return images.reshape(-1, *images.shape[-3:]).transpose(0, 3, 1, 2)


def get_directions(turns):
    return np.stack([np.cos(turns * np.pi / 2), np.sin(turns * np.pi / 2)], 1).round()


@pytest.mark.parametrize(
    ("size", "decoder", "fields"),
    [
        ((1080, 1920), "finder", {}),
        ((1080, 1920), "yolo", {"input_size": (640, 640)}),
        ((101, 67), "yolo", {}),
        ((448, 448), "finder", {}),
        ((300, 500), "yolox", {"letterbox_align": "stretch"}),
    ],
)
def test_letterbox_matches_host(size, decoder, fields):
    frame = create_noise_frame(*size)
    letterbox = Letterbox.fit(size, create_spec(decoder, **fields))
    expected = np.empty((*letterbox.input_size, 3), np.uint8)
    letterbox.fill(expected, frame)
    (actual,) = evaluate(lambda image: [apply_letterbox(image, letterbox)], to_nchw(frame))
    np.testing.assert_allclose(actual, to_nchw(expected), atol=1)


@pytest.mark.parametrize(
    ("fields", "turns"),
    [({}, None), ({"refinement": "udp", "pad_value": 0}, None), ({}, [1, -1, 2, 1]), ({}, [2, 1, -1, 0])],
)
def test_crops_match_host(fields, turns):
    spec = create_spec("refiner", input_size=(64, 32), **fields)
    frame = cv2.blur(create_noise_frame(120, 160), (5, 5)) // 3  # OpenCV 4 samples at steps of 1/32 pixel
    points = np.random.default_rng(0).uniform(0, 32, (len(BOXES), 17, 2))
    crops = Crops(BOXES, spec, turns=None if turns is None else np.array(turns))
    expected = np.empty((len(BOXES), 64, 32, 3), np.uint8)
    crops.fill([expected], frame)

    def build(image, boxes, crop_points, directions):
        windows = CropWindows(boxes, spec, None if turns is None else directions)
        return windows.sample(image), windows.map_to_frame(crop_points)

    images, keypoints = evaluate(build, to_nchw(frame), BOXES, points, get_directions(np.array(turns or [0])))
    np.testing.assert_allclose(images, to_nchw(expected), atol=3)
    assert np.abs(images - to_nchw(expected)).mean() < 0.3
    np.testing.assert_allclose(keypoints, crops.poses(points, points[..., 0]).keypoints, atol=1e-3)


@pytest.mark.parametrize("class_count", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_box_suppression_matches_greedy_nms_with_tied_scores(class_count, seed):
    rng = np.random.default_rng(seed)
    starts = rng.uniform(0, 100, (200, 2))
    boxes = np.hstack([starts, starts + rng.uniform(30, 50, (200, 2))]).astype(np.float32)
    scores = np.sort(rng.integers(1, 10, 200) / 10)[::-1].astype(np.float32)
    classes = rng.integers(0, class_count, 200)
    spec = create_spec("yolo", nms_iou=0.6)
    (actual,) = evaluate(
        lambda *tensors: [suppress_overlapping_boxes(Candidates(*tensors), spec).scores],
        scores[:, None], boxes, classes[:, None],
    )  # fmt: skip
    expected = apply_box_nms(boxes.reshape(-1, 2, 2), scores, spec.nms_iou, classes)
    assert len(expected) > 20 and np.count_nonzero(actual) < 180
    assert np.flatnonzero(actual)[: len(expected)].tolist() == sorted(expected)


def test_a_long_chain_of_overlaps_leaves_no_duplicates():
    boxes = np.array([[x, 0, x + 10, 10] for x in range(30)])  # only neighbours exceed an IoU of 0.7
    (scores,) = evaluate(
        lambda *tensors: [suppress_overlapping_boxes(Candidates(*tensors), create_spec("yolo")).scores],
        np.ones((30, 1)), boxes,
    )  # fmt: skip
    kept = np.flatnonzero(scores)
    assert kept[:4].tolist() == [0, 2, 4, 6]
    assert np.diff(kept).min() > 1


def test_pose_suppression_matches_host():
    rng = np.random.default_rng(0)
    spec = create_spec("refiner")
    keypoints = rng.uniform(0, 60, (30, 1, 1)) + rng.normal(0, 1, (30, 17, 2))
    weights = rng.uniform(-1, 1, (30, 17)).clip(min=0)
    weights[3] = 0
    boxes = np.hstack([np.zeros((30, 2)), rng.uniform(20, 100, (30, 2))])
    poses = Poses(keypoints, weights, np.linspace(1, 0.1, 30), boxes, None, spec.skeleton)

    def build(scores, boxes, keypoints, weights):
        return [suppress_similar_poses(Candidates(scores, boxes, None, keypoints, weights), spec).scores]

    (scores,) = evaluate(build, poses.scores[:, None], boxes, keypoints, weights)
    expected = apply_pose_nms(poses, spec.nms_oks, poses.keypoint_scores).scores
    assert 5 < len(expected) < 25
    assert scores[scores > 0].tolist() == expected.tolist()


def assert_crop_decoding_matches_host(spec, outputs):
    outputs = [np.asarray(output, np.float32) for output in outputs]
    expected = get_family(spec.decoder)(spec).decode(outputs, Crops(BOXES, spec), 0.0)

    def build(boxes, *tensors):
        poses = decode_crop_poses(tensors, spec)
        return CropWindows(boxes, spec).map_to_frame(poses.keypoints), poses.keypoint_scores, poses.scores

    keypoints, keypoint_scores, scores = evaluate(build, BOXES, *outputs)
    np.testing.assert_allclose(keypoints, expected.keypoints, atol=0.01)
    np.testing.assert_allclose(keypoint_scores, expected.keypoint_scores, atol=1e-5)
    np.testing.assert_allclose(scores[:, 0], expected.scores, atol=1e-5)


@pytest.mark.parametrize("refinement", REFINEMENTS)
def test_heatmap_decoding_matches_host(refinement):
    rng = np.random.default_rng(0)
    x, y = (rng.uniform(-1, length, (4, 17, 1, 1)) for length in (12, 16))  # many peaks are at an edge
    dy = np.arange(16)[:, None] - y
    dx = np.arange(12) - x
    heatmaps = 1.1 * np.exp(-(dx**2 + dy**2 + 0.6 * dx * dy) / 6) + rng.normal(0, 0.01, (4, 17, 16, 12))
    heatmaps[0, 0] = 0
    heatmaps[0, 1] = -1
    heatmaps[0, 2] = 1e-12
    spec = create_spec("heatmap", input_size=(64, 48), refinement=refinement, cell_origin=1.5)
    assert_crop_decoding_matches_host(spec, [heatmaps])


@pytest.mark.parametrize("bin_counts", [(96, 128), (128, 96)])
def test_simcc_decoding_matches_host(bin_counts):
    outputs = [np.random.default_rng(count).normal(0, 0.4, (4, 17, count)) for count in bin_counts]
    assert_crop_decoding_matches_host(create_spec("simcc", input_size=(64, 48)), outputs)


def test_pose_network_decoding_matches_host():
    maps = np.random.default_rng(0).normal(0, 2, (4, 86, 8, 4))
    assert_crop_decoding_matches_host(create_spec("refiner", input_size=(64, 32)), [maps])


def test_rotations_match_host():
    rng = np.random.default_rng(0)
    family = get_family("refiner")(create_spec("refiner"))
    boxes = np.hstack([np.zeros((100, 2)), rng.uniform(20, 100, (100, 2))])
    poses = Poses(rng.normal(0, 9, (100, 17, 2)), rng.random((100, 17)) > 0.4, np.ones(100), boxes)

    def build(scores, boxes, keypoints, keypoint_scores):
        return select_rotations(Candidates(scores, boxes, None, keypoints, keypoint_scores), family)

    mask, directions = evaluate(build, poses.scores[:, None], boxes, poses.keypoints, poses.keypoint_scores)
    turns = family.select_quarter_turns(poses)
    assert set(turns) == {-1, 0, 1, 2}
    np.testing.assert_array_equal(mask * directions, get_directions(turns) * (turns != 0)[:, None])


def create_detector_outputs(spec, input_size):
    rng = np.random.default_rng(0)
    if spec.decoder == "finder":
        map_size = (input_size[0] // 8, input_size[1] // 8)
        heatmaps = rng.integers(0, 6, (1, 18, *map_size)) / 5 * (rng.random(map_size) < 0.6)  # with equal neighbours
        return [heatmaps, np.zeros((1, 34, *map_size)), rng.normal(0, 0.2, (1, 4, *map_size))]
    anchor_count = len(get_anchor_grid(input_size))
    if spec.decoder == "yolox":
        return [rng.uniform(0, [1, 1, 2, 2, 1, 1], (1, anchor_count, 6))]
    rows = rng.uniform(20, 70, (1, 57, anchor_count))
    rows[:, 4::3] = rng.random((18, anchor_count))
    rows[:, -1] = rng.integers(0, 2, anchor_count)
    return [rows if spec.classes else rows[:, :-1]]


@pytest.mark.parametrize(
    ("decoder", "fields"),
    [
        ("finder", {"nms_iou": 0.4}),
        ("yolox", {}),
        ("yolo", {}),
        ("yolo", {"nms_iou": 1.0, "max_detections": 5}),
        ("yolo", {"classes": ("a", "b")}),
        ("yolo", {"classes": ("a", "b"), "agnostic_nms": True}),
    ],
)
def test_detections_match_host(decoder, fields):
    spec = replace(create_spec(decoder, input_size=(96, 96)), **fields)
    letterbox = Letterbox.fit((333, 500), spec)
    outputs = [np.asarray(output, np.float32) for output in create_detector_outputs(spec, letterbox.input_size)]
    expected = get_family(decoder)(spec).decode(outputs, letterbox, 0.5)
    names = ["scores", "boxes", *(["keypoints", "keypoint_scores"] if decoder == "yolo" else [])]
    names += ["classes"] if spec.classes else []

    def build(*tensors):
        detections = decode_detections(tensors, spec, letterbox, 0.5, 10)
        return [getattr(detections, name) for name in names]

    values = evaluate(build, *outputs)
    assert len(expected) >= 4
    for name, value in zip(names, values):
        np.testing.assert_allclose(value[values[0][:, 0] > 0].squeeze(), getattr(expected, name), atol=1e-3)
