PYTHON ?= python3
# The oldest and the newest that pyproject.toml claims.
PYTHONS ?= python3.10 python3.14
BIN := .venv/bin

.PHONY: demo test lint docs bench sanitize installs

demo: .venv/installed
	$(BIN)/python -m tilekit demo

test: .venv/installed
	$(BIN)/pytest -n auto --maxprocesses 16 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build --strict

bench: .venv/installed
	$(BIN)/python -m benchmarks

# API errors are left out: the CUDA bindings probe the driver for functions that it may not have.
sanitize: .venv/installed
	for tool in memcheck racecheck synccheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no \
	    --kernel-name kns=kernel_cutlass \
	    $(BIN)/pytest tests/sync -m 'gpu and not unsanitized' || exit; \
	done

# Runs the demo from a wheel and from the last commit, each in a new environment outside the
# checkout. Each of those downloads torch, so CI leaves this out.
installs: .venv/installed
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(BIN)/python -m build --outdir "$$scratch"; cd "$$scratch"; \
	for python in $(PYTHONS); do \
	  for source in "$$(echo *.whl)[cu13]" "git+file://$(CURDIR)"; do \
	    $$python -m venv --clear env; \
	    env/bin/pip install --quiet --no-compile "$$source"; \
	    env/bin/python -m tilekit demo; \
	    echo "The demo ran on $$(env/bin/python -V) from $$source"; \
	  done; \
	done

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[cu13,dev]'
	touch $@
