"""The `onednn` backend of kernel-core: the oneDNN library inside torch, on weights that are packed once."""

import platform

import torch

import kernel_core as kc

from . import _linear, _quantized_matmul, _speed

__all__ = ["KERNELS"]

# Each declares the calls that it gets right. `accepts_inputs` keeps the backend to those where it is also faster.
KERNELS = (*_linear.KERNELS, *_quantized_matmul.KERNELS)


def _why_unavailable() -> str | None:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return f"it serves x86-64 CPUs, and this one is {platform.machine()}"
    if not torch.backends.mkldnn.is_available():
        return f"torch {torch.__version__} was built without oneDNN"
    return None


@kc.hookimpl
def provides_backend() -> kc.Backend:
    return kc.Backend("onednn", device_type="cpu", priority=20, unavailable=_why_unavailable, api_version=2)


@kc.hookimpl
def kernel_for_op(op: kc.Op) -> list[kc.Kernel]:
    return [kernel for kernel in KERNELS if kernel.op == op.name]


@kc.hookimpl
def accepts_inputs(kernel: kc.Kernel, call: kc.Call) -> str | None:
    return _speed.why_not_faster(call)
