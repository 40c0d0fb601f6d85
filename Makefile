# Every target sets up what it needs in .venv. It takes Python 3.11+ and a C++17 compiler.
PYTHON ?= python3
VENV ?= .venv
REQUIREMENTS ?= requirements-demo.txt
BIN := $(VENV)/bin
PACKAGES := . plugins/cpu_ref plugins/cpu_simd plugins/onednn plugins/triton_kernels plugins/cuda plugins/rocm plugins/liger
SIMD_SOURCES := $(wildcard plugins/cpu_simd/*.cmake plugins/cpu_simd/CMakeLists.txt) $(shell find plugins/cpu_simd/csrc -type f)
# These packages are not on PyPI, and must not be looked for there. With build isolation, each build starts from nothing.
INSTALL := $(BIN)/python -m pip install -q --no-deps --no-build-isolation
# Spinning OpenMP threads would starve the other workers.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n auto --maxprocesses 4
QUICK := not slow and not emulated and not release

.PHONY: demo test lint test-slow test-emulated test-release test-oldest test-newest test-core test-triton dist bench bench-models bench-peers clean

demo: $(VENV)/.packages
	$(BIN)/python examples/demo.py

test: lint
	$(PYTEST) --dist worksteal -m "$(QUICK)"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Installs, trained models, full conformance, the manual's examples, the benchmarks and long compilations.
test-slow: $(VENV)/.dev
	$(PYTEST) --dist worksteal -m slow

# Other CPUs under qemu, sanitizers, Triton's interpreter and its compilers. CONTRIBUTING.md names the tools.
test-emulated: $(VENV)/.dev
	$(PYTEST) --dist loadgroup -m emulated

# Wheels, source archives, a git URL and the README's lines, each installed in a clean environment.
test-release: $(VENV)/.dev
	$(PYTEST) --dist loadgroup -m release

# Each in an environment of its own, and with its own folder for CMake, which remembers the tools that it found. The
# core's extensions in the source tree are shared: they use nothing of torch or NumPy.
# Python compiles only the modules that the tests import, which takes less time than pip's compiling of all.
ON = VENV=$(VENV)-$(1) REQUIREMENTS=requirements-$(1).txt SKBUILD_BUILD_DIR=build/$(1) PIP_COMPILE=0 PYTHONDONTWRITEBYTECODE=

test-oldest:
	$(MAKE) $(call ON,oldest) test-core test-triton

test-newest:
	$(MAKE) $(call ON,newest) test-core

# The parts of those two, on whatever $(VENV) has.
test-core: $(VENV)/.packages
	$(BIN)/python -m pip list --format freeze | grep -E '^(numpy|torch|transformers|triton)=='
	$(PYTEST) --dist worksteal -m "$(QUICK)" tests

test-triton: $(VENV)/.packages
	PYTHONPATH="$(CURDIR)/plugins/triton_kernels" $(PYTEST) --dist worksteal plugins/triton_kernels/tests/quick_cases.py \
		"plugins/triton_kernels/tests/test_compiled.py::test_every_kernel_compiles_and_fits[sm_90]"

dist: $(VENV)/.dev
	for package in $(PACKAGES); do $(BIN)/python -m build --outdir dist $$package || exit; done

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.ops
	$(BIN)/python -m benchmarks.onednn
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.profiles
	$(BIN)/python -m benchmarks.conformance
	$(BIN)/python -m benchmarks.gpu_host

bench-models: $(VENV)/.llama
	$(BIN)/python -m benchmarks.models
	$(BIN)/python -m benchmarks.decoders
	$(BIN)/python -m benchmarks.mixtures
	$(BIN)/python -m benchmarks.quantizing
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.lora
	$(BIN)/python -m benchmarks.loss
	$(BIN)/python -m benchmarks.handmade

bench-peers: $(VENV)/.dev
	$(BIN)/python -m pip install -q -r requirements-peers.txt
	$(BIN)/python -m benchmarks.encoders
	$(BIN)/python -m benchmarks.seq2seq

clean:
	rm -rf $(VENV) $(VENV)-oldest $(VENV)-newest build dist plugins/*/build

$(VENV)/.demo: $(REQUIREMENTS) requirements-base.txt requirements-test.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -r $(REQUIREMENTS)
	touch $@

$(VENV)/.simd: $(VENV)/.demo plugins/cpu_simd/pyproject.toml $(SIMD_SOURCES)
	$(INSTALL) -e plugins/cpu_simd
	touch $@

$(VENV)/.packages: $(VENV)/.demo $(addsuffix /pyproject.toml,$(PACKAGES)) $(wildcard kernel_core/*/*.[ch]) | $(VENV)/.simd
	$(INSTALL) $(addprefix -e ,$(filter-out plugins/cpu_simd,$(PACKAGES)))
	touch $@

$(VENV)/.dev: requirements-dev.txt requirements-test.txt | $(VENV)/.packages
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	touch $@

# From source, for this CPU's own instructions. It takes ten minutes or more.
$(VENV)/.llama: $(VENV)/.dev
	CMAKE_ARGS="-DGGML_NATIVE=ON" $(BIN)/python -m pip install -q --no-binary llama-cpp-python llama-cpp-python==0.3.38 gguf
	touch $@

include gpu.mk
