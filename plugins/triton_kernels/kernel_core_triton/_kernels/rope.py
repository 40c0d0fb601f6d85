# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""`rope`. Its backward pass is the same kernel, turning the other way."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .._buffers import Buffer
from .._draft import Draft
from .._layout import as_rows, elementwise_tile
from . import Needs, Saved
from .rows import load, row_offsets, tile_rows


@triton.jit
def _scaled(x, step, gain, gain_step, offset, rstd, feature, live, inside):
    values = load(x, step, feature, live & inside)
    if gain is not None:
        values *= rstd * (offset + load(gain, gain_step, feature, inside))
    return values


@triton.jit
def turn_rows(
    x, step, out, out_step, cos, cos_step, sin, sin_step, gain, gain_step, offset, rstd, live, direction,
    WIDTH: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Pointers are to the starts of rows. With a `gain`, an RMS norm whose factors are `rstd` comes first.

    The widths are constants, as they are in a model, so that loads are wide even for 8 or 40 pairs.
    """
    column = tl.arange(0, BLOCK)[None, :].to(tl.int64)
    if PAIRS > 0:
        for start in range(0, PAIRS, BLOCK):
            pair = start + column
            inside = pair < PAIRS
            cosine, sine = (
                load(cos, cos_step, pair, live & inside),
                direction * load(sin, sin_step, pair, live & inside),
            )
            if INTERLEAVED:
                feature = 2 * start + tl.arange(0, 2 * BLOCK)[None, :].to(tl.int64)
                both = feature < 2 * PAIRS
                values = _scaled(x, step, gain, gain_step, offset, rstd, feature, live, both)
                a, b = tl.split(tl.reshape(values, [ROWS, BLOCK, 2]))
                turned = tl.join(a * cosine - b * sine, b * cosine + a * sine)
                tl.store(out + feature * out_step, tl.reshape(turned, [ROWS, 2 * BLOCK]), live & both)
            else:
                a = _scaled(x, step, gain, gain_step, offset, rstd, pair, live, inside)
                b = _scaled(x, step, gain, gain_step, offset, rstd, PAIRS + pair, live, inside)
                tl.store(out + pair * out_step, a * cosine - b * sine, live & inside)
                tl.store(out + (PAIRS + pair) * out_step, b * cosine + a * sine, live & inside)
    for start in range(2 * PAIRS, WIDTH, BLOCK):
        passing = start + column
        kept = _scaled(x, step, gain, gain_step, offset, rstd, passing, live, passing < WIDTH)
        tl.store(out + passing * out_step, kept, live & (passing < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def rotate(
    x, cos, sin, out, sizes, x_strides, cos_strides, sin_strides, rows, direction,
    WIDTH: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tile_rows(tl.program_id(0), ROWS)
    x += row_offsets(row, sizes, x_strides)
    cos += row_offsets(row, sizes, cos_strides)
    sin += row_offsets(row, sizes, sin_strides)
    turn_rows(
        x, x_strides[-1], out + row * WIDTH, 1, cos, cos_strides[-1], sin, sin_strides[-1], None, 0, 0.0, 1.0,
        row < rows, direction, WIDTH, PAIRS, INTERLEAVED, ROWS, BLOCK,
    )  # fmt: skip


def rope(draft: Draft, x: Buffer, cos: Buffer, sin: Buffer, interleaved: bool, direction: float = 1.0) -> Buffer:
    out, width, pairs = draft.new_like(x), x.shape[-1], cos.shape[-1]
    rows, tile = x.numel() // max(width, 1), elementwise_tile(draft.tuning, pairs)
    shape = (*x.shape[:-1], pairs)
    layout = as_rows(x, cos.expanded(shape), sin.expanded(shape))
    draft.launch(
        rotate, tile.programs(rows), x, cos, sin, out, *layout, rows, direction, width, pairs, interleaved,
        **tile.options,
    )  # fmt: skip
    return out


def rope_saving(draft: Draft, x: Buffer, cos: Buffer, sin: Buffer, interleaved: bool) -> tuple[Buffer, Saved]:
    return rope(draft, x, cos, sin, interleaved), (x if cos.requires_grad or sin.requires_grad else None, cos, sin)


def rope_gradients(draft: Draft, grads: Saved, saved: Saved, needs: Needs, interleaved: bool, **_: Any) -> Buffer:
    (grad,), (x, cos, sin) = grads, saved
    x_grad = rope(draft, grad, cos, sin, interleaved, -1.0) if "x" in needs else None
    return draft.call(_by_name, x_grad, grad, x, cos, sin, interleaved)


def _by_name(
    x_grad: Tensor | None, grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool
) -> dict[str, Tensor | None]:
    found = dict(x=x_grad)
    if x is not None:  # few models learn their tables, so torch does these sums
        (a, b), (a_grad, b_grad) = (_halves(each, cos.shape[-1], interleaved) for each in (x, grad))
        found["cos"] = (a_grad * a + b_grad * b).sum_to_size(cos.shape).to(cos.dtype)
        found["sin"] = (b_grad * a - a_grad * b).sum_to_size(sin.shape).to(sin.dtype)
    return found


def _halves(x: Tensor, pairs: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second feature of each pair."""
    turned = x[..., : 2 * pairs].float()
    return (turned[..., ::2], turned[..., 1::2]) if interleaved else (turned[..., :pairs], turned[..., pairs:])
