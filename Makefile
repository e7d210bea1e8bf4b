PYTHON ?= python3
VENV ?= .venv
MARKS ?= not documented and not slow
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal

# Tests start hundreds of interpreters, which would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo tutorial benchmark test test-docs test-with-slurm lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.13.0 --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/foldrunner demo

tutorial: $(INSTALLED)
	$(BIN)/python tutorials/brain_mri.py

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/speed
	$(BIN)/python benchmarks/pruning

test: $(INSTALLED)
	$(PYTEST) -m "$(MARKS)" $(PYTEST_ARGS)

test-docs: $(INSTALLED)
	$(PYTEST) -m documented $(PYTEST_ARGS)

# Needs Debian and root: it installs SLURM if that is missing, and starts a cluster for the tests.
test-with-slurm: $(INSTALLED)
	tests/support/with-slurm $(MAKE) test MARKS="not documented"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/mypy --platform win32
