# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""What follows a product's sums: bias, activation, gate and residual. A sum that was split is joined first."""

from typing import NamedTuple

import triton
import triton.language as tl

from .._buffers import Buffer
from .._draft import Draft
from .._launch import ceil_div, power_of_two
from .gated_activation import share_and_slope
from .rows import load, row_offsets

_MOST_SPLITS = 8
_LEAST_STEPS = 8  # a shorter sum ends before the launch that joins its splits could begin
_JOINED = 256  # outputs for each program


@triton.jit
def _activated(values, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        values = tl.where(values < 0.0, 0.0, values)  # which keeps NaN
    elif ACTIVATION is not None:
        values *= share_and_slope(values, ACTIVATION)[0]
    return values


@triton.jit
def _plus(sums, vector, step, output, inside):
    if vector is not None:
        sums += load(vector, step, output, inside)
    return sums


@triton.jit
def finish(
    sums, gate, row, place, out, second, third, bias, second_bias, third_bias, residual, sizes, residual_strides,
    bias_steps, counts, starts, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Places count the outputs of up to three weights, which `starts` apart. A `gate` has the second bias."""
    inside = place < counts[0]
    result = _plus(sums, bias, bias_steps[0], place, inside)
    if gate is None:
        result = _activated(result, ACTIVATION)
    else:
        result *= _activated(_plus(gate, second_bias, bias_steps[1], place, inside), ACTIVATION)
    if residual is not None:
        result += load(residual + row_offsets(row, sizes, residual_strides), residual_strides[-1], place, inside)
    tl.store(out + row * counts[0] + place, result, inside)
    if second is not None:
        _store(sums, row, place - starts[0], second, second_bias, bias_steps[1], counts[1])
        _store(sums, row, place - starts[1], third, third_bias, bias_steps[2], counts[2])


@triton.jit
def _store(sums, row, output, out, bias, bias_step, count):
    inside = (output >= 0) & (output < count)
    tl.store(out + row * count + output, _plus(sums, bias, bias_step, output, inside), inside)


@triton.jit(do_not_specialize=["rows", "splits"])
def join_sums(
    partials, out, second, third, bias, second_bias, third_bias, residual, sizes, residual_strides, bias_steps, counts,
    starts, ACTIVATION: tl.constexpr, rows, places, splits, GATED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`partials` is [splits, rows, places], with a gate's after those."""
    row = (tl.program_id(0) % rows).to(tl.int64)
    place = (tl.program_id(0) // rows).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sums, gate = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for split in range(splits):
        sums += tl.load(partials + (split * rows + row) * places + place, place < places, 0.0)
        if GATED:
            gate += tl.load(partials + ((splits + split) * rows + row) * places + place, place < places, 0.0)
    finish(
        sums, gate if GATED else None, row, place, out, second, third, bias, second_bias, third_bias, residual, sizes,
        residual_strides, bias_steps, counts, starts, ACTIVATION,
    )  # fmt: skip


class Ending(NamedTuple):
    """The arguments of `finish` that come from the host."""

    out: Buffer | None = None
    second: Buffer | None = None
    third: Buffer | None = None
    bias: Buffer | None = None
    second_bias: Buffer | None = None
    third_bias: Buffer | None = None
    residual: Buffer | None = None
    sizes: tuple[int, ...] = (0,)
    residual_strides: tuple[int, ...] | None = None
    bias_steps: tuple[int, ...] = (0,)
    counts: tuple[int, ...] = (0,)
    starts: tuple[int, ...] = (0,)
    activation: str | None = None


def splits_for(draft: Draft, programs: int, steps: int) -> int:
    """Into how many shares a sum of `steps` is cut, so that the `programs` of one row's product fill the card.

    A processor keeps the memory bus busy with the loads of about four programs.
    """
    if steps < _LEAST_STEPS or not programs:
        return draft.split(1)
    wanted = power_of_two(ceil_div(4 * draft.target.processors, programs), 1)
    return draft.split(ceil_div(steps, ceil_div(steps, min(wanted, _MOST_SPLITS, steps // 2))))


def join(draft: Draft, partials: Buffer, ending: Ending) -> None:
    """For partial sums of [1, or 2 with a gate; splits, rows, places]."""
    planes, splits, rows, places = partials.shape
    programs = rows * ceil_div(places, _JOINED)
    draft.launch(join_sums, programs, partials, *ending, rows, places, splits, planes > 1, _JOINED, num_warps=2)
