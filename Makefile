# Each target sets up what it needs in .venv. A fresh machine needs only make and Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := torch==2.13.0

.PHONY: demo tutorials test lint format clean

# The demo needs PyTorch only to time a GPU.
demo: $(VENV)/.core $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),$(VENV)/.torch)
	$(BIN)/python -m emmy demo

tutorials: $(VENV)/.tutorials
	$(BIN)/python -m jupyterlab --ServerApp.root_dir=. $(ARGS) tutorials/01_first_kernel.ipynb

test: $(VENV)/.test $(VENV)/.torch
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: $(VENV)/.test
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

clean:
	rm -rf $(VENV) build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("Emmy needs Python 3.11 or later: make PYTHON=..." if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.test: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	@touch $@

# The tutorials time a GPU through PyTorch, and the last one needs transformers too.
$(VENV)/.tutorials: $(VENV)/.core | $(VENV)/.torch
	$(BIN)/python -m pip install --quiet --editable '.[tutorials]' 'transformers>=5.17,<6'
	@touch $@

# A PyTorch that is already there stays. Without one, the tests that need it are skipped.
$(VENV)/.torch: | $(VENV)/.core
	($(BIN)/python -m pip show --quiet torch 2>/dev/null || $(BIN)/python -m pip install --quiet $(TORCH)) \
		&& touch $@ || echo "$(TORCH) could not be installed, so whatever needs it is left out."
