PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench

demo: .venv/.installed
	$(BIN)/carom demo

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

bench: .venv/.installed-dev
	$(BIN)/python benchmarks/peers.py
	$(BIN)/python benchmarks/features.py

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

# The peers are references for tests and benchmarks. torchattacks pins an old `requests` that it does not need here.
.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet -e ".[dev]"
	$(BIN)/pip install --quiet --no-deps torchattacks==3.5.1 torchattack==1.7.2 pyautoattack==0.2.0
	touch $@
