# Every target does its own set-up, in .venv.
PYTHON ?= python3
# With a GPU, the torch that the current engines use; without one, the torch of the CPU's tests.
TORCH ?= $(if $(shell command -v nvidia-smi),torch==2.14.1,torch==2.13.0)
# On the CPU: the oldest and the newest. The releases between them are tested by their snapshots.
VLLM ?= 0.26.0 0.36.0
SGLANG ?= 0.5.17 1.0.1
B12X ?= 1.1.0 1.5.1 flashinfer
# On the GPU, behind their HTTP servers, of which SERVER_JOBS run at once.
SERVERS ?= vllm-0.36.0 sglang-0.5.23
SERVER_JOBS ?= 4
BIN := .venv/bin

.PHONY: demo example test test-quick test-gpu test-cuda test-adapters test-vllm test-sglang test-b12x
.PHONY: snapshots campaign lint bench

demo: .venv/.installed
	$(BIN)/graphlife demo $(ARGS)

example: .venv/.installed-dev
	$(BIN)/python examples/speculative_decoding.py $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 6 -m "not alone"
	$(BIN)/pytest -m alone

# The core, the communicators, the audit and the engine layer, on the CPU: a minute on two cores.
QUICK := tests/test_session.py tests/test_runner.py tests/test_workspace.py tests/engine tests/audit/test_audit.py \
	tests/core/test_capture.py tests/core/test_events.py tests/core/test_release.py \
	tests/comm/test_all_reduce.py tests/comm/test_dcp.py
test-quick: .venv/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rfE -n auto --maxprocesses 6 -m "not cuda" $(QUICK) $(ARGS)

test-gpu: test-cuda $(SERVERS:%=test-server-%)
	$(MAKE) test-server-vllm-0.26.0 ARGS='-k graphs_are_wrong'

test-cuda: .venv/.installed-dev
	$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.device_count() else "no GPU here")'
	$(BIN)/pytest -n auto --maxprocesses 6 -m "cuda and not alone"
	$(BIN)/pytest -m alone

SERVER_TESTS = $(wildcard tests/integrations/test_servers*.py) \
	tests/integrations/test_$(firstword $(subst -, ,$*))_server_checks.py
# pytest's status is 5 if ARGS leaves no test that runs alone.
test-server-%: .venv/servers/%/.installed
	PATH="$(CURDIR)/$(<D)/bin:$$PATH" $(<D)/bin/pytest -n $(SERVER_JOBS) $(SERVER_TESTS) $(ARGS)
	PATH="$(CURDIR)/$(<D)/bin:$$PATH" $(<D)/bin/pytest -m alone $(SERVER_TESTS) $(ARGS) || [ $$? = 5 ]

test-adapters: test-vllm test-sglang test-b12x
test-vllm: $(VLLM:%=test-with-vllm-%)
test-sglang: $(SGLANG:%=test-with-sglang-%)
test-b12x: $(B12X:%=test-with-b12x-%)

# On the CPU; with -j2, two releases at once. ARGS_<name>-<release> goes to pytest.
# A pinned package may hide one that has a pytest plugin.
test-with-%: .venv/with/%/.installed
	PYTHONPATH=$(CURDIR)/$(<D) PYTHONDONTWRITEBYTECODE= PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		CUDA_VISIBLE_DEVICES= $(BIN)/pytest -p no:cacheprovider \
		tests/integrations/$(firstword $(subst -, ,$*)) $(ARGS_$*)

snapshots: .venv/.installed
	$(BIN)/python -m tests.support.snapshots $(ARGS)

campaign: .venv/.installed-dev
	$(BIN)/python -m tests.campaign $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed
	$(BIN)/python -m benchmarks.run $(ARGS)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

.venv/.installed-engines: .venv/.installed-dev tests/integrations/engine-imports.txt
	$(BIN)/pip install --quiet --requirement tests/integrations/engine-imports.txt
	touch $@

# Each release has a folder of its own, with what it pins, and without what needs a GPU.
PINS_vllm := xgrammar==0.2.9
PINS_sglang := $(PINS_vllm) compressed-tensors torchvision==0.28.0
PINS_sglang-0.5.17 := transformers==5.12.1 tokenizers==0.22.2 "huggingface-hub<2" openai==2.6.1
PINS_sglang-1.0.1 := transformers==5.19.0

.PRECIOUS: .venv/with/%/.installed .venv/servers/%/.installed
.venv/with/%/.installed: .venv/.installed-engines
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) $(subst -,==,$*) \
		$(PINS_$(firstword $(subst -, ,$*))) $(PINS_$*)
	touch $@

# FlashInfer ships a copy of b12x, under the same import name.
.venv/with/b12x-flashinfer/.installed: .venv/.installed-engines
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target $(@D) flashinfer-python==0.7.8
	touch $@

# A server has a whole environment of its own, since each engine pins torch and much else.
.venv/servers/%/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(subst -,==,$*) pytest pytest-xdist --editable .
	touch $@
