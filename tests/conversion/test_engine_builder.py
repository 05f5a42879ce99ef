"""The builder's optimisation profile, workspace, precision constraints and progress display."""

import io
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

from edgepose._system import memory
from edgepose.backends.tensorrt.runner import TensorRTRunner
from edgepose.conversion.build_progress import BuildProgress
from edgepose.conversion.engine_builder import EngineBuilder
from edgepose.core.letterbox import Letterbox
from edgepose.core.spec import ModelSpec
from edgepose.errors import BackendError, ModelError
from edgepose.graph import editing, onnxsim_pass
from edgepose.graph.decompose import split_pinned_nodes
from edgepose.graph.fp16 import get_fp32_nodes, record_fp32_nodes
from edgepose.graph.frame_input import prepend_preprocessing
from edgepose.graph.session import open_session
from tests.conversion.tensorrt_8_5 import find_parser_errors
from tests.support.fake_tensorrt import create_fake_tensorrt
from tests.support.models import make_node, write_third_party_onnx

ROOT = Path(__file__).parents[2]
DEFAULT_SPEC = ModelSpec()


def make_graph(directory, spec=DEFAULT_SPEC, last_node=None):
    nodes = [make_node("Conv", ["image", "weights"], "features"), last_node or make_node("Relu", ["features"], "out")]
    weights = {"weights": np.float32(np.random.default_rng(0).normal(0, 1, (4, 3, 1, 1)))}
    model = onnx.load(str(write_third_party_onnx(directory / "m.onnx", nodes, weights, {"out": 4})))
    model.opset_import[0].version = editing.OPSET
    prepend_preprocessing(model, spec)
    return model


@pytest.mark.parametrize(
    "spec",
    [
        ModelSpec(),
        ModelSpec(input_size=(640, 640), size_multiple=32, letterbox_margin=48),
        ModelSpec(multi_person=False, fit_to_frame=False, input_size=(192, 128), max_batch=32),
    ],
)
def test_single_profile_covers_exactly_the_runtime_shapes(fake_all_versions, tmp_path, spec):
    EngineBuilder().build(make_graph(tmp_path, spec))
    config = fake_all_versions.state.builds[0].config
    lengths = (1, 2, 100, 1080, 1920, 20000)
    sizes = [Letterbox.fit((height, width), spec).input_size for height in lengths for width in lengths]
    shapes = np.array([spec.input_shapes(batch, size)[0] for batch in (1, spec.max_batch) for size in sizes])
    min_shape, _, max_shape = config._profile["frame"]
    assert config._profiles == 1
    assert (min_shape, max_shape) == (tuple(shapes.min(0)), tuple(shapes.max(0)))


def test_fake_rejects_shape_outside_profile(fake_all_versions, tmp_path):
    runner = TensorRTRunner(EngineBuilder().build(make_graph(tmp_path)), "the engine")
    try:
        with pytest.raises(BackendError, match="outside the profile"):
            runner.get_input_buffers([(1, 32, 448, 3)])
            runner.run()
    finally:
        runner.close()


