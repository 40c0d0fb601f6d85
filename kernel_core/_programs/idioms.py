"""How models spell our ops in torch. Each spelling is a pattern, and `means` gives what takes its place.

Larger ones build on smaller: a norm is found first, and then its weight.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from .._ops.op import OPS
from .._ops.parameters import parameters_of
from .._torch import FUNCTIONS, NEURAL
from . import calls
from .graph import Graph, Node
from .sizes import identical
from .tables import half_table
from .views import indexed, unsqueeze

# A spelling's tensors are proxies, and what it returns goes only to the matcher.
# mypy: disable-error-code="no-any-return"

Meaning = Callable[..., Node | None]
IDIOMS: list[tuple[Callable[..., Any], Any, Meaning]] = []


def means(meaning: Meaning) -> Callable[[Callable[..., Any]], None]:
    """`meaning` takes the graph, and then the spelling's arguments as nodes."""

    def declare(spelling: Callable[..., Any]) -> None:
        IDIOMS.append((spelling, parameters_of(inspect.signature(spelling), spelling.__name__), meaning))

    return declare


def op(name: str, **constants: Any) -> Meaning:
    return lambda graph, **arguments: graph.op(OPS[name], (), arguments | constants)


def _function(fn: Any, **options: Any) -> Meaning:
    return lambda graph, x: calls.call(graph, fn, (x,), options)


# Norms.


@means(lambda graph, x: calls.call(graph, FUNCTIONS.pow, (x, 2), {}))
def _squared(x: Tensor) -> Tensor:
    return x.square()


@means(lambda graph, x: calls.call(graph, FUNCTIONS.pow, (x, 2), {}))
def _times_itself(x: Tensor) -> Tensor:
    return x * x


@means(_function(FUNCTIONS.rsqrt))
def _to_minus_a_half(x: Tensor) -> Tensor:
    return x.pow(-0.5)


@means(op("rms_norm"))
def _times_inverse_root(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


@means(op("rms_norm"))
def _over_root(x: Tensor, eps: float) -> Tensor:
    return x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def _widened(graph: Graph, x: Node, eps: float) -> Node:
    return graph.op(OPS["rms_norm"], (calls.cast(graph, x, torch.float32),), dict(eps=eps))


@means(_widened)
def _with_wide_statistics(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)


@means(op("layer_norm"))
def _centred(x: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(x - x.mean(-1, keepdim=True), None, eps)


@means(op("layer_norm"))
def _over_deviation(x: Tensor, eps: float) -> Tensor:
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True, correction=0) + eps)


@means(op("layer_norm"))
def _times_inverse_deviation(x: Tensor, eps: float) -> Tensor:
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(x.var(-1, keepdim=True, correction=0) + eps)


@means(op("rms_norm"))
def _offset_gain(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return ops.rms_norm(x, None, eps) * (offset + weight)


@means(op("rms_norm"))
def _gain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return ops.rms_norm(x, None, eps) * weight


@means(op("layer_norm"))
def _centred_gain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return ops.layer_norm(x, None, None, eps) * weight


@means(op("layer_norm"))
def _shift(x: Tensor, weight: Tensor | None, bias: Tensor, eps: float) -> Tensor:
    return ops.layer_norm(x, weight, None, eps) + bias


# Linear layers and activations.


@means(op("linear"))
def _bias(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return ops.linear(x, weight) + bias


@means(_function(NEURAL.silu))
def _swish(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)


@means(_function(NEURAL.gelu))
def _gelu_by_erf(x: Tensor) -> Tensor:
    return x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))


