PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PARALLEL := --numprocesses 2 --dist worksteal
# On a machine without a GPU, they run on a simulated one.
CUDA_TESTS := $(BIN)/python -m tests.simulated_cuda -m pytest $(PARALLEL) -m cuda
# pytest exits with 5 if ARGS leave it no test.
MAY_CHOOSE_NONE = $(if $(ARGS),|| test $$? = 5)

QUICK := tests/schedules tests/layout/test_placement.py tests/optim/test_clipping.py tests/data/test_formats.py \
	tests/model/ops/test_attention.py \
	tests/model/test_tensor_shard.py tests/link/test_what_crosses.py \
	tests/trainer/test_invariant.py::test_any_norm_under_any_layout

.PHONY: run test test-all test-quick test-cuda gpu-check lint format install

run: $(INSTALLED)
	$(BIN)/python run.py +exp=ldt_sft $(ARGS)

test: lint
	$(BIN)/pytest $(PARALLEL) -m 'not cuda' $(ARGS)
	$(CUDA_TESTS) --rotate 4 $(ARGS) $(MAY_CHOOSE_NONE)

test-all: lint
	$(BIN)/pytest $(PARALLEL) -m 'not cuda' --all $(ARGS)
	$(CUDA_TESTS) --all $(ARGS) $(MAY_CHOOSE_NONE)

test-quick: lint
	$(BIN)/pytest $(QUICK) $(ARGS)

test-cuda: $(INSTALLED)
	$(CUDA_TESTS) $(ARGS)

# It installs nothing, so that it needs no network. Without .venv, it takes the Python that is active.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m experiments.gpu.check $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
