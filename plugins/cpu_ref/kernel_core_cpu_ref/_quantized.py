"""Products with a quantized weight, of which only one slice is float at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import kernel_core as kc

from ._dtypes import result, wide_dtype
from ._matmul import linear
from ._tracing import blocks, ordinary, records_gradients

TILE = 16  # outputs whose codes are interleaved
_SLICE_ELEMENTS = 2**19  # 2 MB in float32


def quantized_linear(
    x: Tensor, weight: kc.QuantizedWeight, bias: Tensor | None = None, *, quantize_input: bool = False
) -> Tensor:
    """`quantize_input` permits a kernel to round `x`; the definition never does."""
    rows = x.to(wide_dtype(x, bias)).unsqueeze(0).flatten(0, -2)
    return result(_product(rows, weight, bias, False).view(*x.shape[:-1], weight.shape[0]), x)


def outputs_of(weight: kc.QuantizedWeight, tile: int, count: int) -> kc.QuantizedWeight:
    """`count` outputs, from the start of a tile on."""
    tiles = slice(tile, tile + (count + TILE - 1) // TILE)
    shape = (count, weight.shape[1])
    return kc.QuantizedWeight(weight.codes[tiles], weight.scales[tiles], shape, weight.bits, weight.group_size)


def _slices(weight: kc.QuantizedWeight, dtype: torch.dtype) -> Iterator[tuple[int, Tensor]]:
    """Each with its first output."""
    ranges = blocks(weight.codes.shape[0], TILE * weight.shape[1], _SLICE_ELEMENTS)
    if len(ranges) == 1:
        yield 0, weight.dequantize(dtype)
        return
    for first, last in ranges:
        start, stop = first * TILE, min(last * TILE, weight.shape[0])
        yield start, outputs_of(weight, first, stop - start).dequantize(dtype)


def _product(x: Tensor, weight: kc.QuantizedWeight, bias: Tensor | None, back: bool) -> Tensor:
    """For a matrix: `x @ weight.T + bias`, or going `back`, `x @ weight`."""
    if records_gradients(x) and ordinary(x, *([] if bias is None else [bias])):
        out: Tensor = _Product.apply(x, weight, bias, back)  # type: ignore[no-untyped-call]
        return out
    slices = _slices(weight, x.dtype)
    if back:  # batched gradients can be narrowed to their whole width, but not indexed so
        return sum((x.narrow(1, start, part.shape[0]) @ part for start, part in slices), x.new_zeros(()))
    parts = [linear(x, part, None if bias is None else bias[start : start + part.shape[0]]) for start, part in slices]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


class _Product(torch.autograd.Function):
    """Autograd would save every slice. The gradient of either product is the other, so no derivative saves any."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: kc.QuantizedWeight, bias: Tensor | None, back: bool) -> Tensor:
        ctx.weight, ctx.back = weight, back
        ctx.save_for_backward(*(each for each in (weight.codes, weight.scales) if not each.is_inference()))
        return _product(x, weight, bias, back)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if the codes have been written to
        of_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return _product(grad, ctx.weight, None, not ctx.back), None, of_bias, None
