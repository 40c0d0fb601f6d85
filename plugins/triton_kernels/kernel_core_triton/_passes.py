"""A launcher's draft of a forward pass, and of the backward pass that goes with it."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ._plan import Buffer, Codes, Draft, Plan, buffers_for, dense_strides
from ._target import Target


class Launchers(NamedTuple):
    """The last two are None for a kernel without a backward pass of its own."""

    run: Callable[..., Any]
    saving: Any
    gradients: Any


class Drafted(NamedTuple):
    draft: Draft
    result: Any

    def kinds(self) -> list[Hashable]:
        return [each.kind() for each in self.draft.launches]

    def plan(self, binaries: Sequence[Any], device: torch.device) -> Plan:
        return self.draft.plan(self.result, binaries, device)


def drafted(launcher: Callable[..., Any], target: Target, tensors: int, given: dict[str, Any]) -> Drafted:
    draft = Draft(target, tensors)
    return Drafted(draft, launcher(draft, **given))


def drafted_backward(
    launchers: Launchers, target: Target, grads: Sequence[Any], saved: Sequence[Any], **options: Any
) -> tuple[Drafted, list[torch.Tensor]]:
    """Also gives the plan's tensors. A buffer may stand in for any of them."""
    given, tensors = buffers_for(dict(enumerate((*grads, *saved))))
    buffers = tuple(given.values())
    options |= dict(grads=buffers[: len(grads)], saved=buffers[len(grads) :])
    return drafted(launchers.gradients, target, len(tensors), options), tensors


def backward_of(forward: Drafted, launchers: Launchers, given: dict[str, Any]) -> Drafted:
    """As it will be drafted for dense gradients, once the forward pass has run."""
    result, saved = forward.result
    grads = [Buffer(0, each.shape, dense_strides(each.shape), each.dtype) for each in as_outputs(result)]
    return drafted_backward(launchers, forward.draft.target, grads, saved, needs=trainable(given), **options(given))[0]


def trainable(given: dict[str, Any]) -> Collection[str]:
    return [name for name, each in given.items() if type(each) is Buffer and each.requires_grad]


def options(given: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in given.items() if not isinstance(each, (Buffer, Codes))}


def as_outputs(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