@pytest.mark.parametrize(
    ("machine", "cuda_free_mb", "available_mb", "requested_mb", "expected_mb"),
    [
        ("fake-jetpack-6", 100, 3000, None, 1500),
        ("fake-jetpack-6", 100, 200, None, 256),
        ("fake-jetpack-6", 100, 200, 64, 64),
        ("fake-desktop", 1000, 3000, None, 500),
    ],
)
def test_workspace_includes_page_cache_on_shared_memory_and_has_minimum(
    install_fake, tmp_path, monkeypatch, machine, cuda_free_mb, available_mb, requested_mb, expected_mb
):
    fake = install_fake(machine)
    fake.cuda.free_bytes = cuda_free_mb << 20
    (tmp_path / "meminfo").write_text(f"MemFree:  1024 kB\nMemAvailable:  {available_mb << 10} kB\nHugePages_Free: 0\n")
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    EngineBuilder(requested_mb).build(make_graph(tmp_path))
    assert fake.state.builds[0].config._workspace == expected_mb << 20


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("ReduceL2", {"axes": [-1]}),
        ("ReduceL2", {}),
        ("ReduceL1", {"axes": [1, 2]}),
        ("ReduceSumSquare", {"axes": [1]}),
        ("LpNormalization", {"axis": 1}),
        ("LpNormalization", {"p": 1}),
        ("HardSwish", {}),
    ],
)
def test_fp32_constraint_applies_to_every_part_of_split_node(install_fake, tmp_path, operator, attributes):
    model = make_graph(tmp_path, ModelSpec(precision="fp16"), make_node(operator, ["features"], "out", **attributes))
    assert split_pinned_nodes(model) is model
    record_fp32_nodes(model, {"out"})
    fake = install_fake("fake-jetpack-6")
    EngineBuilder().build(model)
    network = fake.state.builds[0].network
    parts = {part.name for part in network._model.graph.node if part.name.startswith("out")}
    assert len(parts) > 1 and not find_parser_errors(network._model)
    assert {layer.name for layer in network._layers if layer.precision} == parts == get_fp32_nodes(network._model)
    feed = {"frame": np.random.default_rng(0).integers(0, 256, (1, 8, 8, 3), np.uint8)}
    outputs = [open_session(graph.SerializeToString(), "").run(None, feed)[0] for graph in (network._model, model)]
    np.testing.assert_allclose(*outputs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("operator", "is_available", "expects_hint"),
    [("Hardmax", False, True), ("Hardmax", True, False), ("Relu", False, False)],
)
def test_parse_error_suggests_onnxsim(install_fake, tmp_path, monkeypatch, operator, is_available, expects_hint):
    model = make_graph(tmp_path, last_node=make_node(operator, ["features"], "out"))
    model.opset_import[0].version = 21  # the fake parser rejects this opset, whatever the operators
    monkeypatch.setattr(onnxsim_pass, "is_onnxsim_available", lambda: is_available)
    install_fake("fake-jetpack-5")
    with pytest.raises(ModelError, match="cannot read the model") as raised:
        EngineBuilder().build(model)
    assert (onnxsim_pass.INSTALL_HINT in str(raised.value)) == expects_hint


class FakeTerminal(io.StringIO):
    """Sets `redrawn` once the status line has been drawn twice."""

    def __init__(self):
        super().__init__()
        self.redrawn = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        count = super().write(text)
        if self.getvalue().count("building") > 1:
            self.redrawn.set()
        return count


def test_terminal_shows_elapsed_time_and_tensorrt_10_phase(fake_all_versions, tmp_path, monkeypatch):
    terminal = FakeTerminal()
    monkeypatch.setattr(sys, "stderr", terminal)

    def wait_for_redraw():
        terminal.truncate(0)
        terminal.redrawn.clear()
        assert terminal.redrawn.wait(30)

    fake_all_versions.state.during_build = wait_for_redraw
    EngineBuilder().build(make_graph(tmp_path))
    assert "building the FP32 network: 00:" in terminal.getvalue()
    assert ("Computing costs 1/2" in terminal.getvalue()) == (fake_all_versions.name != "fake-jetpack-5")


def test_progress_is_hidden_when_stderr_is_not_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    assert BuildProgress(create_fake_tensorrt("10.3.0"), "building").run_build(lambda: "plan") == "plan"
    assert sys.stderr.getvalue() == ""


def test_ctrl_c_cancels_a_build_through_the_monitor():
    progress = BuildProgress(create_fake_tensorrt("10.3.0"), "building")
    stopped = threading.Event()

    def build():
        os.kill(os.getpid(), signal.SIGINT)
        while progress.monitor.step_complete("phase", 0):
            stopped.wait(0.01)
        stopped.set()

    with pytest.raises(KeyboardInterrupt):
        progress.run_build(build)
    assert stopped.wait(30)


UNCANCELLABLE_BUILD = """
import os, signal, threading
from edgepose.conversion.build_progress import BuildProgress
def build():
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()
try:
    BuildProgress(object(), "building").run_build(build)
except KeyboardInterrupt:
    print("cleaned up")
"""


def test_ctrl_c_ends_a_process_whose_build_cannot_be_cancelled():
    command = [sys.executable, "-c", UNCANCELLABLE_BUILD]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (child.returncode, child.stdout, child.stderr) == (130, "cleaned up\n", "")


def test_monitor_cancels_real_builder(real_builder, tmp_path, monkeypatch):
    if not hasattr(real_builder.trt, "IProgressMonitor"):
        pytest.skip("needs TensorRT 10 or later")
    assert EngineBuilder().build(make_graph(tmp_path)).plan
    run_build = BuildProgress.run_build
    monkeypatch.setattr(BuildProgress, "run_build", lambda self, build: self._cancelled.set() or run_build(self, build))
    with pytest.raises(BackendError, match="could not build"):
        EngineBuilder().build(make_graph(tmp_path))
