# Each target makes the virtual environment that it needs. Servers are fetched by the sandbox on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: demo test lint benchmark

demo: $(VENV)/.runs
	$(BIN)/voltray run examples/demo.py

test: $(VENV)/.develops
	$(BIN)/pytest

lint: $(VENV)/.develops
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/.develops
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.runs: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/.develops: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	touch $@
