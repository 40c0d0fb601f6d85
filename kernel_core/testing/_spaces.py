"""The classes of sizes, and the options, of each built-in op."""

from functools import partial
from math import inf
from typing import Any

import torch

from .._composites.blocks import layer_sample, mlp_sample
from .._composites.cached_attention import heads_sample
from .._composites.pieces import projection
from .._ops.arguments import Arguments
from .._ops.builtin.experts import mixture_sample
from .._ops.builtin.linear_loss import head_sample
from .._ops.builtin.rope import tables
from .._ops.samples import Inputs, having
from .._quantized import quantize
from ._combinations import Space

_FLAG = (False, True)
_VECTOR = ("plain", None, "other dtype")
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_MASKS = (None, "boolean", "additive")


def _vector(t: Inputs, kind: str | None, length: int) -> torch.Tensor | None:
    return t(length, dtype=None if kind == "plain" else t.other) if kind else None


def _mask(t: Inputs, kind: str | None, batch: int, heads: int, queries: int, keys: int) -> torch.Tensor | None:
    if kind == "additive":
        return t(1, heads, queries, keys).masked_fill(~t.mask(keys), -inf)
    return t.mask(batch, 1, queries, keys) if kind else None


def _quantized(given: Arguments, bits: int | None, group: int) -> Arguments:
    names = [name for name in given if name.endswith("weight") and not name.endswith("norm_weight")]
    return given | {name: quantize(given[name], bits, group) for name in names if bits}


def _norm(t: Inputs, shape: tuple[int, ...], **options: Any) -> Arguments:
    """Rows differ in scale and mean, so that one row's statistics do not fit another."""
    x = t(*shape, mean=0.5) * t(*shape[:-1], 1, scale=0.5).exp()
    vectors: Arguments = {name: _vector(t, options[name], shape[-1]) for name in ("weight", "bias") if name in options}
    if "residual" in options:
        vectors["residual"] = t(*shape, dtype=None if options["residual"] == "plain" else t.other)
    return dict(options, x=x, **vectors)


def _softmax(t: Inputs, shape: tuple[int, ...], dim: int, masked: bool, mean: float) -> Arguments:
    x = t(*shape, scale=3 if shape[-1] < 100_000 else 1, mean=mean)  # a sum in order must keep its small terms
    x = x.masked_fill(~t.mask(*shape), -inf) if masked else x
    return dict(x=x.movedim(-1, dim).contiguous(), dim=dim)


def _gated(t: Inputs, shape: tuple[int, ...], activation: str, up: str) -> Arguments:
    return dict(gate=t(*shape, scale=3), up=t(*shape, dtype=None if up == "plain" else t.other), activation=activation)


