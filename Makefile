PYTHON ?= python3
NEWEST_PYTHON ?= $(PYTHON)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install compare test test-slow test-pretrained test-browser test-packaging lint reference bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

# The paper's base model, with random weights, in all three.
compare: $(INSTALLED)
	$(BIN)/triptych compare

# Downloads no model. Each of the two workers keeps to one core.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# What takes too long for every run.
test-slow: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "slow and not pretrained" --numprocesses 2 --dist loadfile

# Downloads 5 GB of real checkpoints.
test-pretrained: $(INSTALLED)
	$(BIN)/pytest -m pretrained

# Needs Chromium, and says how to get it if there is none.
test-browser: $(INSTALLED)
	$(BIN)/pytest -m browser

# Installs the package with today's dependencies, and runs every command there: as a wheel on this
# Python, and from the last commit on NEWEST_PYTHON, where nothing is pinned (gigabytes of CUDA).
test-packaging: $(INSTALLED)
	NEWEST_PYTHON="$(NEWEST_PYTHON)" $(BIN)/pytest -m packaging

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes docs/reference.md anew, from the signatures and docstrings.
reference: $(INSTALLED)
	$(BIN)/python docs/reference.py

# Options go in ARGS, as in `make bench ARGS=--quick`.
bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)
