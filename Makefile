PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BUNDLE ?= bundles/$(notdir $(MODEL))
PROMPT ?= What is the capital of Italy?
export PROMPT

TORCH := torch==2.13.0
TORCH_CPU_INDEX := https://download.pytorch.org/whl/cpu

.PHONY: demo test slow-test lint device-test install

demo: $(BUNDLE)/manifest.json
	$(BIN)/dsa-edge run "$(BUNDLE)" --backend onnxruntime -- "$$PROMPT"

# Each of the two processes has one core. The many Pythons that the tests start share their bytecode.
PYTEST = OMP_NUM_THREADS=1 ORT_INTRA_OP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2

test: $(VENV)/.dev
	$(PYTEST) --dist loadfile --no-loadscope-reorder -m "not slow"

slow-test: $(VENV)/.dev
	$(PYTEST) --dist loadfile -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

device-test: $(VENV)/.dev
	VENV=$(VENV) .ci/device-install

install: $(VENV)/.installed

$(BUNDLE)/manifest.json: | $(VENV)/.installed
	$(BIN)/dsa-edge export "$(MODEL)" -o "$(BUNDLE)"

# PyPI's torch for Linux brings gigabytes of CUDA libraries. A CPU build is taken where pip's own
# sources have one, or else from PyTorch's index; the plain release is the last resort.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)+cpu" 2>/dev/null \
	  || $(BIN)/pip install --quiet --retries 1 "$(TORCH)" --index-url $(TORCH_CPU_INDEX) \
	  || $(BIN)/pip install --quiet "$(TORCH)"
	touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install --quiet --editable ".[export,cpu]"
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[export,cpu,cuda12,tensorrt,plot,serve,watch,dev]"
	touch $@
