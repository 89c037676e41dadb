MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PYTHON ?= python3
BIN := .venv/bin
UV := .tools/uv/bin/uv

.PHONY: setup serve test lint compile-check

setup: .venv/installed

serve: setup
	$(BIN)/vllm serve "$(MODEL)" --plugin strata $(ARGS)

test: setup
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every kernel and type for every card. `make test` compiles a type of each family, for one card.
compile-check: setup
	STRATA_COMPILE_ALL=1 $(BIN)/pytest -n 2 --slow tests/kernels/test_cross_compile.py

$(UV):
	$(PYTHON) -m pip install --quiet --target .tools/uv uv

.venv/installed: pyproject.toml $(wildcard kernels/strata_kernels/*/*.[ch]) | $(UV)
	$(UV) venv --quiet --allow-existing --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv --reinstall-package strata-vllm --editable '.[dev]'
	touch $@
