"""`gated_activation`, as Liger's SwiGLU and GeGLU."""

from collections.abc import Set

import torch
from torch import Tensor

import kernel_core as kc

from ._library import Tensors, kernel, size_limit


def forward(gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensors]:
    from liger_kernel.ops.geglu import geglu_forward
    from liger_kernel.ops.swiglu import swiglu_forward

    *_, out = (swiglu_forward if activation == "silu" else geglu_forward)(gate.contiguous(), up.contiguous())
    return out, (gate, up)


def backward(grads: Tensors, saved: Tensors, needs: Set[str], activation: str) -> dict[str, Tensor]:
    from liger_kernel.ops.geglu import geglu_backward
    from liger_kernel.ops.swiglu import swiglu_backward

    # Liger writes the gradients over the inputs, which are the caller's, and which a second backward pass needs.
    gate, up = (each.clone(memory_format=torch.contiguous_format) for each in saved)
    gate, up = (swiglu_backward if activation == "silu" else geglu_backward)(gate, up, grads[0].contiguous())
    return dict(gate=gate, up=up)


def _limit(call: kc.Call) -> str | None:
    if call["activation"] not in ("silu", "gelu_tanh"):
        return "Liger has only silu and gelu_tanh"
    if call["up"].dtype != call["gate"].dtype:
        return "gate and up differ in dtype, and Liger rounds the activation to that of up"
    return size_limit(call["gate"])


# In float16 a small activation rounds to a subnormal, whose error a large `up` takes beyond the op's tolerance.
KERNELS = [kernel("gated_activation", forward, backward, dtypes=(torch.bfloat16, torch.float32), accepts=_limit)]
