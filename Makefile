MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test

serve: .venv/.serving
	$(BIN)/inflight serve $(MODEL) --port $(PORT) $(FLAGS)

test: .venv/.testing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses 3 --dist loadfile

.venv/.serving: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable .
	touch $@

# The GPU kernels are also compiled with the oldest Triton that pyproject.toml allows.
.venv/.testing: .venv/.serving
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev,replicas]'
	$(BIN)/pip install --quiet --disable-pip-version-check --upgrade --no-deps --target .venv/triton-3.6 \
		'triton==3.6.0; sys_platform == "linux"'
	touch $@
