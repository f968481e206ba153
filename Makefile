PYTHON ?= python3
VENV ?= .venv
# The release that the tests and benchmarks ran on.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint docs

$(VENV)/.base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[plot]"
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(VENV)/.base
	$(BIN)/python docs/examples/demo.py

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=2 --quiet

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/sphinx-build --fail-on-warning --quiet docs docs/_build/html
