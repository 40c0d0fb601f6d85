# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""`gated_activation`. The backward pass computes the activation again, so only the inputs are kept."""

from typing import Any

import triton
import triton.language as tl

from .._buffers import Buffer
from .._draft import Draft
from .._layout import as_rows, elementwise_tile
from . import Needs, Saved
from .rows import load, own_tile, row_offsets


@triton.jit
def share_and_slope(gate, ACTIVATION: tl.constexpr):
    """Each activation is `gate * share(gate)`. Gives the share and its derivative."""
    if ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel
        share = tl.sigmoid(gate * (1.5957691216057308 + 0.07135481627260025 * gate * gate))
        slope = share * (1.0 - share) * (1.5957691216057308 + 0.21406444881780073 * gate * gate)
    else:
        share = tl.sigmoid(gate)
        slope = share * (1.0 - share)
    return share, slope


@triton.jit(do_not_specialize=["rows"])
def gated_forward(
    gate, up, out, sizes, gate_strides, up_strides, rows, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column, mask = own_tile(rows, width, ROWS, BLOCK)
    gates = load(gate + row_offsets(row, sizes, gate_strides), gate_strides[-1], column, mask)
    ups = load(up + row_offsets(row, sizes, up_strides), up_strides[-1], column, mask)
    share, _ = share_and_slope(gates, ACTIVATION)
    tl.store(out + row * width + column, gates * share * ups, mask)


@triton.jit(do_not_specialize=["rows"])
def gated_backward(
    gate, up, grad, gate_grad, up_grad, sizes, gate_strides, up_strides, grad_strides, rows, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column, mask = own_tile(rows, width, ROWS, BLOCK)
    gates = load(gate + row_offsets(row, sizes, gate_strides), gate_strides[-1], column, mask)
    ups = load(up + row_offsets(row, sizes, up_strides), up_strides[-1], column, mask)
    incoming = load(grad + row_offsets(row, sizes, grad_strides), grad_strides[-1], column, mask)
    share, slope = share_and_slope(gates, ACTIVATION)
    tl.store(gate_grad + row * width + column, incoming * ups * (share + gates * slope), mask)
    tl.store(up_grad + row * width + column, incoming * (gates * share), mask)


def _elementwise(kernel: Any, draft: Draft, activation: str, inputs: list[Buffer], outputs: list[Buffer]) -> None:
    count = inputs[0].numel()
    if all(each.is_contiguous() for each in inputs):  # one long row, which is aligned whatever the width
        width, layout = count, ((0,), *[(0, 1)] * len(inputs))
    else:
        width, layout = inputs[0].shape[-1], as_rows(*inputs)
    rows, tile = count // max(width, 1), elementwise_tile(draft.tuning, width)
    draft.launch(
        kernel, tile.programs(rows, width), *inputs, *outputs, *layout, rows, width, activation, **tile.options
    )


def gated_activation(draft: Draft, gate: Buffer, up: Buffer, activation: str) -> Buffer:
    out = draft.new_like(gate)
    _elementwise(gated_forward, draft, activation, [gate, up], [out])
    return out


def gated_activation_saving(draft: Draft, gate: Buffer, up: Buffer, activation: str) -> tuple[Buffer, Saved]:
    return gated_activation(draft, gate, up, activation), (gate, up)


def gated_activation_gradients(
    draft: Draft, grads: Saved, saved: Saved, needs: Needs, activation: str, **_: Any
) -> Buffer:
    gate_grad, up_grad = map(draft.new_like, saved)
    _elementwise(gated_backward, draft, activation, [*saved, *grads], [gate_grad, up_grad])
    return draft.call(lambda gate, up: dict(gate=gate, up=up), gate_grad, up_grad)
