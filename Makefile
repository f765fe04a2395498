# Each target sets up what it needs in .venv. A fresh machine needs only make and Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export TORCH := torch==2.13.0
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
NOX := $(BIN)/python -m nox --envdir $(VENV)/versions
# The tests take the newest releases, as a user does, and look for them once a day. Offline, run `make test NEWEST=`.
NEWEST := $(VENV)/.newest-$(shell date +%F)

.PHONY: demo tutorials notebooks test test-versions test-long lint format clean

# The demo needs PyTorch only to time a GPU.
demo: $(VENV)/.core $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),$(VENV)/.torch)
	$(BIN)/python -m emmy demo

tutorials: $(VENV)/.tutorials
	$(BIN)/python -m jupyterlab --ServerApp.root_dir=. $(ARGS) tutorials/01_first_kernel.ipynb

notebooks: $(VENV)/.tutorials
	$(BIN)/python tutorials/store_outputs.py tutorials/*.ipynb

test: $(VENV)/.test $(NEWEST)
	$(PYTEST) $(ARGS)

# Every session of noxfile.py, or those named: make test-versions VERSIONS="python-3.15 lowest-core"
test-versions: $(VENV)/.nox
	$(NOX) $(if $(VERSIONS),--sessions $(VERSIONS)) -- $(ARGS)

test-long: $(VENV)/.test $(NEWEST) $(VENV)/.nox
	$(PYTEST) --long -m long $(ARGS)
	$(NOX) --sessions lowest-transformers harness -- --long -m long $(ARGS)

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

# PyTorch stays as it is, since another build is several GB.
$(VENV)/.newest-%: $(VENV)/.test $(VENV)/.torch
	torch=$$($(BIN)/python -m pip list --format freeze | grep '^torch=='); \
		$(BIN)/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable ".[test$${torch:+,test-torch}]" $$torch
	@rm -f $(VENV)/.newest-*; touch $@

$(VENV)/.nox: | $(BIN)/python
	$(BIN)/python -m pip install --quiet 'nox>=2025.5'
	@touch $@

# The tutorials time a GPU through PyTorch, and one needs transformers too.
$(VENV)/.tutorials: $(VENV)/.core | $(VENV)/.torch
	$(BIN)/python -m pip install --quiet --editable '.[tutorials]' 'transformers>=5.17,<6'
	@touch $@

# A PyTorch that is already there stays. Without one, the tests that need it are skipped.
$(VENV)/.torch: | $(VENV)/.core
	($(BIN)/python -m pip show --quiet torch 2>/dev/null || $(BIN)/python -m pip install --quiet $(TORCH)) \
		&& touch $@ || echo "$(TORCH) could not be installed, so whatever needs it is left out."
