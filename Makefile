# Each target does its own set-up in .venv. It needs Python 3.10 or later and a C++20 compiler; with nvcc on PATH, the
# CUDA back end is built too. ARGS goes to `latentkv bench` or pytest, and CMAKE_ARGS to CMake.
PYTHON ?= python3
VENV ?= .venv
BUILD := build/release
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

CONFIGURE = $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python
C_SOURCES = $(shell find include src tests examples -regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\)')

.PHONY: bench test lint format build clean
.PRECIOUS: $(VENV)/has-%
.NOTPARALLEL:

bench: $(VENV)/has-bench build
	$(BIN)/latentkv bench $(ARGS)

test: $(VENV)/has-test build
	@if [ -x $(BUILD)/tests/cpp/latentkv_tests ]; then $(BIN)/ctest --test-dir $(BUILD) --output-on-failure; \
	else echo "Skipping the C++ tests: GoogleTest is not installed (Debian: libgtest-dev)."; fi
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/has-lint
	@$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(CONFIGURE) -B build/lint -DLATENTKV_CUDA=OFF -DLATENTKV_EMULATOR=$(if $(filter x86_64,$(shell uname -m)),ON,OFF)
	bash .ci/tidy build/lint

format: $(VENV)/has-lint
	$(BIN)/clang-format -i $(C_SOURCES)
	$(BIN)/ruff format .

# The C++ tests are built only where they are to be run.
build: $(VENV)/has-bench
	$(CONFIGURE) -B $(BUILD) -DLATENTKV_TESTS=$(if $(filter test,$(MAKECMDGOALS)),ON,OFF) $(CMAKE_ARGS)
	$(BIN)/cmake --build $(BUILD)

clean:
	rm -rf build dist python/latentkv/lib

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs an extra, and the package as a link to python/, where `make build` puts the libraries.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]' cmake ninja \
	  --config-settings=wheel.cmake=false --config-settings=editable.mode=inplace
	touch $@
