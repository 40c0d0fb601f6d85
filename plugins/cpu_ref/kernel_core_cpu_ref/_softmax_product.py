"""softmax(q k' scale + bias) v, written out and by torch's fused op. Every row must have a key to attend to."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._tracing import known, records_gradients

# Given no bias and fewer keys than one SIMD vector holds, torch's fused CPU op turns a row of NaN scores into zeros.
_VECTOR_KEYS = 16


def repeat_heads(kv: Tensor, heads: int) -> Tensor:
    """Give each query head its own copy of its group's key or value head."""
    if known(kv.shape[1] == heads):
        return kv
    return kv.unsqueeze(2).expand(-1, -1, heads // kv.shape[1], -1, -1).flatten(1, 2)


def written_out(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, softcap: float | None = None
) -> Tensor:
    k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    return _weights(_scaled(q, scale) @ k.mT, bias, softcap) @ v


def written_out_past_nan(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float | None, softcap: float | None, visible: Tensor
) -> Tensor:
    """`written_out`, where what is not finite in a key or value reaches only the queries to which it is `visible`."""
    q = _scaled(q, scale)
    beyond = torch.where(visible, (q @ (k - cleared(k)).mT).detach(), 0)
    weights = _weights(q @ cleared(k).mT + beyond, bias, softcap)
    out = torch.where(visible, weights, 0) @ cleared(v)  # a hidden weight's gradient may overflow
    for infinity in (math.inf, -math.inf):  # NaN counts as both, and their sum gives it back
        out = out + torch.where(sees(visible, (v.isnan() | (v == infinity)).to(v.dtype)), infinity, out.new_zeros(()))
    return out


def cleared(kv: Tensor) -> Tensor:
    return torch.where(kv.isfinite(), kv, 0)


def sees(visible: Tensor, marks: Tensor) -> Tensor:
    """For each query and column of `marks`, which is 0 or 1 for each key: whether it sees a marked key."""
    # Unlike `@`, einsum makes no copy of `visible` for each head.
    return torch.einsum("bhqk,bhkd->bhqd", visible.expand(-1, -1, -1, marks.shape[2]).to(marks.dtype), marks) > 0


def _scaled(q: Tensor, scale: float | None) -> Tensor:
    if scale is None:
        scale = 1.0 if known(q.shape[-1] == 0) else 1 / math.sqrt(q.shape[-1])
    return q * scale


def _weights(scores: Tensor, bias: Tensor | None, softcap: float | None) -> Tensor:
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = torch.where(bias == -math.inf, -math.inf, scores + bias)
    return torch.softmax(scores, -1)


def fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, causal: bool = False) -> Tensor:
    """`causal` is for as many queries as keys, and no bias."""
    if q.device.type != "cpu":  # with grouped heads and a mask, a GPU's fused op stores every score
        k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    elif bias is None and not known(k.shape[2] >= _VECTOR_KEYS):
        bias, causal = _causal_bias(q, k) if causal else q.new_zeros((1, 1)), False
    q, k, v = [t if known(t.stride(-1) == 1) else t.contiguous() for t in (q, k, v)]  # else it stores them too
    grouped = not known(q.shape[1] == k.shape[1])
    out = F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=grouped)
    if records_gradients(q, k, v):
        out = _TwiceDifferentiable.apply(out.clone(), q, k, v, bias, scale, causal)  # type: ignore[no-untyped-call]
    return out


def _causal_bias(q: Tensor, k: Tensor) -> Tensor:
    return q.new_full((q.shape[2], k.shape[2]), -math.inf).triu(1)


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes the fused op's result on. Its backward has no derivative, so `create_graph` gets the written-out one."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None, causal: bool
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, bias)
        ctx.scale, ctx.causal = scale, causal
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return grad, None, None, None, None, None, None
        *saved, bias = ctx.saved_tensors
        q, k, v = inputs = [t.view_as(t) for t in saved]  # distinct nodes, even where q, k and v are one tensor
        if ctx.causal:
            bias = _causal_bias(q, k)
        out = written_out(q, k, v, bias, ctx.scale)
        grads = iter(torch.autograd.grad(out, [t for t in inputs if t.requires_grad], grad, create_graph=True))
        return None, *(next(grads) if t.requires_grad else None for t in inputs), None, None, None
