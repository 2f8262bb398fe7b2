PYTHON ?= python3
BIN := .venv/bin
UV_VERSION := 0.13.15
BUILD_INPUTS := pyproject.toml setup.py CMakeLists.txt build_support/nvrtc.py vllm_sm70/tiles.py \
	$(shell find csrc -type f)
BENCHMARKS := bench-gemm bench-sass bench-attention bench-deltanet bench-moe bench-step bench-loading
# The tests look for it in the same two places.
COMPOSE := $(or $(shell command -v docker-compose),build/compose/bin/docker-compose)

.PHONY: setup demo lint test test-served test-gpu lock bench-memory $(BENCHMARKS)

setup: .venv/built

.venv/locked: requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv==$(UV_VERSION)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r requirements.lock
	touch $@

.venv/built: .venv/locked $(BUILD_INPUTS)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --reinstall-package vllm-sm70 -e .
	touch $@

demo: setup
	$(BIN)/vllm-sm70 demo

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

build/compose/bin/docker-compose:
	@command -v micromamba >/dev/null || { \
		echo "The Docker tests need docker-compose on the PATH, or micromamba to fetch it." >&2; \
		exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/build/compose -c conda-forge docker-compose

test-served: setup $(COMPOSE)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadgroup -m served

test-gpu: setup
	$(BIN)/pytest -q -m gpu $(PYTEST_FLAGS)

$(BENCHMARKS): bench-%: setup
	$(BIN)/python -m benchmarks.$*

bench-memory: setup
	$(BIN)/python -m benchmarks.memory --ranks 2 --gigabytes 16
	$(BIN)/python -m benchmarks.memory --ranks 2 --gigabytes 16 --drafts 3
	$(BIN)/python -m benchmarks.memory --ranks 4 --gigabytes 16
	$(BIN)/python -m benchmarks.memory --ranks 2 --gigabytes 32
	$(BIN)/python -m benchmarks.memory --ranks 1 --gigabytes 32

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --extra dev --no-header \
		--no-annotate pyproject.toml -o requirements.lock
