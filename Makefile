PYTHON ?= python3
BIN := .venv/bin

DEVICE ?= cpu

.PHONY: demo test test-slow lint docs bench

demo: .venv/installed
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

bench: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	for name in sweep startup ranks per_example classical larger_than_memory; do $(BIN)/python scripts/bench/$$name.py || exit; done

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
