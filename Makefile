PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
VLLM_CPU ?= $(HOME)/.cache/rowsift-vllm
TOOLS := $(abspath $(VENV))/tools
export VENV
export PATH := $(PATH):$(TOOLS)/bin
# Tiny models gain nothing from threads. Without bytecode, each process that a test starts would compile its imports again.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest
# Tests often wait for a server, so it takes four processes to keep two cores busy.
TEST_PROCESSES ?= 4

.PHONY: install tools browser demo collect-tests test test-fast test-long test-vllm test-bounds lock-image lint format stubs references release-snapshot check-packages benchmark benchmark-variants gpu-check

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Rowsift needs Python 3.11 or later. Name one with PYTHON=.")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[services,dev]' $(PIP_FLAGS)
	touch $@

# Kubernetes, MinIO, nginx, grpcurl and Chromium. Tests that lack one of them are skipped.
tools: $(TOOLS)/bin/nginx browser

browser:
	scripts/test-browser

$(TOOLS)/bin/nginx:
	scripts/test-tools $(TOOLS)

demo: install
	$(BIN)/rowsift demo

# Imports the tests, and so compiles what they import once, and not in each of several processes.
collect-tests: install
	$(PYTEST) --collect-only -qqq

test: install
	$(PYTEST) --numprocesses $(TEST_PROCESSES) --dist loadgroup --no-loadscope-reorder

# The tests that need no server. tests/fast_tier.py says how they are found.
test-fast: install
	$(PYTEST) --fast --numprocesses 2 --dist loadgroup --quiet -rfE

# Every fault on the chart, every method in every way, and the memory that a large file takes.
test-long: install tools
	$(PYTEST) -m long
	$(BIN)/python -m benchmarks.large_file

# With the vLLM that ROWSIFT_VLLM names, or else one that is built for this CPU.
test-vllm: install
ifdef ROWSIFT_VLLM
	$(BIN)/pytest -m vllm
else
	scripts/build-vllm-cpu $(VLLM_CPU)
	. $(VLLM_CPU)/env.sh && $(BIN)/pytest -m vllm
endif

# It installs nothing, so that it runs on a GPU host with no network. docs/gpu-check.md lists the parts.
gpu-check:
	HF_HUB_OFFLINE=1 PYTHONPATH=clients:services:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(PARTS)

# The lowest versions that pyproject.toml allows, and those of the image. END=lowest or END=image runs only one.
test-bounds: install
	for end in $(or $(END),lowest image); do scripts/test-bounds $$end || exit; done

lock-image: install
	scripts/lock-image

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint
	scripts/stubs --check
	$(BIN)/python -m tools.references --check

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

stubs: install
	scripts/stubs

references: install
	$(BIN)/python -m tools.references

# What the version in pyproject.toml promises, which `make test` holds every later one to. See docs/releasing.md.
release-snapshot: install
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.releases.snapshot

check-packages:
	PYTHON=$(PYTHON) scripts/check-packages

# These read public data from the folder that ROWSIFT_DATA names; docs/benchmarks.md lists it.
benchmark: install
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.tracing
	$(BIN)/python -m benchmarks.quantization
	$(BIN)/python -m benchmarks.curation mixed
	$(BIN)/python -m benchmarks.curation unrelated --method rep-sim
	$(BIN)/python -m benchmarks.dry_run
	$(BIN)/python -m benchmarks.marking
	$(BIN)/python -m benchmarks.intervals coverage
	$(BIN)/python -m benchmarks.intervals power
	$(BIN)/python -m benchmarks.hardening --limit 200
	$(BIN)/python -m benchmarks.cleaning --retrain advert rudeness

# This trains SAGE's models first, which takes hours on a CPU. The store keeps them for the next run.
benchmark-variants: install
	$(BIN)/rowsift sage train $(ROWSIFT_DATA)/hellaswag-pro/exper_robust_en/data --exclude 121 -o out/sage
	$(BIN)/python -m benchmarks.variants out/sage
	$(BIN)/python -m benchmarks.parity
	for items in hellaswag mmlu chinese; do $(BIN)/python -m benchmarks.variant_sets out/sage $$items || exit; done
