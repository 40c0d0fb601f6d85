"""`attention` by torch's fused kernels, made to keep the op's meaning. It needs no Triton."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kernel_core as kc

from ._buffers import Buffer, Sizes
from ._draft import Draft

_DECODING_QUERIES = 16


def attended(call: kc.Call) -> tuple[kc.TensorSpec, kc.TensorSpec, kc.TensorSpec]:
    """The queries, keys and values of `attention`, or of the attention within an op that has a cache."""
    if "keys" not in call:
        return call["q"], call["k"], call["v"]
    batch, _, _, dim = call["keys"].shape
    shape = call["q"].shape if "q" in call else (batch, call["q_weight"].shape[0] // dim, call["x"].shape[1], dim)
    return kc.TensorSpec(shape, dtype=call["keys"].dtype), call["keys"], call["values"]


def declines(call: kc.Call) -> str | None:
    """Where a gradient is needed, the alternative is the float32 reference."""
    q, k, _ = specs = attended(call)
    if any(0 in each.shape for each in specs):
        return "a tensor is empty"
    if call.get("softcap") is not None:
        return "torch's fused kernels have no soft cap"
    if call["scale"] is not None and not call["scale"] > 0:
        return "scale is not positive"
    if max(q.shape[:2]) > 65_535:
        return "torch's fused kernels take at most 65,535 samples or heads"
    if call.needs_grad:
        return None
    if call["mask"] is not None and q.shape[2] <= _DECODING_QUERIES:
        return "torch lets a NaN behind the mask through, and preventing that would copy the cache for a few queries"
    if call["mask"] is None and _needs_a_band(q.shape[2], k.shape[2], call.get("causal", True), call.get("window")):
        return "torch has no window, and aligns the first query with the first key: it would need a whole mask"
    if not all(_is_aligned(each.shape, each.strides, each.alignment % 16) for each in specs):
        return "torch's fused kernels need heads that are whole, aligned runs of 8 features"
    return None


def _needs_a_band(queries: int, keys: int, causal: bool, window: int | None) -> bool:
    return (causal and queries not in (1, keys)) or (window is not None and window < keys)


def _is_aligned(shape: tuple[int, ...], strides: tuple[int, ...], misalignment: int) -> bool:
    return strides[3] == 1 and not (misalignment or shape[3] % 8 or any(each % 8 for each in strides[:3]))


def attention(
    draft: Draft, q: Buffer, k: Buffer, v: Buffer, mask: Buffer | None, causal: bool, scale: float | None,
    window: int | None, softcap: None, merged: bool = False,
) -> Buffer:  # fmt: skip
    """A `merged` result is [batch, queries, heads x dim]."""
    (batch, heads, queries, dim), (_, key_heads, keys, v_dim) = q.shape, v.shape
    causal, window = causal and queries > 1, window if window is not None and window < keys else None
    aligned = all(_is_aligned(each.shape, each.strides, each.misalignment) for each in (q, k, v))
    plain = aligned and mask is None and not _needs_a_band(queries, keys, causal, window)
    trained = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in (q, k, v, mask)]
    masking = mask and (mask.dtype, len(mask.shape), *[size > 1 for size in mask.shape])
    sizes = dim, v_dim, heads > key_heads, queries == 1, keys == 1
    draft.library_kernels.append(("sdpa", q.dtype, *sizes, plain, aligned, causal, window is None, masking, *trained))
    shape = (batch, queries, heads * v_dim) if merged else (batch, heads, queries, v_dim)
    scale, form = dim**-0.5 if scale is None else scale, dict[str, Any](shape=shape, dtype=q.dtype)
    if not plain:
        return draft.call(_masked, q, k, v, mask, causal, scale, window, merged, **form)
    if queries == 1:
        return draft.call(_decoding, q, k, v, (batch, key_heads, heads // key_heads, dim), scale, shape, **form)
    return draft.call(_plain, q, k, v, causal, scale, merged, **form)


def _decoding(q: Tensor, k: Tensor, v: Tensor, folded: Sizes, scale: float, shape: Sizes) -> Tensor:
    """The heads that share their keys stand as queries."""
    q = q.view(*folded)
    # Torch might choose cuDNN, which builds a new plan for each length of the cache.
    flash = q.is_cuda and _flash_takes(q, k, v, False)
    out = _flash(q, k, v, scale) if flash else F.scaled_dot_product_attention(q, k, v, scale=scale)
    return _own(out).view(*shape)


def _plain(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, merged: bool) -> Tensor:
    # Only the flash kernel takes grouped heads. Where it is missing, torch would store every score.
    k, v = (k, v) if q.is_cuda and _flash_takes(q, k, v, causal) else _repeated(k, v, q.shape[1])
    out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=k.shape[1] != q.shape[1])
    return _own(out.transpose(1, 2).flatten(2) if merged else out)


def _own(out: Tensor) -> Tensor:
    """Torch keeps the result for its backward pass, and the caller may write to it."""
    return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()


def _flash_takes(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    return torch.backends.cuda.can_use_flash_attention(torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, True))


def _flash(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """By its operator, since `sdpa_kernel` would choose for every thread."""
    out: Tensor = torch.ops.aten._scaled_dot_product_flash_attention.default(q, k, v, scale=scale)[0]
    return out


def _repeated(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    group = heads // k.shape[1]
    return (k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)) if group > 1 else (k, v)


def _masked(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, window: int | None, merged: bool
) -> Tensor:
    like, (_, heads, queries, _), (_, _, keys, v_dim) = q, q.shape, v.shape
    mask = q.new_ones((), dtype=torch.bool) if mask is None else mask
    mask = mask[(None,) * (4 - mask.ndim)]
    if not mask.requires_grad:  # what was expanded is looked at once
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    visible = (mask if mask.dtype == torch.bool else mask != -math.inf).expand(-1, -1, -1, keys)
    if causal or window is not None:
        band = visible.new_ones((queries, keys))
        band = band.tril_(keys - queries) if causal else band
        visible = visible & (band if window is None else band.triu_(keys - queries - window + 1))

    # A weight of zero times NaN is NaN, and keys that no query sees, such as a cache's tail, may hold anything.
    used = visible.any(2).unsqueeze(3)
    k, v = _repeated(k, v, heads) if used.shape[1] > 1 else (k, v)
    k, v = _repeated(torch.where(used, k, 0), torch.where(used, v, 0), heads)
    # A row that sees no key is scored unmasked and then zeroed, whichever kernel torch picks.
    alive = visible.any(3, keepdim=True)
    if mask.dtype == torch.bool:
        bias = visible | ~alive
    else:  # torch takes a mask in the dtype of the queries, and rounding a wider one would exceed the tolerance
        q, k, v, mask = (each.to(torch.promote_types(like.dtype, mask.dtype)) for each in (q, k, v, mask))
        bias = torch.where(visible, mask, torch.where(alive, -math.inf, mask.new_zeros(())))
    out = F.scaled_dot_product_attention(_aligned(q), _aligned(k), _aligned(v), bias.contiguous(), scale=scale)
    out = torch.where(alive, out[..., :v_dim], 0).to(like.dtype)
    return (out.transpose(1, 2).flatten(2) if merged else out).contiguous()


def _aligned(x: Tensor) -> Tensor:
    if _is_aligned(x.shape, x.stride(), x.data_ptr() % 16):
        return x
    return F.pad(x, (0, -x.shape[3] % 8)).clone(memory_format=torch.contiguous_format)
