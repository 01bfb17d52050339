PYTHON ?= python3
BIN := .venv/bin
# These settings make OpenBLAS, and so NumPy, slower than users would see it.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m

.PHONY: demo test lint bench

demo: .venv/einfuse.installed
	$(BENCH) benchmarks.einsum mass_apply grad_component uvu_conv allegro small_batched

test: .venv/dev.installed
	$(BIN)/pytest -q -n auto

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.installed
	$(BENCH) benchmarks.$(or $(SUITE),einsum) $(ARGS)

.venv/einfuse.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev.installed: .venv/einfuse.installed requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
