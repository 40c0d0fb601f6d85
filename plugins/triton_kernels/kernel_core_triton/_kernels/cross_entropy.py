# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""`cross_entropy`. It keeps two numbers for each row, and never stores the probabilities."""

from typing import Any

import triton
import triton.language as tl

from .._buffers import Buffer
from .._draft import Draft
from .._layout import elementwise_tile, reducing_tile
from . import Needs, Saved
from .rows import load, own_tile, tile_rows
from .softmax import peak_and_sum

_LOSSES_AT_ONCE = 1024


@triton.jit(do_not_specialize=["rows", "ignore_index"])
def cross_entropy_forward(
    logits, labels, losses, statistics, strides, label_step, rows, classes, ignore_index,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tile_rows(tl.program_id(0), ROWS)
    live = row < rows
    label = tl.load(labels + row * label_step, live, 0).to(tl.int64)
    counted = live & (label != ignore_index)
    valid = (label >= 0) & (label < classes)
    tl.device_assert(valid | ~counted, "cross_entropy: a target is neither a class nor ignore_index")
    logits += row * strides[0]
    peak, total = peak_and_sum(logits, strides[1], counted, classes, ROWS, BLOCK)
    chosen = load(logits, strides[1], label, counted & valid)
    tl.store(losses + row, tl.where(counted, (peak - chosen) + tl.log(total), 0.0), live)
    if statistics is not None:  # apart, since their sum would round away the logarithm beside a large peak
        tl.store(statistics + 2 * row, peak, live)
        tl.store(statistics + 2 * row + 1, 1.0 / total, live)


@triton.jit(do_not_specialize=["rows", "ignore_index"])
def cross_entropy_reduce(losses, labels, out, count, label_step, rows, ignore_index, BLOCK: tl.constexpr):
    """One program: the sum of the losses or, given a place for their `count`, their mean."""
    sums, counts = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, rows, BLOCK):
        row = start + tl.arange(0, BLOCK).to(tl.int64)
        sums += tl.load(losses + row, row < rows, 0.0)
        label = tl.load(labels + row * label_step, row < rows, 0).to(tl.int64)
        counts += ((row < rows) & (label != ignore_index)).to(tl.int32)
    result = tl.sum(sums)
    if count is not None:
        counted = tl.sum(counts).to(tl.float32)
        tl.store(count, counted)
        result = tl.div_rn(result, counted)
    tl.store(out, result)


@triton.jit(do_not_specialize=["rows", "ignore_index", "grad_step"])
def cross_entropy_backward(
    logits, labels, statistics, count, grad, logits_grad, strides, label_step, grad_step, rows, classes, ignore_index,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column, mask = own_tile(rows, classes, ROWS, BLOCK)
    live = row < rows
    values = load(logits + row * strides[0], strides[1], column, mask)
    label = tl.load(labels + row * label_step, live, 0).to(tl.int64)
    peak, inverse = tl.load(statistics + 2 * row, live, 0.0), tl.load(statistics + 2 * row + 1, live, 0.0)
    incoming = tl.load(grad + row * grad_step, live, 0.0)
    if count is not None:
        incoming /= tl.load(count)
    result = (tl.exp(values - peak) * inverse - tl.where(column == label, 1.0, 0.0)) * incoming
    tl.store(logits_grad + row * classes + column, tl.where(label != ignore_index, result, 0.0), mask)


def _forward(
    draft: Draft, logits: Buffer, labels: Buffer, ignore_index: int, reduction: str, *, keep: bool
) -> tuple[Buffer, Buffer | None, Buffer | None]:
    (rows, classes), new = logits.shape, draft.new
    losses, statistics, tile = new((rows,)), new((rows, 2)) if keep else None, reducing_tile(draft.tuning, classes)
    # Triton drops assertions unless `debug` is set, which would also check every integer operation.
    draft.launch(
        cross_entropy_forward, tile.programs(rows), logits, labels, losses, statistics, logits.strides,
        labels.strides[0], rows, classes, ignore_index, **tile.options, debug=True, sanitize_overflow=False,
    )  # fmt: skip
    if reduction == "none":
        return losses, statistics, None
    out, count = new(()), new(()) if reduction == "mean" else None
    draft.launch(
        cross_entropy_reduce, 1, losses, labels, out, count, labels.strides[0], rows, ignore_index, _LOSSES_AT_ONCE
    )
    return out, statistics, count


def cross_entropy(draft: Draft, logits: Buffer, target: Buffer, ignore_index: int, reduction: str) -> Buffer:
    return _forward(draft, logits, target, ignore_index, reduction, keep=False)[0]


def cross_entropy_saving(
    draft: Draft, logits: Buffer, target: Buffer, ignore_index: int, reduction: str
) -> tuple[Buffer, Saved]:
    out, statistics, count = _forward(draft, logits, target, ignore_index, reduction, keep=True)
    return out, (logits, target, statistics, count)


def cross_entropy_gradients(
    draft: Draft, grads: Saved, saved: Saved, needs: Needs, ignore_index: int, **_: Any
) -> Buffer:
    (grad,), (logits, labels, statistics, count) = grads, saved
    (rows, classes), logits_grad = logits.shape, draft.new_like(logits)
    tile = elementwise_tile(draft.tuning, classes)
    draft.launch(
        cross_entropy_backward, tile.programs(rows, classes), logits, labels, statistics, count, grad, logits_grad,
        logits.strides, labels.strides[0], grad.strides[0] if grad.shape else 0, rows, classes, ignore_index,
        **tile.options,
    )  # fmt: skip
    return draft.call(lambda logits: dict(logits=logits), logits_grad)
