# Each target sets up what it needs in .venv, so a fresh clone needs only Python 3.11 or later, and make.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: help demo demo-c test test-kernels test-docs test-slow test-survive test-models test-onnx test-install test-browser screenshot lint docs bench perplexity gpu-report fuzz ulp

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1:\2/p' Makefile | awk -F: '{ printf "make %-14s%s\n", $$1, $$2 }'

demo: $(VENV)/has-fusile  ## Compile a few functions, and show their stages and their times beside NumPy
	$(BIN)/python examples/demo.py

demo-c: $(VENV)/has-fusile  ## Compile each NeuralScript example, and train it from a C program
	set -e; for network in examples/neuralscript/*.ns; do \
		out=build/$$(basename $$network .ns); \
		$(BIN)/fusile ns $$network --runtime -o $$out; \
		$(CC) examples/neuralscript/host.c -I $$out -L $$out -lmodel -Wl,-rpath,'$$ORIGIN' -o $$out/host; \
		$$out/host $$out/model.nsm; \
	done

test: $(VENV)/has-dev  ## Run the tests
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-kernels: $(VENV)/has-dev  ## Run random programs on both back ends, and every kind of Triton kernel
	$(BIN)/python -m pytest -n 2 -m 'kernels and not slow' $(ARGS)

test-docs: $(VENV)/has-dev  ## Run the code in the README and the docs, and the examples
	$(BIN)/python -m pytest -n 2 -m docs $(ARGS)

test-slow: $(VENV)/has-dev  ## Run the slow tests too, and compile every interpreted kernel for an NVIDIA and an AMD GPU
	$(BIN)/python -m pytest -n 2 -m 'not install and not browser and not pretrained' --compile-every 1 $(ARGS)

test-survive: $(VENV)/has-dev  ## Test huge arrays, Ctrl-C, a full disk, leaks and the limits, which takes 5 GiB of memory
	$(BIN)/python -m pytest -m 'not install and not browser' tests/survive $(ARGS)

test-models: $(VENV)/has-dev  ## Compare published models with transformers and ONNX Runtime, which downloads 1.1 GB
	$(BIN)/python -m pytest -m pretrained $(ARGS)

test-onnx: $(VENV)/has-dev  ## Compile and run every node test case of the onnx package; ARGS=--help lists the options
	$(BIN)/python -m tests.onnx.nodes --processes 2 --quiet $(ARGS)

test-install: $(VENV)/has-dev  ## Install a wheel and a git URL in a new environment, and run them outside the checkout
	$(BIN)/python -m pytest -m install tests/test_install.py

test-browser: $(VENV)/has-dev  ## Test the explorer's page in Chromium, which must be on PATH or named by CHROMIUM
	$(BIN)/python -m pytest -m browser tests/tools/test_page_in_browser.py $(ARGS)

screenshot: $(VENV)/has-dev  ## Take docs/explorer.png again, in Chromium
	$(BIN)/python -m scripts.take_screenshot

lint: $(VENV)/has-dev  ## Check style, formatting, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-dev  ## Rewrite the lists of supported functions and ONNX operators from the code
	$(BIN)/python -m scripts.list_functions
	$(BIN)/python -m scripts.list_operators

bench: $(VENV)/has-bench  ## Time every workload beside NumPy, PyTorch and JAX; ARGS=--help lists the options
	@$(BIN)/python -m benchmarks $(ARGS)

perplexity: $(VENV)/has-dev  ## Measure how each quantisation scheme changes perplexity; ARGS=--help lists the options
	@$(BIN)/python -m benchmarks.perplexity $(ARGS)

gpu-report: $(VENV)/has-dev  ## Compile every workload for GPUs, and list its registers, loads and instructions
	@$(BIN)/python -m benchmarks.gpu $(ARGS)

fuzz: $(VENV)/has-dev  ## Compare 2,000 random programs with NumPy on both back ends; ARGS=--help lists the options
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m tests.fuzz $(ARGS)

ulp: $(VENV)/has-dev  ## Sweep each math function over its whole range, and rewrite the tables in docs/math.md
	$(BIN)/python -m scripts.measure_ulp --screen --write $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-fusile: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/has-dev $(VENV)/has-bench: $(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@ $(VENV)/has-fusile
