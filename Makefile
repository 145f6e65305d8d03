PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-lowest sweep

demo: $(VENV)/base.installed
	mkdir -p build
	$(BIN)/bnfold samples/digits.onnx -o build/digits.folded.onnx --verbose

# One worker for each core, so each gets one thread.
test: $(VENV)/dev.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The same tests with each dependency at the lowest version that pyproject.toml allows.
test-lowest:
	mkdir -p build
	grep -oE '"[a-z0-9-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | tr '>' '=' > build/lowest.txt
	$(MAKE) test VENV=build/lowest PINS="--constraint build/lowest.txt"

# Fold models from nine libraries, in an environment of its own. It fails if one comes out wrong.
sweep: build/sweep/installed
	build/sweep/bin/python benchmarks/torch_libraries.py

build/sweep/installed: pyproject.toml benchmarks/sweep_requirements.txt
	$(PYTHON) -m venv build/sweep
	build/sweep/bin/pip install --quiet --editable ".[torch]" -r benchmarks/sweep_requirements.txt
	touch $@

$(VENV)/base.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PINS) --editable .
	touch $@

$(VENV)/dev.installed: $(VENV)/base.installed
	$(BIN)/pip install --quiet $(PINS) --editable ".[dev]"
	touch $@
