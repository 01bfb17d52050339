# The tests' libraries have builds for the Python in `.python-version`. Without it, any later one will do.
WANTED := python$(file < .python-version)
PYTHON ?= $(shell $(WANTED) -V >/dev/null 2>&1 && echo $(WANTED) || echo python3)
BIN := .venv/bin
# These settings make OpenBLAS, and so NumPy, slower than users would see it.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m

.PHONY: demo test test-pythons lint fuzz bench gpu-wheels gpu-check

demo: .venv/einfuse.installed
	$(BENCH) benchmarks.einsum mass_apply grad_component uvu_conv allegro small_batched

test: .venv/dev.installed
	$(BIN)/pytest -q -n auto

# The tests that need only NumPy, from the source tree: on the latest Python, without the GIL, and on the
# Python of GPU images. micromamba fetches each.
CORE_TESTS := $(patsubst %,tests/test_%.py,caches compile einsum errors exit free_threading limits tensor threads)
test-pythons: .venv/3.15/installed .venv/3.14t/installed .venv/3.12/installed
	PYTHONPATH=$(abspath src) .venv/3.15/bin/python -m pytest -q -n auto $(CORE_TESTS)
	PYTHONPATH=$(abspath src) .venv/3.14t/bin/python -m pytest -q -n auto $(filter %threading.py %threads.py,$(CORE_TESTS))
	PYTHONPATH=$(abspath src) .venv/3.12/bin/python -m pytest -q -n auto tests/test_tensor.py

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Fuzzes both parsers, runs the tests that are too slow for CI, and then CASES random cases.
CASES ?= 22000
FUZZ_SECONDS ?= 60
SEED := $(or $(SEED),$(shell date +%s))
fuzz: .venv/fuzz.installed
	mkdir -p dist
	for notation in einsum statement; do \
		$(BIN)/python -m tests.fuzz.notations $$notation -seed=$(SEED) \
			-max_total_time=$(FUZZ_SECONDS) -artifact_prefix=dist/ || exit; \
	done
	EINFUSE_TEST_SLOW=1 $(BIN)/pytest -q -n auto
	$(BIN)/python -m pytest -q -n auto -p tests.fuzz.differential --seed $(SEED) --cases $(CASES) \
		tests/test_random.py tests/test_random_functions.py tests/test_generic.py \
		tests/test_resources.py tests/gpu/test_kernels.py
	$(BIN)/python -m tests.fuzz.bodies --seed $(SEED) --cases $(CASES)

bench: .venv/dev.installed
	$(BENCH) benchmarks.$(or $(SUITE),einsum) $(ARGS)

# What a PyTorch GPU environment may lack. They are pure Python, so they are imported unopened.
gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest .wheels opt_einsum platformdirs threadpoolctl

# Uses the GPU environment's own Python, and no network. The two time limits total under 8 minutes.
gpu-check: REPORT ?= dist/gpu-report.md
gpu-check: export PYTHONPATH := $(subst $() ,:,$(strip $(abspath src $(wildcard .wheels/*.whl)) $(PYTHONPATH)))
gpu-check: export XLA_PYTHON_CLIENT_PREALLOCATE := false
gpu-check:
	$(PYTHON) -c 'import einfuse as ef; ef.zeros(1, device="cuda")'
	EINFUSE_TEST_GPU=1 timeout --signal=INT --kill-after=10 170 \
		$(PYTHON) -m pytest -q -n auto --maxprocesses 12 tests/gpu; tests=$$?; \
	$(PYTHON) -m benchmarks.gpu --seconds 270 --report $(REPORT) $(ARGS) && exit $$tests

.venv/einfuse.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev.installed: .venv/einfuse.installed requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

.venv/fuzz.installed: .venv/dev.installed
	$(BIN)/pip install --quiet atheris
	touch $@

.venv/%/installed: pyproject.toml
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge pip \
		$(if $(filter %t,$*),python-freethreading=$(*:t=),python=$*)
	$(@D)/bin/python -m pip install --quiet hypothesis pytest pytest-xdist \
		llvmlite ml_dtypes numpy opt_einsum platformdirs threadpoolctl
	touch $@
