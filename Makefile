# Each target installs what it needs into .venv. To use an environment of your own as it is,
# name it: `make test VENV=path/to/env`. ARGS goes to the command: `make test ARGS="-k loop"`.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The ends of the supported range: a version, which uv finds or fetches, or an interpreter's path.
LOWEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.14
LOWEST_VENV ?= .venv-lowest
NEWEST_VENV ?= .venv-newest
CORPUS_VENV ?= .venv-corpus
FRAMEWORKS_VENV ?= .venv-frameworks
PYMC_VENV ?= .venv-pymc
UV := .venv-uv/bin/uv
WITHOUT_FRAMEWORKS := -m "not frameworks" --ignore tests/api/frameworks
# Packages are installed uncompiled, so without a cache each process would compile SymPy again.
unexport PYTHONDONTWRITEBYTECODE

ifeq ($(VENV),.venv)
extra = .venv/installed-$(1)
has_frameworks = $(if $(ARGS),,yes)
endif

.PHONY: help demo test test-lowest test-newest fuzz lint format types supported bench scaling \
	test-frameworks pymc science corpus wheel-check install-lowest install-newest

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1: /p' Makefile

demo: $(call extra,demo) ## train a small network on the digits
	"$(BIN)/python" examples/digits.py

test: $(call extra,dev) ## run the tests
	"$(BIN)/python" -m pytest -n 2 $(if $(has_frameworks),$(WITHOUT_FRAMEWORKS)) $(ARGS)
	$(if $(has_frameworks),$(MAKE) test-frameworks)

test-frameworks: $(FRAMEWORKS_VENV)/installed-frameworks ## test inside PyTorch, JAX and PyTensor
	FRAMEWORKS=required "$(FRAMEWORKS_VENV)/bin/python" -m pytest -n 2 --dist loadfile -m frameworks \
		tests/api/frameworks tests/api/test_docstrings.py tests/test_docs.py \
		tests/test_notebooks.py $(ARGS)

pymc: $(PYMC_VENV)/installed-pymc ## sample an ODE model's parameters with PyMC
	"$(PYMC_VENV)/bin/python" examples/pymc_ode.py $(ARGS)

test-lowest: install-lowest ## run the tests on the oldest Python and the floors in pyproject.toml
	$(MAKE) test VENV="$(LOWEST_VENV)"

test-newest: install-newest ## run the tests on the newest Python and packages
	$(MAKE) test VENV="$(NEWEST_VENV)"

# The floors of what users install become constraints; the test tools are the newest that fit them.
install-lowest: | $(UV)
	$(UV) venv --quiet --allow-existing --python "$(LOWEST_PYTHON)" "$(LOWEST_VENV)"
	$(UV) pip compile pyproject.toml --extra native --extra dask --extra notebook --quiet --no-deps \
		--resolution lowest-direct --python "$(LOWEST_VENV)" --upgrade -o "$(LOWEST_VENV)/floors.txt"
	$(UV) pip install --quiet --python "$(LOWEST_VENV)" -c "$(LOWEST_VENV)/floors.txt" -e ".[dev]"

install-newest: | $(UV)
	$(UV) venv --quiet --allow-existing --python "$(NEWEST_PYTHON)" "$(NEWEST_VENV)"
	$(UV) pip install --quiet --python "$(NEWEST_VENV)" --upgrade -e ".[dev]"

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

science: $(call extra,bench) ## time the workloads that call SciPy, and race on two ODEs
	"$(BIN)/python" -m benchmarks.science $(ARGS)

scaling: $(call extra,bench) ## measure how compile time and memory grow
	"$(BIN)/python" -m benchmarks.scaling $(ARGS)

corpus: $(CORPUS_VENV)/installed ## check unchanged functions of published packages
	"$(CORPUS_VENV)/bin/python" -m benchmarks.corpus $(ARGS)

$(CORPUS_VENV)/installed: pyproject.toml benchmarks/corpus/requirements.txt
	$(PYTHON) -m venv "$(CORPUS_VENV)"
	"$(CORPUS_VENV)/bin/python" -m pip install --quiet --no-compile --editable . \
		--requirement benchmarks/corpus/requirements.txt
	touch $@

wheel-check: ## build a wheel, install it elsewhere and compute a gradient
	PYTHON="$(PYTHON)" .ci/check-wheel

.venv/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"gradsmith needs Python 3.11 or later; name one with: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

.venv/installed-%: pyproject.toml | .venv/bin/pip
	.venv/bin/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

# PyTensor holds llvmlite back, so these extras go in environments of their own, on top of .venv.
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(FRAMEWORKS_VENV)/installed-frameworks $(PYMC_VENV)/installed-pymc: .venv/installed-dev
	.venv/bin/python -m venv --without-pip "$(@D)"
	.venv/bin/python $(SITE_PACKAGES) > "$$("$(@D)/bin/python" $(SITE_PACKAGES))/base.pth"
	"$(@D)/bin/python" -m pip install --quiet --no-compile --editable ".[$(@F:installed-%=%)]"
	touch $@
