"""The architectures that are tested without hardware, and each plugin's own kernels pointed at one of them."""

import importlib
import os
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from kernel_core_triton import Target
from torch.nn.attention import SDPBackend, sdpa_kernel

import kernel_core as kc

# The processors of an A100, H100, B200, B300, RTX 4090, RTX 5090, MI250X (one die), MI300X, MI355X and RX 7900 XTX.
PROCESSORS = {
    "sm_80": 108,
    "sm_90": 132,
    "sm_100": 148,
    "sm_103": 160,
    "sm_89": 128,
    "sm_120": 170,
    "gfx90a": 110,
    "gfx942": 304,
    "gfx950": 256,
    "gfx1100": 96,
}


def backend_of(arch: str) -> str:
    return "cuda" if arch.startswith("sm_") else "rocm"


def target_for(arch: str) -> Target:
    targets = importlib.import_module(f"kernel_core_{backend_of(arch)}._targets")
    target: Target = targets.target_for(arch, PROCESSORS.get(arch, 100))
    return target


def kernel_names(backend: str, op: str) -> list[str]:
    plugin = importlib.import_module(f"kernel_core_{backend}")
    return [each.name for each in plugin.kernel_for_op(SimpleNamespace(name=op))]


def _with_a_gpus_nan(kernel: kc.Kernel) -> kc.Kernel:
    """Torch's fused CPU attention turns a short row of NaN into zeros, so its plain one stands in for the GPU's."""
    computes = "sdpa" in str(kernel.name) and os.environ.get("TRITON_INTERPRET") == "1"
    return replace(kernel, fn=sdpa_kernel(SDPBackend.MATH)(kernel.fn)) if computes else kernel


def register_on_the_cpu(arch: str) -> str:
    """Serve CPU tensors with the plugin's declarations, launchers and configurations for `arch`. Gives the name."""
    plugin = importlib.import_module(f"kernel_core_{backend_of(arch)}")
    targets: Any = importlib.import_module(f"{plugin.__name__}._targets")
    real, target = plugin.provides_backend(), target_for(arch)
    described = replace(real.assume_device(arch), type="cpu")
    backend = replace(
        real, name=arch, device_type="cpu", vendor=None, unavailable=None, describe_device=lambda _: described
    )

    def kernel_for_op(op: kc.Op) -> Any:
        detected, targets.target_of = targets.target_of, lambda device: target
        try:
            return [_with_a_gpus_nan(each) for each in plugin.kernel_for_op(op)]
        finally:
            targets.target_of = detected

    kc.register(
        SimpleNamespace(provides_backend=kc.hookimpl(lambda: backend), kernel_for_op=kc.hookimpl(kernel_for_op))
    )
    return arch
