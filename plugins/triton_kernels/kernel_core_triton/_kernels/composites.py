"""The fused ops, from two kinds of part: a way to `project`, and a way to `attend`. `PARTS` has them by name."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _blas, _fused_attention
from .._buffers import Buffer, Codes, dense_strides
from .._draft import Draft
from . import attention, gated_activation, norms, quantized_linear
from .caching import turned_queries
from .projections import Weight, in_one_launch

Project = Callable[..., list[Buffer]]
Attend = Callable[..., Buffer]

_ACTIVATIONS: dict[str, Any] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def _step_by_step(
    draft: Draft, x: Buffer, weights: Sequence[Weight], biases: Sequence[Buffer | None], *, gated: bool = False,
    activation: str | None = None, residual: Buffer | None = None, **norm: Any,
) -> list[Buffer]:  # fmt: skip
    """As `in_one_launch`, with dense products by the vendor's library, and quantized ones on matrix units."""
    normed = _normed(draft, x, **norm)
    outs = [_product(draft, normed, weight, bias) for weight, bias in zip(weights, biases, strict=False)]
    form: dict[str, Any] = dict(shape=outs[0].shape, dtype=x.dtype)
    if gated and activation != "relu":
        outs = [gated_activation.gated_activation(draft, outs[1], outs[0], str(activation))]
    elif activation:
        activated = draft.call(_ACTIVATIONS[activation], outs[-1], **form)
        outs = [draft.call(Tensor.mul_, activated, outs[0], **form) if gated else activated]
    return outs if residual is None else [draft.call(Tensor.add_, outs[0], residual, **form)]


def _normed(
    draft: Draft, x: Buffer, norm: str | None = None, norm_weight: Buffer | None = None,
    norm_bias: Buffer | None = None, eps: float = 0.0, offset: float = 0.0,
) -> Buffer:  # fmt: skip
    """Models call torch's own layer norm, but spell an RMS norm out in several kernels."""
    if norm != "layer":
        return x if norm is None else norms.rms_norm(draft, x, norm_weight, eps, offset)
    if any(each and each.dtype != x.dtype for each in (norm_weight, norm_bias)):
        return norms.layer_norm(draft, x, norm_weight, norm_bias, eps)
    return draft.call(torch.layer_norm, x, x.shape[-1:], norm_weight, norm_bias, eps, shape=x.shape, dtype=x.dtype)


def _product(draft: Draft, x: Buffer, weight: Weight, bias: Buffer | None) -> Buffer:
    if isinstance(weight, Codes):
        return quantized_linear.tiled(draft, x, weight, bias, False)
    shape = (*x.shape[:-1], weight.shape[0])
    return draft.call(_blas.for_one_signature(), x, weight, bias, shape=shape, dtype=x.dtype)


def linear_add(
    project: Project, draft: Draft, x: Buffer, weight: Weight, residual: Buffer, bias: Buffer | None,
    quantize_input: bool,
) -> Buffer:  # fmt: skip
    return project(draft, x, [weight], [bias], residual=residual)[0]


def norm_linear(
    project: Project, draft: Draft, x: Buffer, weight: Weight, bias: Buffer | None, gate_weight: Weight | None,
    gate_bias: Buffer | None, quantize_input: bool, **options: Any,
) -> Buffer:  # fmt: skip
    weights = [weight] if gate_weight is None else [weight, gate_weight]
    return project(draft, x, weights, [bias, gate_bias], gated=gate_weight is not None, **options)[0]


def norm_qkv(project: Project, draft: Draft, x: Buffer, quantize_input: bool, **options: Any) -> tuple[Buffer, ...]:
    weights, biases = ([options.pop(f"{name}_{part}") for name in "qkv"] for part in ("weight", "bias"))
    return tuple(project(draft, x, weights, biases, **options))


def mlp_block(
    project: Project, draft: Draft, x: Buffer, norm_weight: Buffer, gate_weight: Weight, up_weight: Weight,
    down_weight: Weight, eps: float, activation: str, quantize_input: bool,
) -> Buffer:  # fmt: skip
    norm = dict(norm="rms", norm_weight=norm_weight, eps=eps)
    (inner,) = project(draft, x, [up_weight, gate_weight], [None, None], gated=True, activation=activation, **norm)
    return project(draft, inner, [down_weight], [None], residual=x)[0]


def cached_attention(
    attend: Attend, draft: Draft, keys: Buffer, values: Buffer, mask: Buffer | None, causal: bool, scale: float | None,
    softcap: float | None, window: int | None = None, **turning: Any,
) -> Buffer:  # fmt: skip
    q = turned_queries(draft, keys=keys, values=values, **turning)
    options = dict(causal=causal, scale=scale, window=window, softcap=softcap, merged=True)
    return attend(draft, q=q, k=keys, v=values, mask=mask, **options)


def attention_block(
    project: Project, attend: Attend, draft: Draft, x: Buffer, norm_weight: Buffer, o_weight: Weight,
    o_bias: Buffer | None, eps: float, quantize_input: bool, **rest: Any,
) -> Buffer:  # fmt: skip
    weights, biases = ([rest.pop(f"{name}_{part}") for name in "qkv"] for part in ("weight", "bias"))
    flat = project(draft, x, weights, biases, norm="rms", norm_weight=norm_weight, eps=eps)
    q, k, v = (_heads(each, rest["keys"].shape[3]) for each in flat)
    options: dict[str, Any] = dict(q=q, k=k, v=v, causal=True, softcap=None, interleaved=False, eps=eps, offset=0.0)
    attended = cached_attention(attend, draft, **rest, **options)
    return project(draft, attended, [o_weight], [o_bias], residual=x)[0]


def _heads(flat: Buffer, dim: int) -> Buffer:
    shape = (*flat.shape[:2], flat.shape[2] // dim, dim)
    return replace(flat, shape=shape, strides=dense_strides(shape)).permuted(0, 2, 1, 3)


PARTS: dict[str, Callable[..., Any]] = {
    "in_one_launch": in_one_launch,
    "step_by_step": _step_by_step,
    "sdpa": _fused_attention.attention,
    "split": attention.split,
    "tiled": attention.tiled,
}
