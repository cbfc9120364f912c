PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS)

.PHONY: demo test test-slow lint bench notebooks test-integrations test-oldest test-newest test-in-conda gpu-check

demo: $(VENV)/.runtime
	$(BIN)/python -m safefit demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ONLY)

notebooks: $(VENV)/.dev
	$(BIN)/python -m tests.support.notebooks $(if $(QUICK),--quick)

test-integrations: $(VENV)/.dev
	$(INSTALL) --requirement tests/integrations/requirements.txt
	$(BIN)/python -m pytest -q tests/integrations

# Other versions of torch come from conda-forge, whose builds for the CPU are small. These need micromamba.
test-oldest:
	$(MAKE) test-in-conda VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt CONDA='python=3.11 "pytorch-cpu=2.4.1=cpu_generic*"'

test-newest:
	$(MAKE) test-in-conda VENV=.venv-newest CONSTRAINTS=constraints-newest.txt CONDA='"pytorch-cpu>=2.14"'

# The simulated device and KeOps compile against the environment's own headers.
test-in-conda:
	test -x $(BIN)/python || micromamba create --quiet --yes --prefix $(abspath $(VENV)) --channel conda-forge pip $(CONDA)
	CPATH=$(abspath $(VENV))/include $(MAKE) test

# It installs nothing, and runs in the environment that is active unless there is a .venv.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.runtime
