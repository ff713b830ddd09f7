WANTED := $(shell cat .python-version)
BIN := .venv/bin
SOURCES := $(sort $(shell find api data nets envs algos runtime experiments -name '*.py'))

# The first candidate that is the wanted version. PYTHON names the only one to try.
OWN_PATH := import sys; assert sys.version.startswith("$(WANTED)."); print(sys._base_executable)
CANDIDATES := $(if $(PYTHON),"$(PYTHON)",python$(WANTED) python3 $(BIN)/python "$$(uv python find $(WANTED) 2>/dev/null)")
FOUND := $(shell for each in $(CANDIDATES); do "$$each" -c '$(OWN_PATH)' 2>/dev/null && break; done)
ifeq ($(FOUND),)
$(error offrl needs Python $(WANTED), and $(if $(PYTHON),PYTHON=$(PYTHON) is not that,none was found). Get it with \
  `uv python install $(WANTED)`, `pyenv install $(WANTED)` or from python.org; PYTHON=/path/to/python names one off the PATH)
endif

# A .venv is stale if it was made in another folder, or if its interpreter is gone or has changed.
MADE := .venv/made-$(firstword $(shell { pwd -P; "$(FOUND)" -VV; } | cksum))
ifneq ($(shell $(BIN)/python -VV 2>/dev/null),$(shell "$(FOUND)" -VV))
.PHONY: $(MADE)
endif
INSTALLED := .venv/installed
LINKED := .venv/linked-$(firstword $(shell echo $(SOURCES) | cksum))

.PHONY: install demo test test-slow test-long test-all lint docs

install: $(LINKED)

demo: install
	$(BIN)/offrl demo

test: install
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow and not long"

test-slow: install
	$(BIN)/pytest -n 2 --dist loadgroup -m "slow and not long"

test-long: install
	$(BIN)/pytest -n 2 --dist loadgroup -m long

test-all: test test-slow test-long

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: install
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

$(MADE):
	"$(FOUND)" -m venv --clear .venv
	@touch $@

$(INSTALLED): $(MADE) requirements.txt setup.py pyproject.toml
	$(BIN)/pip install --quiet -r requirements.txt
	@touch $@

# mypy can follow only a strict editable install, which links each file and so is redone when files come or go.
$(LINKED): $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps -e . --config-settings editable_mode=strict
	@rm -f .venv/linked-*
	@touch $@
