# mypy: disable-error-code="import-untyped"
"""Triton's real NVIDIA driver and launchers over a `libcuda.so.1` that runs nothing: all of a launch's host work."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path


def start(folder: Path) -> ctypes.CDLL:
    """From now on, Triton compiles for sm_90 and launches on CPU tensors. It needs a process of its own."""
    library = folder / "libcuda.so.1"
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source], check=True)
    loaded = ctypes.CDLL(str(library), os.RTLD_GLOBAL)
    os.environ |= {"TRITON_LIBCUDA_PATH": str(folder), "KERNEL_CORE_GPU_CHECK": "debug"}

    from triton.backends.nvidia.driver import CudaDriver
    from triton.runtime import driver

    sys.setdlopenflags(os.RTLD_LAZY)  # Triton's modules name functions that they do not call here
    active = CudaDriver()
    active.get_current_device, active.get_current_stream = lambda: 0, lambda _: 0
    active.get_device_capability = lambda _: (9, 0)
    driver.set_active(active)
    return loaded
