PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# CORPUS names a copy of Tiny Shakespeare. Without it, demo generates its text and reproduce downloads the real one.
DEMO := runs/demo$(if $(CORPUS),-shakespeare)
TEXT := $(if $(CORPUS),corpus=shakespeare corpus.path=$(CORPUS))

.PHONY: demo test check gpu-check bench reproduce

demo: .venv/.installed
	$(BIN)/python train.py -m mode=thinking,nonthinking hydra/launcher=joblib out=$(DEMO) $(TEXT) $(ARGS)
	$(BIN)/python analyze.py run=$(DEMO)

test: .venv/.installed
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

check: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m benchmarks.training_step
	$(BIN)/python -m benchmarks.head_sweep
	$(BIN)/python -m benchmarks.shared_prefix
	$(BIN)/python -m benchmarks.long_context
	$(BIN)/python -m benchmarks.path_patching

gpu-check: .venv/.installed
	$(BIN)/python -m benchmarks.gpu_check

# Stop it at any time, and run it again to go on.
reproduce: .venv/.installed
	$(BIN)/python train.py -m mode=thinking,nonthinking experiment=paper out=runs/paper $(TEXT) $(ARGS)
	$(BIN)/python analyze.py run=runs/paper

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@
