PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export VENV

.PHONY: install demo test lint format stubs check-packages benchmark

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Rowsift needs Python 3.11 or later. Name one with PYTHON=.")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[services,dev]'
	touch $@

demo: install
	$(BIN)/rowsift demo

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/buf lint
	scripts/stubs --check

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

stubs: install
	scripts/stubs

check-packages: install
	scripts/check-packages

# These read public data from the folder that ROWSIFT_DATA names; docs/benchmarks.md lists it.
benchmark: install
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.parity
	$(BIN)/python -m benchmarks.curation mixed
	$(BIN)/python -m benchmarks.curation unrelated
