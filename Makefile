# Every target does its own set-up, in .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin
GCLOUD := .cache/gcloud
INSTALL := $(BIN)/pip install --quiet --constraint vit_jax/launch/constraints.txt
PYTEST := $(BIN)/pytest -q -rfEs -n 2 --dist loadfile

.PHONY: quickstart test test-all tpu-compiler lint clean

quickstart: .venv/.installed
	$(BIN)/vit-jax train --config=quickstart --workdir=runs/quickstart
	@echo "(Run 'source .venv/bin/activate' first, to put vit-jax on your PATH.)"

test: .venv/.installed-dev
	@$(MAKE) --no-print-directory tpu-compiler || echo "WARNING: libtpu did not install, so the TPU compiler's tests are SKIPPED."
	$(PYTEST) -m "not slow"

test-all: .venv/.installed-dev tpu-compiler $(GCLOUD)/bin/gcloud
	$(PYTEST)

# libtpu is built for x86 Linux alone.
tpu-compiler: $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),.venv/.installed-tpu)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv .cache build dist *.egg-info

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vit-jax needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: setup.py vit_jax/launch/constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: setup.py vit_jax/launch/constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch .venv/.installed $@

.venv/.installed-tpu: .venv/.installed-dev
	$(INSTALL) "jax[tpu]"
	touch $@

$(GCLOUD)/bin/gcloud:
	@command -v micromamba >/dev/null || { echo "The launcher's tests install gcloud with micromamba; install that first."; exit 1; }
	micromamba create --yes --quiet --prefix $(abspath $(GCLOUD)) --channel conda-forge google-cloud-sdk
