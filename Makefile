# Every target does its own set-up, in .venv.
PYTHON ?= python3
# The torch releases that the project is tested with: one with a GPU, one without.
TORCH ?= $(if $(shell command -v nvidia-smi),torch==2.11.0,torch==2.13.0)
BIN := .venv/bin

.PHONY: demo example test lint bench

demo: .venv/.installed
	$(BIN)/graphlife demo $(ARGS)

example: .venv/.installed-dev
	$(BIN)/python examples/speculative_decoding.py $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 6 -m "not alone"
	$(BIN)/pytest -m alone

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed
	$(BIN)/python benchmarks/run.py $(ARGS)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
