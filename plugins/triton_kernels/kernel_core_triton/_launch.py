"""The one place where a Triton kernel is started."""

import re
from typing import Any

import torch

import kernel_core as kc

from ._target import Target

# The driver's words for the state of the device, the memory or a capture. Triton raises them all as RuntimeError.
_DEVICE_FAULT = re.compile(
    r"Triton Error \[(CUDA|HIP)\].*(device-side assert|illegal|misaligned|launch fail|timed out|out of memory|captur)"
)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(size: int, least: int = 16) -> int:
    """The smallest that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


def launch(kernel: Any, target: Target, programs: int, first: torch.Tensor, /, *args: Any, **options: Any) -> None:
    """Run `kernel(first, *args)` on the device of `first` and on its current stream, without waiting for it.

    Grids have one axis, because the other two end at 65,535.
    """
    if not programs:
        return
    if programs > target.tuning.most_programs:
        raise kc.KernelUnavailable("the call needs more programs than one launch can hold")
    try:
        # Triton compiles for the current device and takes its stream, wherever the tensors are.
        if first.is_cuda and first.device.index != torch.cuda.current_device():
            with torch.cuda.device(first.device):
                kernel.run(first, *args, grid=(programs,), warmup=False, **options)
        else:
            kernel.run(first, *args, grid=(programs,), warmup=False, **options)
    except Exception as error:
        # An earlier kernel's fault comes out of the next launch, and says nothing about this kernel.
        if isinstance(error, (torch.AcceleratorError, torch.OutOfMemoryError)) or _DEVICE_FAULT.search(str(error)):
            raise
        # No type marks a failed build: compilers, linkers and the driver's loader each raise their own.
        cause = (str(error).strip() or "no message").splitlines()[-1]
        raise kc.KernelUnavailable(
            f"Triton could not build or load a kernel for {target.arch} ({type(error).__name__}: {cause:.300})"
        ) from error
