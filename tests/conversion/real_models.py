"""Full-size third-party models and an HRNet, each converted and calibrated once per session."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from edgepose import convert
from edgepose.calibration.calibrate import CalibrationData, measure_scales
from edgepose.calibration.images import open_dataset
from edgepose.core.networks import Networks
from edgepose.graph import editing

THIRD_PARTY_NAMES = ["tinypose-256x192", "yolox-nano", "yolo11n-pose"]
PAF_NAME = "openpose-mobilenet-paf"
HRNET_NAME = "hrnet-w16-fusion"
_TINYPOSE_RECIPE = Path(__file__).parents[2] / "conversion/tinypose.toml"
_CALIBRATION_IMAGE_COUNT = 2  # the tests check which graphs build, not their accuracy


def make_hrnet_checkpoint():
    """Return the same untrained HRNet on each call. Its low-resolution inputs affect its output."""
    torch = pytest.importorskip("torch")
    from edgepose.networks.checkpoint import Checkpoint
    from edgepose.networks.registry import build_network, create_named_spec

    torch.manual_seed(0)
    spec = create_named_spec(HRNET_NAME, size="128x96")
    network = build_network(spec).eval()
    for stem in network.small_stems.values():
        torch.nn.init.ones_(stem[1][1].weight)
    return Checkpoint(network, spec)


class RealModels:
    """Paths of converted models, by name. `request` is the pytest request that provides the fixtures."""

    def __init__(self, request):
        self._get_fixture = request.getfixturevalue
        self._files = self._get_fixture("shared_files")

    def get_fp32_path(self, name):
        def write_model(path):
            if name == HRNET_NAME:
                source = path.with_suffix(".pt")
                make_hrnet_checkpoint().save(source)
                options = {"batch": 4}
            elif name == PAF_NAME:
                source = self._get_fixture("data") / "models/exports" / f"{name}.onnx"
                options = {"recipe": "tf-pose"}
            else:
                source = self._get_fixture("data") / "models" / f"{name}.onnx"
                options = {"recipe": _TINYPOSE_RECIPE if "tinypose" in name else None}
            convert(source, path, precision="fp32", verify=False, **options)

        return self._files.get_or_create(f"{name}.fp32.onnx", write_model)

    def get_int8_path(self, name):
        def write_model(path):
            fp32_path = self.get_fp32_path(name)
            model = editing.read_onnx(fp32_path)
            samples = open_dataset(self._get_images(name), editing.read_spec(model), _CALIBRATION_IMAGE_COUNT)
            table = measure_scales(Networks(model), CalibrationData(samples, samples, samples, "", len(samples)), [])
            table_path = path.with_suffix(".table.json")
            table_path.write_text(table.to_json())
            convert(fp32_path, path, scales=table_path, verify=False)

        return self._files.get_or_create(f"{name}.int8.onnx", write_model)

    def _get_images(self, name):
        if name != HRNET_NAME:
            return self._get_fixture("data") / "data/videos/campus.mp4"

        def write_images(directory):
            directory.mkdir()
            for index in range(_CALIBRATION_IMAGE_COUNT):
                cv2.imwrite(str(directory / f"{index}.jpg"), np.roll(self._get_fixture("person_frame"), 50 * index, 1))

        return self._files.get_or_create("calibration-images", write_images)
