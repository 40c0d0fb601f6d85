"""Ops that treat each row alone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ._dtypes import cast, fused_dtype, result, wide_dtype
from ._tracing import known

_LONG_ROW = 2**16  # torch's softmax adds in order, which loses the small terms of a longer row; its `sum` does not


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, offset: float = 0.0) -> Tensor:
    if weight is not None and offset != 0:
        weight = weight.to(wide_dtype(x, weight)) + offset
    if hasattr(x, "device_mesh"):  # torch's op fails on a DTensor whose rows are split between ranks
        wide = x.to(wide_dtype(x, weight))
        normed = wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) / x.shape[-1] + eps)
        return result(normed if weight is None else normed * weight, x)
    dtype = fused_dtype(x, weight)
    return result(F.rms_norm(x.to(dtype), [x.shape[-1]], cast(weight, dtype), eps), x)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    s = result(x + residual, x)
    return rms_norm(s, weight, eps, offset=offset), s


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    dtype = fused_dtype(x, weight, bias)
    return result(F.layer_norm(x.to(dtype), [x.shape[-1]], cast(weight, dtype), cast(bias, dtype), eps), x)


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    shares = torch.softmax(x, dim)
    if x.dtype == torch.float32 and x.dim() and known(x.shape[dim] > _LONG_ROW):
        shares = shares / shares.sum(dim, keepdim=True)
    return result(shares, x)


def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    wide = gate.to(wide_dtype(gate, up))
    if activation == "silu":
        activated = F.silu(wide)
    elif activation == "gelu_tanh":
        activated = F.gelu(wide, approximate="tanh")
    else:  # torch's float32 gelu turns infinity into NaN on the CPU
        activated = 0.5 * wide * torch.erfc(wide * -math.sqrt(0.5))
    return result(activated * up, gate)


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    half = cos.shape[-1]
    wide = x.to(wide_dtype(x, cos, sin))
    if interleaved:
        a, b = wide[..., 0 : 2 * half : 2], wide[..., 1 : 2 * half : 2]
    else:
        a, b = wide[..., :half], wide[..., half : 2 * half]
    pair = [a * cos - b * sin, b * cos + a * sin]
    rotated = [torch.stack(pair, -1).flatten(-2)] if interleaved else pair
    return result(torch.cat([*rotated, wide[..., 2 * half :]], -1), x)


def cross_entropy(logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    wide = logits.to(wide_dtype(logits))
    return F.cross_entropy(wide, target.long(), ignore_index=ignore_index, reduction=reduction).contiguous()
