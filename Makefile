# Every target sets up .venv first, so each works alone on a fresh clone.
PYTHON ?= python3
WORKERS ?= 2
CONSTRAINTS ?= constraints.txt
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)
READY := .venv/.installed
GPU := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU')

.PHONY: demo test test-slow docs lint format support package-test setup

demo: $(READY)
	$(BIN)/python examples/generate.py

test: $(READY)
	$(BIN)/python -m pytest -n $(WORKERS) -m "not slow" $(ARGS)

test-slow: $(READY)
	$(BIN)/python -m pytest -n $(WORKERS) -m slow $(ARGS)

docs: $(READY)
	$(BIN)/mkdocs build --strict

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

support: $(READY)
	$(BIN)/python -m tests.support_table

package-test: $(READY)
	$(BIN)/python -m tests.package_check

setup: $(READY)

# FlashInfer looks for ninja on the PATH.
export PATH := $(CURDIR)/$(BIN):$(PATH)

$(READY): pyproject.toml $(CONSTRAINTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
ifneq ($(GPU),0)
	$(PIP) --editable ".[test,dev,flashinfer]"
# This says so if torch cannot use the GPU, or if AUTO must pass over a backend.
	$(BIN)/attnmux info
else ifeq ($(shell uname),Linux)
	.ci/install-cpu-torch $(BIN)/python $(CONSTRAINTS)
	$(PIP) --editable ".[test,dev]"
# Enough to interpret the Triton kernels and to import FlashInfer, without their gigabytes of CUDA packages.
	$(PIP) apache-tvm-ffi filelock jinja2 nvidia-ml-py packaging requests tqdm
	$(PIP) --no-deps flashinfer-python
# A CUDA build of torch brings the Triton and the NVRTC that it needs. Beside a CPU build, these run the kernels' tests.
	if $(BIN)/python -c "import sys, torch; sys.exit(torch.version.cuda is not None)"; then \
		$(PIP) --no-deps triton==3.6.0 && $(PIP) cuda-bindings==13.0.3 nvidia-cuda-nvrtc==13.0.88; \
	fi
else
	$(PIP) --editable ".[test,dev]"
endif
	touch $@
