# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""`rms_norm`, `add_rms_norm` and `layer_norm`: one kernel, with or without a residual and a mean."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._buffers import Buffer
from .._draft import Draft
from .._launch import ceil_div
from .._layout import as_rows, reducing_tile, step_of
from . import Needs, Saved
from .rows import load, row_offsets, tile_rows

# Warps of the backward kernel that one processor holds. More programs than fit would only add partial sums.
_RESIDENT_WARPS = 16


@triton.jit
def _summed(x, x_strides, residual, residual_strides, column, mask):
    values = load(x, x_strides[-1], column, mask)
    if residual is not None:
        values += load(residual, residual_strides[-1], column, mask)
        values = values.to(x.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _write(out, total, values, mean, rstd, weight, weight_step, bias, bias_step, offset, row, column, live, width):
    place, inside = row * width + column, column < width
    if total is not None:
        tl.store(total + place, values, live & inside)
    normed = (values - mean) * rstd
    if weight is not None:
        normed *= offset + load(weight, weight_step, column, inside)
    if bias is not None:
        normed += load(bias, bias_step, column, inside)
    tl.store(out + place, normed, live & inside)


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    x, residual, weight, bias, out, total, means, rstds, sizes, x_strides, residual_strides, weight_step, bias_step,
    rows, width, eps, offset, CENTRED: tl.constexpr, WIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A row's first block stays in registers. The rest of a wide row is read again for each pass."""
    row, column = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    live, count = row < rows, tl.cast(width, tl.float32)
    x += row_offsets(row, sizes, x_strides)
    if residual is not None:
        residual += row_offsets(row, sizes, residual_strides)
    first = _summed(x, x_strides, residual, residual_strides, column, live & (column < width))

    mean = 0.0
    if CENTRED:
        sums = first
        if WIDE:
            for start in range(BLOCK, width, BLOCK):
                sums += _summed(
                    x, x_strides, residual, residual_strides, start + column, live & (start + column < width)
                )
        mean = tl.div_rn(tl.sum(sums, 1, keep_dims=True), count)
    centred = tl.where(column < width, first - mean, 0.0)
    squares = centred * centred
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            mask = live & (start + column < width)
            centred = tl.where(
                mask, _summed(x, x_strides, residual, residual_strides, start + column, mask) - mean, 0.0
            )
            squares += centred * centred
    rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / count + eps)

    if means is not None:
        tl.store(means + row, mean, live)
    if rstds is not None:
        tl.store(rstds + row, rstd, live)
    _write(out, total, first, mean, rstd, weight, weight_step, bias, bias_step, offset, row, column, live, width)
    if WIDE:
        for start in range(BLOCK, width, BLOCK):
            later = start + column
            values = _summed(x, x_strides, residual, residual_strides, later, live & (later < width))
            _write(
                out, total, values, mean, rstd, weight, weight_step, bias, bias_step, offset, row, later, live, width
            )


@triton.jit
def _backward_inputs(x, grad, means, rstds, sizes, x_strides, grad_strides, row, column, live, width):
    """The normalized values, the incoming gradient and the reciprocal deviation; zeros outside the tensor."""
    mask = live & (column < width)
    values = load(x + row_offsets(row, sizes, x_strides), x_strides[-1], column, mask)
    incoming = load(grad + row_offsets(row, sizes, grad_strides), grad_strides[-1], column, mask)
    rstd = tl.load(rstds + row, live, 0.0)
    if means is not None:
        values = tl.where(mask, values - tl.load(means + row, live, 0.0), 0.0)
    return values * rstd, incoming, rstd


