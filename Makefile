PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench sanitize

demo: .venv/installed
	$(BIN)/python -m tilekit demo

test: .venv/installed
	$(BIN)/pytest -n auto --maxprocesses 16

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python -m benchmarks

# API errors are left out: the CUDA bindings probe the driver for functions that it may not have.
sanitize: .venv/installed
	for tool in memcheck racecheck synccheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no \
	    --kernel-name kns=kernel_cutlass \
	    $(BIN)/pytest tests/sync -m 'gpu and not unsanitized' || exit; \
	done

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[cu13,dev]'
	touch $@
