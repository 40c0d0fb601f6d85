"""Gradients of the matrix products. Rows of an incoming gradient that are all zero, as padding's are, cost nothing."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import kernel_core as kc

from .natives import Natives, Passes, named

_Saved = tuple[Tensor | None, Tensor | None]
_LAYER = ("x", "weight", "bias")

# For so few rows the time goes to reading the weight, which the kernel for inference does faster.
_FEW_ROWS_FORWARD, _FEW_ROWS_BACKWARD = 24, 4
# Torch's products need a copy of the rows that count, which pays once one row in so many is zero.
_ROWS_FOR_EACH_ZERO_ROW = 8


def _saved(x: Tensor, weight: Tensor) -> _Saved:
    """The weight also gives its own gradient a dtype and a layout."""
    return x if weight.requires_grad else None, weight if x.requires_grad or weight.requires_grad else None


def _is_transposed(weight: Tensor) -> bool:
    """Autograd would copy a gradient that is laid out unlike its parameter."""
    return weight.stride(0) == 1 and weight.stride(1) > 1


def _of_layer(
    natives: Natives, grad: Tensor, x: Tensor | None, weight: Tensor, needs: Collection[str], scale: float = 1.0
) -> dict[str, Tensor]:
    """The gradients of `x @ weight.T * scale + bias`."""
    if not needs:
        return {}
    x = x if "weight" in needs else None
    transposed = x is not None and _is_transposed(weight)
    found = named(
        natives["linear_backward"](grad, weight, x, "x" in needs, "bias" in needs, transposed, scale), _LAYER, needs
    )
    return found | {"weight": found["weight"].T} if transposed else found


def _linear(natives: Natives) -> kc.Gradient:
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, _Saved]:
        few = x.numel() <= _FEW_ROWS_FORWARD * x.shape[-1]
        return natives["linear" if few else "linear_forward"](x, weight, bias), _saved(x, weight)

    def backward(grads: Sequence[Tensor], saved: Sequence[Any], needs: Collection[str]) -> dict[str, Tensor]:
        (grad,), (x, weight) = grads, saved
        if weight is None:
            return {"bias": torch.atleast_2d(grad).flatten(0, -2).sum(0, dtype=torch.float32)}
        if "x" in needs and grad.numel() <= _FEW_ROWS_BACKWARD * grad.shape[-1]:
            return {"x": natives["linear"](grad, weight.T), **_of_layer(natives, grad, x, weight, {*needs} - {"x"})}
        return _of_layer(natives, grad, x, weight, needs)

    return kc.Gradient(forward, backward)


def _low_rank_add(natives: Natives) -> kc.Gradient:
    """Unlike its parts, it writes one wide tensor in each pass."""

    def forward(
        x: Tensor, down_weight: Tensor, up_weight: Tensor, residual: Tensor, scale: float = 1.0
    ) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        inner = natives["linear_forward"](x, down_weight)
        result = natives["linear_forward"](inner, up_weight, None, residual, scale)
        return result, (*_saved(x, down_weight), inner if up_weight.requires_grad else None, up_weight)

    def backward(
        grads: Sequence[Tensor], saved: Sequence[Any], needs: Collection[str], scale: float
    ) -> dict[str, Tensor | None]:
        x, down_weight, inner, up_weight = saved
        of_down = [name for name, needed in (("x", "x" in needs), ("weight", "down_weight" in needs)) if needed]
        of_up = [name for name, needed in (("x", of_down), ("weight", "up_weight" in needs)) if needed]
        up = _of_layer(natives, grads[0], inner, up_weight, of_up, scale)
        down = _of_layer(natives, up["x"], x, down_weight, of_down) if of_down else {}
        return dict(x=down.get("x"), down_weight=down.get("weight"), up_weight=up.get("weight"), residual=grads[0])

    return kc.Gradient(forward, backward)


def _quantized_linear(natives: Natives) -> kc.Gradient:
    def forward(
        x: Tensor, weight: kc.QuantizedWeight, bias: Tensor | None = None, *, quantize_input: bool = False
    ) -> tuple[Tensor, tuple[()]]:
        return natives["quantized_linear"](x, weight, bias, quantize_input=quantize_input), ()

    def backward(
        grads: Sequence[Tensor], saved: object, needs: Collection[str], weight: kc.QuantizedWeight
    ) -> dict[str, Tensor]:
        return named(
            natives["quantized_linear_backward"](grads[0], weight, "x" in needs, "bias" in needs), _LAYER, needs
        )

    return kc.Gradient(forward, backward)


def _linear_cross_entropy(natives: Natives) -> kc.Gradient:
    """The gradient of each row's loss for its x is made with the loss, which saves computing the logits again."""

    def forward(
        x: Tensor,
        weight: Tensor | kc.QuantizedWeight,
        target: Tensor,
        bias: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        softcap: float | None = None,
    ) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        options = ignore_index, reduction, softcap, x.requires_grad
        # The slopes have the dtype of the rows. No loss scale has reached them yet, so in float16 they would underflow.
        rows = x.float() if x.requires_grad and x.dtype == torch.float16 else x
        loss, summaries, *slopes = natives["linear_cross_entropy_forward"](rows, weight, target, bias, *options)
        dense = weight if isinstance(weight, Tensor) else None
        trains_head = any(each is not None and each.requires_grad for each in (dense, bias))
        return loss, (target, *(slopes or [None]), *((summaries, x, dense, bias) if trains_head else ()))

    def backward(
        grads: Sequence[Tensor],
        saved: Sequence[Any],
        needs: Collection[str],
        weight: kc.QuantizedWeight | None,
        ignore_index: int,
        reduction: str,
        softcap: float | None,
    ) -> dict[str, Tensor]:
        target, slopes, *for_head = saved
        kept = target.long() != ignore_index
        grad = torch.where(kept, grads[0] / kept.sum() if reduction == "mean" else grads[0], 0)
        found = {"x": slopes * grad[:, None]} if "x" in needs else {}
        if rest := {*needs} - {"x"}:
            summaries, x, dense, bias = for_head
            head = x, weight if dense is None else dense, target, bias, ignore_index, softcap
            native = natives["linear_cross_entropy_backward"]
            found |= named(native(grad, summaries, *head, "weight" in rest, "bias" in rest), _LAYER, rest)
        return found

    return kc.Gradient(forward, backward)


