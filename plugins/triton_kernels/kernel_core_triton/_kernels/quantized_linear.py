# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""`quantized_linear`, on the stored layout as it lies: 32-bit words, of 16 neighbouring outputs in a row.

Neither route rounds `x`. `quantize_input` permits that, and would save no traffic here.
"""

from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

import kernel_core as kc

from .._launch import ceil_div, launch
from .._layout import as_rows, step_of
from .._target import Target, tile_for
from .rows import load, row_offsets
from .tiles import own_rows_and_columns

_TILE = tl.constexpr(16)  # outputs whose words are interleaved
# Of 16 bytes, for each thread and step in decoding. With four, an H100's registers hold 660 programs: too few for the
# 688 tiles of a 7B model's widest layer, and the rest would run alone.
_LOADS = 2
# The bits of the float 2**23. Kernels get it as an argument: in a register, it joins the mask in one instruction.
_UNIT = 150 << 23


@triton.jit
def _level(words, unit, BIT: tl.constexpr, BITS: tl.constexpr):
    """The signed value of the code at one bit of each word, exactly.

    Converting an integer runs at an eighth of the speed of arithmetic. So the code stays where it is in the mantissa,
    under the exponent that makes its lowest bit worth 1, and a subtraction removes the leading one and the offset.
    """
    AT: tl.constexpr = BIT % 16
    pattern = (words >> (BIT - AT)) & (((1 << BITS) - 1) << AT) | (unit - (AT << 23))
    return pattern.to(tl.float32, bitcast=True) - ((1 << (23 - AT)) + (1 << (BITS - 1)))


@triton.jit
def _times_four(sums, words, unit, inputs, BIT: tl.constexpr, BITS: tl.constexpr):
    """Add the products of four inputs, [words, 4, 2, 2], with the codes that start at `BIT` of each byte."""
    even, odd = tl.split(inputs)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    sums += _level(words, unit, BIT, BITS) * first[:, :, None]
    sums += _level(words, unit, BIT + 8, BITS) * second[:, :, None]
    sums += _level(words, unit, BIT + 16, BITS) * third[:, :, None]
    return sums + _level(words, unit, BIT + 24, BITS) * fourth[:, :, None]


@triton.jit(do_not_specialize=["rows"])
def quantized_decode(
    x, codes, scales, bias, out, sizes, x_strides, bias_step, rows, outputs, inputs, unit,
    BITS: tl.constexpr, GROUP: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """One row by one tile, whose words are contiguous. Values are [words, 4, 4]: four outputs to a thread."""
    PER_WORD: tl.constexpr = 32 // BITS
    row, tile = (tl.program_id(0) % rows).to(tl.int64), (tl.program_id(0) // rows).to(tl.int64)
    groups = tl.cdiv(inputs, GROUP)
    stored = groups * (GROUP // PER_WORD)
    quad = tl.arange(0, 4)[None, :, None]
    lane = 4 * quad + tl.arange(0, 4)[None, None, :]
    x += row_offsets(row, sizes, x_strides)
    codes = codes.to(tl.pointer_type(tl.int32)) + tile * stored * _TILE + lane
    scales += tile * groups * _TILE + lane
    totals = tl.zeros([WORDS, 4, 4], tl.float32)
    for start in range(0, stored, WORDS):
        word = start + tl.arange(0, WORDS)[:, None, None]
        words = tl.load(codes + word.to(tl.int64) * _TILE, word < stored, 0, eviction_policy="evict_first")
        scale = tl.load(scales + (word // (GROUP // PER_WORD)).to(tl.int64) * _TILE, word < stored, 0.0)
        # Each of a word's four threads loads its inputs itself, which spares an exchange through shared memory.
        feature = word * PER_WORD + 0 * quad + tl.arange(0, PER_WORD)[None, None, :]
        values = load(x, x_strides[-1], feature, feature < inputs)
        sums = tl.zeros([WORDS, 4, 4], tl.float32)
        if BITS == 8:
            sums = _times_four(sums, words, unit, tl.reshape(values, [WORDS, 4, 2, 2]), 0, BITS)
        else:
            low, high = tl.split(tl.permute(tl.reshape(values, [WORDS, 4, 2, 2, 2]), [0, 1, 3, 4, 2]))
            sums = _times_four(_times_four(sums, words, unit, low, 0, BITS), words, unit, high, 4, BITS)
        totals += sums * scale.to(tl.float32)
    result, output = tl.sum(totals, 0, keep_dims=True), tile * _TILE + lane
    if bias is not None:
        result += load(bias, bias_step, output, output < outputs)
    tl.store(out + row * outputs + output, result, output < outputs)


@triton.jit(do_not_specialize=["rows"])
def quantized_tiles(
    x, codes, scales, bias, out, sizes, x_strides, bias_step, rows, outputs, inputs, unit,
    BITS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Computes the transpose, since only a matrix unit's left operand may come from registers, as the weights do."""
    PER_WORD: tl.constexpr = 32 // BITS
    row, output = own_rows_and_columns(rows, outputs, ROWS, COLUMNS)
    row, output = row[None, :], output[:, None]
    groups = tl.cdiv(inputs, GROUP)
    stored = groups * (GROUP // PER_WORD)
    live, padded = row < rows, output < tl.cdiv(outputs, _TILE) * _TILE
    x += row_offsets(row, sizes, x_strides)
    codes = codes.to(tl.pointer_type(tl.int32)) + output // _TILE * stored * _TILE + output % _TILE
    scales += output // _TILE * groups * _TILE + output % _TILE
    place = tl.arange(0, PER_WORD)[None, None, :]
    bit = place % 4 * 8 + place // 4 * 4
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for start in range(0, inputs, DEPTH):
        word = start // PER_WORD + tl.arange(0, DEPTH // PER_WORD)[None, :]
        feature = start + tl.arange(0, DEPTH)[:, None]
        mask = padded & (word < stored)
        words = tl.load(codes + word.to(tl.int64) * _TILE, mask, 0)
        scale = tl.load(scales + (word // (GROUP // PER_WORD)).to(tl.int64) * _TILE, mask, 0.0).to(tl.float32)
        values = tl.load(x + feature.to(tl.int64) * x_strides[-1], live & (feature < inputs), 0.0)
        pattern = (words[:, :, None] >> bit) & ((1 << BITS) - 1) | unit  # as in `_level`
        levels = pattern.to(tl.float32, bitcast=True) - ((1 << 23) + (1 << (BITS - 1)))
        weights = tl.reshape((levels * scale[:, :, None]).to(values.dtype), [COLUMNS, DEPTH])
        sums = tl.dot(weights, values, sums, input_precision="ieee")
    if bias is not None:
        sums += load(bias, bias_step, output, output < outputs)
    tl.store(out + row * outputs + output, sums, live & (output < outputs))


def _operands(x: Tensor, weight: kc.QuantizedWeight, bias: Tensor | None) -> tuple[Tensor, int, tuple[object, ...]]:
    """The output, the number of rows, and the arguments after `x` that both kernels take."""
    (outputs, inputs), rows = weight.shape, prod(x.shape[:-1])
    out = x.new_empty((*x.shape[:-1], outputs))
    # Words are read whole, and a view into a larger buffer of bytes may start anywhere.
    codes = weight.codes.clone() if weight.codes.data_ptr() % 4 else weight.codes
    layout = (*as_rows(x), step_of(bias), rows, outputs, inputs, _UNIT, weight.bits, weight.group_size)
    return out, rows, (codes, weight.scales, bias, out, *layout)


def decode(target: Target, x: Tensor, weight: kc.QuantizedWeight, bias: Tensor | None, quantize_input: bool) -> Tensor:
    out, rows, operands = _operands(x, weight, bias)
    tiles = len(weight.scales)
    # With few tiles for each processor, only more threads keep enough loads in flight to fill the memory bus.
    threads = 128 if tiles >= 4 * target.processors else 256
    words, warps = threads * _LOADS // 4, threads // target.tuning.warp_size
    launch(quantized_decode, target, rows * tiles, x, *operands, words, num_warps=warps, num_stages=1)
    return out


def tiled(target: Target, x: Tensor, weight: kc.QuantizedWeight, bias: Tensor | None, quantize_input: bool) -> Tensor:
    out, rows, operands = _operands(x, weight, bias)
    tile = tile_for(target.tuning.float32_matmul if x.dtype == torch.float32 else target.tuning.quantized_linear, rows)
    launch(
        quantized_tiles, target, ceil_div(rows, tile.rows) * ceil_div(weight.shape[0], tile.columns), x, *operands,
        tile.rows, tile.columns, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
