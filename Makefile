PYTHON ?= python3
BIN := .venv/bin

.PHONY: bench check test lint peers frameworks open-mpi-5 kubernetes actionlint

# Pass flags as in: make bench ARGS="--devices 1,2"
bench: .venv/installed
	@$(BIN)/trainmark bench $(ARGS)

# The quick tier, for between edits: lint, types and the tests that start no framework.
check: lint
	$(BIN)/python -m pytest --numprocesses 2 --quiet tests/unit $(ARGS)

# Tests start over a thousand processes, which would each compile the source where Python keeps no bytecode.
# They often wait for a timeout or a peer, so it takes three at a time to keep two cores busy.
test: .venv/installed-dev
	@$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DALI, TensorFlow, webdataset and TensorBoard, without which the tests against them skip.
peers: .venv/installed-dev
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[peers]"

# Each in an environment of its own, without which its tests skip. Horovod needs Open MPI and Python 3.11.
frameworks: .venv/installed-dev
	for name in tensorflow mindspore jax paddle horovod; do $(BIN)/trainmark setup $$name || exit; done

# Beside the system's Open MPI 4, whose settings differ.
open-mpi-5: | $(BIN)/pip
	test -x .venv/open-mpi-5/bin/mpirun || \
	    micromamba create --yes --quiet --prefix $(CURDIR)/.venv/open-mpi-5 --channel conda-forge openmpi=5

# A control plane for the tests of --launcher kubernetes.
kubernetes: | $(BIN)/pip
	test -x .venv/kubernetes/bin/kube-apiserver || \
	    micromamba create --yes --quiet --prefix $(CURDIR)/.venv/kubernetes --channel conda-forge \
	    kubernetes-server=1.34 kubernetes-client=1.34 etcd

# It checks the workflow in docs/nightly.md.
actionlint: | $(BIN)/pip
	test -x .venv/actionlint/bin/actionlint || \
	    micromamba create --yes --quiet --prefix $(CURDIR)/.venv/actionlint --channel conda-forge actionlint

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("trainmark needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	@$(PYTHON) -m venv .venv

# The installer talks on standard error, which leaves standard output to the result.
.venv/installed: pyproject.toml | $(BIN)/pip
	@echo "Installing trainmark and PyTorch into .venv. The first time takes a few minutes." >&2
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable . >&2
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	@echo "Installing trainmark and its test tools into .venv. The first time takes a few minutes." >&2
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev]" >&2
	@touch $@ .venv/installed
