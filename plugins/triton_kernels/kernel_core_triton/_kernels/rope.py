# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""`rope`. Its backward pass is the same kernel, turning the other way."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._autograd import by_definition, by_kernels, records
from .._launch import launch
from .._layout import as_rows, elementwise_tile, new_like
from .._reference import definition
from .._target import Target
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


def _rotated(target: Target, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: float = 1.0) -> Tensor:
    out, width, pairs = new_like(x), x.shape[-1], cos.shape[-1]
    rows, tile = x.numel() // max(width, 1), elementwise_tile(target.tuning, pairs)
    shape = (*x.shape[:-1], pairs)
    layout = as_rows(x, cos.expand(shape), sin.expand(shape))
    launch(
        rotate, target, tile.programs(rows), x, cos, sin, out, *layout, rows, direction, width, pairs, interleaved,
        **tile.options,
    )  # fmt: skip
    return out


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Target, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:4]) else None, cos, sin)
        ctx.target, ctx.interleaved = target, interleaved
        return _rotated(target, x, cos, sin, interleaved)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, cos, sin = ctx.saved_tensors
        defined = partial(definition("rope"), interleaved=ctx.interleaved)
        found = by_kernels("rope", lambda: [_rotated(ctx.target, grad, cos, sin, ctx.interleaved, -1.0)], grad)
        (x_grad,) = found or [defined(grad, cos, -sin)]
        # Few models learn their tables, and those gradients are sums over whatever the tables broadcast across.
        tables = (None, None) if x is None else by_definition(partial(defined, x), (cos, sin), grad)
        return None, x_grad, *tables, None


def rope(target: Target, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Any:
    return (_Rope.apply if records(x, cos, sin) else _rotated)(target, x, cos, sin, interleaved)
