# Each target installs what it needs into .venv. To use an environment of your own as it is,
# name it: `make test VENV=path/to/env`. ARGS goes to the command: `make test ARGS="-k loop"`.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# Packages are installed uncompiled, so without a cache each process would compile SymPy again.
unexport PYTHONDONTWRITEBYTECODE

ifeq ($(VENV),.venv)
extra = .venv/installed-$(1)
endif

.PHONY: help demo test fuzz lint format types supported bench scaling wheel-check

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1: /p' Makefile

demo: $(call extra,demo) ## train a small network on the digits
	"$(BIN)/python" examples/digits.py

test: $(call extra,dev) ## run the tests
	"$(BIN)/python" -m pytest -n 2 $(ARGS)

fuzz: $(call extra,dev) ## run the differential tests on many seeds, from FUZZ_FIRST_SEED on
	FUZZ=long "$(BIN)/python" -m pytest -n 2 tests/fuzz $(ARGS)

lint: $(call extra,dev) ## check style, formatting and the import layers
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/python" .ci/staged.py "$(BIN)/lint-imports" --no-cache --no-logo

format: $(call extra,dev) ## fix what ruff can
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .

types: $(call extra,dev) ## type-check the source
	"$(BIN)/python" .ci/staged.py "$(BIN)/mypy" --cache-dir "$(CURDIR)/.mypy_cache" -p gradsmith

supported: $(call extra,dev) ## rewrite docs/supported.md from the code
	"$(BIN)/python" docs/write_supported.py

bench: $(call extra,bench) ## time the workloads beside other tools
	"$(BIN)/python" -m benchmarks.compare $(ARGS)

scaling: $(call extra,bench) ## measure how compile time and memory grow
	"$(BIN)/python" -m benchmarks.scaling $(ARGS)

wheel-check: ## build a wheel, install it elsewhere and compute a gradient
	PYTHON="$(PYTHON)" .ci/check-wheel

.venv/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"gradsmith needs Python 3.11 or later; name one with: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | .venv/bin/pip
	.venv/bin/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
