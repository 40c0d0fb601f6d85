# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""`quantized_linear` for many rows, and the backward pass for any number, on matrix units. It does not round `x`."""

from math import prod
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._buffers import Buffer, Codes
from .._draft import Draft
from .._launch import ceil_div
from .._layout import as_rows, step_of
from .._target import Tile, tile_for
from . import Needs, Saved
from .codes import TILE, UNIT
from .epilogue import Ending, join, splits_for
from .rows import load, row_offsets
from .tiles import own_rows_and_columns, own_tiles

_RESIDENT_WARPS = 8
_MOST_SPLIT_ROWS = 64


@triton.jit
def _dequantized(words, scale, place, unit, BITS: tl.constexpr):
    """The value of the input that has this `place` in each word. `codes.py` explains the conversion."""
    pattern = (words >> (place % 4 * 8 + place // 4 * 4)) & ((1 << BITS) - 1) | unit
    return (pattern.to(tl.float32, bitcast=True) - ((1 << 23) + (1 << (BITS - 1)))) * scale


@triton.jit(do_not_specialize=["rows", "splits"])
def quantized_tiles(
    x, codes, scales, bias, out, sizes, x_strides, bias_step, rows, outputs, inputs, splits, EXACT: tl.constexpr, unit,
    BITS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes the transpose, since only a matrix unit's left operand may come from registers, as the weights do.

    `out` is [splits, rows, outputs]. If `EXACT`, a second product adds what rounding to 16 bits took from the weights.
    """
    PER_WORD: tl.constexpr = 32 // BITS
    split, share = tl.program_id(0) % splits, tl.cdiv(tl.cdiv(inputs, DEPTH), splits) * DEPTH
    row, output = own_rows_and_columns(tl.program_id(0) // splits, rows, outputs, ROWS, COLUMNS)
    row, output = row[None, :], output[:, None]
    groups = tl.cdiv(inputs, GROUP)
    stored = groups * (GROUP // PER_WORD)
    live, padded = row < rows, output < tl.cdiv(outputs, TILE) * TILE
    x += row_offsets(row, sizes, x_strides)
    codes = codes.to(tl.pointer_type(tl.int32)) + output // TILE * stored * TILE + output % TILE
    scales += output // TILE * groups * TILE + output % TILE
    place = tl.arange(0, PER_WORD)[None, None, :]
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for start in range(split * share, tl.minimum(split * share + share, inputs), DEPTH):
        word = start // PER_WORD + tl.arange(0, DEPTH // PER_WORD)[None, :]
        feature = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)[:, None]
        mask = padded & (word < stored)
        words = tl.load(codes + word.to(tl.int64) * TILE, mask, 0)
        scale = tl.load(scales + (word // (GROUP // PER_WORD)).to(tl.int64) * TILE, mask, 0.0).to(tl.float32)
        values = tl.load(x + feature.to(tl.int64) * x_strides[-1], live & (feature < inputs), 0.0)
        weights = _dequantized(words[:, :, None], scale[:, :, None], place, unit, BITS)
        rounded = weights.to(values.dtype)
        sums = tl.dot(tl.reshape(rounded, [COLUMNS, DEPTH]), values, sums, input_precision="ieee")
        if EXACT:
            rest = (weights - rounded.to(tl.float32)).to(values.dtype)
            sums = tl.dot(tl.reshape(rest, [COLUMNS, DEPTH]), values, sums)
    if bias is not None:
        sums += load(bias, bias_step, output, output < outputs)
    tl.store(out + (split.to(tl.int64) * rows + row) * outputs + output, sums, live & (output < outputs))


@triton.jit(do_not_specialize=["rows", "splits"])
def quantized_tiles_backward(
    grad, codes, scales, x_grad, grad_step, rows, outputs, inputs, splits, unit,
    BITS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """As `quantized_tiles`, but the sum is over the outputs. `x_grad` is [splits, rows, inputs]."""
    PER_WORD: tl.constexpr = 32 // BITS
    split, share = tl.program_id(0) % splits, tl.cdiv(tl.cdiv(outputs, DEPTH), splits) * DEPTH
    row_tile, column_tile = own_tiles(tl.program_id(0) // splits, rows, inputs, ROWS, COLUMNS)
    row = (row_tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)[None, :]
    word = (column_tile * (COLUMNS // PER_WORD) + tl.arange(0, COLUMNS // PER_WORD)).to(tl.int64)[:, None]
    groups = tl.cdiv(inputs, GROUP)
    stored = groups * (GROUP // PER_WORD)
    grad += row * grad_step
    codes = codes.to(tl.pointer_type(tl.int32)) + word * TILE
    scales += word // (GROUP // PER_WORD) * TILE
    place = tl.arange(0, PER_WORD)[None, :, None]
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for start in range(split * share, tl.minimum(split * share + share, outputs), DEPTH):
        output = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)
        tile, lane = (output // TILE).to(tl.int64)[None, :], (output % TILE)[None, :]
        mask = (word < stored) & (tile < tl.cdiv(outputs, TILE))
        words = tl.load(codes + tile * stored * TILE + lane, mask, 0)
        scale = tl.load(scales + tile * groups * TILE + lane, mask, 0.0).to(tl.float32)
        values = tl.load(grad + output[:, None], (row < rows) & (output[:, None] < outputs), 0.0)
        weights = _dequantized(words[:, None, :], scale[:, None, :], place, unit, BITS).to(values.dtype)
        sums = tl.dot(tl.reshape(weights, [COLUMNS, DEPTH]), values, sums, input_precision="ieee")
    feature = (column_tile * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    tl.store(x_grad + (split.to(tl.int64) * rows + row) * inputs + feature, sums, (row < rows) & (feature < inputs))


def tile_of(draft: Draft, dtype: torch.dtype, rows: int) -> Tile:
    return tile_for(draft.tuning.float32_matmul if dtype == torch.float32 else draft.tuning.quantized_linear, rows)


def programs_of(tile: Tile, rows: int, columns: int) -> int:
    return ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)


def _launch(draft: Draft, kernel: Any, tile: Tile, weight: Codes, programs: int, *args: Any) -> None:
    draft.launch(
        kernel, programs, *args, UNIT, weight.bits, weight.group_size, tile.rows, tile.columns, tile.depth,
        num_warps=tile.warps, num_stages=tile.stages, **draft.tuning.planning_for(_RESIDENT_WARPS),
    )  # fmt: skip


def multiply(
    draft: Draft, tile: Tile, x: Buffer, weight: Codes, bias: Buffer | None, out: Buffer, splits: int = 1, *,
    exact: bool = False, whole: Buffer | None = None,
) -> None:  # fmt: skip
    """`x @ weight.T + bias`. Unless it is `exact`, the weight is rounded to the dtype of `x`.

    A chunk of rows is addressed as the `whole` is, so that a chunk of one needs no binary of its own.
    """
    (outputs, inputs), rows = weight.shape, prod(x.shape[:-1])
    _launch(
        draft, quantized_tiles, tile, weight, programs_of(tile, rows, outputs) * splits, x, weight.codes, weight.scales,
        bias, out, *as_rows(whole or x), step_of(bias), rows, outputs, inputs, splits,
        exact and x.dtype != torch.float32,
    )  # fmt: skip


def multiply_back(draft: Draft, tile: Tile, grad: Buffer, weight: Codes, out: Buffer, splits: int = 1) -> None:
    """`grad @ weight`. `grad` is contiguous, and its rows may end in padding."""
    (outputs, inputs), rows = weight.shape, prod(grad.shape[:-1])
    _launch(
        draft, quantized_tiles_backward, tile, weight, programs_of(tile, rows, inputs) * splits, grad, weight.codes,
        weight.scales, out, grad.shape[-1], rows, outputs, inputs, splits,
    )  # fmt: skip


def tiled(draft: Draft, x: Buffer, weight: Codes, bias: Buffer | None, quantize_input: bool) -> Buffer:
    (outputs, inputs), rows = weight.shape, prod(x.shape[:-1])
    tile, out = tile_of(draft, x.dtype, rows), draft.new((*x.shape[:-1], outputs), x.dtype)
    # With more rows, the partial sums would be more traffic than the weight.
    steps = ceil_div(inputs, max(tile.depth, 256)) if rows <= _MOST_SPLIT_ROWS else 1
    splits = splits_for(draft, programs_of(tile, rows, outputs), steps)
    partials = draft.new((1, splits, rows, outputs)) if splits > 1 else None
    multiply(draft, tile, x, weight, None if partials else bias, partials or out, splits)
    if partials:
        join(draft, partials, Ending(out, bias=bias, bias_steps=(step_of(bias),), counts=(outputs,)))
    return out


def tiled_saving(
    draft: Draft, x: Buffer, weight: Codes, bias: Buffer | None, quantize_input: bool
) -> tuple[Buffer, Saved]:
    return tiled(draft, x, weight, bias, quantize_input), (bias,)


def tiled_gradients(draft: Draft, grads: Saved, saved: Saved, needs: Needs, weight: Codes, **_: Any) -> Buffer:
    """The bias is saved for its dtype."""
    (grad,), (bias,), x_grad = grads, saved, None
    if "x" in needs:
        x_grad = draft.new((*grad.shape[:-1], weight.shape[1]), grad.dtype)
        multiply_back(draft, tile_of(draft, grad.dtype, prod(grad.shape[:-1])), grad, weight, x_grad)
    return draft.call(_by_name, x_grad, grad, bias.dtype if "bias" in needs else None)


def _by_name(x_grad: Tensor | None, grad: Tensor, bias_dtype: torch.dtype | None) -> dict[str, Tensor | None]:
    if bias_dtype is None:
        return dict(x=x_grad)
    return dict(x=x_grad, bias=grad[None].flatten(0, -2).sum(0, dtype=torch.float32).to(bias_dtype))
