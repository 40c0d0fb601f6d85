"""Inputs for the conformance suite that reach what the ops' own samples do not: split sums, chunks, torch's masks."""

from collections.abc import Callable
from functools import partial
from math import inf, nan
from typing import Any

import torch

import kernel_core as kc

Arguments = dict[str, Any]
Samples = dict[str, Arguments]

_LONG = 4200  # inputs of a sum that is split, and not evenly
_CHUNKED = 8203  # rows or classes of a loss that takes them in two chunks


def _weight(bits: int, outputs: int, inputs: int = _LONG) -> Any:
    values = torch.randn(outputs, inputs) * inputs**-0.5
    return kc.quantize(values, bits) if bits else values


def _in_each_format(make: Callable[[Callable[..., Any]], Arguments], formats: tuple[int, ...] = (0, 4, 8)) -> Samples:
    return {f"split sum, {f'int{bits}' if bits else 'dense'}": make(partial(_weight, bits)) for bits in formats}


def _quantized_linear() -> Samples:
    return _in_each_format(
        lambda weight: dict(x=torch.randn(2, _LONG), weight=weight(21), bias=torch.randn(21)), (4, 8)
    )


def _linear_add() -> Samples:
    rest = dict(x=torch.randn(2, _LONG), residual=torch.randn(21, 2).T, bias=torch.randn(21))
    return _in_each_format(lambda weight: dict(rest, weight=weight(21)))


def _norm_linear() -> Samples:
    rest = dict(x=torch.randn(2, _LONG), norm_weight=torch.randn(_LONG), gate_bias=torch.randn(21), activation="silu")
    samples = _in_each_format(lambda weight: dict(rest, weight=weight(21), gate_weight=weight(21)))
    centring = dict(norm="layer", norm_bias=torch.randn(_LONG), bias=torch.randn(37), gate_bias=None)
    return samples | {"split sum, transposed": rest | centring | dict(weight=_weight(0, 37).T.contiguous().T)}


def _norm_qkv() -> Samples:
    rest = dict(x=torch.randn(2, _LONG), norm_weight=torch.randn(_LONG), offset=1.0, v_bias=torch.randn(5))
    return _in_each_format(lambda weight: dict(rest, q_weight=weight(21), k_weight=weight(17), v_weight=weight(5)))


def _linear_cross_entropy() -> Samples:
    def call(rows: int, classes: int, **others: Any) -> Arguments:
        target = torch.randint(classes, (rows,)).index_fill(0, torch.arange(1, rows, 7), -100)
        return dict(x=torch.randn(rows, 24), weight=_weight(0, classes, 24), target=target, **others)

    return {
        "chunks of rows": call(_CHUNKED, 5, reduction="none"),
        "chunks of classes": call(3, _CHUNKED, bias=torch.randn(_CHUNKED), softcap=2.0),
    }


def _attention() -> Samples:
    def call(queries: int, keys: int, **others: Any) -> Arguments:
        return dict(zip("kv", torch.randn(2, 2, 2, keys, 16), strict=True), q=torch.randn(2, 4, queries, 16), **others)

    # Each sample uses its own range of a cache of fixed capacity.
    position = torch.arange(2100)
    fixed = call(1, 2100, mask=torch.stack([position < 70, (position >= 1400) & (position < 2075)])[:, None, None])
    padded = call(20, 20, mask=(torch.arange(20) >= torch.tensor([0, 6])[:, None])[:, None, None], causal=True)
    for each in (fixed, padded):
        each["k"], each["v"] = (each[name].masked_fill(~each["mask"].mT, nan) for name in "kv")
    bias = torch.randn(1, 4, 20, 27).index_fill(2, torch.tensor(3), -inf)
    return {
        "fixed capacity": fixed,
        "left padding": padded,
        "bias and window": call(20, 27, mask=bias, window=9, scale=0.5),
    }


SAMPLES: dict[str, Callable[[], Samples]] = {
    "quantized_linear": _quantized_linear,
    "linear_add": _linear_add,
    "norm_linear": _norm_linear,
    "norm_qkv": _norm_qkv,
    "linear_cross_entropy": _linear_cross_entropy,
    "attention": _attention,
}
