"""Torch's `scaled_dot_product_attention`, on `ops.attention`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from .. import ops
from .._errors import ArgumentError
from .._torch import ORDINARY_TYPES
from ..stored import stored
from .rewiring import Shadow

# Makes what stands in for a global, from the global. The globals themselves may not survive a copy or a pickle.
Overrides = dict[str, Callable[[Any], object]]


def leads_to_torch(value: object) -> bool:
    return value is scaled_dot_product_attention or any(value is each for each in (torch, nn, nn.functional))


@stored
def _direct(value: object) -> object:
    return Shadow(value, scaled_dot_product_attention, as_torch) if isinstance(value, ModuleType) else as_torch


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor | None:
    """Attention in torch's sense, where `causal` aligns the first query with the first key. None if the op cannot."""
    if type(q) not in ORDINARY_TYPES or q.is_nested or q.ndim != 4 or k.ndim != 4:
        return None
    if causal and (surplus := k.shape[2] - q.shape[2]):
        if surplus < 0 or mask is not None:
            return None
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    try:
        return ops.attention(q, k, v, mask, causal=causal, scale=scale)
    except ArgumentError:
        return None


def as_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Stands for `scaled_dot_product_attention`."""
    known = not dropout_p and options.keys() <= {"scale", "enable_gqa"}
    if known and (options.get("enable_gqa") or query.shape[:-2] == key.shape[:-2]):
        out = attend(query, key, value, attn_mask, bool(is_causal), options.get("scale"))
        if out is not None:
            # Callers merge the heads with a view, which torch's result allows when the query's strides do.
            transposed = not query.is_contiguous() and query.stride(1) < query.stride(2)
            return out.transpose(1, 2).contiguous().transpose(1, 2) if transposed else out
    return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
