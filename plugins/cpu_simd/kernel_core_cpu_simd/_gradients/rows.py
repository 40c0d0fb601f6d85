"""Gradients of the ops that treat each row by itself. All but softmax save only their inputs."""

from collections.abc import Sequence, Set
from math import prod
from typing import Any

from torch import Tensor

import kernel_core as kc

from .natives import Natives, Passes, named

_Forward = tuple[Any, tuple[Tensor | None, ...]]
_Grads = Sequence[Tensor]
_Found = dict[str, Tensor]
_NARROWEST_COLUMNS = 16  # fewer fill no vector, and are faster copied into rows


def _by_name(kernel: Any, arguments: Sequence[object], names: Sequence[str], needs: Set[str]) -> _Found:
    """A backward kernel ends in a flag for each of `names`, and returns the gradients of those that are set."""
    return named(kernel(*arguments, *[name in needs for name in names]), names, needs)


def _rms_norm(natives: Natives) -> kc.Gradient:
    def forward(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, offset: float = 0.0) -> _Forward:
        return natives["rms_norm"](x, weight, eps, offset=offset), (x, weight)

    def backward(grads: _Grads, saved: Any, needs: Set[str], eps: float, offset: float) -> _Found:
        return _by_name(natives["rms_norm_backward"], (*grads, *saved, eps, offset), ("x", "weight"), needs)

    return kc.Gradient(forward, backward)


def _add_rms_norm(natives: Natives) -> kc.Gradient:
    def forward(
        x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6, *, offset: float = 0.0
    ) -> _Forward:
        return natives["add_rms_norm"](x, residual, weight, eps, offset=offset), (x, residual, weight)

    def backward(grads: _Grads, saved: Any, needs: Set[str], eps: float, offset: float) -> _Found:
        terms = {name: each for name, each in (("x", saved[0]), ("residual", saved[1])) if name in needs}
        wanted = {*needs, "sum"} if terms else needs
        found = _by_name(natives["add_rms_norm_backward"], (*grads, *saved, eps, offset), ("sum", "weight"), wanted)
        of_sum = found.pop("sum", grads[1])
        return found | {name: of_sum.to(each.dtype) for name, each in terms.items()}

    return kc.Gradient(forward, backward)


def _layer_norm(natives: Natives) -> kc.Gradient:
    def forward(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> _Forward:
        return natives["layer_norm"](x, weight, bias, eps), (x, weight, bias)

    def backward(grads: _Grads, saved: Any, needs: Set[str], eps: float) -> _Found:
        return _by_name(natives["layer_norm_backward"], (*grads, *saved, eps), ("x", "weight", "bias"), needs)

    return kc.Gradient(forward, backward)


def _gated_activation(natives: Natives) -> kc.Gradient:
    def forward(gate: Tensor, up: Tensor, activation: str = "silu") -> _Forward:
        return natives["gated_activation"](gate, up, activation), (gate, up)

    def backward(grads: _Grads, saved: Any, needs: Set[str], activation: str) -> _Found:
        return _by_name(natives["gated_activation_backward"], (*grads, *saved, activation), ("gate", "up"), needs)

    return kc.Gradient(forward, backward)


def _rope(natives: Natives) -> kc.Gradient:
    def forward(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> _Forward:
        kept = x if cos.requires_grad or sin.requires_grad else None
        return natives["rope"](x, cos, sin, interleaved=interleaved), (kept, cos, sin)

    def backward(grads: _Grads, saved: Any, needs: Set[str], interleaved: bool) -> _Found:
        _, cos, sin = saved
        found = {"x": natives["rope"](grads[0], cos, -sin, interleaved=interleaved)} if "x" in needs else {}
        if needs != {"x"}:
            found |= _by_name(natives["rope_backward_tables"], (*grads, *saved, interleaved), ("cos", "sin"), needs)
        return found

    return kc.Gradient(forward, backward)


def _softmax(natives: Natives) -> kc.Gradient:
    def forward(x: Tensor, dim: int = -1) -> _Forward:
        result = natives["softmax"](x, dim)
        return result, (result,)  # a product with it keeps it anyway, and making it again is slower than torch

    def backward(grads: _Grads, saved: Any, needs: Set[str], dim: int) -> _Found:
        (grad,), (result,) = grads, saved
        if dim == -1:
            return {"x": natives["softmax_backward"](grad, result)}
        if (inner := prod(result.shape[dim + 1 :])) < _NARROWEST_COLUMNS:
            return {"x": natives["softmax_backward"](grad.movedim(dim, -1), result.movedim(dim, -1)).movedim(-1, dim)}
        shape = prod(result.shape[:dim]), result.shape[dim], inner
        return {"x": natives["softmax_backward_columns"](grad.reshape(shape), result.view(shape)).view(result.shape)}

    return kc.Gradient(forward, backward)


def _cross_entropy(natives: Natives) -> kc.Gradient:
    def forward(logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean") -> _Forward:
        loss = natives["cross_entropy"](logits, target, ignore_index=ignore_index, reduction=reduction)
        return loss, (logits, target)

    def backward(grads: _Grads, saved: Any, needs: Set[str], ignore_index: int, reduction: str) -> _Found:
        return {"logits": natives["cross_entropy_backward"](*grads, *saved, ignore_index, reduction)}

    return kc.Gradient(forward, backward)


GRADIENTS: dict[str, Passes] = {
    "add_rms_norm": _add_rms_norm,
    "cross_entropy": _cross_entropy,
    "gated_activation": _gated_activation,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "rope": _rope,
    "softmax": _softmax,
}
