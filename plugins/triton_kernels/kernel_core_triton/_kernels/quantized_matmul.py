# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""`quantized_matmul`. Scales and zeros are applied after the sum, unless one of them varies along it."""

import torch
import triton
import triton.language as tl

from .._buffers import Buffer
from .._draft import Draft
from .._launch import ceil_div
from .._target import tile_for
from .tiles import own_rows_and_columns

_INT32_TERMS = 2**31 // 128**2  # so many products of int8 values may overflow


@triton.jit
def _parameter(tensor, strides, row, column, mask):
    return tl.load(tensor + row * strides[0] + column * strides[1], mask, 0).to(tl.float32)


@triton.jit
def _dequantized(values, scale, scale_strides, zero, zero_strides, row, column, mask):
    values = values.to(tl.float32)
    if zero is not None:
        values -= _parameter(zero, zero_strides, row, column, mask)
    if scale is not None:
        values *= _parameter(scale, scale_strides, row, column, mask)
    return values


@triton.jit(do_not_specialize=["rows"])
def quantized_product(
    a, b, a_scale, a_zero, b_scale, b_zero, out, a_strides, b_strides, a_scale_strides, a_zero_strides, b_scale_strides,
    b_zero_strides, rows, columns, terms, ROUTE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    row, column = own_rows_and_columns(tl.program_id(0), rows, columns, ROWS, COLUMNS)
    row, column, depth = row[:, None], column[None, :], tl.arange(0, DEPTH)
    live, inside = row < rows, column < columns
    a += row * a_strides[0] + depth[None, :].to(tl.int64) * a_strides[1]
    b += depth[:, None].to(tl.int64) * b_strides[0] + column * b_strides[1]
    sums = tl.zeros([ROWS, COLUMNS], tl.int32 if ROUTE == "int32" else tl.float32)
    a_sums, b_sums = tl.zeros([ROWS, 1], tl.float32), tl.zeros([1, COLUMNS], tl.float32)
    for start in range(0, terms, DEPTH):
        term, done = start + depth, tl.cast(start, tl.int64)
        a_mask, b_mask = live & (term[None, :] < terms), (term[:, None] < terms) & inside
        left, right = tl.load(a + done * a_strides[1], a_mask, 0), tl.load(b + done * b_strides[0], b_mask, 0)
        if ROUTE == "float32":
            term = term.to(tl.int64)
            left = _dequantized(left, a_scale, a_scale_strides, a_zero, a_zero_strides, row, term[None, :], a_mask)
            right = _dequantized(right, b_scale, b_scale_strides, b_zero, b_zero_strides, term[:, None], column, b_mask)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        else:
            if ROUTE == "int32":
                sums = tl.dot(left, right, sums, out_dtype=tl.int32)
            else:
                # Matrix units truncate as they accumulate, which biases a long sum beyond float32's tolerance. So each
                # block starts from zero; Triton would fold a plain addition back into the product.
                sums = tl.fma(tl.dot(left, right.to(left.dtype)).to(tl.float32), 1.0, sums)
            if b_zero is not None:
                a_sums += tl.sum(left.to(tl.float32), 1, keep_dims=True)
            if a_zero is not None:
                b_sums += tl.sum(right.to(tl.int32), 0, keep_dims=True).to(tl.float32)

    result = sums.to(tl.float32)
    if ROUTE != "float32":
        if a_zero is not None:
            a_zeros = _parameter(a_zero, a_zero_strides, row, 0, live)
            result -= a_zeros * b_sums
            a_sums -= a_zeros * terms
        if b_zero is not None:
            result -= a_sums * _parameter(b_zero, b_zero_strides, 0, column, inside)
        if a_scale is not None:
            result *= _parameter(a_scale, a_scale_strides, row, 0, live)
        if b_scale is not None:
            result *= _parameter(b_scale, b_scale_strides, 0, column, inside)
    tl.store(out + row * columns + column, result, live & inside)


def _broadcast_strides(tensor: Buffer | None) -> tuple[int, int] | None:
    if tensor is None:
        return None
    (rows, columns), (down, across) = (1, 1, *tensor.shape)[-2:], (0, 0, *tensor.strides)[-2:]
    return down * (rows > 1), across * (columns > 1)


def quantized_matmul(
    draft: Draft, a: Buffer, b: Buffer, a_scale: Buffer | None, a_zero: Buffer | None, b_scale: Buffer | None,
    b_zero: Buffer | None,
) -> Buffer:  # fmt: skip
    (rows, terms), columns, tuning = a.shape, b.shape[1], draft.tuning
    out = draft.new((rows, columns))
    if not terms:
        return draft.call(torch.Tensor.zero_, out)
    parameters = (a_scale, a_zero, b_scale, b_zero)
    strides = [_broadcast_strides(each) for each in parameters]
    if a.dtype == torch.float32 or any(each and each[axis] for each, axis in zip(strides, (1, 1, 0, 0), strict=True)):
        route, tiles = "float32", tuning.float32_matmul
    elif a.dtype == torch.int8 and terms < _INT32_TERMS:
        route, tiles = "int32", tuning.int8_matmul if a_zero is None and b_zero is None else tuning.mixed_matmul
    else:
        route, tiles = "blocks", tuning.mixed_matmul
    tile = tile_for(tiles, rows)
    draft.launch(
        quantized_product, ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns), a, b, *parameters, out,
        a.strides, b.strides, *strides, rows, columns, terms, route, tile.rows, tile.columns, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
