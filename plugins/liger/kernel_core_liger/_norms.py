"""`rms_norm`, `add_rms_norm` and `layer_norm`. Liger reads every tensor as contiguous, whatever its strides."""

from collections.abc import Set
from typing import Any

from torch import Tensor

import kernel_core as kc

from ._library import Tensors, kernel, size_limit

# Liger's "gemma" casting mode: float32 throughout. Its default rounds before it applies the weight.
_FLOAT32 = 1


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> tuple[Tensor, Tensors]:
    from liger_kernel.ops.rms_norm import rms_norm_forward

    weight = None if weight is None else weight.contiguous()
    # Without `row_mode`, many short rows get a backward kernel whose sums include values that it never loaded.
    out, rows, rstd, *_ = rms_norm_forward(x.contiguous(), weight, eps, offset, _FLOAT32, row_mode=True)
    return out, (rows, weight, rstd)


def rms_norm_backward(grads: Tensors, saved: Tensors, needs: Set[str], offset: float) -> dict[str, Any]:
    from liger_kernel.ops.rms_norm import rms_norm_backward
    from liger_kernel.ops.utils import calculate_settings

    grad = grads[0].contiguous()
    options = dict(in_place=False, row_mode=True, needs_dw="weight" in needs)
    x, weight = rms_norm_backward(grad, *saved, offset, _FLOAT32, *calculate_settings(grad.shape[-1]), **options)
    return dict(x=x, weight=weight)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensors, Tensors]:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_forward

    x, residual, weight = x.contiguous(), residual.contiguous(), weight.contiguous()
    out, total, rstd, *_ = fused_add_rms_norm_forward(x, residual, weight, eps, offset, _FLOAT32)
    return (out, total), (total, weight, rstd)


def add_rms_norm_backward(grads: Tensors, saved: Tensors, needs: Set[str], offset: float) -> dict[str, Any]:
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_backward
    from liger_kernel.ops.utils import calculate_settings

    grads, settings = tuple(each.contiguous() for each in grads), calculate_settings(grads[0].shape[-1])
    options = dict(num_stages=2, in_place=False, needs_dw="weight" in needs)
    x, residual, weight = fused_add_rms_norm_backward(*grads, *saved, offset, _FLOAT32, *settings, **options)
    return dict(x=x, residual=residual, weight=weight)


def _add_limit(call: kc.Call) -> str | None:
    if call["weight"] is None:
        return "Liger needs a weight"
    if call["residual"].dtype != call["x"].dtype:
        return "x and residual differ in dtype, and Liger would normalize their sum before it is rounded"
    return size_limit(call["x"])


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensors]:
    from liger_kernel.ops.layer_norm import layer_norm_forward

    weight = x.new_ones(x.shape[-1]) if weight is None else weight.contiguous()
    bias = x.new_zeros(x.shape[-1]) if bias is None else bias.contiguous()
    out, rows, mean, rstd, *_ = layer_norm_forward(x.contiguous(), weight, bias, eps)
    return out, (rows, weight, bias, mean, rstd)


def layer_norm_backward(grads: Tensors, saved: Tensors, needs: Set[str]) -> dict[str, Any]:
    from liger_kernel.ops.layer_norm import layer_norm_backward

    x, weight, bias = layer_norm_backward(grads[0].contiguous(), *saved, "weight" in needs, "bias" in needs)
    return dict(x=x, weight=weight, bias=bias)


KERNELS = [
    kernel("rms_norm", rms_norm, rms_norm_backward, accepts=lambda call: size_limit(call["x"])),
    kernel("add_rms_norm", add_rms_norm, add_rms_norm_backward, accepts=_add_limit),
    kernel("layer_norm", layer_norm, layer_norm_backward, accepts=lambda call: size_limit(call["x"])),
]
