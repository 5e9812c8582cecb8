MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PYTHON ?= python3
FLAGS ?=

BIN := .venv/bin
NATIVE := $(wildcard src/rimuru/kernels/native/csrc/* src/rimuru/kernels/native/csrc/*/*)

.PHONY: run test test-newest wheels gpu-check

run: .venv/installed
	$(BIN)/rimuru serve $(MODEL) $(FLAGS)

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the source again.
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -rfEs -n auto --maxprocesses 2 --dist loadfile
	scripts/test_newest.sh

test-newest: .venv/installed
	scripts/test_newest.sh

.venv/installed: pyproject.toml constraints.txt setup.py $(NATIVE)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	@# Torch's CUDA build brings its own Triton. Beside a CPU build, tests interpret and compile with this one.
	$(BIN)/pip show -q triton 2>/dev/null || test "$$(uname)" != Linux || $(BIN)/pip install -q --no-compile triton==3.6.0
	@# On every core, where pip would use one. Some packages ship files that are not meant to compile.
	$(BIN)/python -m compileall -qq -j0 .venv/lib || true
	touch $@

# What a GPU machine with torch, Triton, transformers and pytest still lacks. Run it where there is a network.
wheels:
	$(PYTHON) -m pip download -q -d wheels --only-binary=:all: --python-version $(or $(TARGET_PYTHON),3.12) \
		--platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 --platform manylinux_2_31_x86_64 \
		fastapi uvicorn llguidance jsonschema-rs
	$(PYTHON) -m pip download -q -d wheels --no-deps fla-core==0.6.0 einops gguf

gpu-check:
	scripts/gpu_check.sh $(PARTS)
