"""The `cpu_simd` backend of kernel-core: C++ kernels, one variant per instruction set."""

import importlib

import kernel_core as kc

__all__: list[str] = []


def _load_failure() -> str | None:
    try:
        importlib.import_module("._native", __name__)
    except ImportError as error:
        return f"its binary does not load ({error}); reinstall kernel-core-cpu-simd"
    return None


@kc.hookimpl
def provides_backend() -> kc.Backend:
    return kc.Backend("cpu_simd", device_type="cpu", priority=10, api_version=2, unavailable=_load_failure)


@kc.hookimpl
def kernel_for_op(op: kc.Op) -> list[kc.Kernel]:
    from ._kernels import kernels_for

    return kernels_for(op.name)
