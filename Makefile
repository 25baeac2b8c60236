PYTHON ?= python3
DEVICE ?= cpu

BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable

.PHONY: demo test test-slow lint docs figures bench gpu

demo: .venv/library
	$(BIN)/python scripts/beta_vae.py --out out/demo

# Two workers of one thread each: the tests are too small to use more.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal --device $(DEVICE) -m "not slow"

test-slow: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal --device $(DEVICE) -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/mkdocs build --strict

# The pump notebook needs SKAB in $(FNUNSUP_DATA), or it falls back to a simulated pump.
figures: .venv/installed
	$(BIN)/python scripts/beta_vae.py --out out/demo
	cp out/demo/curves.png docs/figures/beta_vae.png
	OMP_NUM_THREADS=1 $(BIN)/python docs/_figures.py

bench: .venv/installed
	$(INSTALL) ".[bench]" --quiet
	for name in sweep startup halving streams lora recurrent sparse_autoencoder ranks per_example defaults classical sparse missing umap_learn outliers larger_than_memory storage; do $(BIN)/python scripts/bench/$$name.py || exit; done

# It installs nothing, so it takes the Python that has torch with CUDA.
gpu:
	$(PYTHON) scripts/bench/gpu.py

# The demo needs none of the development tools. pip shows its progress here, as torch can be several GB.
.venv/library: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) ".[plot]"
	touch $@

.venv/installed: .venv/library
	$(INSTALL) ".[dev]" --quiet
	touch $@
