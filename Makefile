PYTHON ?= python3
BIN := .venv/bin
LOADERS := .venv-loaders
LOADED_RUNS := $(or $(NNCOMPRESS_BENCHMARKS),runs/benchmarks)/loaders

.PHONY: run test test-long lint gpu-check loaders-check

run: .venv/.installed
	$(BIN)/python apps/compress.py --recipe recipes/agp.yaml

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "not long"

test-long: .venv/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m long

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check: .venv/.installed-dev
	$(BIN)/python -m benchmarks.gpu_check

loaders-check: .venv/.installed-dev $(LOADERS)/.installed
	$(BIN)/python -m benchmarks.loaders.make_runs
	$(LOADERS)/bin/python benchmarks/loaders/in_python.py $(LOADED_RUNS)
	cp benchmarks/loaders/in_node.mjs $(LOADERS)/
	node $(LOADERS)/in_node.mjs $(LOADED_RUNS)

# Optimum needs transformers 4, and nncompress 5, so the loaders have an environment of their own.
$(LOADERS)/.installed: benchmarks/loaders/requirements.txt
	$(PYTHON) -m venv $(LOADERS)
	$(LOADERS)/bin/python -m pip install --quiet -r $<
	npm install --silent --ignore-scripts --prefix $(LOADERS) @huggingface/transformers@4
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@ .venv/.installed
