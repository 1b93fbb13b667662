# Every target does its own set-up, in .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin
GCLOUD := .cache/gcloud
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: quickstart test test-all lint clean

quickstart: .venv/.installed
	$(BIN)/vit-jax train --config=quickstart --workdir=runs/quickstart
	@echo "(Run 'source .venv/bin/activate' first, to put vit-jax on your PATH.)"

test: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test-all: .venv/.installed-dev $(GCLOUD)/bin/gcloud
	$(PYTEST)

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
	$(BIN)/pip install --quiet --constraint vit_jax/launch/constraints.txt --editable .
	touch $@

.venv/.installed-dev: setup.py vit_jax/launch/constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint vit_jax/launch/constraints.txt --editable ".[dev]"
	touch .venv/.installed $@

$(GCLOUD)/bin/gcloud:
	@command -v micromamba >/dev/null || { echo "The launcher's tests install gcloud with micromamba; install that first."; exit 1; }
	micromamba create --yes --quiet --prefix $(abspath $(GCLOUD)) --channel conda-forge google-cloud-sdk
