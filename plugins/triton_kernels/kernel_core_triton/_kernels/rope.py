# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""`rope`. Its backward pass is the same kernel, turning the other way."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .._launch import launch
from .._layout import as_rows, elementwise_tile, new_like
from .._target import Target
from . import Gradients, Needs, Saved
from .rows import load, row_offsets, tile_rows


@triton.jit(do_not_specialize=["rows"])
def rotate(
    x, cos, sin, out, sizes, x_strides, cos_strides, sin_strides, rows, direction,
    WIDTH: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The widths are constants, as they are in a model, so that loads are wide even for 8 or 40 pairs."""
    row, column = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    live = row < rows
    x += row_offsets(row, sizes, x_strides)
    cos += row_offsets(row, sizes, cos_strides)
    sin += row_offsets(row, sizes, sin_strides)
    out += row * WIDTH
    for start in range(0, PAIRS, BLOCK):
        pair = start + column
        mask = live & (pair < PAIRS)
        cosine, sine = load(cos, cos_strides[-1], pair, mask), direction * load(sin, sin_strides[-1], pair, mask)
        if INTERLEAVED:
            feature = 2 * start + tl.arange(0, 2 * BLOCK)[None, :]
            both = live & (feature < 2 * PAIRS)
            a, b = tl.split(tl.reshape(load(x, x_strides[-1], feature, both), [ROWS, BLOCK, 2]))
            turned = tl.join(a * cosine - b * sine, b * cosine + a * sine)
            tl.store(out + feature, tl.reshape(turned, [ROWS, 2 * BLOCK]), both)
        else:
            a, b = load(x, x_strides[-1], pair, mask), load(x, x_strides[-1], PAIRS + pair, mask)
            tl.store(out + pair, a * cosine - b * sine, mask)
            tl.store(out + PAIRS + pair, b * cosine + a * sine, mask)
    for start in range(2 * PAIRS, WIDTH, BLOCK):
        passing = live & (start + column < WIDTH)
        tl.store(out + start + column, load(x, x_strides[-1], start + column, passing), passing)


def rope(target: Target, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: float = 1.0) -> Tensor:
    out, width, pairs = new_like(x), x.shape[-1], cos.shape[-1]
    rows, tile = x.numel() // max(width, 1), elementwise_tile(target.tuning, pairs)
    shape = (*x.shape[:-1], pairs)
    layout = as_rows(x, cos.expand(shape), sin.expand(shape))
    launch(
        rotate, target, tile.programs(rows), x, cos, sin, out, *layout, rows, direction, width, pairs, interleaved,
        **tile.options,
    )  # fmt: skip
    return out


def rope_saving(target: Target, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Saved]:
    return rope(target, x, cos, sin, interleaved), (x if cos.requires_grad or sin.requires_grad else None, cos, sin)


def rope_gradients(target: Target, grads: Saved, saved: Saved, needs: Needs, interleaved: bool, **_: Any) -> Gradients:
    (grad,), (x, cos, sin) = grads, saved
    found = dict(x=rope(target, grad, cos, sin, interleaved, -1.0)) if "x" in needs else {}
    if "cos" in needs or "sin" in needs:  # few models learn their tables, so torch does these sums
        (a, b), (a_grad, b_grad) = (_halves(each, cos.shape[-1], interleaved) for each in (x, grad))
        found["cos"] = (a_grad * a + b_grad * b).sum_to_size(cos.shape).to(cos.dtype)
        found["sin"] = (b_grad * a - a_grad * b).sum_to_size(sin.shape).to(sin.dtype)
    return found


def _halves(x: Tensor, pairs: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second feature of each pair."""
    turned = x[..., : 2 * pairs].float()
    return (turned[..., ::2], turned[..., 1::2]) if interleaved else (turned[..., :pairs], turned[..., pairs:])
