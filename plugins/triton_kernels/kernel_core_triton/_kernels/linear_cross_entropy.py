"""`linear_cross_entropy`: a chunk of logits at a time, by the products and the loss kernels that other ops have.

The forward pass takes chunks of rows. A chunk has all of its classes, so it also gives each row's gradient up to a
factor, and a frozen head costs two products in all. For a trained one, the backward pass makes the logits again in
chunks of classes. Each gives its part of the weight's gradient whole, so no float32 sum as large as the weight is kept.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import _blas
from .._buffers import Buffer, Codes
from .._draft import Draft
from .._launch import ceil_div
from .._target import Tile
from . import Needs, Saved, quantized_linear
from .codes import TILE
from .cross_entropy import Loss
from .epilogue import splits_for
from .projections import Weight

_LOGITS = 2**25  # in a chunk, if its length allows
# A product of fewer rows waits for its weight to be read, and one of more gains nothing.
_SHORTEST, _LONGEST = 512, 8192
_WHOLE_TILES = 128
_CLASSES_IN_A_STEP = 256  # of a sum that may be split
# The logits' gradients are scaled to at most this. In float16, the probabilities of most classes would be subnormal.
_LIFT = 2.0**14


def _rounded_up(size: int, multiple: int = TILE.value) -> int:
    return ceil_div(size, multiple) * multiple


def _chunks(draft: Draft, length: int, breadth: int) -> list[range]:
    """Each starts at a multiple of 16, so all are aligned alike, and one binary serves them."""
    if draft.target.checking:  # a small call is to loop as a large one does
        size = _rounded_up(ceil_div(length, 2))
    else:
        most = min(max(_LOGITS // max(breadth, 1), _SHORTEST), _LONGEST) // _WHOLE_TILES * _WHOLE_TILES
        size = _rounded_up(ceil_div(length, ceil_div(length, most) or 1), _WHOLE_TILES)
    return [range(start, min(start + size, length)) for start in range(0, length, size or 1)]


def _in_float32(draft: Draft, matrix: Buffer) -> Buffer:
    if matrix.dtype == torch.float32:
        return matrix
    return draft.call(Tensor.copy_, draft.new(matrix.shape), matrix, shape=matrix.shape)


def _of_one_dtype(draft: Draft, x: Buffer, weight: Weight) -> tuple[Buffer, Weight]:
    if isinstance(weight, Codes) or weight.dtype == x.dtype:
        return x, weight
    return _in_float32(draft, x), _in_float32(draft, weight)


def _unpadded(draft: Draft, matrix: Buffer, columns: int) -> Buffer:
    return draft.viewed(matrix, (matrix.shape[0], columns), matrix.strides)


def _transposed(draft: Draft, matrix: Buffer) -> Buffer:
    return draft.viewed(matrix, matrix.shape[::-1], matrix.strides[::-1])


def _multiply(draft: Draft, out: Buffer, left: Buffer, right: Buffer, factor: Buffer | float | None = None) -> None:
    draft.call(_blas.multiply_into, out, left, right, factor, draft.target.checking)


def _tile(draft: Draft, x: Buffer) -> Tile:
    """That of a whole chunk, so that a short one needs no binary of its own."""
    return quantized_linear.tile_of(draft, x.dtype, _SHORTEST)


def _logits(draft: Draft, space: Buffer, x: Buffer, weight: Weight, whole: Buffer | None = None) -> Buffer:
    """In float32, without the bias. Rows are padded to 16 classes, so that an odd vocabulary is aligned too."""
    classes, inputs = weight.shape
    logits = draft.viewed(space, (x.shape[0], _rounded_up(classes)))
    if isinstance(weight, Codes):
        tile, padded = _tile(draft, x), replace(weight, shape=(logits.shape[1], inputs))
        # Exact, since the loss has float32's tolerance.
        quantized_linear.multiply(draft, tile, x, padded, None, logits, exact=True, whole=whole)
    else:
        _multiply(draft, _unpadded(draft, logits, classes), x, _transposed(draft, weight))
    return logits


def _forward(
    draft: Draft, x: Buffer, weight: Weight, target: Buffer, loss: Loss, reduction: str, *, keep: bool
) -> tuple[Buffer, Buffer | None, Buffer | None, Buffer | None]:
    """The result, a mean's count and, to `keep`, each row's statistics and its `slopes`: its own loss's gradient."""
    (rows, inputs), width = x.shape, _rounded_up(loss.classes)
    losses, statistics = draft.new((rows,)), draft.new((rows, 2)) if keep else None
    dtype = torch.float32 if x.dtype == torch.float16 else x.dtype  # slopes would underflow, before any loss scale
    slopes = draft.new(x.shape, dtype) if keep and x.requires_grad else None
    (x, weight), chunks = _of_one_dtype(draft, x, weight), _chunks(draft, rows, width)
    longest = max(map(len, chunks), default=0)
    space = draft.new((longest, width))
    if slopes:
        lifted, lift = draft.new(space.shape, x.dtype), draft.call(Tensor.fill_, draft.new(()), _LIFT)
    if slopes and isinstance(weight, Codes):  # a chunk has too few tiles to fill the card, and their sums are long
        tile = _tile(draft, x)
        programs = quantized_linear.programs_of(tile, longest, inputs)
        splits = splits_for(draft, programs, ceil_div(loss.classes, _CLASSES_IN_A_STEP))
        shares = draft.new((splits, longest, inputs))

    for chunk in chunks:
        logits, labels = _logits(draft, space, draft.sliced(x, chunk), weight, x), draft.sliced(target, chunk)
        own_statistics = statistics and draft.sliced(statistics, chunk)
        loss.of_rows(draft, logits, labels, draft.sliced(losses, chunk), own_statistics)
        if not (slopes and own_statistics):
            continue
        grad, out = draft.viewed(lifted, logits.shape), draft.sliced(slopes, chunk)
        loss.gradient(draft, logits, labels, own_statistics, lift, None, grad)
        if isinstance(weight, Codes):
            partials = draft.viewed(shares, (splits, *out.shape))
            quantized_linear.multiply_back(draft, tile, grad, weight, partials, splits)
            draft.call(_sum_into, out, partials, 1 / _LIFT)
        else:
            _multiply(draft, out, _unpadded(draft, grad, loss.classes), weight, 1 / _LIFT)
    return *loss.reduced(draft, losses, target, reduction), statistics, slopes


