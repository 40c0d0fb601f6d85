"""What a kernel's autograd node keeps for its backward pass: each tensor once, and none that can be had otherwise."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch

Finder = Callable[[_torch.SavedTensors], Any]  # gives a kept tensor back
_SOURCE = "_kernel_core_source"


class Source(NamedTuple):
    """`make(inputs)` gives a tensor again, with the same bits and strides."""

    make: Callable[[Sequence[Tensor]], Tensor]
    inputs: Sequence[Tensor]


def with_source(tensor: Tensor, source: Source) -> Tensor:
    """An alias, for which nodes keep the source's inputs. Nothing may write to it or to them while it lives."""
    alias = tensor.view_as(tensor)
    setattr(alias, _SOURCE, source)
    return alias


def is_plain_memory(tensor: Tensor) -> bool:
    """Autograd also hands over batched, lazily negated, sparse, fake and symbolically zero tensors."""
    return tensor.layout == torch.strided and not _torch.not_plain_memory(tensor)


class Keeper:
    """Collects in `tensors` what a node with these inputs must save."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.tensors: list[Tensor] = []
        self._inputs = {id(each): each for each in inputs}
        self._sourced = [each for each in inputs if hasattr(each, _SOURCE)]
        self._finders: dict[int, Finder] = {}

    def for_kernel(self, tensor: Tensor | None) -> Finder:
        """Of what a kernel's forward pass has returned to be saved."""
        if tensor is None:
            return partial(_given, None)
        if id(tensor) in self._inputs:
            return partial(_detached, self._once(tensor))
        for whole in self._sourced if is_plain_memory(tensor) else ():
            if tensor.untyped_storage() is whole.untyped_storage() and tensor.dtype == whole.dtype:
                start = int(tensor.storage_offset() - whole.storage_offset())
                return partial(_part, self._once(whole), tensor.shape, tensor.stride(), start)
        return self._saved(tensor.detach())

    def for_reference(self, tensor: Tensor, *, matters: bool) -> Finder:
        """Of an input. Zeros stand in for one whose values do not matter to any gradient."""
        if not matters:
            like = dict(dtype=tensor.dtype, device=tensor.device, requires_grad=tensor.requires_grad)
            return partial(_zeros, tensor.shape, like)
        return partial(_given, tensor) if tensor.is_inference() else partial(_alias, self._once(tensor))

    def _once(self, tensor: Tensor) -> Finder:
        if id(tensor) not in self._finders:
            source = getattr(tensor, _SOURCE, None)
            self._finders[id(tensor)] = (
                partial(_made, source.make, [*map(self._once, source.inputs)]) if source else self._saved(tensor)
            )
        return self._finders[id(tensor)]

    def _saved(self, tensor: Tensor) -> Finder:
        self.tensors.append(tensor)
        return partial(_held, len(self.tensors) - 1)


def _given(tensor: Tensor | None, held: _torch.SavedTensors) -> Tensor | None:
    return tensor


def _held(index: int, held: _torch.SavedTensors) -> Tensor:
    return held[index]


def _zeros(shape: torch.Size, like: dict[str, Any], held: _torch.SavedTensors) -> Tensor:
    return torch.zeros(shape, **like)


def _made(make: Callable[[Sequence[Tensor]], Tensor], inputs: Sequence[Finder], held: _torch.SavedTensors) -> Tensor:
    return make([each(held) for each in inputs])


def _detached(finder: Finder, held: _torch.SavedTensors) -> Any:
    return finder(held).detach()


def _alias(finder: Finder, held: _torch.SavedTensors) -> Any:
    """Views keep the gradients apart where two inputs are one tensor, or one was computed from another."""
    tensor = finder(held)
    return tensor.view_as(tensor)


def _part(whole: Finder, shape: torch.Size, strides: tuple[int, ...], start: int, held: _torch.SavedTensors) -> Any:
    tensor = whole(held).detach()
    return tensor.as_strided(shape, strides, tensor.storage_offset() + start)
