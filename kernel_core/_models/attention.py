"""Attention modules. Their own code runs, with ops in the place of its attention function and its rotation."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from .. import ops
from .._errors import ArgumentError
from .._torch import ORDINARY_TYPES
from ..stored import stored
from .replacement import Mismatch, Recipe, Replacement
from .rewiring import Shadow, globals_read, rewired
from .rotary import recognise_rotation

# Makes what stands in for a global, from the global. The globals themselves may not survive a copy or a pickle.
Overrides = dict[str, Callable[[Any], object]]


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
        overrides = {name: _direct for name, value in read.items() if _leads_to_torch(value)}
    if "get_interface" in names and "transformers" in sys.modules:
        from .attention_functions import recognise_functions

        overrides |= recognise_functions(module, read, records_attentions)
    if not overrides or rewired(method, {}) is None:
        raise Mismatch("its attention function is out of our reach")
    rotations = {name: rotation for name, value in read.items() if (rotation := recognise_rotation(value))}
    return partial(Attention, overrides=overrides | rotations, calls="attention, rope" if rotations else "attention")


def _leads_to_torch(value: object) -> bool:
    return value is scaled_dot_product_attention or any(value is each for each in (torch, nn, nn.functional))


@stored
def _direct(value: object) -> object:
    return Shadow(value, scaled_dot_product_attention, as_torch) if isinstance(value, ModuleType) else as_torch


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor | None:
    """Attention in torch's sense, where `causal` aligns the first query with the first key. None if the op cannot."""
    if type(q) not in ORDINARY_TYPES or q.is_nested or q.ndim != 4 or k.ndim != 4:
        return None
    if causal and (surplus := k.shape[2] - q.shape[2]):
        if surplus < 0 or mask is not None:
            return None
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    try:
        return ops.attention(q, k, v, mask, causal=causal, scale=scale)
    except ArgumentError:
        return None


def as_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Stands for `scaled_dot_product_attention`."""
    known = not dropout_p and options.keys() <= {"scale", "enable_gqa"}
    if known and (options.get("enable_gqa") or query.shape[:-2] == key.shape[:-2]):
        out = attend(query, key, value, attn_mask, bool(is_causal), options.get("scale"))
        if out is not None:
            # Callers merge the heads with a view, which torch's result allows when the query's strides do.
            transposed = not query.is_contiguous() and query.stride(1) < query.stride(2)
            return out.transpose(1, 2).contiguous().transpose(1, 2) if transposed else out
    return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
