# `make gpu` checks and times the GPU kernels with the torch, Triton and NumPy of $(PYTHON), and installs nothing there.
# It needs no network once `make gpu-wheels` has run, on any machine. docs/gpu.md has the details.
GPU_WHEELS ?= build/gpu-wheels
GPU_WORK ?= build/gpu
GPU_REPORT ?= gpu-report.md
GPU_OPTIONS ?=
GPU_PLUGINS := cpu_ref triton_kernels cuda rocm
# Torch itself may come by way of PYTHONPATH, as with a cluster's modules.
GPU_PATH = $(abspath $(GPU_WORK))/site$${PYTHONPATH:+:$$PYTHONPATH}

.PHONY: gpu gpu-wheels

# The packages are built from copies, so that nothing of an earlier build is tested in their place.
gpu: | $(GPU_WHEELS)
	rm -rf "$(GPU_WORK)/site" "$(GPU_WORK)/packages" "$(GPU_WORK)/source"
	mkdir -p "$(GPU_WORK)/source/core"
	for wheel in "$(GPU_WHEELS)"/*.whl; do $(PYTHON) -m zipfile -e "$$wheel" "$(GPU_WORK)/site" || exit; done
	tar -c --exclude='*.so' kernel_core pyproject.toml setup.py README.md LICENSE | tar -x -C "$(GPU_WORK)/source/core"
	tar -c -C plugins --exclude=build --exclude='*.egg-info' $(GPU_PLUGINS) | tar -x -C "$(GPU_WORK)/source"
	PYTHONPATH="$(GPU_PATH)" $(PYTHON) -m pip --isolated install -q --disable-pip-version-check --no-index --no-deps \
		--no-build-isolation --no-compile --target "$(GPU_WORK)/packages" "$(abspath $(GPU_WORK))"/source/*
	PYTHONPATH="$(abspath $(GPU_WORK))/packages:$(CURDIR)/plugins/triton_kernels:$(GPU_PATH)" \
		$(PYTHON) -P -m gpu_check --report "$(GPU_REPORT)" $(GPU_OPTIONS)

gpu-wheels: | $(GPU_WHEELS)

# Pure Python, about 6 MB: they serve any machine. setuptools takes the machine's `packaging` before its own, and fails
# on an old one.
$(GPU_WHEELS):
	rm -rf "$@.part"
	$(PYTHON) -m pip download -q --disable-pip-version-check --only-binary :all: --platform any --python-version 3.11 \
		-d "$@.part" "importlib-metadata>=6" "pluggy>=1.3" "rich>=13" "setuptools>=77" "packaging>=24.2" pip
	mv "$@.part" "$@"
