"""Reaching the tensors inside an op's arguments: plain ones, those in lists, and a quantized weight's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from .._quantized import QuantizedWeight
from .._torch import tree_map

Arguments = dict[str, Any]


def items(arguments: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Each value, or each item of a list, with its parameter's name. Calls pay for this, so it is no pytree walk."""
    return [
        (name, item)
        for name, value in arguments.items()
        for item in (value if isinstance(value, (list, tuple)) else (value,))
    ]


def tensors(arguments: Mapping[str, Any], *, packed: bool = False) -> list[tuple[str, Tensor]]:
    """With `packed`, a quantized weight's too."""
    found = []
    for name, item in items(arguments):
        if isinstance(item, Tensor):
            found.append((name, item))
        elif packed and isinstance(item, QuantizedWeight):
            found += [(name, item.codes), (name, item.scales)]
    return found


def tensors_of(arguments: Mapping[Any, Any]) -> list[Tensor]:
    return [each for _, each in tensors(arguments, packed=True)]


def as_outputs(result: Any) -> list[Any]:
    return [] if result is None else list(result) if isinstance(result, tuple) else [result]


def map_items(arguments: Mapping[str, Any], change: Callable[[str, Any], Any]) -> Arguments:
    return {name: tree_map(partial(change, name), value) for name, value in arguments.items()}


def map_tensors(arguments: Mapping[str, Any], change: Callable[[str, Tensor], Any], *, packed: bool) -> Arguments:
    """The arguments with `change(parameter, tensor)` for each of their `tensors`."""

    def visit(name: str, item: Any) -> Any:
        if packed and isinstance(item, QuantizedWeight):
            return replace(item, codes=change(name, item.codes), scales=change(name, item.scales))
        return change(name, item) if isinstance(item, Tensor) else item

    return map_items(arguments, visit)
