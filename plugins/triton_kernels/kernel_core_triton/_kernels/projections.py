# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""A few rows times dense or quantized weights, as in decoding, with the norm before and the epilogue after.

It never rounds `x`: `quantize_input` permits that, and would save no traffic here.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

import triton
import triton.language as tl

from .._buffers import Buffer, Codes
from .._draft import Draft
from .._launch import ceil_div
from .._layout import as_rows, step_of
from . import Saved
from .codes import TILE, UNIT, times_words
from .epilogue import Ending, finish, join, splits_for
from .quantized_linear import tiled_gradients
from .rows import load, row_offsets

Weight = Buffer | Codes

_THREADS = 128
# Of 16 bytes, for each thread and step. With four, an H100's registers hold 660 programs: too few for the 688
# tiles of a 7B model's widest layer, and the rest would run alone.
_LOADS = 2
# A dense weight is read in long runs of memory: a few whole rows or, if it is transposed, 64 bytes of each row.
_WHOLE_ROWS, _ABREAST = tl.constexpr(4), 32
_NORMED = tl.constexpr(2048)  # inputs at once


@triton.jit
def _statistics(x, step, inputs, eps, CENTRED: tl.constexpr):
    """The row's mean and reciprocal deviation. Each program finds them itself, which spares a launch."""
    column, count, mean = tl.arange(0, _NORMED), tl.cast(inputs, tl.float32), 0.0
    if CENTRED:
        sums = tl.zeros([_NORMED], tl.float32)
        for start in range(0, inputs, _NORMED):
            sums += load(x, step, start + column, start + column < inputs)
        mean = tl.div_rn(tl.sum(sums), count)
    squares = tl.zeros([_NORMED], tl.float32)
    for start in range(0, inputs, _NORMED):
        inside = start + column < inputs
        centred = tl.where(inside, load(x, step, start + column, inside) - mean, 0.0)
        squares += centred * centred
    return mean, tl.rsqrt(tl.sum(squares) / count + eps)


@triton.jit
def _inputs(x, step, gain, shift, norm_steps, offset, mean, rstd, feature, inside, NORM: tl.constexpr):
    """An RMS norm's factor is left to the end, where it costs one product for each output."""
    values = load(x, step, feature, inside)
    if NORM == "layer":
        values = (values - mean) * rstd
    if gain is not None:
        gains = load(gain, norm_steps[0], feature, inside)
        values *= gains if offset is None else offset + gains
    if shift is not None:
        values += load(shift, norm_steps[1], feature, inside)
    return values


@triton.jit
def _dense(weight, strides, output, feature, stored):
    weight += output * strides[0] + feature.to(tl.int64) * strides[1]
    return tl.load(weight, stored, 0.0, eviction_policy="evict_first").to(tl.float32)


