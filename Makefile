PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run test test-fast test-all lint compile bytecode

# Checks mxgpu, or what ARGS names: make run ARGS="examples/my_kernel.py"
run: .venv/.installed
	$(BIN)/mxcheck run $(ARGS)

test: .venv/.test bytecode
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(ARGS)

test-fast:
	$(MAKE) test ARGS="-m 'not slow' $(ARGS)"

test-all:
	$(MAKE) test ARGS="--thorough $(ARGS)"

lint: .venv/.lint .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

compile: bytecode
	$(BIN)/mxcheck compile $(ARGS)

# Under PYTHONDONTWRITEBYTECODE, each of the many processes would compile the packages anew.
bytecode: .venv/.installed
	$(BIN)/python -m compileall -q conformance mxgpu mxref reports

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.installed
	$(PIP) --editable '.[$*]'
	touch $@