def _zero_rows(grad: Tensor) -> Tensor | None:
    """A mask of them, if there are enough. Only rows that begin with a zero are read."""
    zero = grad[:, 0] == 0
    if int(zero.sum()) * _ROWS_FOR_EACH_ZERO_ROW < len(grad):
        return None
    places = zero.nonzero()[:, 0]
    rows = grad.index_select(0, places)
    zero[places] = (rows.amax(1) == 0) & (rows.amin(1) == 0)
    return zero if int(zero.sum()) * _ROWS_FOR_EACH_ZERO_ROW >= len(grad) else None


def _forward_by_torch(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, _Saved]:
    return functional.linear(x, weight, bias), _saved(x, weight)


def _backward_by_torch(grads: Sequence[Tensor], saved: Sequence[Any], needs: Collection[str]) -> dict[str, Tensor]:
    grad, (x, weight) = grads[0].flatten(0, -2), saved
    found: dict[str, Tensor] = {}
    x = x.flatten(0, -2) if "weight" in needs else None
    zero = None if weight is None else _zero_rows(grad)
    if zero is not None:
        # One zero row stands for them all, so that zero times an infinity or a NaN still comes out as NaN.
        first, kept = int(zero.nonzero()[0]), ~zero
        kept[first] = True
        places = kept.nonzero()[:, 0]
        if x is not None:
            left_out = x.index_select(0, zero.nonzero()[:, 0]).mul_(0).sum(0)
            x = x.index_select(0, places)
            x[first] = left_out
        grad = grad.index_select(0, places)
    if "x" in needs:
        rows = grad @ weight
        if zero is not None:
            rows = rows.index_select(0, kept.cumsum(0).sub_(1).masked_fill_(zero, first))
        found["x"] = rows.unflatten(0, grads[0].shape[:-1])
    if x is not None:
        found["weight"] = (x.T @ grad).T if _is_transposed(weight) else grad.T @ x
    if "bias" in needs:
        found["bias"] = grad.sum(0)
    return found


# For many rows, a weight that is not empty, and one dtype.
LINEAR_BY_TORCH = kc.Gradient(_forward_by_torch, _backward_by_torch)

GRADIENTS: dict[str, Passes] = {
    "linear": _linear,
    "linear_cross_entropy": _linear_cross_entropy,
    "low_rank_add": _low_rank_add,
    "quantized_linear": _quantized_linear,
}
