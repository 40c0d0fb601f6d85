"""Attention modules. Their own code runs, with ops in the place of its attention function and its rotation."""

import inspect
import sys
from functools import partial
from typing import Any

import torch
from torch import nn

from .._layers.replacement import Mismatch, Recipe, Replacement
from ..stored import stored
from .rewiring import globals_read, rewired
from .rotary import recognise_rotation
from .sdpa import Overrides, _direct, leads_to_torch


@stored
class Attention(Replacement):
    kind = "attention"

    def __init__(self, module: nn.Module, overrides: Overrides, calls: str) -> None:
        super().__init__(module)
        self.overrides, self.calls = overrides, calls
        self._wire(type(module))

    def _wire(self, kind: type[nn.Module]) -> None:
        self._method = kind.forward
        self._globals = getattr(inspect.unwrap(self._method), "__globals__", {})
        self._checked = [(name, self._globals[name]) for name in self.overrides if name in self._globals]
        standing_in = {name: self.overrides[name](value) for name, value in self._checked}
        self._copy = rewired(self._method, standing_in) or self._method

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._wire(type(self.module))

    def current(self) -> bool:
        return super().current() and all(self._globals.get(name) is value for name, value in self._checked)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        # Dynamo looks a function's globals up in the function's module.
        if torch.compiler.is_dynamo_compiling():
            return self.own(*args, **kwargs)
        for name, value in self._checked:
            if self._globals.get(name) is not value:  # patched since
                return self.own(*args, **kwargs)
        return self._copy(self.module, *args, **kwargs)

    def describe(self) -> str:
        return self.calls


def recognise_attention(module: nn.Module, records_attentions: bool) -> Recipe | None:
    """`records_attentions`: the enclosing model gathers attention weights in a way that we can see."""
    method = type(module).forward
    names = getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ())
    if "get_interface" not in names and "scaled_dot_product_attention" not in names:
        return None
    read = globals_read(method)
    overrides: Overrides = {}
    if "scaled_dot_product_attention" in names:
        overrides = {name: _direct for name, value in read.items() if leads_to_torch(value)}
    if "get_interface" in names and "transformers" in sys.modules:
        from .attention_functions import recognise_functions

        overrides |= recognise_functions(module, read, records_attentions)
    if not overrides or rewired(method, {}) is None:
        raise Mismatch("its attention function is out of our reach")
    rotations = {name: rotation for name, value in read.items() if (rotation := recognise_rotation(value))}
    return partial(Attention, overrides=overrides | rotations, calls="attention, rope" if rotations else "attention")
