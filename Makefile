BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

# Prefer the version in .python-version, for which every library has a build. The search runs
# outside the checkout, where that file does not redirect pyenv's shims.
PYTHON ?= $(shell version=$$(cat .python-version); cd /; \
	for name in python$$version python3 python3.15 python; do \
		$$name -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)' \
			2>/dev/null && break; \
	done)

.PHONY: train test test-slow lint bench

train: .venv/installed
	$(BIN)/dsn train $(ARGS)

test: .venv/installed
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/installed
	$(PYTEST) -m slow $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[bench]'
	$(BIN)/python -m benchmarks.cpu $(ARGS)

.venv/installed: pyproject.toml .python-version
	$(if $(PYTHON),,$(error dsn needs Python 3.14 or later. Install it, or run make PYTHON=/path/to/python))
	"$(PYTHON)" -m venv --clear .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[dev]'
	touch $@
