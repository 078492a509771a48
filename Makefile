VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin

# Only the modules that are used get compiled, on first use.
INSTALL := $(BIN)/pip install -q --no-compile -c constraints.txt -e
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test mypy pytest docs benchmark-setup bayesflow-setup

demo: .venv/demo-installed
	$(BIN)/twistflow demo

test: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	@$(MAKE) --no-print-directory -j 2 mypy pytest

mypy:
	$(BIN)/mypy

# With these, glibc keeps freed memory, and does not map each large tensor afresh.
pytest: export MALLOC_MMAP_THRESHOLD_ = 33554432
pytest: export MALLOC_TRIM_THRESHOLD_ = 1073741824
pytest:
	$(BIN)/pytest -n 2 --dist worksteal

docs: .venv/demo-installed
	$(INSTALL) '.[docs]'
	$(BIN)/mkdocs build --strict --quiet

benchmark-setup: .venv/test-installed
	$(INSTALL) '.[benchmarks]'

# BayesFlow 2.1 requires a Python older than 3.14.
BAYESFLOW_PYTHON ?= python3.13
bayesflow-setup:
	$(BAYESFLOW_PYTHON) -m venv --clear .venv-bayesflow
	.venv-bayesflow/bin/pip install -q 'bayesflow>=2.1' jax

# An environment of another Python is replaced.
$(BIN)/python$(VERSION):
	@$(PYTHON) -c '' 2>/dev/null || { echo "twistflow needs Python $(VERSION): get it with 'uv python install $(VERSION)', 'pyenv install $(VERSION)' or from python.org."; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/demo-installed: pyproject.toml constraints.txt | $(BIN)/python$(VERSION)
	$(INSTALL) .
	touch $@

.venv/test-installed: pyproject.toml constraints.txt | $(BIN)/python$(VERSION)
	$(INSTALL) '.[dev,seismic,cluster]'
	touch $@ .venv/demo-installed
