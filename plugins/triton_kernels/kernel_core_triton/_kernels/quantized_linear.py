# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""`quantized_linear` for many rows, on matrix units. It does not round `x`."""

from math import prod

import torch
import triton
import triton.language as tl

from .._buffers import Buffer, Codes
from .._draft import Draft
from .._launch import ceil_div
from .._layout import as_rows, step_of
from .._target import tile_for
from .codes import TILE, UNIT
from .epilogue import Ending, join, splits_for
from .rows import load, row_offsets
from .tiles import own_rows_and_columns

_RESIDENT_WARPS = 8
_MOST_SPLIT_ROWS = 64


@triton.jit(do_not_specialize=["rows", "splits"])
def quantized_tiles(
    x, codes, scales, bias, out, sizes, x_strides, bias_step, rows, outputs, inputs, splits, unit,
    BITS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes the transpose, since only a matrix unit's left operand may come from registers, as the weights do.

    `out` is [splits, rows, outputs].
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
    bit = place % 4 * 8 + place // 4 * 4
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for start in range(split * share, tl.minimum(split * share + share, inputs), DEPTH):
        word = start // PER_WORD + tl.arange(0, DEPTH // PER_WORD)[None, :]
        feature = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)[:, None]
        mask = padded & (word < stored)
        words = tl.load(codes + word.to(tl.int64) * TILE, mask, 0)
        scale = tl.load(scales + (word // (GROUP // PER_WORD)).to(tl.int64) * TILE, mask, 0.0).to(tl.float32)
        values = tl.load(x + feature.to(tl.int64) * x_strides[-1], live & (feature < inputs), 0.0)
        pattern = (words[:, :, None] >> bit) & ((1 << BITS) - 1) | unit  # as in `codes.py`
        levels = pattern.to(tl.float32, bitcast=True) - ((1 << 23) + (1 << (BITS - 1)))
        weights = tl.reshape((levels * scale[:, :, None]).to(values.dtype), [COLUMNS, DEPTH])
        sums = tl.dot(weights, values, sums, input_precision="ieee")
    if bias is not None:
        sums += load(bias, bias_step, output, output < outputs)
    tl.store(out + (split.to(tl.int64) * rows + row) * outputs + output, sums, live & (output < outputs))


def tiled(draft: Draft, x: Buffer, weight: Codes, bias: Buffer | None, quantize_input: bool) -> Buffer:
    (outputs, inputs), rows = weight.shape, prod(x.shape[:-1])
    tile = tile_for(draft.tuning.float32_matmul if x.dtype == torch.float32 else draft.tuning.quantized_linear, rows)
    programs, out = (
        ceil_div(rows, tile.rows) * ceil_div(outputs, tile.columns),
        draft.new((*x.shape[:-1], outputs), x.dtype),
    )
    # With more rows, the partial sums would be more traffic than the weight.
    splits = splits_for(draft, programs, ceil_div(inputs, max(tile.depth, 256)) if rows <= _MOST_SPLIT_ROWS else 1)
    partials = draft.new((1, splits, rows, outputs)) if splits > 1 else None
    draft.launch(
        quantized_tiles, programs * splits, x, weight.codes, weight.scales, None if partials else bias, partials or out,
        *as_rows(x), step_of(bias), rows, outputs, inputs, splits, UNIT, weight.bits, weight.group_size, tile.rows,
        tile.columns, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
        **draft.tuning.planning_for(_RESIDENT_WARPS),
    )  # fmt: skip
    if partials:
        join(draft, partials, Ending(out, bias=bias, bias_steps=(step_of(bias),), counts=(outputs,)))
    return out
