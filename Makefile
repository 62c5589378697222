PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.examples  ## Run the examples: on the GPUs, else on the CPU device
	$(BIN)/python examples/average.py
	$(BIN)/python examples/sine_integral.py
	$(BIN)/python examples/nbody.py
	$(BIN)/python examples/pipeline.py
	$(BIN)/python examples/heat.py
	$(BIN)/python examples/matmul.py
	$(BIN)/python examples/histogram.py
	$(BIN)/python examples/greyscale.py --output $(VENV)/grey.png
	$(BIN)/python examples/bit_errors.py --output $(VENV)/bit_errors.png

test: $(VENV)/.dev
	$(BIN)/python -m pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.examples  ## With whichever of CuPy, Ray and Dask are installed
	$(BIN)/python -m benchmarks

$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
