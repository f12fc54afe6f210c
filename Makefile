# Each target sets up the virtual environment by itself.

PYTHON ?= python3
VENV ?= .venv
PROMPT ?= Explain in two sentences what a Mixture-of-Experts model is.

# On Linux, pip's default torch is a CUDA build of several gigabytes. To use another, give pip's
# arguments for it: make run TORCH="torch --index-url URL". With no NVIDIA driver, a wheel that pip
# finds on disk (its find-links setting) is taken before any download.
TORCH ?=

BIN := $(VENV)/bin

.PHONY: run test lint format

run: $(VENV)/.installed
	@$(BIN)/python generate.py "$(PROMPT)" $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(ARGS)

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
