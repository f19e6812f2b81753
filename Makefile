# Every target does its own set-up, in .venv.
PYTHON ?= python3
# The torch releases that the project is tested with: one with a GPU, one without.
TORCH ?= $(if $(shell command -v nvidia-smi),torch==2.11.0,torch==2.13.0)
VLLM ?= 0.26.0 0.35.0
XGRAMMAR := xgrammar==0.2.9 apache-tvm-ffi==0.1.11
BIN := .venv/bin

.PHONY: demo example test test-vllm campaign lint bench

demo: .venv/.installed
	$(BIN)/graphlife demo $(ARGS)

example: .venv/.installed-dev
	$(BIN)/python examples/speculative_decoding.py $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 6 -m "not alone"
	$(BIN)/pytest -m alone

# Each release is installed beside the others, without the dependencies that need a GPU.
test-vllm: $(VLLM:%=.venv/vllm-%/.installed)
	for release in $(VLLM); do \
		PYTHONPATH=.venv/vllm-$$release PYTHONDONTWRITEBYTECODE= \
			$(BIN)/pytest -n 2 tests/test_vllm_seams.py || exit; \
	done

campaign: .venv/.installed-dev
	cd tests && ../$(BIN)/python -m campaign $(ARGS)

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

.venv/vllm-%/.installed: .venv/.installed-dev tests/vllm-imports.txt
	$(BIN)/pip install --quiet --requirement tests/vllm-imports.txt
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) vllm==$* $(XGRAMMAR)
	touch $@
