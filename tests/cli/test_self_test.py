import json
import sys
from pathlib import Path

import pytest

from edgepose.cli import self_test
from tests.support import cuda_driver

ROOT = Path(__file__).parents[2]
# A small input and few calls keep it quick.
FAKE_GPU_SCRIPT = """
import os, sys, pytest, edgepose
from edgepose.cli import self_test
from tests.support import fake_gpu
fake_gpu.install(pytest.MonkeyPatch(), "fake-jetpack-5", sys.argv[1])
convert = edgepose.convert
edgepose.convert = lambda model, output, **options: convert(sys.argv[3] or model, output, size=256, **options)
self_test._CALLS_PER_THREAD = self_test._TIMED_CALL_COUNT = 3
open_estimator = self_test.main(*sys.argv[4:])
if sys.argv[2] == "abort":
    os.abort()
"""


@pytest.fixture
def run_self_test(cli, monkeypatch, tmp_path, host_kernels):
    def run(kernels=host_kernels, exit_mode="return", model=""):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        monkeypatch.setattr(self_test, "PRECISIONS", ("fp16",))
        command = (sys.executable, "-c", FAKE_GPU_SCRIPT, kernels, exit_mode, model)
        monkeypatch.setattr(self_test, "_CHILD_COMMAND", command)
        status = cli("doctor", "--self-test").status
        report = json.loads((tmp_path / "edgepose-self-test.json").read_text())
        assert status == (not report["passed"])
        return {step["name"]: step["passed"] for step in report["fp16"]}

    return run


@pytest.mark.slow
def test_a_working_gpu_passes_every_step(run_self_test):
    fast_paths = ["mapped memory", "CUDA graphs", "CUDA kernels", "the single launch"]
    names = ["engine against the CPU", *fast_paths, "threads", "time", "shutdown"]
    assert run_self_test() == dict.fromkeys(names, True)


@pytest.mark.slow
def test_a_wrong_kernel_and_a_crash_at_exit_are_reported(run_self_test, tiny_cascade):
    kernels = cuda_driver.compile_host_kernels(("packed[frame.is_rgb ? 2 : 0]", "packed[0]"))
    steps = run_self_test(kernels, "abort", tiny_cascade)
    assert [name for name, passed in steps.items() if not passed] == ["CUDA kernels", "shutdown"]


def test_without_a_gpu_it_fails_with_the_cause(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (step,) = self_test.self_test("fp16")
    assert not step.passed and ("pycuda" in step.detail or "GPU" in step.detail)


def test_a_report_contains_no_directory_paths(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada lovelace")
    report = {"steps": ["in /home/ada lovelace/venv/cv2 and '/mnt/acme/x.so'; see https://example.com/a/b"], "n": 1}
    expected = {"steps": ["in .../cv2 and '.../x.so'; see https://example.com/a/b"], "n": 1}
    assert self_test.redact_paths(report) == expected
