"""The `liger` backend of kernel-core: liger-kernel's Triton kernels, on NVIDIA and AMD GPUs."""

import kernel_core as kc

from ._library import why_unavailable

__all__: list[str] = []


@kc.hookimpl
def provides_backend() -> kc.Backend:
    # Below `cuda` and `rocm` (10), whose kernels for these ops need no copies and never make the host wait.
    return kc.Backend("liger", device_type="cuda", priority=5, unavailable=why_unavailable, api_version=2)


@kc.hookimpl
def kernel_for_op(op: kc.Op) -> list[kc.Kernel]:
    from . import _gated, _loss, _norms, _rope

    return [kernel for each in (_gated, _loss, _norms, _rope) for kernel in each.KERNELS if kernel.op == op.name]
