"""The `rocm` backend of kernel-core: Triton kernels, rocBLAS and torch's fused attention on AMD GPUs."""

import kernel_core as kc

from . import _devices

__all__: list[str] = []


@kc.hookimpl
def provides_backend() -> kc.Backend:
    return kc.Backend(
        "rocm",
        device_type="cuda",  # as ROCm's torch calls its devices
        vendor="amd",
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

    return declare_kernels(op.name, target_of, "rocblas", RUN_ON_HARDWARE, features=["matrix_cores"])
