# Each target sets up the virtual environment by itself.

PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Explain in two sentences what a Mixture-of-Experts model is.

# On Linux, pip's default torch is a CUDA build of several gigabytes. To use another, give pip's
# arguments for it: make run TORCH="torch --index-url URL". With no NVIDIA driver, a wheel that pip
# finds on disk (its find-links setting) is taken before any download.
TORCH ?=

# Processes that run the tests. With a GPU there is one, since some tests fill the card.
WORKERS ?= $(if $(shell command -v nvidia-smi),0,2)

BIN := $(VENV)/bin
# pytest would rewrite every module of each package that brings a plugin, in each of its processes.
PYTEST := PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest

# Between them, these use every dependency.
FLOOR_TESTS := tests/text/test_grammar.py tests/server/test_operations.py \
	tests/models/test_hub.py tests/compat/test_programs.py \
	tests/kernels/test_cache.py::test_a_built_kernel_is_a_plain_cubin_that_is_found_again \
	"tests/kernels/test_compile.py::test_every_kernel_compiles_without_spills[sm_80-one_of_each]"

.PHONY: run test test-floors lint format

run: $(VENV)/.installed
	@$(BIN)/python generate.py "$(PROMPT)" $(ARGS)

test: $(VENV)/.installed-dev
	$(PYTEST) -p xdist -n $(WORKERS) --dist worksteal $(ARGS)

# The lowest versions that pyproject.toml allows, laid over the environment, with CUDA 12's compiler in place of 13's.
# Torch stays as it is, since its floor is a download of gigabytes.
test-floors: $(VENV)/.installed-dev
	rm -rf build/floors && mkdir -p build
	printf '%s\n' torch nvidia-cuda-nvrtc nvidia-cuda-runtime > build/floors.excluded
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target build/floors --resolution lowest-direct \
		--excludes build/floors.excluded -r pyproject.toml nvidia-cuda-nvrtc-cu12==12.8.93 nvidia-cuda-runtime-cu12==12.8.90
	PYTHONPATH=$(CURDIR)/build/floors $(PYTEST) -q $(FLOOR_TESTS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "minimoe needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
ifneq ($(TORCH),)
	$(BIN)/pip install $(TORCH)
else ifeq ($(shell command -v nvidia-smi),)
	@$(BIN)/pip install --quiet --no-index --no-deps torch 2>/dev/null || true
endif
	$(BIN)/pip install --editable .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --editable '.[dev]'
	@touch $@
