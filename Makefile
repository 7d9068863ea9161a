# Each target does its own set-up in .venv. It needs Python 3.10 or later and a C++20 compiler; with nvcc on PATH, the
# CUDA back end is built too, and with clang++-22 the AMD one. ARGS goes to `latentkv bench` or pytest, and CMAKE_ARGS to CMake.
PYTHON ?= python3
VENV ?= .venv
WHEELS ?= dist
BUILD := build/release
VLLM_VENV := build/vllm$(VLLM)
SGLANG_VENV := build/sglang
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

CONFIGURE = $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python
UNBUILT := --config-settings=wheel.cmake=false --config-settings=editable.mode=inplace
X86 = $(filter x86_64,$(shell uname -m))
C_SOURCES = $(shell find include src tests examples -regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\|hip\)')

.PHONY: bench test test-vllm test-sglang lint format build wheel clean
.PRECIOUS: $(VENV)/has-%
.NOTPARALLEL:

bench: $(VENV)/has-bench build
	$(BIN)/latentkv bench $(ARGS)

test: $(VENV)/has-test build
	@if [ -x $(BUILD)/tests/cpp/latentkv_tests ]; then $(BIN)/ctest --test-dir $(BUILD) --output-on-failure; \
	else echo "Skipping the C++ tests: GoogleTest is not installed (Debian: libgtest-dev)."; fi
	$(BIN)/python -m pytest $(ARGS)

# vLLM pins its own PyTorch, so it has an environment of its own. VLLM=0.32.0 picks a release.
test-vllm: build
	$(BIN)/python -m pip install --quiet --upgrade uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VLLM_VENV)
	$(BIN)/uv pip install --quiet --system-certs --python $(VLLM_VENV) --upgrade-package vllm --upgrade-package transformers \
	  --editable '.[vllm]' $(if $(VLLM),vllm==$(VLLM)) pytest pytest-xdist $(UNBUILT)
	$(VLLM_VENV)/bin/python -m pytest tests/adapters/test_vllm*.py tests/engines $(ARGS)

# So does SGLang. Its GPU kernels are left out. The release is the one that its extra pins.
test-sglang: build
	$(BIN)/python -m pip install --quiet --upgrade uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(SGLANG_VENV)
	$(BIN)/uv pip install --quiet --system-certs --python $(SGLANG_VENV) --requirements tests/engines/sglang_requirements.txt \
	  --editable . pytest pytest-xdist $(UNBUILT)
	$(BIN)/uv pip install --quiet --system-certs --python $(SGLANG_VENV) --no-deps \
	  $(shell grep -o 'sglang==[0-9a-z.]*' pyproject.toml) compressed-tensors==0.18.0 xgrammar==0.2.9
	$(SGLANG_VENV)/bin/python -m pytest --dist=loadgroup tests/engines/test_sglang_*.py $(ARGS)

lint: $(VENV)/has-lint
	@$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(CONFIGURE) -B build/lint -DLATENTKV_CUDA=OFF -DLATENTKV_EMULATOR=$(if $(X86),ON,OFF) \
	  -DLATENTKV_EXECUTOR=$(if $(and $(X86),$(shell command -v clang++-22),$(shell command -v llvm-objdump-22)),ON,OFF)
	bash .ci/tidy build/lint

format: $(VENV)/has-lint
	$(BIN)/clang-format -i $(C_SOURCES)
	$(BIN)/ruff format .

# The C++ tests are built only where they are to be run.
build: $(VENV)/has-bench
	$(CONFIGURE) -B $(BUILD) -DLATENTKV_TESTS=$(if $(filter test,$(MAKECMDGOALS)),ON,OFF) $(CMAKE_ARGS)
	$(BIN)/cmake --build $(BUILD)

# libgomp stays out, since a second OpenMP's threads would compete with PyTorch's for the cores.
wheel: $(VENV)/has-wheel
	rm -rf build/unaudited
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/unaudited --config-settings=build-dir=build/wheel .
	$(BIN)/auditwheel repair --exclude libgomp.so.1 --wheel-dir $(WHEELS) build/unaudited/*.whl

clean:
	rm -rf build dist python/latentkv/lib

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs an extra, and the package as a link to python/, where `make build` puts the libraries.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]' cmake ninja $(UNBUILT)
	touch $@
