# Each target does its own set-up, in .venv. It needs Rust, a C compiler and Python.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(CURDIR)/.venv
export PYO3_PYTHON := $(BIN)/python

.PHONY: demo test lint format bench build

demo: build
	$(BIN)/shardwell run --servers 2 examples/movielens.py

test: build .venv/dev
	cargo test --locked --workspace --exclude shardwell-python
	$(BIN)/pytest

lint: .venv/dev
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: .venv/dev
	cargo fmt --all
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: build .venv/dev $(foreach peer,torch paddle dgl deepgnn,.venvs/$(peer)/done)
	$(BIN)/python -m bench $(ONLY)

build: .venv/demo
	$(BIN)/maturin develop --locked --release --uv

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/demo .venv/dev: pyproject.toml | .venv/bin/uv
	$(BIN)/uv pip install --compile-bytecode --group $(@F)
	touch $@

# The peers' pins conflict, so each has an environment of its own.
.venvs/%/done: bench/peers/requirements-%.txt | .venv/bin/uv
	$(PYTHON) -m venv --without-pip $(@D)
	$(BIN)/uv pip install --compile-bytecode --python $(@D)/bin/python -r $<
	touch $@

# Servers that some tests run against, and skip without. It needs micromamba.
.venvs/services/done:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge minio-server
	touch $@