def _rope(t: Inputs, size: tuple[int, int], interleaved: bool, part: bool, batch: int, angles: str) -> Arguments:
    tokens, dim = size
    shape = (batch, 1) * (angles == "per sample") + (tokens, dim // (4 if part else 2))
    given = tables(t, *shape, dtype=t.other if angles == "other dtype" else None)
    return dict(given, x=t(batch, 2, tokens, dim), interleaved=interleaved)


def _loss(t: Inputs, size: tuple[int, int], reduction: str, ignored: int | None, int32: bool) -> Arguments:
    target = t.integers(0, size[1], size[0], dtype=torch.int32 if int32 else torch.int64)
    target[-1] = size[1] - 1
    given = dict(logits=t(*size, scale=3), target=target, reduction=reduction)
    return (
        given
        if ignored is None
        else dict(given, target=having(target, ignored, slice(0, None, 3)), ignore_index=ignored)
    )


def _linear(t: Inputs, size: tuple[int, int, int], bias: str | None, batched: bool, weight: str = "plain") -> Arguments:
    rows, inputs, outputs = size
    matrix = t(outputs, inputs, scale=inputs**-0.5, dtype=t.other if weight == "other dtype" else None)
    matrix = matrix.T.contiguous().T if weight == "transposed" else matrix
    return dict(x=t(*[rows, 1][: 1 + batched], inputs), weight=matrix, bias=_vector(t, bias, outputs))


def _linear_loss(
    t: Inputs, size: Any, bits: int | None, bias: str | None, ignored: int | None, **rest: Any
) -> Arguments:
    given = _quantized(dict(head_sample(t, *size), bias=_vector(t, bias, size[2]), **rest), bits, 32)
    if ignored is None:
        return given
    return dict(given, target=having(given["target"], ignored, slice(1, None, 3)), ignore_index=ignored)


def _quantized_linear(t: Inputs, size: Any, bits: int, group: int, quantize_input: bool, **options: Any) -> Arguments:
    return dict(_quantized(_linear(t, size, **options), bits, group), quantize_input=quantize_input)


def _matmul(t: Inputs, size: tuple[int, int, int], floating: bool, transposed: bool, **options: Any) -> Arguments:
    m, k, n = size
    given = dict(a=t(m, k) if floating else t.int8(m, k), b=t.int8(n, k).T if transposed else t.int8(k, n))
    for name, kind in options.items():
        shape = () if kind == "one" else (m, 1) if name[0] == "a" else (1, n)
        if kind:
            given[name] = t.int8(*shape) if name.endswith("zero") else t(*shape, scale=0.004, mean=0.02)
    return given


def _attention(t: Inputs, size: tuple[int, int], mask: str | None, window: bool, **options: Any) -> Arguments:
    """The scores spread widely, so that each of many keys can matter."""
    (queries, keys), batch, grouped, dim = size, options.pop("batch"), options.pop("grouped"), options.pop("dim")
    heads, key_heads = (2, 1 if grouped else 2) if max(size) > 200 else (4, 2) if grouped else (2, 2)
    k, v = t(batch, key_heads, keys, dim), t(batch, key_heads, keys, dim // 2 if options.pop("narrow_v") else dim)
    given = dict(q=t(batch, heads, queries, dim, scale=2), k=k, v=v, mask=_mask(t, mask, batch, heads, queries, keys))
    return dict(given, window=keys * 3 // 4 if window else None, **options)


def _attention_block(t: Inputs, size: tuple[int, int], weights: str, batch: int, **options: Any) -> Arguments:
    key_heads = 1 if size[1] > 1000 else 2
    given = layer_sample(t, *size, (batch, 64, 4, key_heads, 16))
    if options["biases"]:
        given |= dict(q_bias=t(64), k_bias=t(16 * key_heads), v_bias=t(16 * key_heads), o_bias=t(64))
    if options["head_norms"]:
        given |= dict(q_norm=t(16, mean=1), k_norm=t(16, mean=1), eps=0.1)
    given |= tables(t, batch, size[0], 4) if options["part"] else {}
    given |= dict(mask=_mask(t, options["mask"], batch, 4, *size), scale=options["scale"])
    return _in_format(dict(given, window=size[1] // 2 if options["window"] else None), weights)


def _mlp_block(t: Inputs, size: tuple[int, int, int], weights: str, **options: Any) -> Arguments:
    return _in_format(mlp_sample(t, *size, **options), weights)


def _experts(t: Inputs, size: tuple[int, int, int], stacks: str, k: int, activation: str) -> Arguments:
    given: Arguments = dict(mixture_sample(t, *size, 3, k), activation=activation)
    given = _in_format(given | {f"{name}_weight": given[name].flatten(0, 1) for name in ("gate_up", "down")}, stacks)
    matrices = {name: given.pop(f"{name}_weight") for name in ("gate_up", "down")}
    return given | {name: each for name, each in matrices.items() if not isinstance(each, torch.Tensor)}


def _cached_attention(t: Inputs, size: tuple[int, int], batch: int, angles: str | None, **options: Any) -> Arguments:
    given = heads_sample(t, *size, (batch, 4, 1 if size[1] > 1000 else 2, 16), **options)
    given |= tables(t, batch, size[0], 8 if angles == "all" else 3) if angles else dict(cos=None, sin=None)
    norms = {name: _vector(t, options[name], 16) for name in ("q_norm", "k_norm")}
    return dict(given, mask=_mask(t, options["mask"], batch, 4, *size), **norms)


def _layers(t: Inputs, size: tuple[int, int, int], prefixes: list[str], bias: str | None) -> Arguments:
    rows, inputs, outputs = size
    weights = {f"{each}weight": projection(t, outputs, inputs) for each in prefixes}
    return dict(x=t(rows, inputs, mean=0.5), **weights) | {
        f"{each}bias": _vector(t, bias, outputs) for each in prefixes
    }


def _normed(t: Inputs, given: Arguments, norm: str | None, gain: str | None, eps: float, weights: str) -> Arguments:
    width, is_layer = given["x"].shape[-1], norm == "layer"
    vectors = dict(
        norm_weight=_vector(t, norm and gain, width), norm_bias=_vector(t, gain if is_layer else None, width)
    )
    options = dict(norm="rms" if norm == "offset" else norm, offset=float(norm == "offset"), eps=eps)
    return _in_format(given | vectors | options, weights)


def _norm_linear(t: Inputs, size: Any, bias: str | None, activation: str | None, gated: bool, **rest: Any) -> Arguments:
    given = _layers(t, size, ["", "gate_"] if gated and activation else [""], bias)
    return _normed(t, dict(given, activation=activation), **rest)


def _norm_qkv(t: Inputs, size: Any, bias: str | None, **rest: Any) -> Arguments:
    return _normed(t, _layers(t, size, ["q_", "k_", "v_"], bias), **rest)


def _linear_add(t: Inputs, size: Any, bias: str | None, weights: str) -> Arguments:
    return _in_format(dict(_layers(t, size, [""], bias), residual=t(size[0], size[2])), weights)


def _feed_forward(t: Inputs, size: Any, bias: str | None, gain: str | None, weights: str, **options: Any) -> Arguments:
    _, hidden, inner = size
    given = dict(_layers(t, size, ["up_"], bias), down_weight=projection(t, hidden, inner))
    names = ("norm_weight", "norm_bias", "last_norm_weight", "last_norm_bias")[: 4 if options["post_norm"] else 2]
    given |= {name: _vector(t, gain, hidden) for name in names}
    return _in_format(dict(given, down_bias=_vector(t, bias, hidden), **options), weights)


def _low_rank_add(t: Inputs, size: Any, rank: int, scale: float) -> Arguments:
    rows, inputs, outputs = size
    weights = dict(down_weight=projection(t, rank, inputs), up_weight=projection(t, outputs, rank))
    return dict(x=t(rows, inputs), **weights, residual=t(rows, outputs), scale=scale)


_FORMATS = {"dense": None, "int8 rounded": 8, "int4": 4}


def _in_format(given: Arguments, weights: str) -> Arguments:
    return dict(_quantized(given, _FORMATS[weights], 32), quantize_input=weights.endswith("rounded"))


def _by_rows(build: Any, **options: Any) -> Space:
    sizes = {"one row": (1, 80), "a few rows": (3, 128), "many rows": (2, 35, 48)}
    large = {"long rows": (2, 9000), "very many rows": (1100, 16)}
    return Space(build, options, sizes, large, {"the longest row": (1, 200_000), "the most rows": (70_000, 4)})


_products = partial(
    Space,
    sizes={"one row": (1, 160, 48), "a few rows": (4, 128, 40), "many rows": (70, 96, 32)},
    large={"one long row": (1, 9024, 16), "very many rows": (530, 64, 32), "very many outputs": (3, 32, 4112)},
    huge={"the most rows": (70_000, 4, 3), "the most inputs": (2, 70_016, 3), "the most outputs": (1, 8, 70_000)},
)
_RMS = dict(weight=_VECTOR, eps=(1e-6, 0.5), offset=(0.0, 1.0))
_BIAS = (None, "plain", "other dtype")
_NORMED = dict(
    norm=("rms", "offset", "layer", None), gain=_VECTOR, eps=(1e-6, 0.5), bias=_BIAS, weights=tuple(_FORMATS)
)
_ZERO, _SCALE = (None, "each", "one"), ("each", None, "one")

SPACES = {
    "rms_norm": _by_rows(_norm, **_RMS),
    "add_rms_norm": _by_rows(_norm, **_RMS, residual=("plain", "other dtype")),
    "layer_norm": _by_rows(_norm, weight=_VECTOR, bias=_VECTOR, eps=(1e-5, 0.5)),
    "softmax": _by_rows(_softmax, dim=(-1, 0, 1), masked=_FLAG, mean=(0, -200)),
    "gated_activation": _by_rows(_gated, activation=_ACTIVATIONS, up=("plain", "other dtype")),
    "rope": Space(
        _rope,
        dict(interleaved=_FLAG, part=_FLAG, batch=(1, 3), angles=("shared", "per sample", "other dtype")),
        {"one token": (1, 64), "a few tokens": (3, 128), "many tokens": (70, 32)},
        {"very many tokens": (1100, 8), "wide heads": (2, 1200)},
        {"the most tokens": (70_000, 4)},
    ),
    "cross_entropy": Space(
        _loss,
        dict(reduction=("mean", "sum", "none"), ignored=(None, -100, 3), int32=_FLAG),
        {"one row": (1, 80), "a few rows": (4, 128), "many rows": (70, 48)},
        {"one class": (4, 1), "long rows": (3, 9000), "very many rows": (1100, 16)},
        {"the longest row": (1, 200_000), "the most rows": (70_000, 4)},
    ),
    "linear": _products(_linear, dict(bias=_BIAS, batched=_FLAG, weight=("plain", "transposed", "other dtype"))),
    "quantized_linear": _products(
        _quantized_linear, dict(bits=(8, 4), group=(32, 64), quantize_input=_FLAG, bias=_BIAS, batched=_FLAG)
    ),
    "linear_cross_entropy": _products(
        _linear_loss,
        dict(bits=(None, 8, 4), bias=_BIAS, softcap=(None, 3.0))
        | dict(reduction=("mean", "sum", "none"), ignored=(None, -100, 2)),
    ),
    "quantized_matmul": _products(
        _matmul, dict(a_scale=_SCALE, b_scale=_SCALE, a_zero=_ZERO, b_zero=_ZERO, floating=_FLAG, transposed=_FLAG)
    ),
    "attention": Space(
        _attention,
        dict(mask=_MASKS, causal=_FLAG, window=_FLAG, softcap=(None, 3.0), scale=(None, 0.3))
        | dict(grouped=_FLAG, batch=(1, 2), dim=(32, 64), narrow_v=_FLAG),
        {
            "one query": (1, 40),
            "a few queries": (4, 40),
            "a short prompt": (12, 12),
            "many queries": (70, 70),
            "many queries after a cache": (40, 150),
            "more queries than keys": (20, 7),
        },
        {"one query, long cache": (1, 5000), "a few queries, long cache": (3, 4500), "a long prompt": (260, 260)},
        {"the most keys": (1, 24_000), "many queries, long cache": (40, 4700), "the most queries": (6000, 9)},
    ),
    "attention_block": Space(
        _attention_block,
        dict(weights=tuple(_FORMATS), mask=_MASKS, window=_FLAG, scale=(None, 0.4), batch=(1, 2))
        | dict(biases=_FLAG, head_norms=_FLAG, part=_FLAG),
        {"one token": (1, 20), "a few tokens": (4, 20), "many tokens": (35, 40)},
        {"one token, long cache": (1, 4700)},
        {"a long prompt": (270, 270)},
    ),
    "cached_attention": Space(
        _cached_attention,
        dict(mask=_MASKS, causal=_FLAG, softcap=(None, 3.0), scale=(None, 0.3), batch=(1, 2), interleaved=_FLAG)
        | dict(angles=("all", "part", None), q_norm=(None, "plain"), k_norm=(None, "other dtype"), offset=(0.0, 1.0)),
        {"one token": (1, 20), "a few tokens": (4, 20), "many tokens": (35, 40)},
        {"one token, long cache": (1, 4700)},
        {"a long prompt": (270, 270)},
    ),
    "norm_linear": _products(_norm_linear, dict(_NORMED, activation=(None, *_ACTIVATIONS, "relu"), gated=_FLAG)),
    "norm_qkv": _products(_norm_qkv, _NORMED),
    "linear_add": _products(_linear_add, dict(bias=_BIAS, weights=tuple(_FORMATS))),
    "low_rank_add": _products(_low_rank_add, dict(rank=(16, 3), scale=(1.0, -0.4))),
    "experts": Space(
        _experts,
        dict(stacks=tuple(_FORMATS), k=(2, 1, 3), activation=_ACTIVATIONS),
        {"one row": (1, 128, 96), "a few rows": (4, 64, 40), "many rows": (35, 64, 96)},
        {"very many rows": (530, 32, 32), "very many inner features": (2, 32, 4500)},
        {"the widest rows": (2, 9024, 16)},
    ),
    "feed_forward": Space(
        _feed_forward,
        dict(
            weights=tuple(_FORMATS),
            activation=(*_ACTIVATIONS, "relu"),
            post_norm=_FLAG,
            bias=_BIAS,
            gain=_BIAS,
            eps=(1e-5, 0.5),
        ),
        {"one row": (1, 128, 96), "a few rows": (4, 64, 96), "many rows": (35, 64, 96)},
        {"very many rows": (530, 32, 32), "very many inner features": (2, 32, 4500)},
        {"the widest rows": (2, 9024, 16)},
    ),
    "mlp_block": Space(
        _mlp_block,
        dict(weights=tuple(_FORMATS), activation=_ACTIVATIONS, eps=(1e-6, 0.5)),
        {"one row": (1, 128, 96), "a few rows": (4, 64, 96), "many rows": (35, 64, 96)},
        {"very many rows": (530, 32, 32), "very many inner features": (2, 32, 4500)},
        {"the widest rows": (2, 9024, 16)},
    ),
}
