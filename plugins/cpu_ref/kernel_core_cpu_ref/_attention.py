"""Attention: which keys each query sees, and how many queries are scored at once."""

import functools
import math

import torch
from torch import Tensor

from ._dtypes import result, wide_dtype
from ._softmax_product import cleared, fused, repeat_heads, sees, written_out, written_out_past_nan
from ._tracing import blocks, known, ordinary, readable

_BLOCK_ELEMENTS = 2**23  # scores, or mask values, held at once: 32 MB in float32


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    like, (batch, heads, queries, _), keys = q, q.shape, k.shape[2]
    dtype = wide_dtype(q, mask)
    q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    causal = causal and not known(queries == 1)  # the last query sees every key
    # A weight of zero times NaN is NaN, so a key or value that is not finite would reach the queries that it is hidden
    # from. It is left out of the products, and given to the queries that see it afterwards.
    by_query = mask is not None and mask.dim() > 1 and not known(mask.shape[-2] == 1)
    hidden_from_some = not known(queries == 1) and (causal or window is not None or by_query)
    traced = hidden_from_some and not readable(q, k, v, *([] if mask is None else [mask]))
    spoilt = hidden_from_some and not traced and not (_is_moderate(k) and _is_moderate(v))

    fusable = softcap is None and (scale is None or scale > 0) and not spoilt and _fusable(q, k, v, mask)
    if fusable and mask is None and window is None and (not causal or known(queries == keys)):
        if not traced:
            return result(fused(q, k, v, None, scale, causal), like)
        position = torch.arange(keys, device=q.device)[:, None]
        first = torch.where(_is_finite(k, v), keys, position).amin(2, keepdim=True)
        out = fused(q, cleared(k), cleared(v), None, scale, causal)
        return result(out + torch.where(position < repeat_heads(first, heads), q.new_zeros(()), math.nan), like)

    mask = q.new_ones((), dtype=torch.bool) if mask is None else mask
    mask = mask[(None,) * (4 - mask.dim())]
    ranges = blocks(queries, keys * (mask.shape[0] * mask.shape[1] if fusable else batch * heads), _BLOCK_ELEMENTS)
    if not fusable or not known(mask.shape[1] == 1):
        k, v = repeat_heads(k, heads), repeat_heads(v, heads)

    # Keys that no query sees, such as a cache's unwritten tail, may hold anything.
    seen = (_visible(mask, start, stop, keys - queries, keys, causal, window).any(2) for start, stop in ranges)
    used = functools.reduce(torch.logical_or, seen).unsqueeze(-1)
    k, v = torch.where(used, k, 0), torch.where(used, v, 0)
    if traced:
        unsound = repeat_heads(~_is_finite(k, v).all(-1, keepdim=True), heads).to(dtype)
        k, v = cleared(k), cleared(v)

    outputs = []
    for start, stop in ranges:
        visible = _visible(mask, start, stop, keys - queries, keys, causal, window)
        added = q.new_zeros(()) if mask.dtype == torch.bool else _rows(mask, start, stop).to(dtype)
        # A row that sees no key is scored unmasked and then zeroed, which keeps its gradients finite.
        alive = visible.any(-1, keepdim=True)
        bias = torch.where(visible, added, torch.where(alive, -math.inf, q.new_zeros(())))
        rows = q[:, :, start:stop]
        if fusable:
            out = fused(rows, k, v, bias, scale)
        elif spoilt:
            out = written_out_past_nan(rows, k, v, bias, scale, softcap, visible)
        else:
            out = written_out(rows, k, v, bias, scale, softcap)
        if traced:
            out = out + torch.where(sees(visible, unsound), math.nan, q.new_zeros(()))
        outputs.append(torch.where(alive, out, 0))
    return result(torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0], like)


def _is_moderate(kv: Tensor) -> bool:
    """Finite, and too small for a product to overflow."""
    return math.isfinite(torch.linalg.vector_norm(kv.detach()).square())


def _is_finite(k: Tensor, v: Tensor) -> Tensor:
    """For each element of `v`, whether it and its whole key are."""
    return v.isfinite() & k.isfinite().all(-1, keepdim=True)


def _visible(mask: Tensor, start: int, stop: int, past: int, keys: int, causal: bool, window: int | None) -> Tensor:
    """Which keys queries `start` to `stop` see. Query i is at position `past + i` among the keys."""
    mask = _rows(mask, start, stop)
    visible = mask if mask.dtype == torch.bool else mask != -math.inf
    if not causal and window is None:
        return visible
    band = mask.new_ones((stop - start, keys), dtype=torch.bool)
    if causal:
        band = band.tril(past + start)
    if window is not None:
        band = band.triu(past + start - window + 1)
    return visible & band


def _rows(mask: Tensor, start: int, stop: int) -> Tensor:
    return mask if known(mask.shape[2] == 1) else mask[:, :, start:stop]


def _fusable(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Whether torch's fused op serves these tensors without storing every score."""
    if known(q.numel() == 0) or known(k.numel() == 0) or not known(q.shape[-1] == v.shape[-1]):
        return False
    if q.dtype == torch.float64 and q.device.type != "cpu":
        return False
    if mask is None:
        return ordinary(q, k, v)
    return ordinary(q, k, v, mask) and not (mask.requires_grad and torch.is_grad_enabled())
