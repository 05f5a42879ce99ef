"""trt_pose's state dicts. No published file is available, so the weights are random."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from edgepose import InputError, ModelError, PoseEstimator, convert
from edgepose.core.skeletons import TRTPOSE18
from edgepose.networks.checkpoint import load_checkpoint
from tests.support.files import HOURGLASS_CHECKPOINT
from tests.support.people import write_stick_figure_dataset
from tests.support.trt_pose import make_trt_pose_state, run_trt_pose_state


@pytest.fixture(scope="module")
def state_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("trt_pose") / "resnet18.pth"
    torch.save(make_trt_pose_state(width=32), path)
    return path


@pytest.mark.slow
def test_imported_graph_matches_the_independent_forward_pass(state_path):
    image = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    with PoseEstimator(state_path, recipe="trt-pose", backend="onnxruntime") as estimator:
        assert (estimator.skeleton, estimator.spec.input_size) == (TRTPOSE18, (224, 224))
        runner = estimator.model.stages.first.runner
        runner.get_input_buffers(estimator.spec.input_shapes())[0][:] = image
        outputs = runner.run()
        assert [output.shape for output in outputs] == [(1, 18, 56, 56), (1, 42, 56, 56)]
        for output, expected in zip(outputs, run_trt_pose_state(torch.load(state_path), image)):
            np.testing.assert_allclose(output, expected, atol=1e-4)


@pytest.mark.slow
def test_real_builder_accepts_the_network(state_path, real_builder, tmp_path):
    assert convert(state_path, tmp_path / "m.engine", verify=False).tensorrt == real_builder.name


def test_another_topology_needs_its_skeleton(tmp_path):
    torch.save(make_trt_pose_state(21, 20, width=8), tmp_path / "hand.pth")
    with pytest.raises(ModelError, match=r"21 keypoints and 20 limbs.*pass `skeleton`"):
        load_checkpoint(tmp_path / "hand.pth")
    assert load_checkpoint(tmp_path / "hand.pth", skeleton="hand21").spec.decoder == "trt_pose"


def test_wrong_skeleton_or_recipe_is_rejected(state_path):
    with pytest.raises(ModelError, match="21 limbs, but skeleton openpose18 has 18 and 19"):
        load_checkpoint(state_path, skeleton="openpose18")
    with pytest.raises(InputError, match="needs decoder centroid"):
        PoseEstimator(HOURGLASS_CHECKPOINT, recipe="trt-pose")


def test_training_is_rejected(cli, state_path, tmp_path):
    write_stick_figure_dataset(tmp_path)
    (labels,) = tmp_path.glob("*.json")
    assert "cannot train" in cli.refused("train", "--labels", labels, "--init", state_path, "-o", tmp_path / "run")
