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
ifeq ($(GPU),0)
	$(PIP) --editable ".[test,dev]"
ifeq ($(shell uname),Linux)
# Enough to interpret the Triton kernels and to import FlashInfer, without their gigabytes of CUDA packages.
	$(PIP) apache-tvm-ffi filelock jinja2 nvidia-ml-py packaging requests tqdm
	$(PIP) --no-deps triton==3.6.0 flashinfer-python
# Enough to compile HOPPER's kernel.
	$(PIP) cuda-bindings==13.0.3 nvidia-cuda-nvrtc==13.0.88
endif
else
	$(PIP) --editable ".[test,dev,flashinfer]"
endif
	touch $@
