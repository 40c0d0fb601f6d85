# Every target sets up what it needs in .venv. It takes Python 3.11+ and a C++17 compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := . plugins/cpu_ref plugins/cpu_simd plugins/triton_kernels plugins/cuda plugins/rocm
NATIVE := kernel_core/_calling/_key.c $(shell find plugins/cpu_simd -name build -prune -o \( -name '*.cpp' -o -name '*.h' -o -name CMakeLists.txt \) -print)

.PHONY: demo test lint bench clean

demo: $(VENV)/.packages
	$(BIN)/python examples/demo.py

test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.ops
	$(BIN)/python -m benchmarks.overhead

clean:
	rm -rf $(VENV) build plugins/*/build

$(VENV)/.demo: requirements-demo.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -r requirements-demo.txt
	touch $@

# --no-deps: these packages are not on PyPI, and must not be looked for there.
$(VENV)/.packages: $(VENV)/.demo $(addsuffix /pyproject.toml,$(PACKAGES)) $(NATIVE)
	$(BIN)/python -m pip install -q --no-deps $(addprefix -e ,$(PACKAGES))
	touch $@

$(VENV)/.dev: requirements-dev.txt $(VENV)/.packages
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	touch $@

include gpu.mk
