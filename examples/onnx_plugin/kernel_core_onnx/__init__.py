"""The `onnx` backend of kernel-core: the CPU kernels of ONNX Runtime."""

import importlib

import kernel_core as kc

__all__: list[str] = []


def _load_failure() -> str | None:
    try:
        importlib.import_module("._engine", __name__)
    except ImportError as error:
        return f"the engine does not load ({error}); install onnx and onnxruntime"
    return None


@kc.hookimpl
def provides_backend() -> kc.Backend:
    return kc.Backend("onnx", device_type="cpu", unavailable=_load_failure)


@kc.hookimpl
def kernel_for_op(op: kc.Op) -> list[kc.Kernel]:
    from ._kernels import KERNELS

    return [kernel for kernel in KERNELS if kernel.op == op.name]


@kc.hookimpl
def accepts_inputs(kernel: kc.Kernel, call: kc.Call) -> str | None:
    """Every kernel here reduces over an axis, and ONNX Runtime raises if there is none, or if it is empty."""

    if call["x"].ndim == 0 or call["x"].numel() == 0:
        return "ONNX Runtime needs at least one dimension and one element"
    return None
