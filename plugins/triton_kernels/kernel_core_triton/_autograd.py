"""Backward passes run as kernels where they can, and through the op's definition where they cannot."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import kernel_core as kc

from ._failures import report

Gradients = Sequence[Tensor | None]


def records(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def by_kernels(op: str, kernels: Callable[[], Gradients], *incoming: Tensor | None) -> Gradients | None:
    """None if the gradients must be differentiable themselves, or the kernels cannot read `incoming` or be built."""
    if torch.is_grad_enabled() or not all(each is None or _is_plain_memory(each) for each in incoming):
        return None
    try:
        return kernels()
    except kc.KernelUnavailable as error:
        report(f"The backward kernel of {op}", error, "The reference computes its gradients.")
        return None


def by_definition(definition: Callable[..., Tensor], inputs: Gradients, incoming: Tensor) -> Gradients:
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(incoming.device.type, enabled=False):
        # Views keep the gradients apart where two inputs are one tensor, or one was computed from another.
        views = [each if each is None else each.view_as(each) for each in inputs]
        wanted = [each for each in views if each is not None and each.requires_grad]
        found = iter(torch.autograd.grad(definition(*views), wanted, incoming, create_graph=again))
    return [next(found) if each is not None and each.requires_grad else None for each in views]


def _is_plain_memory(gradient: Tensor) -> bool:
    """Autograd also hands over batched, lazily negated, sparse, fake and symbolically zero gradients."""
    if type(gradient) is not Tensor or gradient.is_neg():
        return False
    try:
        return gradient.data_ptr() != 0
    except RuntimeError:
        return False
