# Each target sets up what it needs, in its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN = $(VENV)/bin
# NumPy's idle threads would spin on cores that the other processes need.
PYTEST = OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q

.PHONY: demo test lint pytest sharded docs bench

demo: $(VENV)/examples.installed
	$(BIN)/python examples/lsa.py $(ARGS)

test: pytest lint sharded

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: $(VENV)/$(EXTRAS).installed
	$(PYTEST) -n 2 --dist loadfile --ignore tests/test_sharded.py $(ARGS)

sharded: $(VENV)/$(EXTRAS).installed
	JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 $(PYTEST) tests/test_sharded.py $(SHARDED_ARGS)

docs: $(VENV)/docs.installed
	$(BIN)/mkdocs build --strict

bench: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks $(ARGS)

# An old pip takes twice as long to resolve the packages.
$(VENV)/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv --upgrade-deps $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
