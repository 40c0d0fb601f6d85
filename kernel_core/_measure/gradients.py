"""What gradients should be: the reference's in float64, within a bound that the reference's own error widens."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from .._ops.arguments import Arguments, as_outputs, tensors
from .._ops.op import Op
from .._ops.samples import Inputs
from .._ops.tolerance import GRADIENT
from .._selection.ranking import reference_kernel
from .comparison import Expected
from .memory import copies_on_cpu


@dataclass(frozen=True)
class Gradients:
    incoming: dict[int, torch.Tensor]  # by the index of each output that has a gradient
    expected: list[tuple[str, Expected]]  # with each parameter's name, in the order of `leaves`


def leaves(arguments: Arguments, of: Collection[str]) -> list[tuple[str, torch.Tensor]]:
    """The floating tensors of these parameters, from here on requiring gradients."""
    found = [(name, each) for name, each in tensors(arguments) if name in of and each.is_floating_point()]
    return [(name, each.requires_grad_()) for name, each in found]


def trainable(arguments: Arguments) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name, each in tensors(arguments) if each.requires_grad))


def expected_gradients(op: Op, arguments: Arguments, of: tuple[str, ...]) -> Gradients | None:
    """None where they mean nothing: with NaN among the inputs, or results or gradients that are not finite."""
    if any(each.isnan().any() for name, each in tensors(arguments) if name not in op.mutates):
        return None
    reference = reference_kernel(op).kernel.fn
    own, wide = copies_on_cpu(arguments), copies_on_cpu(arguments, widen=True)
    own_leaves, wide_leaves = ([each for _, each in leaves(given, of)] for given in (own, wide))
    own_outputs, wide_outputs = as_outputs(reference(**own)), as_outputs(reference(**wide))
    draw = Inputs(torch.float64, seed=1)
    incoming = {n: draw(*each.shape, dtype=each.dtype) for n, each in enumerate(own_outputs) if each.requires_grad}
    if not incoming or not all(each.isfinite().all() for each in own_outputs):
        return None
    owns, trues = _backward(own_outputs, own_leaves, incoming), _backward(wide_outputs, wide_leaves, incoming)
    if not all(each.isfinite().all() for each in (*owns, *trues)):
        return None

    # The coarsest dtype in the call limits every gradient, since a backward pass may start from saved outputs.
    dtypes = [each.dtype for each in (*own_leaves, *incoming.values()) if each.dtype in GRADIENT]
    rtol = max((max(GRADIENT[each].rtol, op.tolerance[each].rtol) for each in dtypes), default=0.0)
    atol = max((op.tolerance[each].atol for each in dtypes), default=0.0)
    floor = max(map(_peak, incoming.values())) / 8  # for gradients that cancel to nothing
    expected = []
    for (name, _), mine, true in zip(leaves(own, of), owns, trues, strict=True):
        allowed = atol + rtol * (_peak(true) + floor) + 8 * _peak(mine - true)
        expected.append((name, Expected(true, mine.dtype, allowed)))
    return Gradients(incoming, expected)


def _backward(
    outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], incoming: dict[int, torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    given = [each.to(outputs[n].dtype, copy=True) for n, each in incoming.items()]
    return torch.autograd.grad([outputs[n] for n in incoming], inputs, given, materialize_grads=True)


def _peak(tensor: torch.Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0