@triton.jit(do_not_specialize=["rows", "splits"])
def project(
    x, gain, shift, weight, scales, second_weight, second_scales, third_weight, third_scales, partials, out, second,
    third, bias, second_bias, third_bias, residual, sizes, residual_strides, bias_steps, counts, starts,
    ACTIVATION: tl.constexpr, x_sizes, x_strides, norm_steps, strides, outputs, firsts, rows, inputs, places, splits,
    eps, offset, unit, NORM: tl.constexpr, GATED: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One row by `OUTPUTS` outputs of one weight, and of its gate, over one share of the inputs.

    `BITS` is 0 for dense weights, which have `strides`. With `partials`, the sums go there, and `join_sums` ends them.
    """
    row, split = (tl.program_id(0) % rows).to(tl.int64), tl.program_id(0) // rows % splits
    first = (tl.program_id(0) // rows // splits).to(tl.int64) * OUTPUTS
    place, count = first + tl.arange(0, OUTPUTS), tl.cast(outputs[0], tl.int32)
    if third_weight is not None:
        if first >= firsts[1]:
            weight, first, count = third_weight, first - firsts[1], tl.cast(outputs[2], tl.int32)
            if BITS:
                scales = third_scales
        elif first >= firsts[0]:
            weight, first, count = second_weight, first - firsts[0], tl.cast(outputs[1], tl.int32)
            if BITS:
                scales = second_scales
    x += row_offsets(row, x_sizes, x_strides)
    mean, rstd = 0.0, 1.0
    if NORM is not None:
        mean, rstd = _statistics(x, x_strides[-1], inputs, eps, NORM == "layer")
    share = tl.cdiv(tl.cdiv(inputs, DEPTH), splits) * DEPTH
    begin, end = split * share, tl.minimum(split * share + share, inputs)

    if BITS:
        PER_WORD: tl.constexpr = 32 // BITS
        WORDS: tl.constexpr = DEPTH // PER_WORD
        groups, tile = tl.cdiv(inputs, GROUP), first // TILE
        totals, gates = tl.zeros([WORDS, 4, 4], tl.float32), tl.zeros([WORDS, 4, 4], tl.float32)
        for start in range(begin, end, DEPTH):
            word = start // PER_WORD + tl.arange(0, WORDS)[:, None, None]
            # Each of a word's four threads loads its inputs itself, which spares an exchange through shared memory.
            feature = word * PER_WORD + 0 * tl.arange(0, 4)[None, :, None] + tl.arange(0, PER_WORD)[None, None, :]
            values = _inputs(
                x, x_strides[-1], gain, shift, norm_steps, offset, mean, rstd, feature, feature < inputs, NORM
            )
            totals += times_words(weight, scales, tile, word, groups, values, unit, BITS, GROUP, WORDS)
            if GATED:
                gates += times_words(second_weight, second_scales, tile, word, groups, values, unit, BITS, GROUP, WORDS)
    else:
        output = first + tl.arange(0, OUTPUTS)[None, :]
        totals, gates = tl.zeros([DEPTH, OUTPUTS], tl.float32), tl.zeros([DEPTH, OUTPUTS], tl.float32)
        for start in range(begin, end, DEPTH):
            feature = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)[:, None]
            if OUTPUTS == _WHOLE_ROWS:
                feature += 0 * tl.arange(0, OUTPUTS)[None, :]  # as above
            values = _inputs(
                x, x_strides[-1], gain, shift, norm_steps, offset, mean, rstd, feature, feature < inputs, NORM
            )
            stored = (feature < inputs) & (output < count)
            totals += values * _dense(weight, strides, output, feature, stored)
            if GATED:
                gates += values * _dense(second_weight, strides, output, feature, stored)

    sums, gate = tl.reshape(tl.sum(totals, 0), [OUTPUTS]), tl.reshape(tl.sum(gates, 0), [OUTPUTS])
    if NORM == "rms":
        sums, gate = sums * rstd, gate * rstd
    if partials is None:
        finish(
            sums, gate if GATED else None, row, place, out, second, third, bias, second_bias, third_bias, residual,
            sizes, residual_strides, bias_steps, counts, starts, ACTIVATION,
        )  # fmt: skip
    else:
        tl.store(partials + (split * rows + row) * places + place, sums)
        if GATED:
            tl.store(partials + ((splits + split) * rows + row) * places + place, gate)


def _tile(weight: Weight, gated: bool) -> tuple[int, int]:
    """The outputs of a program, and the inputs of one step."""
    loaded = _THREADS * _LOADS * 16 // (1 + gated)  # bytes of each weight
    if isinstance(weight, Codes):
        return TILE.value, loaded * 8 // weight.bits // TILE.value
    outputs = _ABREAST if weight.strides[0] < weight.strides[1] else _WHOLE_ROWS.value
    return outputs, loaded // weight.dtype.itemsize // outputs


def in_one_launch(
    draft: Draft, x: Buffer, weights: Sequence[Weight], biases: Sequence[Buffer | None], *, gated: bool = False,
    activation: str | None = None, residual: Buffer | None = None, norm: str | None = None,
    norm_weight: Buffer | None = None, norm_bias: Buffer | None = None, eps: float = 0.0, offset: float = 0.0,
    flat: bool = False,
) -> list[Buffer]:  # fmt: skip
    """Or in two, if the sum is split. The weights have one format. If `gated`, the second is the first's gate.

    `flat` allows the results to be matrices.
    """
    first, rows, inputs = weights[0], prod(x.shape[:-1]), x.shape[-1]
    width, depth = _tile(first, gated)
    counts = tuple(each.shape[0] for each in weights[: 1 if gated else None])
    *starts, places = accumulate(ceil_div(count, width) * width for count in counts)
    outs = [draft.new((*x.shape[:-1], count), x.dtype) for count in counts]
    layout = ((0,), None) if residual is None else as_rows(residual)
    steps = tuple(map(step_of, biases))
    ending = Ending._make((*_three(outs), *_three(biases), residual, *layout, steps, counts, (*starts, 0), activation))

    splits = splits_for(draft, places // width, ceil_div(inputs, depth))
    partials = draft.new((1 + gated, splits, rows, places)) if splits > 1 else None
    pairs = [(each.codes, each.scales) if isinstance(each, Codes) else (each, None) for each in _three(weights)]
    strides, form = (None, (first.bits, first.group_size)) if isinstance(first, Codes) else (first.strides, (0, 0))
    draft.launch(
        project, rows * splits * places // width, x, norm_weight, norm_bias, *(each for pair in pairs for each in pair),
        partials, *(Ending() if partials else ending), *as_rows(x), (step_of(norm_weight), step_of(norm_bias)), strides,
        counts, ending.starts, rows, inputs, places, splits, eps, offset or None, UNIT, norm, gated, *form, width,
        depth, num_warps=_THREADS // draft.tuning.warp_size, num_stages=1,
    )  # fmt: skip
    if partials:
        join(draft, partials, ending)
    return outs


def _three(items: Sequence[Any]) -> list[Any]:
    return [*items, None, None][:3]


def quantized_linear(draft: Draft, x: Buffer, weight: Codes, bias: Buffer | None, quantize_input: bool) -> Buffer:
    return in_one_launch(draft, x, [weight], [bias])[0]


def quantized_linear_saving(
    draft: Draft, x: Buffer, weight: Codes, bias: Buffer | None, quantize_input: bool
) -> tuple[Buffer, Saved]:
    return quantized_linear(draft, x, weight, bias, quantize_input), (bias,)


quantized_linear_gradients = tiled_gradients
