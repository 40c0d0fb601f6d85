"""What all of Liger's kernels need. Liger takes seconds to import, so each kernel imports it when it first runs."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from functools import wraps
from importlib import metadata
from math import prod
from typing import Any

import torch
from torch import Tensor

import kernel_core as kc

Tensors = tuple[Any, ...]  # with None in the place of those that a call lacks

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
WIDEST = 65_536  # a program holds a whole row
_MOST_ROWS = 2**22 - 1  # a program for each row, of up to 1,024 threads, which AMD counts in 32 bits


def why_unavailable() -> str | None:
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no NVIDIA or AMD GPU"
    try:
        version = metadata.version("liger-kernel")
    except metadata.PackageNotFoundError:
        return "liger-kernel is not installed; install 'liger-kernel>=0.8.7,<0.9'"
    if not [0, 8, 7] <= [int(each) for each in re.findall(r"\d+", version)] < [0, 9]:
        return f"liger-kernel is at {version}; install 'liger-kernel>=0.8.7,<0.9'"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc or clang, or set CC"
    return None


def size_limit(x: kc.TensorSpec, widest: int = WIDEST) -> str | None:
    if not x.ndim or not x.numel():
        return "Liger takes no scalar and no empty tensor"
    if x.shape[-1] > widest:
        return f"rows are wider than {widest:,}"
    return f"there are more than {_MOST_ROWS:,} rows" if prod(x.shape[:-1]) > _MOST_ROWS else None


def kernel(
    op: str, forward: Callable[..., tuple[Any, Tensors]], backward: Callable[..., Mapping[str, Any]], **limits: Any
) -> kc.Kernel:
    """Liger has one forward pass for training and inference, so `forward` serves both."""

    @wraps(forward)  # the core reads the parameters that a kernel takes from its signature
    def saving(**arguments: Any) -> tuple[Any, Tensors]:
        first = next(each for each in arguments.values() if isinstance(each, Tensor))
        try:
            # Triton launches on the current device, wherever the tensors are. Autograd sets it for `backward`.
            with torch.cuda.device_of(first):
                return forward(**arguments)
        except ImportError as error:
            raise kc.KernelUnavailable(f"liger-kernel cannot be imported: {error}") from error

    @wraps(forward)
    def run(**arguments: Any) -> Any:
        return saving(**arguments)[0]

    return kc.Kernel(op, run, name="triton", gradient=kc.Gradient(saving, backward), **{"dtypes": FLOATS, **limits})
