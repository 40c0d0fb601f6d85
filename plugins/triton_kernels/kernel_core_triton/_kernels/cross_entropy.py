# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""`cross_entropy`. It keeps two numbers for each row, and never stores the probabilities."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._buffers import Buffer
from .._draft import Draft
from .._layout import elementwise_tile, reducing_tile, step_of
from . import Needs, Saved
from .rows import load, own_tile, tile_rows
from .softmax import load_logits, peak_and_sum, tanh

_LOSSES_AT_ONCE = 1024


@triton.jit(do_not_specialize=["rows", "ignore_index"])
def cross_entropy_forward(
    logits, bias, labels, losses, statistics, strides, bias_step, label_step, rows, width, classes, ignore_index,
    softcap, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tile_rows(tl.program_id(0), ROWS)
    live = row < rows
    label = tl.load(labels + row * label_step, live, 0).to(tl.int64)
    counted = live & (label != ignore_index)
    valid = (label >= 0) & (label < (width if classes is None else classes))
    tl.device_assert(valid | ~counted, "cross_entropy: a target is neither a class nor ignore_index")
    logits += row * strides[0]
    peak, total = peak_and_sum(logits, strides[1], bias, bias_step, softcap, counted, width, classes, ROWS, BLOCK)
    chosen = load_logits(
        logits, strides[1], bias, bias_step, softcap, tl.where(valid, label, 0), counted & valid, width, classes
    )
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
    logits, bias, labels, statistics, count, grad, logits_grad, strides, bias_step, label_step, grad_step, rows, width,
    first, classes, ignore_index, softcap, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For `width` classes from the `first`. Columns past the last class are padding, and get meaningless values."""
    row, column, mask = own_tile(rows, width, ROWS, BLOCK)
    live = row < rows
    values = load(logits + row * strides[0], strides[1], column, mask)
    if bias is not None:
        values += load(bias, bias_step, first + column, first + column < classes)
    label = tl.load(labels + row * label_step, live, 0).to(tl.int64)
    peak, inverse = tl.load(statistics + 2 * row, live, 0.0), tl.load(statistics + 2 * row + 1, live, 0.0)
    incoming = tl.load(grad + row * grad_step, live, 0.0)
    if count is not None:
        incoming /= tl.load(count)
    if softcap is not None:
        share = tanh(values * (1.0 / softcap))
        values = softcap * share
        incoming *= 1.0 - share * share
    result = (tl.exp(values - peak) * inverse - tl.where(first + column == label, 1.0, 0.0)) * incoming
    tl.store(logits_grad + row * width + column, tl.where(label != ignore_index, result, 0.0), mask)


class Loss(NamedTuple):
    """What turns logits into losses, apart from their targets."""

    classes: int
    ignore_index: int
    bias: Buffer | None = None
    softcap: float | None = None

    def of_rows(self, draft: Draft, logits: Buffer, labels: Buffer, losses: Buffer, statistics: Buffer | None) -> None:
        (rows, width), tile = logits.shape, reducing_tile(draft.tuning, self.classes)
        is_plain = width == self.classes and self.bias is None and self.softcap is None
        room = {} if is_plain else draft.tuning.planning_for(draft.tuning.row_warps)
        # Triton drops assertions unless `debug` is set, which would also check every integer operation.
        draft.launch(
            cross_entropy_forward, tile.programs(rows), logits, self.bias, labels, losses, statistics, logits.strides,
            step_of(self.bias), labels.strides[0], rows, width, None if is_plain else self.classes, self.ignore_index,
            self.softcap, **tile.options, **room, debug=True, sanitize_overflow=False,
        )  # fmt: skip

    def reduced(self, draft: Draft, losses: Buffer, labels: Buffer, reduction: str) -> tuple[Buffer, Buffer | None]:
        """Also gives, for a mean, the count of the rows that are not ignored."""
        if reduction == "none":
            return losses, None
        out, count = draft.new(()), draft.new(()) if reduction == "mean" else None
        draft.launch(
            cross_entropy_reduce, 1, losses, labels, out, count, labels.strides[0], labels.shape[0], self.ignore_index,
            _LOSSES_AT_ONCE,
        )  # fmt: skip
        return out, count

    def gradient(
        self, draft: Draft, logits: Buffer, labels: Buffer, statistics: Buffer, grad: Buffer, divisor: Buffer | None,
        out: Buffer, first: int = 0,
    ) -> None:  # fmt: skip
        """Of the logits from the class `first` on. The losses' own is `grad / divisor`, for each row or for all."""
        (rows, width), tile = logits.shape, elementwise_tile(draft.tuning, self.classes)
        draft.launch(
            cross_entropy_backward, tile.programs(rows, width), logits, self.bias, labels, statistics, divisor, grad,
            out, logits.strides, step_of(self.bias), labels.strides[0], grad.strides[0] if grad.shape else 0, rows,
            width, first, self.classes, self.ignore_index, self.softcap, **tile.options,
        )  # fmt: skip


def _forward(
    draft: Draft, logits: Buffer, labels: Buffer, ignore_index: int, reduction: str, *, keep: bool
) -> tuple[Buffer, Buffer | None, Buffer | None]:
    rows, loss = logits.shape[0], Loss(logits.shape[1], ignore_index)
    losses, statistics = draft.new((rows,)), draft.new((rows, 2)) if keep else None
    loss.of_rows(draft, logits, labels, losses, statistics)
    out, count = loss.reduced(draft, losses, labels, reduction)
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
    logits_grad = draft.new_like(logits)
    Loss(logits.shape[1], ignore_index).gradient(draft, logits, labels, statistics, grad, count, logits_grad)
    return draft.call(lambda logits: dict(logits=logits), logits_grad)
