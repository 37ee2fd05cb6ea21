MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
PYTHON ?= python3
BIN := .venv/bin
# Python compiles what is imported, which is a small part of what is installed.
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-all

serve: .venv/.serving
	$(BIN)/inflight serve $(MODEL) --port $(PORT) $(FLAGS)

test: CHOSEN := not slow
test test-all: .venv/.testing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "$(CHOSEN)"

.venv/.serving: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --constraint constraints.txt --editable .
	touch $@

# The GPU kernels are also compiled with the oldest Triton that pyproject.toml allows.
.venv/.testing: .venv/.serving
	$(INSTALL) --constraint constraints.txt --editable '.[dev,replicas]'
	$(INSTALL) --upgrade --no-deps --target .venv/triton-3.6 \
		'triton==3.6.0; sys_platform == "linux"'
	touch $@
