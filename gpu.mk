# `make gpu` checks and times the GPU kernels with the torch, Triton and NumPy of $(PYTHON). It installs nothing there,
# and needs no network. docs/gpu.md has the details.
GPU_WORK ?= build/gpu
GPU_REPORT ?= gpu-report.md
GPU_OPTIONS ?=
GPU_PROJECTS := . $(addprefix plugins/,cpu_ref triton_kernels cuda rocm)
GPU_PACKAGES = $(abspath $(GPU_WORK))/packages
# Torch itself may come by way of PYTHONPATH, as with a cluster's modules.
GPU_PATH = $(CURDIR)/plugins/triton_kernels$${PYTHONPATH:+:$$PYTHONPATH}

.PHONY: gpu

# Nothing of an earlier build may be tested in place of this one.
gpu:
	rm -rf "$(GPU_PACKAGES)"
	PYTHONPATH="$(GPU_PATH)" $(PYTHON) -P -m gpu_check.staging "$(GPU_PACKAGES)" $(GPU_PROJECTS)
	PYTHONPATH="$(GPU_PACKAGES):$(GPU_PATH)" $(PYTHON) -P -m gpu_check --report "$(GPU_REPORT)" $(GPU_OPTIONS)
