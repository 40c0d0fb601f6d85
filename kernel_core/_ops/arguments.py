"""Reaching the tensors inside an op's arguments: plain ones, and those in lists and in quantized or frozen weights."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from .._frozen import FrozenWeight, values_of
from .._quantized import QuantizedWeight

Arguments = dict[str, Any]


def items(arguments: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each value, or each item of a list, with its parameter's name. Calls pay for this, so it is no pytree walk."""
    return [
        (name, item)
        for name, value in arguments.items()
        for item in (value if isinstance(value, (list, tuple)) else (value,))
    ]


def tensors(arguments: Mapping[str, Any], *, packed: bool = False) -> list[tuple[str, Tensor]]:
    """With `packed`, those of quantized and frozen weights too."""
    found = []
    for name, item in items(arguments):
        item = values_of(item) if packed else item
        if isinstance(item, Tensor):
            found.append((name, item))
        elif packed and isinstance(item, QuantizedWeight):
            found += [(name, item.codes), (name, item.scales)]
    return found


def tensors_of(arguments: Mapping[Any, Any]) -> list[Tensor]:
    return [each for _, each in tensors(arguments, packed=True)]


def written(mutates: Collection[str], arguments: Mapping[str, Any]) -> list[Tensor]:
    return [tensor for name, tensor in tensors(arguments) if name in mutates]


def as_outputs(result: Any) -> list[Any]:
    return [] if result is None else list(result) if isinstance(result, tuple) else [result]


def map_items(arguments: Mapping[Any, Any], change: Callable[[str, Any], Any]) -> Arguments:
    return {
        name: type(value)([change(name, item) for item in value])
        if isinstance(value, (list, tuple))
        else change(name, value)
        for name, value in arguments.items()
    }


def map_tensors(arguments: Mapping[str, Any], change: Callable[[str, Tensor], Any], *, packed: bool) -> Arguments:
    """The arguments with `change(parameter, tensor)` for each of their `tensors`.

    A frozen weight becomes the owner of what `change` gives for it, so with `packed` that must be a new tensor.
    """

    def visit(name: str, item: Any) -> Any:
        if packed and isinstance(item, FrozenWeight):
            return FrozenWeight._owning(visit(name, values_of(item)))
        if packed and isinstance(item, QuantizedWeight):
            return replace(item, codes=change(name, item.codes), scales=change(name, item.scales))
        return change(name, item) if isinstance(item, Tensor) else item

    return map_items(arguments, visit)
