"""Small calls that resemble a user's: the same dtypes, options and widths, with few rows and values of our own.

So they mostly run the very binary that the user's call will. Their tensors are on the CPU.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

import kernel_core as kc

Calls = list[dict[str, Any]]
Probe = Callable[..., Calls]

_ROWS = 5
_WIDEST = 40_960  # more than two blocks of any kernel
MATRIX_ROWS = 200  # more than one tile, and enough to choose the largest


def _cut(size: int, most: int) -> int:
    """At most about `most`, and a multiple of 16 only if `size` is, since Triton compiles for that."""
    return max(size, 1) if size <= most else most - most % 16 + size % 16


class Draw:
    """Seeded values in the dtype of a user's tensor. Torch's own random state is left alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator("cpu").manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, device="cpu")

    def __call__(self, like: Tensor | None, *shape: int) -> Any:
        if like is None:
            return None
        if like.dtype == torch.bool:
            return self.integers(0, 4, *shape) > 0
        if not like.is_floating_point():
            return self.integers(-128, 128, *shape).to(like.dtype)
        return self.normal(*shape).to(like.dtype).requires_grad_(like.requires_grad)


def _width(tensor: Tensor, dim: int = -1) -> int:
    return _cut(tensor.shape[dim] if tensor.ndim else 1, _WIDEST)


def rms_norm(t: Draw, x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Calls:
    return [dict(x=t(x, _ROWS, _width(x)), weight=t(weight, _width(x)), eps=1e-2, offset=0.5)]


def add_rms_norm(t: Draw, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float) -> Calls:
    return [dict(each, residual=t(residual, _ROWS, _width(x))) for each in rms_norm(t, x, weight, eps, offset)]


def layer_norm(t: Draw, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Calls:
    return [dict(x=t(x, _ROWS, _width(x)), weight=t(weight, _width(x)), bias=t(bias, _width(x)), eps=1e-2)]


def softmax(t: Draw, x: Tensor, dim: int) -> Calls:
    last = dim in (-1, max(x.ndim - 1, 0))
    return [dict(x=t(x, _ROWS, _width(x)), dim=-1) if last else dict(x=t(x, 2, _width(x, dim), 3), dim=1)]


def gated(t: Draw, gate: Tensor, up: Tensor, activation: str) -> Calls:
    return [dict(gate=t(gate, _ROWS, _width(gate)), up=t(up, _ROWS, _width(gate)), activation=activation)]


def rope(t: Draw, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Calls:
    pairs = min(cos.shape[-1], _width(x) // 2)
    tables = dict(cos=t(cos, _ROWS, pairs), sin=t(sin, _ROWS, pairs))
    return [dict(tables, x=t(x, 3, _ROWS, _width(x)), interleaved=interleaved)]


def cross_entropy(t: Draw, logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Calls:
    classes = _width(logits)
    labels = t.integers(0, min(classes, 100), _ROWS).to(target.dtype)
    labels[1] = 127
    return [dict(logits=t(logits, _ROWS, classes), target=labels, ignore_index=127, reduction=reduction)]


def quantized_matmul(
    t: Draw, a: Tensor, b: Tensor, a_scale: Tensor | None, a_zero: Tensor | None, b_scale: Tensor | None,
    b_zero: Tensor | None,
) -> Calls:  # fmt: skip
    rows, terms, columns = _cut(a.shape[0], MATRIX_ROWS), _cut(a.shape[1], 1100), _cut(b.shape[1], 300)

    def beside(like: Tensor | None, *shape: int) -> Any:
        sizes = (1, 1) if like is None else (1, 1, *like.shape)[-2:]
        return t(like, *(new if old > 1 else 1 for old, new in zip(sizes, shape, strict=True)))

    call = dict(a=t(a, rows, terms), b=t(b, columns, terms).T if b.stride(0) == 1 else t(b, terms, columns))
    call |= dict(a_scale=beside(a_scale, rows, terms), a_zero=beside(a_zero, rows, terms))
    return [dict(call, b_scale=beside(b_scale, terms, columns), b_zero=beside(b_zero, terms, columns))]


def quantized_linear(
    t: Draw, x: Tensor, weight: kc.QuantizedWeight, bias: Tensor | None, quantize_input: bool
) -> Calls:
    rows, outputs = _cut(prod(x.shape[:-1]), MATRIX_ROWS), _cut(weight.shape[0], 150)
    inputs = _cut(weight.shape[1], 2200)
    small = kc.quantize(t.normal(outputs, inputs) * inputs**-0.5, weight.bits, weight.group_size)
    return [dict(x=t(x, rows, inputs), weight=small, bias=t(bias, outputs), quantize_input=False)]


def _attending(t: Draw, keys: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Calls:
    group, queries = max(q.shape[1] // max(k.shape[1], 1), 1), _cut(q.shape[2], 150)
    sizes = (1, 1, 1, 1, *(() if mask is None else mask.shape))[-4:]
    mask_shape = [new if old > 1 else 1 for old, new in zip(sizes, (1, 2 * group, queries, keys), strict=True)]
    tensors = dict(q=t(q, 1, 2 * group, queries, q.shape[3]), k=t(k, 1, 2, keys, k.shape[3]))
    return [dict(tensors, v=t(v, 1, 2, keys, v.shape[3]), mask=t(mask, *mask_shape), scale=None, **options)]


def attention(
    t: Draw, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None,
    window: int | None, softcap: float | None,
) -> Calls:  # fmt: skip
    options = dict(causal=causal, window=window and 100, softcap=softcap and 2.0)
    return _attending(t, _cut(k.shape[2], 200), q, k, v, mask, **options)


def decoding_attention(
    t: Draw, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None,
    window: int | None, softcap: float | None,
) -> Calls:  # fmt: skip
    """A cache that grows will have its keys split later, so both ways are checked now."""
    options = dict(causal=causal, window=window and 700, softcap=softcap and 2.0)
    return [call for keys in (96, 800) for call in _attending(t, keys + k.shape[2] % 16, q, k, v, mask, **options)]
