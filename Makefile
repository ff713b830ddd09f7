PYTHON ?= python3
# One environment per interpreter, with .venv pointing at the one in use.
VENV := .venvs/$(shell $(PYTHON) -c 'import platform; print(platform.python_version())')
BIN := $(VENV)/bin
SOURCES := $(sort $(shell find api data nets envs algos runtime experiments -name '*.py'))
LINKED := $(VENV)/linked-$(firstword $(shell echo $(SOURCES) | cksum))

.PHONY: install demo test test-all lint

install: $(LINKED)
	@ln -sfn $(VENV) .venv

demo: install
	$(BIN)/offrl demo

test: install
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow"

test-all: install
	$(BIN)/pytest -n 2 --dist loadgroup

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: requirements.txt setup.py pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt
	@touch $@

# mypy can follow only a strict editable install, which links each file and so is redone when files come or go.
$(LINKED): $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps -e . --config-settings editable_mode=strict
	@rm -f $(VENV)/linked-*
	@touch $@