def _sum_into(out: Tensor, terms: Tensor, factor: Tensor | float) -> None:
    torch.mul(terms.sum(0, dtype=torch.float32), factor, out=out)


def linear_cross_entropy(
    draft: Draft, x: Buffer, weight: Weight, target: Buffer, bias: Buffer | None, ignore_index: int, reduction: str,
    softcap: float | None,
) -> Buffer:  # fmt: skip
    loss = Loss(weight.shape[0], ignore_index, bias, softcap)
    return _forward(draft, x, weight, target, loss, reduction, keep=False)[0]


def linear_cross_entropy_saving(
    draft: Draft, x: Buffer, weight: Weight, target: Buffer, bias: Buffer | None, ignore_index: int, reduction: str,
    softcap: float | None,
) -> tuple[Buffer, Saved]:  # fmt: skip
    loss, dense = Loss(weight.shape[0], ignore_index, bias, softcap), weight if isinstance(weight, Buffer) else None
    out, count, statistics, slopes = _forward(draft, x, weight, target, loss, reduction, keep=True)
    is_trained = any(each and each.requires_grad for each in (dense, bias))
    return out, (target, count, slopes, *((x, dense, bias, statistics) if is_trained else ()))


def linear_cross_entropy_gradients(
    draft: Draft, grads: Saved, saved: Saved, needs: Needs, ignore_index: int, softcap: float | None,
    weight: Codes | None = None, **_: Any,
) -> Buffer:  # fmt: skip
    (grad,), (target, count, slopes, *head) = grads, saved
    counted = draft.call(lambda target: target.long() != ignore_index, target, shape=target.shape, dtype=torch.bool)
    factors = draft.call(_factors, grad, count, counted, shape=target.shape)
    x_grad = weight_grad = bias_grad = None
    if "x" in needs:
        x_grad = draft.call(_scaled_rows, slopes, factors)
    if "weight" in needs or "bias" in needs:
        x, dense, bias, statistics = head
        weight_grad = draft.new_like(dense) if "weight" in needs else None
        bias_grad = draft.new_like(bias) if "bias" in needs else None
        if weight_grad:  # an ignored row may hold NaN, which a gradient of zero would not hide
            x = draft.call(_cleared, draft.new_like(x), x, counted, shape=x.shape, dtype=x.dtype)
        x, matrix = _of_one_dtype(draft, x, weight or dense)
        loss = Loss(matrix.shape[0], ignore_index, bias, softcap)
        _head_gradients(draft, x, matrix, target, loss, statistics, factors, weight_grad, bias_grad)
    return draft.call(lambda x, weight, bias: dict(x=x, weight=weight, bias=bias), x_grad, weight_grad, bias_grad)


def _head_gradients(
    draft: Draft, x: Buffer, weight: Weight, labels: Buffer, loss: Loss, statistics: Buffer, factors: Buffer,
    weight_grad: Buffer | None, bias_grad: Buffer | None,
) -> None:  # fmt: skip
    rows, unit = x.shape[0], draft.call(_unit, factors)
    chunks = _chunks(draft, loss.classes, rows)
    space = draft.new((rows, _rounded_up(max(map(len, chunks), default=0))))
    lifted = draft.new(space.shape, x.dtype)
    for chunk in chunks:
        logits = _logits(draft, space, x, _of_classes(draft, weight, chunk))
        padded = draft.viewed(lifted, logits.shape)
        loss.gradient(draft, logits, labels, statistics, factors, unit, padded, chunk.start)
        grad = _unpadded(draft, padded, len(chunk))
        if weight_grad:
            _multiply(draft, draft.sliced(weight_grad, chunk), _transposed(draft, grad), x, unit)
        if bias_grad:
            draft.call(_sum_into, draft.sliced(bias_grad, chunk), grad, unit)


def _of_classes(draft: Draft, weight: Weight, chunk: range) -> Weight:
    if isinstance(weight, Buffer):
        return draft.sliced(weight, chunk)
    tiles = range(chunk.start // TILE.value, ceil_div(chunk.stop, TILE.value))
    codes, scales = draft.sliced(weight.codes, tiles), draft.sliced(weight.scales, tiles)
    return replace(weight, codes=codes, scales=scales, shape=(len(chunk), weight.shape[1]))


def _factors(grad: Tensor, count: Tensor | None, counted: Tensor) -> Tensor:
    """The gradient of each row's loss. An ignored row has none, whatever came for it."""
    return torch.where(counted, grad if count is None else grad / count, 0.0)


def _cleared(out: Tensor, x: Tensor, counted: Tensor) -> Tensor:
    return torch.where(counted[:, None], x, x.new_zeros(()), out=out)


def _scaled_rows(slopes: Tensor, factors: Tensor) -> Tensor:
    return torch.mul(slopes, factors[:, None], out=torch.empty_like(slopes))


def _unit(factors: Tensor) -> Tensor:
    """What to divide them by, for the largest to be `_LIFT`."""
    largest = factors.abs().amax() if len(factors) else factors.new_ones(())
    return largest.clamp_min(2.0**-100) / _LIFT
