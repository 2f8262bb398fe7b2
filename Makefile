PYTHON ?= python3
# VLLM chooses the release, for every target.
ifeq ($(VLLM),0.35)
VENV := .venv-0.35
LOCK := requirements-0.35.lock
else ifeq ($(or $(VLLM),0.19),0.19)
VENV := .venv
LOCK := requirements.lock
else
$(error VLLM=$(VLLM) is not a supported release. Use VLLM=0.35 or VLLM=0.19)
endif
BIN := $(VENV)/bin
UV_VERSION := 0.13.15
BUILD_INPUTS := pyproject.toml setup.py vllm_sm70.pth CMakeLists.txt $(shell find csrc -type f) \
	$(wildcard build_support/*.py vllm_sm70/ops/*/tiles.py) \
	$(addprefix vllm_sm70/,ops/families.py ops/requests.py ops/gemm/activation.py \
		runtime/kernel.py runtime/description.py weights/__init__.py)
BENCHMARKS := bench-gemm bench-sass bench-attention bench-deltanet bench-moe bench-step \
	bench-loading bench-headline bench-draft-head bench-allreduce bench-lora bench-quality bench-forms
pytest = OMP_NUM_THREADS=1 $(1)/bin/pytest -q -n 2 --dist loadgroup $(PYTEST_FLAGS)
ON_TWO_CORES := $(call pytest,$(VENV))
WITHOUT_GPU := not gpu and not full_size
COMPILE := $(BIN)/uv pip compile --quiet --universal --no-header --no-annotate pyproject.toml
COMPILE_0.35 := $(COMPILE) --python-version 3.11 --config-file lock-0.35.toml
WHEEL_LOCK := vllm_sm70/install/vllm-0.35.lock
# The tests look for it in the same two places.
COMPOSE := $(or $(shell command -v docker-compose),build/compose/bin/docker-compose)

.PHONY: setup demo lint test test-all test-gpu test-27b test-served image lock models bench-memory \
	$(BENCHMARKS)

setup: $(VENV)/built

$(VENV)/locked: $(LOCK)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv==$(UV_VERSION)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --no-deps -r $(LOCK)
	touch $@

$(VENV)/built: $(VENV)/locked $(BUILD_INPUTS)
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
	$(ON_TWO_CORES)

test-all: lint $(COMPOSE)
ifeq ($(VLLM),)
	$(MAKE) setup VLLM=0.35
	$(call pytest,.venv-0.35) -m '$(WITHOUT_GPU)'
	$(ON_TWO_CORES) -m 'per_release and $(WITHOUT_GPU)'
else
	$(ON_TWO_CORES) -m '$(WITHOUT_GPU)'
endif

build/compose/bin/docker-compose:
	@command -v micromamba >/dev/null || { \
		echo "The Docker tests need docker-compose on the PATH, or micromamba to fetch it." >&2; \
		exit 1; }
	micromamba create --quiet --yes --prefix $(CURDIR)/build/compose -c conda-forge docker-compose

test-served: setup $(COMPOSE)
	$(ON_TWO_CORES) -m served

test-gpu: setup
	$(BIN)/pytest -q -m gpu $(PYTEST_FLAGS)

test-27b: setup
	$(BIN)/pytest -q -s -m full_size

$(BENCHMARKS): bench-%: setup
	$(BIN)/python -m benchmarks.$(subst -,_,$*)

bench-memory: setup
	$(BIN)/python -m benchmarks.memory --ranks 2 --gigabytes 16
	$(BIN)/python -m benchmarks.memory --ranks 2 --gigabytes 16 --drafts 3
	$(BIN)/python -m benchmarks.memory --ranks 4 --gigabytes 16
	$(BIN)/python -m benchmarks.memory --ranks 2 --gigabytes 32
	$(BIN)/python -m benchmarks.memory --ranks 1 --gigabytes 32

models:
	$(MAKE) setup VLLM=0.35
	VLLM_SM70_DEVICE=cpu .venv-0.35/bin/python -m benchmarks.models_page docs/models.md

image:
	docker build --file docker/Dockerfile --build-arg VLLM=$(or $(VLLM),0.19) \
		--tag vllm-sm70$(if $(VLLM),:$(VLLM)) .

lock:
	$(COMPILE) --python-version 3.10 --extra dev -o requirements.lock
	echo pip | $(COMPILE_0.35) - -o $(WHEEL_LOCK)
	$(COMPILE_0.35) --extra dev --constraints $(WHEEL_LOCK) -o requirements-0.35.lock
