PYTHON ?= python3
BIN := .venv/bin
LOCKED := --constraint requirements.lock --build-constraint requirements.lock

.PHONY: demo test stress release cluster lint bench gpu lock

demo: .venv/installed
	$(BIN)/ensbench demo

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal

# Kills training and evaluation at random moments.
stress: .venv/installed
	$(BIN)/pytest -q -rP tests/stress

# Installs the last commit from a wheel and from git, and runs the demo and the manual's slower commands.
release: .venv/installed
	$(BIN)/pytest -q tests/release

# Starts and stops two hosts in network namespaces and a one-node Slurm.
# It needs root, and Debian's slurm-wlm, munge and iproute2.
cluster: .venv/installed
	$(BIN)/pytest -q tests/cluster

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/pip install --quiet $(LOCKED) --editable '.[bench]'
	$(BIN)/python -m benchmarks $(JOBS)

# Uses the Python that is already there, since a GPU node often has its own torch and no network.
# It needs our dependencies, pytest, timm, laplace-torch and bensemble.
gpu:
	$(PYTHON) -m pytest -q tests/test_cuda.py
	$(PYTHON) -m benchmarks --device cuda $(JOBS)

# Rewrites requirements.lock with the latest release of every package, resolved in a new .venv.
lock:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	echo '# Written by `make lock`. pip reads it as constraints, so a platform installs only the packages that it needs.' > .venv/lock
	$(BIN)/pip list --format freeze --exclude ensbench --exclude pip >> .venv/lock
	mv .venv/lock requirements.lock
	touch .venv/installed

# compileall uses every core, where pip would use one. As in pip, a dependency's file that does not compile is skipped.
.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile $(LOCKED) --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j 0 .venv/lib ensbench || true
	touch $@
