# Every target does its own set-up, in .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin
GCLOUD := .cache/gcloud
INSTALL := $(BIN)/pip install --quiet --constraint vit_jax/launch/constraints.txt
PYTEST := $(BIN)/pytest -q -rfEs -n 2 --dist loadfile
# Paths, not a marker: collecting the whole suite would take a third of the time.
QUICK := \
	$(addprefix tests/configs/test_,numbers.py recipes.py references.py sweep_format.py) \
	$(addprefix tests/data/test_,device.py tables.py) \
	$(addprefix tests/evaluation/test_,classes.py ranking.py) \
	tests/extending/test_keys.py \
	tests/models/test_transformers.py::test_matches_the_equations \
	tests/objectives/test_formulas.py \
	tests/training/test_optimizers.py \
	tests/weights/test_google.py

.PHONY: quickstart test test-quick test-all bytecode tpu-compiler lint clean

quickstart: .venv/.installed
	$(BIN)/vit-jax train --config=quickstart --workdir=runs/quickstart
	@echo "(Run 'source .venv/bin/activate' first, to put vit-jax on your PATH.)"

test: .venv/.installed-dev bytecode
	@$(MAKE) --no-print-directory tpu-compiler || echo "WARNING: libtpu did not install, so the TPU compiler's tests are SKIPPED."
	$(PYTEST) -m "not slow"

test-quick: .venv/.installed-dev
	$(PYTEST) -m "not slow" $(QUICK)

test-all: .venv/.installed-dev bytecode tpu-compiler $(GCLOUD)/bin/gcloud
	$(PYTEST)

# Under PYTHONDONTWRITEBYTECODE, every process that a test starts would compile the package again.
bytecode: | $(BIN)/python
	@$(BIN)/python -m compileall -q vit_jax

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