@means(_function(NEURAL.gelu, approximate="tanh"))
def _gelu_by_tanh(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


@means(_function(NEURAL.gelu, approximate="tanh"))
def _gelu_by_horner(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(x * math.sqrt(2.0 / math.pi) * (1.0 + 0.044715 * x * x)))


@means(op("gated_activation", activation="silu"))
def _silu_gate(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


@means(op("gated_activation", activation="gelu"))
def _gelu_gate(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate) * up


@means(op("gated_activation", activation="gelu_tanh"))
def _gelu_tanh_gate(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


# Rotation.


def _rope(interleaved: bool) -> Meaning:
    def meaning(graph: Graph, x: Node, cos: Node, sin: Node) -> Node | None:
        tables = [half_table(graph, each, interleaved) for each in (cos, sin) if each.shape[-1:] == x.shape[-1:]]
        if len(tables) < 2 or None in tables:
            return None
        # One table for all heads is spelt as composites take it.
        tables = [
            unsqueeze(graph, indexed(graph, each, (slice(None), 0)), 1)
            if each.ndim == 4 and identical(each.shape[1], 1)
            else each
            for each in filter(None, tables)
        ]
        return graph.op(OPS["rope"], (x, *tables), dict(interleaved=interleaved))

    return meaning


@means(_rope(False))
def _rotated_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


@means(_rope(True))
def _rotated_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def _whole_rope(graph: Graph, x: Node, cos: Node, sin: Node) -> Node | None:
    """To the op, a table of one column means that one pair turns. Here it would be broadcast."""
    is_whole = all(each.ndim and 2 * each.shape[-1] == x.shape[-1] for each in (cos, sin))
    return graph.op(OPS["rope"], (x, cos, sin), {}) if is_whole else None


@means(_whole_rope)
def _half_by_half(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


@means(op("rope"))
def _partly_rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width = 2 * cos.shape[-1]
    return torch.cat((ops.rope(x[..., :width], cos, sin, interleaved=interleaved), x[..., width:]), -1)


# Attention.


def _eager(graph: Graph, mask: Node | None, widened: bool, divisor: float = 1.0, **others: Any) -> Node | None:
    if (mask is not None and not mask.dtype.is_floating_point) or not divisor:
        return None
    return graph.op(OPS["attention"], (), dict(scale=1 / divisor, mask=mask) | others)


def _weighted(scores: Tensor, mask: Tensor | None, v: Tensor, widened: bool) -> Tensor:
    scores = scores if mask is None else scores + mask
    return torch.softmax(scores.float() if widened else scores, -1).to(v.dtype) @ v


@means(_eager)
def _capped(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, softcap: float, widened: bool
) -> Tensor:
    return _weighted(torch.tanh(q @ k.transpose(2, 3) * scale / softcap) * softcap, mask, v, widened)


def _with_bias(graph: Graph, bias: Node, mask: Node, **others: Any) -> Node | None:
    is_additive = bias.dtype.is_floating_point and mask.dtype.is_floating_point
    return _eager(graph, calls.call(graph, FUNCTIONS.add, (bias, mask), {}), **others) if is_additive else None


@means(_with_bias)
def _biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor, scale: float, widened: bool) -> Tensor:
    return _weighted(q @ k.transpose(2, 3) * scale + bias, mask, v, widened)


@means(_with_bias)
def _divided_and_biased(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor, divisor: float, widened: bool
) -> Tensor:
    return _weighted(q @ k.transpose(2, 3) / divisor + bias, mask, v, widened)


@means(_eager)
def _scaled(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, widened: bool) -> Tensor:
    return _weighted(q @ k.transpose(2, 3) * scale, mask, v, widened)


@means(_eager)
def _divided(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, divisor: float, widened: bool) -> Tensor:
    return _weighted(q @ k.transpose(2, 3) / divisor, mask, v, widened)


@means(_eager)
def _unscaled(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, widened: bool) -> Tensor:
    return _weighted(q @ k.transpose(2, 3), mask, v, widened)


def _hiding(graph: Graph, hidden: Node, fill: float, widened: bool, divisor: float = 1.0, **others: Any) -> Node | None:
    if fill != -math.inf or not divisor:
        return None
    mask = calls.call(graph, FUNCTIONS.logical_not, (hidden,), {})
    return graph.op(OPS["attention"], (), dict(scale=1 / divisor, mask=mask) | others)


@means(_hiding)
def _scaled_and_filled(
    q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, fill: float, scale: float, widened: bool
) -> Tensor:
    return _weighted((q @ k.transpose(2, 3) * scale).masked_fill(hidden, fill), None, v, widened)


@means(_hiding)
def _divided_and_filled(
    q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, fill: float, divisor: float, widened: bool
) -> Tensor:
    return _weighted((q @ k.transpose(2, 3) / divisor).masked_fill(hidden, fill), None, v, widened)


def _grouped(graph: Graph, **arguments: Any) -> Node | None:
    return None if arguments["k"].shape[1] == arguments["q"].shape[1] else graph.op(OPS["attention"], (), arguments)


def _repeated(x: Tensor, heads: int) -> Tensor:
    shape = x.shape
    each = x[:, :, None].expand(shape[0], shape[1], heads // shape[1], shape[2], shape[3])
    return each.reshape(shape[0], heads, shape[2], shape[3])


@means(_grouped)
def _repeated_heads(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, softcap: float | None
) -> Tensor:
    k, v = _repeated(k, q.shape[1]), _repeated(v, q.shape[1])
    return ops.attention(q, k, v, mask, causal=causal, scale=scale, softcap=softcap)


def _unpacked(graph: Graph, **arguments: Any) -> Node | None:
    mask = arguments["mask"]
    is_shared = mask is None or all(identical(size, 1) for size in mask.shape[-3:-1])
    return _grouped(graph, **arguments) if is_shared and identical(arguments["q"].shape[2], 1) else None


@means(_unpacked)
def _heads_as_queries(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    packed = q.reshape(q.shape[0], k.shape[1], -1, q.shape[3])
    return ops.attention(packed, k, v, mask, scale=scale).reshape(q.shape[0], -1, 1, v.shape[3])
