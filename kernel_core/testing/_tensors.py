"""Reaching the tensors inside an op's arguments: plain ones, those in lists, and a quantized weight's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from .._contracts.op import Arguments
from .._quantized import QuantizedWeight


def mapped(arguments: Arguments, change: Callable[[str, torch.Tensor], torch.Tensor], *, packed: bool) -> Arguments:
    """The arguments with `change(parameter, tensor)` for each tensor; for a quantized weight's too if `packed`."""

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return change(name, value)
        if isinstance(value, QuantizedWeight) and packed:
            return replace(value, codes=change(name, value.codes), scales=change(name, value.scales))
        return tuple(visit(name, item) for item in value) if isinstance(value, (list, tuple)) else value

    return {name: visit(name, value) for name, value in arguments.items()}


def tensors(arguments: Arguments, *, packed: bool = False) -> list[tuple[str, torch.Tensor]]:
    """In the order in which `mapped` visits them."""
    found = []
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            found.append((name, value))
        elif isinstance(value, (list, tuple)):
            found += [each for item in value for each in tensors({name: item}, packed=packed)]
        elif packed and isinstance(value, QuantizedWeight):
            found += [(name, value.codes), (name, value.scales)]
    return found


def elements(arguments: Arguments) -> int:
    return sum(tensor.numel() for _, tensor in tensors(arguments, packed=True))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of storage from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def end_of(tensor: torch.Tensor) -> int:
    """The byte of its storage that follows the last element of a tensor that has some."""
    return (int(tensor.storage_offset()) + span(tensor.shape, tensor.stride())) * tensor.itemsize


def same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Equal, where NaN equals NaN."""
    if one.equal(other):
        return True
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the two tensors' storages share bytes."""
    if not one.numel() or not other.numel():
        return False
    a, b = one.untyped_storage(), other.untyped_storage()
    return a.data_ptr() < b.data_ptr() + b.nbytes() and b.data_ptr() < a.data_ptr() + a.nbytes()


def spread(tensor: torch.Tensor, *, last: bool = True) -> torch.Tensor:
    """The same values at an offset, with gaps between rows and, if `last`, between neighbours in a row."""
    strides, step = [], 2 if last else 1
    for size in reversed(tensor.shape):
        strides.append(step)
        step = step * max(size, 1) + 3
    gap = torch.nan if tensor.is_floating_point() else 1
    memory = torch.full((step + 1,), gap, dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(tensor.shape, strides[::-1], 1).copy_(tensor)
