# You need compilers, and Python 3.11 with its headers and venv. Each target fetches the rest into .venv and build.

PYTHON ?= python3
DEMO_MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
JOBS ?= $(shell nproc)
# The GPU kernels to compile: native (what this machine's GPUs run), all, none, or some of hopper,ampere,portable.
KERNELS ?= $(if $(filter lint,$(MAKECMDGOALS)),all,native)
SANITIZE ?= OFF
FUZZ_CXX ?= clang++
FUZZ_SECONDS ?= 60

BUILD := build/cmake
FUZZ := build/fuzz
DEMO := build/demo/$(notdir $(DEMO_MODEL))-wanda-50
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip
export PATH := $(BIN):$(PATH)
# The CUDA driver maps memory where AddressSanitizer would forbid it.
export ASAN_OPTIONS ?= protect_shadow_gap=0
export UBSAN_OPTIONS ?= print_stacktrace=1

# $(call requirements,KEYS) prints a list of pyproject.toml.
requirements = $(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))$(1), sep="\n")'
# $(call build,ON|OFF) builds the library, the Python module and, with ON, the C++ tests, all in one CMake tree.
build = CMAKE_PREFIX_PATH="$(CURDIR)/build/googletest:$$CMAKE_PREFIX_PATH" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	$(PIP) install --no-build-isolation --no-deps --editable . --config-settings=build-dir=$(BUILD) \
	--config-settings=cmake.define.HALFWEIGHT_TESTS=$(1) --config-settings=cmake.define.HALFWEIGHT_SANITIZE=$(SANITIZE) \
	--config-settings=cmake.define.HALFWEIGHT_KERNELS="$(KERNELS)"
say_what_was_built = sed -n 's/^HALFWEIGHT_BUILT_FOR:INTERNAL=\(.*\)/halfweight is built for \1./p' $(BUILD)/CMakeCache.txt

CXX_FILES = $(shell find $(wildcard examples) include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: help setup install demo build test sanitize-gpu lint lint-python fuzz hip format clean
.NOTPARALLEL:

help:  ## Show this list
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile

setup: .venv/.build build/googletest  ## Only fetch what a build needs

install: .venv/.build  ## Build halfweight and install it in .venv
	$(call build,OFF)
	@$(say_what_was_built)

demo: install  ## Download a small model, prune it to 50% and generate
	@mkdir -p $(dir $(DEMO))
	test -d $(DEMO) || $(BIN)/halfweight prune $(DEMO_MODEL) $(DEMO) --method wanda --sparsity 0.5 --samples 16 --window 256
	$(BIN)/halfweight inspect $(DEMO) | tail -n 6
	$(BIN)/halfweight generate $(DEMO) --prompt "Once upon a time" --max-tokens 48 --temperature 0 \
		--repetition-penalty 1.2

build: setup  ## The same as install, with the C++ tests
	$(call build,ON)
	@$(say_what_was_built)

test: build .venv/.test  ## Run the C++ and Python tests
	OMP_WAIT_POLICY=passive $(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel $(JOBS)
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not gpu"
	$(BIN)/pytest -m gpu

sanitize-gpu:  ## Run GPU tests under compute-sanitizer; TOOLS=memcheck chooses among its tools
	@scripts/sanitize-gpu.sh --check $(TOOLS)
	$(MAKE) build
	scripts/sanitize-gpu.sh $(BUILD) $(TOOLS)

lint: lint-python build  ## Run the formatters' checks, the linters and the type checker
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python scripts/tidy.py $(BUILD) --jobs $(JOBS)

lint-python: .venv/.lint .venv/.test  ## The part of lint that needs no build
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

fuzz: .venv/.build  ## Fuzz the checkpoint and config readers
	$(BIN)/cmake -S . -B $(FUZZ) -G Ninja -DCMAKE_CXX_COMPILER=$(FUZZ_CXX) -DHALFWEIGHT_CUDA=OFF \
		-DHALFWEIGHT_SANITIZE=ON -DHALFWEIGHT_FUZZ=ON
	$(BIN)/cmake --build $(FUZZ) --parallel $(JOBS) --target bytes_fuzzer folder_fuzzer
	for kind in bytes folder; do \
		mkdir -p $(FUZZ)/corpus/$$kind; \
		OMP_NUM_THREADS=1 TMPDIR=/dev/shm $(FUZZ)/bin/$${kind}_fuzzer $(FUZZ)/corpus/$$kind -entropic=0 \
			-max_total_time=$(FUZZ_SECONDS) -timeout=10 -artifact_prefix=$(FUZZ)/$$kind- || exit; \
	done

hip: build  ## Compile and link the GPU back end for AMD, which needs hipcc
	scripts/check-hip.sh $(BUILD) build/hip $(JOBS)

format: .venv/.lint  ## Format all code
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

clean:  ## Remove .venv and build
	rm -rf .venv build

.venv/.build: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON")'
	$(PYTHON) -m venv .venv
	{ $(call requirements,["build-system"]["requires"]); $(call requirements,["project"]["dependencies"]); } | \
		$(PIP) install --quiet --no-compile cmake ninja -r /dev/stdin
	@touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.build
	$(call requirements,["project"]["optional-dependencies"]["$*"]) | $(PIP) install --quiet --no-compile -r /dev/stdin
	@touch $@

# Used only if the system has no GoogleTest.
build/googletest: | .venv/.build
	PYTHON=$(BIN)/python scripts/fetch-googletest.sh $@
