# mypy: disable-error-code="import-untyped"
"""One start of a Triton kernel, and the binary that Triton builds for it."""

import re
import sysconfig
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

import kernel_core as kc

# Triton raises every error of the driver's as a RuntimeError. These few are about a binary, and all others about the
# device: its memory, its context or a capture.
_DRIVER_ERROR = re.compile(r"Triton Error \[(CUDA|HIP)\]")
_BAD_BINARY = re.compile(r"kernel image|PTX|symbol not found|device function|shared object|too many resources")


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(size: int, least: int = 16) -> int:
    """The smallest that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]  # one for each of the kernel's parameters
    options: dict[str, Any]

    def kind(self) -> Hashable:
        """All that Triton lets a binary assume, so that the binary of one launch can serve another of its kind.

        Triton also builds anew for 64-bit integers and, on AMD, for tensors over 2 GiB. Those binaries assume less.
        """
        assumed = [
            value if parameter.is_constexpr else _assumed(value, not parameter.do_not_specialize)
            for parameter, value in zip(self.kernel.params, self.arguments, strict=True)
        ]
        return self.kernel.fn, *assumed, *self.options.items()

    def binary(self, device: torch.device, arch: str) -> Any:
        """Compiled, or found in Triton's caches, and loaded."""
        try:
            # Triton compiles for the current device, wherever the tensors are.
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                binary = self.kernel.run(*self.arguments, grid=(self.programs,), warmup=True, **self.options)
                if binary.function is None:  # Triton counts it as loaded from when any thread has begun to try
                    binary._init_handles()
        except Exception as error:
            if is_device_fault(error):
                raise
            # No type marks a failed build: compilers, linkers and the driver's loader each raise their own.
            raise kc.KernelUnavailable(
                f"Triton could not build or load a kernel for {arch} ({cause(error)})"
            ) from error
        return binary


def _assumed(value: Any, specialized: bool = True) -> Any:
    if type(value) is int:
        return ("one" if value == 1 else value % 16 == 0) if specialized else int
    if type(value) is tuple:
        return tuple(map(_assumed, value))
    return (value.dtype, value.data_ptr() % 16 == 0) if hasattr(value, "data_ptr") else type(value)


def is_device_fault(error: Exception) -> bool:
    """An earlier kernel's fault comes out of the next call to the driver, and says nothing about this kernel."""
    from_the_driver = _DRIVER_ERROR.search(str(error)) and not _BAD_BINARY.search(str(error))
    return isinstance(error, (torch.AcceleratorError, torch.OutOfMemoryError)) or bool(from_the_driver)


def cause(error: Exception) -> str:
    text = str(error).strip() or "no message"
    if hasattr(error, "cmd") and not Path(sysconfig.get_path("include"), "Python.h").exists():
        text = "its C compiler needs Python.h; install Python's development files"
    elif hasattr(error, "src"):  # it quotes the kernel first
        text = text.splitlines()[-1]
    return f"{type(error).__name__}: {' '.join(text.split()):.300}"


def is_capturing(device: torch.device) -> bool:
    """A check waits for the device, which would ruin a graph that is being captured."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def current_device_and_stream() -> tuple[Callable[[], int], Callable[[int], int]]:
    from triton.runtime import driver

    return driver.active.get_current_device, driver.active.get_current_stream
