# Each target does its own set-up, in .venv. It needs Rust, a C compiler and Python.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(CURDIR)/.venv
export PYO3_PYTHON := $(BIN)/python

.PHONY: demo test test-cold test-gpu lint format soak fuzz bench chart build wheel services

demo: build
	$(BIN)/shardwell run --servers 2 examples/movielens.py

test: build .venv/dev
	cargo test --locked --workspace --exclude shardwell-python --exclude shardwell-fuzz
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests again, on servers that send every row to the disk as soon as no request needs it.
COLD_TESTS := tests/table tests/checkpoint tests/graph tests/job tests/txn tests/replication tests/wal tests/pytorch
test-cold: build .venv/dev
	TEST_COLD=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(COLD_TESTS)

# It needs a CUDA device. `make test` runs the same tests on the CPU.
test-gpu: build .venv/dev
	TEST_DEVICE=cuda $(BIN)/pytest tests/pytorch/test_torch_device.py
	$(BIN)/python -m bench.table.device

lint: .venv/dev
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/python .ci/circles.py
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

format: .venv/dev
	cargo fmt --all
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

soak: build .venv/dev
	SEEDS=100000 cargo test --locked --release -p shardwell-control --test simulation
	$(BIN)/python tests/soak.py

# It needs nightly Rust and cargo-fuzz. The targets' files go to memory, where a sync costs nothing.
FUZZ_SECONDS ?= 600
FUZZ := CARGO_PROFILE_RELEASE_OPT_LEVEL=1 cargo +nightly fuzz run --features link --sanitizer none \
	--debug-assertions --codegen-units 16
fuzz: .venv/dev
	$(BIN)/python fuzz/seed.py
	scratch=$$(mktemp -d -p /dev/shm || mktemp -d) && trap 'rm -rf $$scratch' EXIT && \
	for target in $(or $(ONLY),$(basename $(notdir $(wildcard fuzz/targets/*.rs)))); do \
		TMPDIR=$$scratch $(FUZZ) $$target -- -max_total_time=$(FUZZ_SECONDS) -max_len=8192 \
			-timeout=10 -entropic_scale_per_exec_time=1 || exit; \
	done

bench: build .venv/dev .venvs/pyg-lib $(foreach peer,torch paddle dgl deepgnn flower redis rocksdb,.venvs/$(peer)/done)
	$(BIN)/python -m bench $(ONLY)

chart: .venv/chart
	$(BIN)/python -m bench.table.chart

build: .venv/demo
	$(BIN)/maturin develop --locked --release --uv

wheel: .venv/demo
	rm -rf dist
	$(BIN)/maturin build --locked --release --strip --out dist
	.ci/check-package dist/*.whl

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/demo .venv/chart: pyproject.toml | .venv/bin/uv
	$(BIN)/uv pip install --compile-bytecode --group $(@F)
	touch $@

# TorchRec asks for FBGEMM's CUDA build, in whose place the group has the one for CPUs.
# dp-accounting pins a typing-extensions that is too old for PyTorch.
.venv/dev: pyproject.toml | .venv/bin/uv
	$(BIN)/uv pip install --compile-bytecode --group dev
	$(BIN)/uv pip install --compile-bytecode --no-deps torchrec==1.9.2 dp-accounting==0.7.0
	touch $@

# The peers' pins conflict, so each has an environment of its own.
.venvs/%/done: bench/peers/requirements-%.txt | .venv/bin/uv
	$(PYTHON) -m venv --without-pip $(@D)
	$(BIN)/uv pip install --compile-bytecode --python $(@D)/bin/python -r $<
	touch $@

# The oracle and peer of PyG's loaders, which PyPI lacks. It needs micromamba.
PYG_LIB := python=3.11 pandas pyg-lib=0.4.0 'pytorch=2.7.1=cpu_generic*' pytorch_geometric=2.7.0 pytorch_sparse
.venvs/pyg-lib:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge $(PYG_LIB)

# Programs that some tests run against, and skip without. It needs Debian, root and micromamba.
DEBIAN := chromium etcd-client etcd-server iproute2 libopenmpi-dev libpmix-dev munge openmpi-bin \
	openssl pkg-config redis-tools slurm-client slurmctld slurmd
CONDA := kubernetes-client kubernetes-server minio-server
services: .venvs/pyg-lib
	dpkg --status $(DEBIAN) >/dev/null 2>&1 || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(DEBIAN); }
	micromamba create --yes --quiet --prefix $(CURDIR)/.venvs/services --channel conda-forge $(CONDA)
	@# promtool alone, since installing its package would start a server.
	cd .venvs/services && apt-get download -qq prometheus && dpkg-deb --fsys-tarfile prometheus_*.deb | \
		tar x --strip-components 2 ./usr/bin/promtool && rm prometheus_*.deb
