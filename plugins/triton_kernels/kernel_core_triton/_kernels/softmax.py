# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""`softmax` along any dimension, and the running sum of exponentials that `cross_entropy` shares."""

from typing import Any

import triton
import triton.language as tl

from .._buffers import Buffer
from .._draft import Draft
from .._layout import as_rows, reducing_tile
from . import Needs, Saved
from .rows import load, row_offsets, tile_rows

_ABREAST = (
    16  # rows taken together where neighbours in memory belong to different rows: a 32-byte sector of 16-bit values
)
NEVER = tl.constexpr(float("-inf"))


@triton.jit
def finite_or_zero(peak):
    """What to subtract before `exp`. While all values are -inf, subtracting their maximum would give NaN."""
    return tl.where(peak == NEVER, 0.0, peak)


@triton.jit
def tanh(x):
    """The closed form cancels near zero, where a series takes over. libdevice's is not in the interpreter."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1.0 - 2.0 / (1.0 + tl.exp(2.0 * x)))


@triton.jit
def load_logits(x, step, bias, bias_step, softcap, column, live, width, classes):
    """They are -inf past the `width`. Given `classes`, a row's further columns are padding, which keeps the loads wide,
    and the logits may have a bias and a soft cap."""
    values = load(x, step, column, live & (column < width), NEVER)
    if classes is not None:
        if bias is not None:
            values += load(bias, bias_step, column, column < classes)
        if softcap is not None:
            values = softcap * tanh(values * (1.0 / softcap))
        values = tl.where(column < classes, values, NEVER)
    return values


@triton.jit
def peak_and_sum(x, step, bias, bias_step, softcap, live, width, classes, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Each row's maximum, and its sum of `exp(value - maximum)`, in one pass."""
    peak, sums = tl.full([ROWS, 1], NEVER, tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        values = load_logits(x, step, bias, bias_step, softcap, column, live, width, classes)
        higher = tl.maximum(peak, tl.max(values, 1, keep_dims=True))
        shift = finite_or_zero(higher)
        sums = sums * tl.exp(peak - shift) + tl.exp(values - shift)
        peak = higher
    return peak, tl.sum(sums, 1, keep_dims=True)


@triton.jit(do_not_specialize=["rows"])
def softmax_forward(
    x, out, sizes, x_strides, out_strides, rows, width, WIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row, column = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    live = row < rows
    x += row_offsets(row, sizes, x_strides)
    out += row_offsets(row, sizes, out_strides)
    if WIDE:
        peak, total = peak_and_sum(x, x_strides[-1], None, 0, None, live, width, None, ROWS, BLOCK)
        blocks = tl.cdiv(width, BLOCK)
        for done in range(blocks):
            later = (blocks - 1 - done) * BLOCK + column  # backwards: the row's end is likeliest to be in the cache
            mask = live & (later < width)
            shares = tl.exp(load(x, x_strides[-1], later, mask) - peak) * (1.0 / total)
            tl.store(out + later.to(tl.int64) * out_strides[-1], shares, mask)
    else:
        mask = live & (column < width)
        values = load(x, x_strides[-1], column, mask, NEVER)
        powers = tl.exp(values - tl.max(values, 1, keep_dims=True))
        shares = powers * (1.0 / tl.sum(powers, 1, keep_dims=True))
        tl.store(out + column.to(tl.int64) * out_strides[-1], shares, mask)


@triton.jit(do_not_specialize=["rows"])
def softmax_backward(
    out, grad, x_grad, sizes, out_strides, grad_strides, x_grad_strides, rows, width,
    WIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    live = row < rows
    out += row_offsets(row, sizes, out_strides)
    grad += row_offsets(row, sizes, grad_strides)
    x_grad += row_offsets(row, sizes, x_grad_strides)
    if WIDE:
        products = tl.zeros([ROWS, BLOCK], tl.float32)
        for start in range(0, width, BLOCK):
            later = start + column
            mask = live & (later < width)
            products += load(out, out_strides[-1], later, mask) * load(grad, grad_strides[-1], later, mask)
        mean = tl.sum(products, 1, keep_dims=True)
        for start in range(0, width, BLOCK):
            later = start + column
            mask = live & (later < width)
            result = load(out, out_strides[-1], later, mask) * (load(grad, grad_strides[-1], later, mask) - mean)
            tl.store(x_grad + later.to(tl.int64) * x_grad_strides[-1], result, mask)
    else:
        mask = live & (column < width)
        shares, incoming = load(out, out_strides[-1], column, mask), load(grad, grad_strides[-1], column, mask)
        result = shares * (incoming - tl.sum(shares * incoming, 1, keep_dims=True))
        tl.store(x_grad + column.to(tl.int64) * x_grad_strides[-1], result, mask)


def _along(kernel: Any, draft: Draft, dim: int, *inputs: Buffer) -> Buffer:
    result = draft.new_like(inputs[0])
    tensors, least_rows, rank = [*inputs, result], 1, len(result.shape)
    if rank == 0:
        tensors = [each.expanded((1,)) for each in tensors]
    elif dim not in (-1, rank - 1):
        tensors = [each.permuted(*[axis for axis in range(rank) if axis != dim % rank], dim) for each in tensors]
        least_rows = _ABREAST if result.strides[dim] > 1 else 1
    width = tensors[0].shape[-1]
    rows = result.numel() // max(width, 1)
    tile = reducing_tile(draft.tuning, width, roomy=len(inputs) == least_rows == 1, least_rows=least_rows)
    draft.launch(kernel, tile.programs(rows), *tensors, *as_rows(*tensors), rows, width, tile.wide, **tile.options)
    return result


def softmax(draft: Draft, x: Buffer, dim: int) -> Buffer:
    return _along(softmax_forward, draft, dim, x)


def softmax_saving(draft: Draft, x: Buffer, dim: int) -> tuple[Buffer, Saved]:
    out = softmax(draft, x, dim)
    return out, (out,)


def softmax_gradients(draft: Draft, grads: Saved, saved: Saved, needs: Needs, dim: int, **_: Any) -> Buffer:
    return draft.call(lambda x: dict(x=x), _along(softmax_backward, draft, dim, *saved, *grads))
