PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint requirements.txt
# vLLM is several gigabytes, so it is installed only where it can run.
RUNTIME := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),vllm,base)

.PHONY: up test test-fast lint pins

up: $(VENV)/$(RUNTIME).installed  ## Serve. Pass flags as ARGS="--simulate 2"
	@exec $(BIN)/slotbook up $(ARGS)

test: $(VENV)/dev.installed  ## Every test
	$(BIN)/pytest $(ARGS)

test-fast: $(VENV)/dev.installed  ## The tests that need no Ray and no downloads
	$(BIN)/pytest tests/unit $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

pins:  ## Rewrite requirements.txt with versions that also suit vLLM. Needs uv
	uv pip compile -q pyproject.toml --all-extras --no-annotate --no-header --python-version 3.11 -o .with-vllm.txt
	uv pip compile -q pyproject.toml --extra dev --no-annotate --no-header --python-version 3.11 \
		--constraint .with-vllm.txt -o requirements.txt
	rm .with-vllm.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base.installed: pyproject.toml requirements.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/%.installed: pyproject.toml requirements.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	@touch $@ $(VENV)/base.installed
