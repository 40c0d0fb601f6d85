"""Each op as people write it in plain torch: the eager contestant, and what `torch.compile` is given."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, weight), total


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    """For the benchmark's calls: one query or as many as keys, and a mask that is causal already."""
    causal = mask is None and q.shape[2] > 1
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def _quantized_matmul(a: Tensor, b: Tensor, b_scale: Tensor, a_scale: Tensor | None = None) -> Tensor:
    in_integers = a.dtype == torch.int8 and len(a) > 16  # torch's int8 product takes no fewer rows
    product = torch._int_mm(a, b) if in_integers else a.bfloat16() @ b.bfloat16()
    return product * b_scale if a_scale is None else product * a_scale * b_scale


def _norm_linear(x: Tensor, weight: Tensor, norm_weight: Tensor, activation: str, gate_weight: Tensor) -> Tensor:
    normed = _rms_norm(x, norm_weight)
    return F.silu(F.linear(normed, gate_weight)) * F.linear(normed, weight)


def _norm_qkv(
    x: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor, norm_weight: Tensor
) -> tuple[Tensor, ...]:
    normed = _rms_norm(x, norm_weight)
    return F.linear(normed, q_weight), F.linear(normed, k_weight), F.linear(normed, v_weight)


def _cached_attention(
    q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, cos: Tensor, sin: Tensor, **options: Any
) -> Tensor:
    cos, sin, past = cos.unsqueeze(1), sin.unsqueeze(1), keys.shape[2] - q.shape[2]
    keys[:, :, past:], values[:, :, past:] = _rope(k, cos, sin), v
    return _attention(_rope(q, cos, sin), keys, values).transpose(1, 2).flatten(2)


def _mlp_block(x: Tensor, up_weight: Tensor, down_weight: Tensor, **others: Any) -> Tensor:
    return x + F.linear(_norm_linear(x, up_weight, **others), down_weight)


def _attention_block(
    x: Tensor, o_weight: Tensor, keys: Tensor, values: Tensor, cos: Tensor, sin: Tensor, **weights: Tensor
) -> Tensor:
    q, k, v = (each.unflatten(2, (-1, keys.shape[3])).transpose(1, 2) for each in _norm_qkv(x, **weights))
    return x + F.linear(_cached_attention(q, k, v, keys, values, cos, sin), o_weight)


# In place of a quantized weight, each is given the dense one that the codes stand for.
PEERS: dict[str, Callable[..., Any]] = {
    "rms_norm": _rms_norm,
    "add_rms_norm": _add_rms_norm,
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "softmax": lambda x: x.softmax(-1),
    "gated_activation": lambda gate, up, activation: F.silu(gate) * up,
    "rope": _rope,
    "cross_entropy": lambda logits, target: F.cross_entropy(logits.float(), target),
    "linear_cross_entropy": lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target),
    "attention": _attention,
    "linear": lambda x, weight: F.linear(x, weight),
    "quantized_linear": lambda x, weight: F.linear(x, weight),
    "quantized_matmul": _quantized_matmul,
    "norm_linear": _norm_linear,
    "norm_qkv": _norm_qkv,
    "linear_add": lambda x, weight, residual: residual + F.linear(x, weight),
    "cached_attention": _cached_attention,
    "mlp_block": _mlp_block,
    "attention_block": _attention_block,
}
