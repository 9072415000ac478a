# Each target sets up what it needs, in its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n 2

.PHONY: demo test lint pytest docs bench

demo: $(VENV)/examples.installed
	$(BIN)/python examples/lsa.py $(ARGS)

test: lint pytest

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: $(VENV)/$(EXTRAS).installed
	$(PYTEST) --dist loadfile --ignore tests/test_sharded.py $(ARGS)
	JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 $(PYTEST) tests/test_sharded.py $(SHARDED_ARGS)

docs: $(VENV)/docs.installed
	$(BIN)/mkdocs build --strict

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