@triton.jit(do_not_specialize=["rows"])
def norm_row_sums(
    x, grad, weight, means, rstds, row_sums, sizes, x_strides, grad_strides, weight_step, rows, width, offset,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The two sums that `norm_backward` needs of each row, for rows too wide for it to see whole."""
    row = tile_rows(tl.program_id(0), ROWS)
    live = row < rows
    along, level = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        normed, scaled, _ = _backward_inputs(
            x, grad, means, rstds, sizes, x_strides, grad_strides, row, column, live, width
        )
        if weight is not None:
            scaled *= offset + load(weight, weight_step, column, column < width)
        along += scaled * normed
        level += scaled
    tl.store(row_sums + 2 * row, tl.sum(along, 1, keep_dims=True), live)
    tl.store(row_sums + 2 * row + 1, tl.sum(level, 1, keep_dims=True), live)


@triton.jit(do_not_specialize=["rows", "shares"])
def norm_backward(
    x, grad, extra, weight, means, rstds, row_sums, x_grad, weight_grads, bias_grads, sizes, x_strides, grad_strides,
    extra_strides, weight_step, rows, width, offset, shares, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes a block of columns in one share of the rows, and sums the parameters' gradients over it."""
    share = tl.program_id(0) % shares
    column = tl.program_id(0) // shares * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, count = column < width, tl.cast(width, tl.float32)
    weight_sums, bias_sums = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    factor = 1.0
    if weight is not None:
        factor = offset + load(weight, weight_step, column, inside)
    for tile in range(share, (rows.to(tl.int64) + ROWS - 1) // ROWS, shares):
        row = tile_rows(tile, ROWS)
        live = row < rows
        normed, incoming, rstd = _backward_inputs(
            x, grad, means, rstds, sizes, x_strides, grad_strides, row, column, live, width
        )
        weight_sums += incoming * normed
        bias_sums += incoming
        scaled = incoming * factor
        if row_sums is None:
            along, level = tl.sum(scaled * normed, 1, keep_dims=True), tl.sum(scaled, 1, keep_dims=True)
        else:
            along, level = tl.load(row_sums + 2 * row, live, 0.0), tl.load(row_sums + 2 * row + 1, live, 0.0)
        scaled -= normed * (along / count)
        if means is not None:
            scaled -= level / count
        scaled *= rstd
        if extra is not None:
            scaled += load(extra + row_offsets(row, sizes, extra_strides), extra_strides[-1], column, live & inside)
        tl.store(x_grad + row * width + column, scaled, live & inside)
    place = share.to(tl.int64) * width + column
    if weight_grads is not None:
        tl.store(weight_grads + place, tl.sum(weight_sums, 0, keep_dims=True), inside)
    if bias_grads is not None:
        tl.store(bias_grads + place, tl.sum(bias_sums, 0, keep_dims=True), inside)


def _forward(
    draft: Draft, x: Buffer, residual: Buffer | None, weight: Buffer | None, bias: Buffer | None, eps: float,
    offset: float, centred: bool, *, keep: bool,
) -> tuple[Buffer, Buffer | None, Buffer | None, Buffer | None]:  # fmt: skip
    """The result, the sum with the residual and, if they are to be kept, each row's mean and reciprocal deviation."""
    width = x.shape[-1]
    rows, tile = x.numel() // max(width, 1), reducing_tile(draft.tuning, width, roomy=True)
    out, total = draft.new_like(x), None if residual is None else draft.new_like(x)
    means = draft.new((rows,)) if keep and centred else None
    rstds = draft.new((rows,)) if keep else None
    draft.launch(
        norm_forward, tile.programs(rows), x, residual, weight, bias, out, total, means, rstds,
        *as_rows(x, residual), step_of(weight), step_of(bias), rows, width, eps, offset, centred, tile.wide,
        **tile.options,
    )  # fmt: skip
    return out, total, means, rstds


def rms_norm_gradients(draft: Draft, grads: Saved, saved: Saved, needs: Needs, offset: float = 0.0, **_: Any) -> Buffer:
    """For all three norms. `extra` is the gradient of the sum with the residual."""
    x, weight, bias, means, rstds = saved
    grad, extra, width = grads[0], grads[1] if len(grads) > 1 else None, x.shape[-1]
    rows, tile = rstds.numel(), reducing_tile(draft.tuning, width)
    sizes, x_strides, grad_strides, extra_strides = as_rows(x, grad, extra)
    row_sums = draft.new((rows, 2)) if tile.wide else None
    if tile.wide:
        draft.launch(
            norm_row_sums, tile.programs(rows), x, grad, weight, means, rstds, row_sums, sizes, x_strides,
            grad_strides, step_of(weight), rows, width, offset, **tile.options,
        )  # fmt: skip

    wanted, shares, blocks = ("weight" in needs, "bias" in needs), tile.programs(rows), ceil_div(width, tile.block)
    if any(wanted) and width:
        shares = min(shares, ceil_div(draft.target.processors * _RESIDENT_WARPS, tile.warps * blocks))
    x_grad = draft.new_like(x)
    partials = [draft.new((shares, width)) if each else None for each in wanted]
    draft.launch(
        norm_backward, shares * blocks, x, grad, extra, weight, means, rstds, row_sums, x_grad, *partials,
        sizes, x_strides, grad_strides, extra_strides, step_of(weight), rows, width, offset, shares, **tile.options,
        **draft.tuning.planning_for(_RESIDENT_WARPS),
    )  # fmt: skip
    return draft.call(_by_name, x_grad, tuple(partials), [each and each.dtype for each in (weight, bias)])


def _by_name(x_grad: Tensor, partials: Saved, dtypes: list[torch.dtype]) -> dict[str, Tensor | None]:
    pairs = zip(partials, dtypes, strict=True)
    weight_grad, bias_grad = (None if sums is None else sums.sum(0).to(dtype) for sums, dtype in pairs)
    return dict(x=x_grad, residual=x_grad, weight=weight_grad, bias=bias_grad)


add_rms_norm_gradients = layer_norm_gradients = rms_norm_gradients


def rms_norm(draft: Draft, x: Buffer, weight: Buffer | None, eps: float, offset: float) -> Buffer:
    return _forward(draft, x, None, weight, None, eps, offset, False, keep=False)[0]


def rms_norm_saving(draft: Draft, x: Buffer, weight: Buffer | None, eps: float, offset: float) -> tuple[Buffer, Saved]:
    out, _, _, rstds = _forward(draft, x, None, weight, None, eps, offset, False, keep=True)
    return out, (x, weight, None, None, rstds)


def add_rms_norm(draft: Draft, x: Buffer, residual: Buffer, weight: Buffer | None, eps: float, offset: float) -> Any:
    return _forward(draft, x, residual, weight, None, eps, offset, False, keep=False)[:2]


def add_rms_norm_saving(
    draft: Draft, x: Buffer, residual: Buffer, weight: Buffer | None, eps: float, offset: float
) -> tuple[Any, Saved]:
    out, total, _, rstds = _forward(draft, x, residual, weight, None, eps, offset, False, keep=True)
    return (out, total), (total, weight, None, None, rstds)


def layer_norm(draft: Draft, x: Buffer, weight: Buffer | None, bias: Buffer | None, eps: float) -> Buffer:
    return _forward(draft, x, None, weight, bias, eps, 0.0, True, keep=False)[0]


def layer_norm_saving(
    draft: Draft, x: Buffer, weight: Buffer | None, bias: Buffer | None, eps: float
) -> tuple[Buffer, Saved]:
    out, _, means, rstds = _forward(draft, x, None, weight, bias, eps, 0.0, True, keep=True)
    return out, (x, weight, bias, means, rstds)
