PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# CORPUS names a copy of Tiny Shakespeare. Without it, demo generates its text and reproduce downloads the real one.
DEMO := runs/demo$(if $(CORPUS),-shakespeare)
TEXT := $(if $(CORPUS),corpus=shakespeare corpus.path=$(CORPUS))
# bfloat16 is several times faster on a CPU that has it, and far slower on any other.
NATIVE_BF16 = $(shell grep -sE -m1 -o 'avx512_bf16|amx_bf16' /proc/cpuinfo)
PRECISION = $(if $(NATIVE_BF16),hf.dtype=bfloat16,hf.dtype=float32 hf.memory_mb=1024)

.PHONY: demo test check compare gpu-check bench rehearse reproduce real

demo: .venv/.installed
	$(BIN)/python train.py -m mode=thinking,nonthinking hydra/launcher=joblib out=$(DEMO) $(TEXT) $(ARGS)
	$(BIN)/python analyze.py run=$(DEMO)

test: .venv/.installed
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

check: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Whether OTHER, by default the working tree, gives the numbers that BASE gives. CASES is as in 'counting:heads boxes'.
compare: .venv/.installed
	$(BIN)/python scripts/compare.py $(or $(BASE),HEAD) $(if $(OTHER),--other $(OTHER)) $(foreach case,$(CASES),'$(case)')

bench: .venv/.installed
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.training_step
	$(BIN)/python -m benchmarks.head_sweep
	$(BIN)/python -m benchmarks.shared_prefix
	$(BIN)/python -m benchmarks.writing
	$(BIN)/python -m benchmarks.long_context
	$(BIN)/python -m benchmarks.path_patching

gpu-check: .venv/.installed
	$(BIN)/python -m benchmarks.gpu_check
	TOYLAB_GPU=1 $(BIN)/python -m pytest tests/subject/test_writing.py

# The manual's commands for pretrained models, on narrow random ones. ARGS='-k gemma' picks some.
rehearse: .venv/.installed
	TOYLAB_REHEARSE=1 $(BIN)/python -m pytest --numprocesses 2 tests/test_rehearsal.py $(ARGS)

# Stop it at any time, and run it again to go on.
reproduce: .venv/.installed
	$(BIN)/python train.py -m mode=thinking,nonthinking experiment=paper out=runs/paper $(TEXT) $(ARGS)
	$(BIN)/python analyze.py run=runs/paper

# It downloads SmolLM2-1.7B-Instruct, which is 3.4 GB.
real: .venv/.installed
	$(BIN)/python analyze.py hf=smollm2-1.7b $(PRECISION) study=heads 'mode=[nonthinking,bullet]' trace=gold \
		'task.lengths=[160]' 'task.counts=[4]' task.seeds=36 task.selection_seeds=6 out=runs/real $(ARGS)

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@
