"""The `cuda` backend of kernel-core: Triton kernels, cuBLAS and torch's fused attention on NVIDIA GPUs."""

import kernel_core as kc

from . import _devices

__all__: list[str] = []


@kc.hookimpl
def provides_backend() -> kc.Backend:
    return kc.Backend(
        "cuda",
        device_type="cuda",
        vendor="nvidia",
        priority=10,
        unavailable=_devices.why_unavailable,
        describe_device=_devices.describe,
        assume_device=_devices.assume,
        api_version=2,
    )


@kc.hookimpl
def kernel_for_op(op: kc.Op) -> list[kc.Kernel]:
    from kernel_core_triton import declare_kernels

    from ._targets import RUN_ON_HARDWARE, target_of

    # Ampere is the oldest that Triton supports, and the first with bfloat16.
    return declare_kernels(op.name, target_of, "cublas", RUN_ON_HARDWARE, capability=((8, 0), None))
