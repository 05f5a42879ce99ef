"""Contract tests for every entry of FAMILIES, and for a family registered from outside the package."""

import numpy as np
import pytest

import edgepose
from edgepose import FAMILIES, Family, InputError, ModelError, PoseEstimator
from edgepose.backends.runner import Runner
from edgepose.backends.tensorrt.cuda_extraction import GPU_POSTPROCESSORS
from edgepose.decoders import create_spec
from edgepose.decoders.anchors import get_anchor_grid
from edgepose.graph.rewrites import REWRITES
from edgepose.pipeline.single_network import Pipeline
from tests.support.models import make_node, make_red_spot_image, write_recipe, write_third_party_onnx

SHAPES = {
    "centroid": lambda batch_size: [(1, 18, 16, 32), (1, 34, 16, 32)],
    "finder": lambda batch_size: [(1, 18, 8, 16), (1, 34, 8, 16), (1, 4, 8, 16)],
    "refiner": lambda batch_size: [(batch_size, 86, 8, 16)],
    "paf": lambda batch_size: [(1, 18, 8, 16), (1, 38, 8, 16)],
    "trt_pose": lambda batch_size: [(1, 18, 16, 32), (1, 42, 16, 32)],
    "heatmap": lambda batch_size: [(batch_size, 17, 16, 32)],
    "movenet": lambda batch_size: [(1, 6, 56)],
    "detrpose": lambda batch_size: [(1, 60), (1, 60, 17, 2)],
    "rfdetr": lambda batch_size: [(1, 100, 4), (1, 100, 2), (1, 100, 34, 8)],
    "simcc": lambda batch_size: [(batch_size, 17, 256), (batch_size, 17, 128)],
    "yolo": lambda batch_size: [(1, 56, 168)],
    "mmdet": lambda batch_size: [(1, 11, 168)],
    "rtmo": lambda batch_size: [(1, 56, 100)],
    "yolox": lambda batch_size: [(1, len(get_anchor_grid((64, 128))), 6)],
}
FRAME = np.zeros((128, 256, 3), np.uint8)
BOXES = [[10, 10, 90, 120], [100, 0, 140, 60], [30, 30, 50, 50]]


class NoiseRunner(Runner):
    def __init__(self, name, transform_output=lambda output: output):
        self.spec = create_spec(name, input_size=(64, 128), fit_to_frame=False)
        self._transform_output = transform_output

    def run(self):
        rng = np.random.default_rng(0)
        shapes = SHAPES[self.spec.decoder](len(self._inputs[0]))
        self.outputs = [self._transform_output(rng.random(shape, np.float32) ** 4) for shape in shapes]
        return self.outputs

    def close(self):
        pass


def estimate_poses(runner, threshold=0.0):
    return Pipeline(runner)(FRAME, None if runner.spec.multi_person else BOXES, threshold)


@pytest.mark.parametrize("name", FAMILIES)
class TestContract:
    def test_rewrite_and_postprocessor_keys_exist(self, name):
        family = FAMILIES[name]
        assert {family.resizing_rewrite, family.layout_rewrite, *family.import_rewrites} <= {None, *REWRITES}
        assert family.extraction in (None, *GPU_POSTPROCESSORS)

    def test_noise_gives_finite_poses_that_own_their_memory(self, name):
        runner = NoiseRunner(name)
        poses = estimate_poses(runner)
        arrays = (poses.keypoints, poses.keypoint_scores, poses.scores, poses.boxes)
        assert len(poses) and all(np.isfinite(array).all() for array in arrays)
        assert all(((array >= 0) & (array <= 1)).all() for array in arrays[1:3])
        assert not any(np.shares_memory(array, output) for array in arrays for output in runner.outputs)

    def test_poses_are_sorted_and_thresholded_or_one_per_box(self, name):
        all_poses = estimate_poses(NoiseRunner(name))
        threshold = float(np.median(all_poses.scores))
        filtered_poses = estimate_poses(NoiseRunner(name), threshold)
        if create_spec(name).multi_person:
            assert (
                0 < len(filtered_poses) < len(all_poses)
                and filtered_poses.scores.min() >= threshold
                and (np.diff(filtered_poses.scores) <= 0).all()
            )
        else:
            assert filtered_poses.boxes.tolist() == BOXES

    def test_invalid_output_shapes_are_rejected(self, name):
        axis = -1 if name in ("detrpose", "rfdetr") else 1  # their axis 1 is the query count, which may be any
        with pytest.raises(ModelError, match="check the recipe"):
            estimate_poses(NoiseRunner(name, lambda output: np.delete(output, 0, axis)))

    def test_nan_is_rejected(self, name):
        with pytest.raises(edgepose.NonFiniteOutputError):
            estimate_poses(NoiseRunner(name, lambda output: np.where(output == output.max(), np.nan, output)))

    def test_unflip_is_an_involution_or_raises(self, name):
        runner = NoiseRunner(name)
        estimate_poses(runner)
        family = FAMILIES[name](create_spec(name, cell_origin=1.5))
        if type(family).unflip is Family.unflip:
            with pytest.raises(InputError, match="`flip`"):
                family.unflip(runner.outputs)
            return
        unflipped = family.unflip(runner.outputs)
        assert not np.array_equal(unflipped[0], runner.outputs[0])
        assert all(map(np.array_equal, family.unflip(unflipped), runner.outputs))


class Regression(Family):
    """A decoder of x and y per keypoint, in fractions of the crop size."""

    defaults = {"multi_person": False, "size_multiple": 1, "pad_value": 0}  # noqa: RUF012

    def fits(self, shapes):
        return shapes[0][1:] == (self.joints, 2)

    def decode(self, outputs, placement, threshold):
        return placement.poses(outputs[0] * self.spec.input_size[::-1], np.ones(outputs[0].shape[:2]))


def test_external_family_converts_verifies_and_runs(monkeypatch, tmp_path):
    monkeypatch.setitem(edgepose.FAMILIES, "regression", Regression)
    nodes = [
        make_node("Conv", ["image", "red"], "logits"),
        make_node("Reshape", ["logits", "flat"], "cells"),
        make_node("Softmax", ["cells"], "weights", axis=2),
        make_node("MatMul", ["weights", "grid"], "points"),
    ]
    grid = np.float32([(x / 48, y / 64) for y, x in np.ndindex(64, 48)])
    weights = {"red": np.tile(np.float32([5, 0, 0])[:, None, None], (17, 1, 1, 1)), "flat": [0, 17, -1], "grid": grid}
    source = write_third_party_onnx(tmp_path / "m.onnx", nodes, weights, {"points": 3})
    recipe = write_recipe(tmp_path / "m.toml", decoder="regression")
    assert edgepose.convert(source, tmp_path / "half.onnx", recipe=recipe).passed
    poses = PoseEstimator(tmp_path / "half.onnx")(make_red_spot_image((200, 200), 90, 120, 5), [[60, 70, 120, 150]])
    np.testing.assert_allclose(poses.keypoints[0, 0], (90, 120), atol=1)


def test_unregistered_family_error_explains_registration():
    with pytest.raises(ModelError, match=r"'mine' is unknown.*FAMILIES"):
        create_spec("mine")
