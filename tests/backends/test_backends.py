"""Contract tests for every entry of BACKENDS. TensorRT is a fake here."""

import sys

import numpy as np
import onnx
import pytest

from edgepose import BackendError, MissingDependencyError, ModelError, ModelSpec, PoseEstimator
from edgepose.backends import BACKENDS
from edgepose.calibration.images import create_cpu_runners
from edgepose.graph.rewrites import REWRITES
from edgepose.pipeline.top_down import build_pipeline
from edgepose.runtime.loading import open_runners
from tests.support.models import make_mixing_model

TOP_DOWN = ModelSpec(decoder="heatmap", multi_person=False, size_multiple=4, max_batch=3).resized("64x48")


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "tensorrt":
        request.getfixturevalue("install_fake")("fake-desktop")
    error = BACKENDS[request.param].get_availability_error()
    return pytest.skip(str(error)) if error else BACKENDS[request.param]


@pytest.mark.parametrize("spec", [ModelSpec().resized(128), TOP_DOWN])
def test_outputs_match_reference_across_shapes_and_close_is_idempotent(backend, spec, tmp_path, person_frame):
    onnx.save(make_mixing_model(spec), str(tmp_path / "m.onnx"))
    (runner,) = open_runners(tmp_path / "m.onnx", backend.name, precision="fp32")
    (reference,) = create_cpu_runners([make_mixing_model(spec)])
    assert (runner.name, runner.precision, runner.spec.skeleton) == (backend.name, "fp32", spec.skeleton)
    for box_count, frame in ((1, person_frame), (3, person_frame[:, 200:600]), (2, person_frame[::-1])):
        for tested_runner in (runner, reference):
            build_pipeline([tested_runner])(
                frame, None if spec.multi_person else [[20 * index, 9, 300, 400] for index in range(box_count)]
            )
        for actual, expected in zip(runner.get_raw_outputs(), reference.get_raw_outputs()):
            assert actual.dtype == np.float32
            np.testing.assert_allclose(actual, expected, atol=0.02)
    runner.close()
    runner.close()


def test_backend_reports_fingerprint_install_hint_and_rewrites(backend):
    assert backend.fingerprint() == backend.fingerprint() and "install" in backend.get_install_hint()
    assert set(backend.rewrites) <= set(REWRITES)


def test_truncated_file_error_names_the_file(backend, tmp_path):
    data = make_mixing_model(TOP_DOWN).SerializeToString()
    (tmp_path / "m.onnx").write_bytes(data[:-9])
    with pytest.raises(ModelError, match=r"m\.onnx is truncated"):
        PoseEstimator(tmp_path / "m.onnx", backend=backend.name)


def test_explicit_backend_never_falls_back(backend, monkeypatch):
    monkeypatch.setattr(type(backend), "get_availability_error", lambda self: BackendError("simulated failure"))
    with pytest.raises(BackendError, match="simulated failure"):
        PoseEstimator(backend=backend.name)


def test_missing_package_error_includes_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(MissingDependencyError, match="pip install openvino"):
        PoseEstimator(backend="openvino")
