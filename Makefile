PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# JetPack's OpenCV and TensorRT are system packages.
VENV_OPTIONS := $(if $(wildcard /etc/nv_tegra_release),--system-site-packages)
PARALLEL := -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo install docs test test-slow test-all test-long lint test-runtime test-kernels test-wheels test-jetson test-tensorrt-8.5 install-triton bench-triton bench-peers bench-jobs

demo: $(VENV)/runtime.done
	$(BIN)/edgepose run edgepose/samples/astronaut.jpg --save demo/astronaut.jpg

# The tools for the tests and for the manual, resolved together.
install: $(VENV)/all.done

# NVIDIA's Triton server, for tests/triton. It has its own environment, as it installs NumPy 1.
TRITON := build/tools/triton
install-triton: $(TRITON)/install.done

test: $(VENV)/dev.done $(VENV)/cpu-cuda
	$(BIN)/python -m pytest $(PARALLEL) -m "not (integration or slow)" $(PYTEST_OPTIONS)

# The tests that `make test` leaves out, except those of `make test-wheels`.
test-slow: $(VENV)/dev.done $(VENV)/cpu-cuda
	$(BIN)/python -m pytest $(PARALLEL) -m "(integration or slow) and not network" $(PYTEST_OPTIONS)

# `make test` and `make test-slow` in one session, so that they share converted models.
test-all: $(VENV)/dev.done $(VENV)/cpu-cuda
	$(BIN)/python -m pytest $(PARALLEL) -m "not network" $(PYTEST_OPTIONS)

# On demand: the long forms of tests that otherwise run briefly.
test-long: $(VENV)/dev.done $(VENV)/cpu-cuda
	EDGEPOSE_KILLS=50 EDGEPOSE_FUZZ_CASES=2000 EDGEPOSE_WHOLE_VIDEOS=1 EDGEPOSE_IMAGE_SHAPES=120 $(BIN)/python -m pytest \
		tests/_system tests/test_fuzz.py tests/tracking/test_tracker.py tests/backends/test_openvino.py $(PYTEST_OPTIONS)

lint: $(VENV)/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/docs.done
	$(BIN)/mkdocs build

# What a JetPack 5 board runs: Python 3.8, and no torch.
PYTHON38 ?= python3.8
test-runtime: .venv-3.8/test.done .venv-3.8/cpu-cuda
	.venv-3.8/bin/python -m pytest $(PARALLEL) -m "not slow" $(PYTEST_OPTIONS)

test-kernels:
	cmake -S . -B build/cuda $(CMAKE_OPTIONS)
	cmake --build build/cuda
	cd build/cuda && ctest --output-on-failure

# Asks the package index what each JetPack would install, and installs our wheel in a new environment.
test-wheels: $(VENV)/dev.done
	$(BIN)/python -m pytest tests/jetson/wheels.py tests/cli/test_install.py -m network $(PYTEST_OPTIONS)

# On demand, as emulation is slow. It needs micromamba and qemu-user-static.
ORIN := build/orin
test-jetson: $(VENV)/dev.done $(ORIN)/venv.done
	$(ORIN)/venv/bin/python -m pip install --quiet --no-compile ".[convert]"
	EDGEPOSE_ORIN=$(ORIN) $(BIN)/python -m pytest -s tests/jetson/emulated.py $(PYTEST_OPTIONS)

# On demand, as the real wheel takes 2.7 GB.
test-tensorrt-8.5: .venv-3.8/test.done
	$(PYTHON38) -m venv .venv-tensorrt-8.5
	.venv-tensorrt-8.5/bin/pip install --quiet tensorrt==8.5.3.1 nvidia-cudnn-cu11==8.6.0.163
	EDGEPOSE_TENSORRT_PYTHON=.venv-tensorrt-8.5/bin/python .venv-3.8/bin/python -m pytest tests/backends/test_tensorrt_names.py

# CALIBRATION is a directory of images. The environment sees its Python's packages, so that it can use a CPU build of torch.
bench-peers: .venv-peers/install.done
	.venv-peers/bin/python -m benchmarks.peers "$(CALIBRATION)" $(BENCH_OPTIONS)

bench-jobs: .venv-peers/install.done
	.venv-peers/bin/python -m benchmarks.jobs $(BENCH_OPTIONS)

bench-triton: $(TRITON)/install.done
	$(TRITON)/bin/python -m benchmarks.triton $(BENCH_OPTIONS)

$(TRITON)/install.done: pyproject.toml | $(VENV)/dev.done
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(TRITON)
	$(BIN)/uv pip install --quiet --python $(TRITON) -e ".[convert]" nvidia-pytriton==0.7.0
	touch $@

.venv-peers/install.done: pyproject.toml benchmarks/peers/requirements.txt
	$(PYTHON) -m venv --system-site-packages .venv-peers
	.venv-peers/bin/pip install --quiet -e ".[convert,eval,openvino]" -r benchmarks/peers/requirements.txt
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV_OPTIONS) $(VENV)
	$(BIN)/pip install --quiet "pip>=23"

$(VENV)/cpu-cuda: scripts/build-test-pycuda | $(VENV)/dev.done
	$< $(VENV)

.venv-3.8/cpu-cuda: scripts/build-test-pycuda | .venv-3.8/test.done
	$< .venv-3.8

$(VENV)/runtime.done: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/dev.done: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@ $(VENV)/runtime.done

$(VENV)/docs.done: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[docs]"
	touch $@ $(VENV)/runtime.done

$(VENV)/all.done: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[dev,docs]"
	touch $@ $(VENV)/dev.done $(VENV)/docs.done $(VENV)/runtime.done

# OpenCV replaces JetPack's: a system package of the same version. The two ONNX Runtimes are known to abort.
$(ORIN)/system.done: FOR_ORIN := --quiet --no-deps --no-compile --python-version 3.10 \
	--platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64
$(ORIN)/system.done: scripts/emulated-orin | $(BIN)/python
	rm -rf $(ORIN)
	scripts/emulated-orin $(ORIN)
	$(BIN)/pip install $(FOR_ORIN) --target $(ORIN)/lib/python3.10/site-packages opencv-python-headless==4.8.0.76
	$(BIN)/pip install $(FOR_ORIN) --target $(ORIN)/onnxruntime-1.20.1 onnxruntime==1.20.1
	$(BIN)/pip install $(FOR_ORIN) --target $(ORIN)/onnxruntime-1.23.2 onnxruntime==1.23.2
	$(BIN)/pip install --quiet --target $(ORIN)/host opencv-python-headless==4.8.0.76 "numpy<2" ml_dtypes
	touch $@

$(ORIN)/venv.done: pyproject.toml $(ORIN)/system.done
	$(ORIN)/bin/python3 -m venv --clear --system-site-packages --without-pip $(ORIN)/venv
	touch $@

.venv-3.8/test.done: pyproject.toml
	$(PYTHON38) -m venv .venv-3.8
	.venv-3.8/bin/pip install --quiet -e ".[test]"
	touch $@
