# mypy: disable-error-code="import-untyped"
"""The card and the software that `make gpu` finds, or why it cannot run on them."""

import importlib
import platform
import sys
import time
from pathlib import Path

import importlib_metadata
import numpy as np
import torch

import kernel_core as kc

from .processes import Place


def find_card(index: int) -> tuple[Place, dict[str, str], int]:
    """Where to run, its description, and its free memory."""
    name = "rocm" if torch.version.hip else "cuda"
    backend = next(each for each in kc.backends() if each.name == name)
    if not backend.available:
        sys.exit(f"make gpu: {backend.reason}. Without a card, try GPU_OPTIONS='--interpret sm_90'.")
    if not 0 <= index < torch.cuda.device_count():
        sys.exit(f"make gpu: there is no card {index}; torch finds {torch.cuda.device_count()}, counted from 0.")
    device = kc.explain("softmax", kc.TensorSpec((1,), device=f"cuda:{index}")).call.device
    card = {"card": torch.cuda.get_device_name(index), "architecture": str(device.arch), "backend": name}
    card["runtime"] = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return Place(name, f"cuda:{index}"), card, torch.cuda.mem_get_info(index)[0]


def software(*, interpreting: bool) -> dict[str, str]:
    try:
        import triton
    except (ImportError, OSError) as error:
        sys.exit(f"make gpu: Triton cannot be imported ({error}); install the version that your torch requires.")
    if interpreting and _release(triton.__version__) < (3, 7) and _release(np.__version__) >= (2, 4):
        sys.exit(
            f"make gpu: --interpret cannot run with Triton {triton.__version__} and NumPy {np.__version__}. That "
            "interpreter turns arrays of one element into integers, which NumPy refuses from 2.4 on. Use NumPy below "
            "2.4, or Triton 3.7 or later. A run on a card needs neither."
        )
    versions = {"kernel-core": kc, "torch": torch, "Triton": triton, "NumPy": np}
    listed = ", ".join(f"{name} {module.__version__}" for name, module in versions.items())
    return {
        "software": f"{listed}, Python {platform.python_version()}",
        "plugins": f"{', '.join(sorted(each.name for each in kc.backends()))}, found by {importlib_metadata.__name__}",
        "the core's C extensions": _extensions(),
        "date": time.strftime("%Y-%m-%d"),
    }


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(each) for each in version.split(".")[:2])


def _extensions() -> str:
    package = Path(kc.__file__).parent
    try:
        for source in package.rglob("*.c"):
            importlib.import_module(".".join(source.relative_to(package.parent).with_suffix("").parts))
    except ImportError as error:
        return f"not built ({error}), so calls take more host time than they need"
    return "built"
