PYTHON ?= python3
BIN := .venv/bin
VERSION := $(shell $(PYTHON) -c 'import platform; print(platform.python_version())')
SOURCES := $(sort $(shell find api data nets envs algos runtime experiments -name '*.py'))
INSTALLED := .venv/installed-$(VERSION)
LINKED := .venv/linked-$(firstword $(shell echo $(SOURCES) | cksum))

.PHONY: install demo test test-slow test-all lint

install: $(LINKED)

demo: install
	$(BIN)/offrl demo

test: install
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow"

test-slow: install
	$(BIN)/pytest -n 2 --dist loadgroup -m slow

test-all: test test-slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(INSTALLED): requirements.txt setup.py pyproject.toml
	@test "$$($(BIN)/python -V 2>&1)" = "Python $(VERSION)" || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet -r requirements.txt
	@touch $@

# mypy can follow only a strict editable install, which links each file and so is redone when files come or go.
$(LINKED): $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps -e . --config-settings editable_mode=strict
	@rm -f .venv/linked-*
	@touch $@
