# Each target makes the virtual environment that it needs. Servers are fetched by the sandbox on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: demo test lint faults benchmark chromium

demo: $(VENV)/.runs
	$(BIN)/voltray run examples/demo.py

# These groups start heavy servers of their own, which end with the group's process. All other tests share one process.
GROUPS := kafka,cli cluster,onnx,observability faults stores voltdb network
comma := ,
folders = $(addprefix tests/,$(subst $(comma), ,$(1)))

test: $(VENV)/.develops chromium
	status=0; \
	$(BIN)/pytest $(addprefix --ignore=,$(call folders,$(GROUPS))) || status=1; \
	$(foreach group,$(GROUPS),$(BIN)/pytest $(call folders,$(group)) || status=1;) \
	exit $$status

lint: $(VENV)/.develops
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(VENV)/.develops
	cd tests && $(abspath $(BIN))/python -m faults $(ARGS)

benchmark: $(VENV)/.develops
	$(BIN)/python -m benchmarks $(ARGS)

# The live view is tested in a real browser.
chromium:
	command -v chromium >/dev/null || { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq --no-install-recommends chromium; }

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.runs: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/.develops: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	touch $@
