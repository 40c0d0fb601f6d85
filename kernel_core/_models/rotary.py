"""Rotary embeddings: the module that makes the tables, and the function that applies them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._errors import ArgumentError
from .._layers.replacement import Mismatch, Recipe, Replacement
from ..stored import stored
from .probes import WIDTH, agree, noise, stand_in

# `rope` takes each angle once, and these modules give it twice. The mark spares each layer a comparison of the halves,
# and any table that is derived from a marked one loses it.
_MARK = "_kernel_core_repeats_its_half"


@stored
class Rotary(Replacement):
    kind = "rotary embedding"

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        cos, sin = tables = self.own(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and type(cos) is Tensor and cos.ndim == 3:
            vars(cos)[_MARK] = vars(sin)[_MARK] = True
        return tables

    def describe(self) -> str:
        return "its own tables, for rope"


def recognise_rotary(module: nn.Module) -> Recipe | None:
    names = list(inspect.signature(type(module).forward).parameters)
    if names[2:3] != ["position_ids"] or [*module.parameters()] or not [*module.buffers()]:
        return None
    kinds = set(getattr(getattr(module, "config", None), "layer_types", None) or ()) if "layer_type" in names else ()
    positions = torch.tensor([[0, 1, 2, 7, 50], [3, 4, 5, 6, 900]])
    for extra in [(kind,) for kind in kinds] or [()]:
        tables = stand_in(module)(noise(2, 5, WIDTH), positions, *extra)
        paired = isinstance(tables, tuple) and len(tables) == 2
        if not paired or not all(each.shape[:-1] == (2, 5) and torch.equal(*each.chunk(2, -1)) for each in tables):
            raise Mismatch("it does not give a cosine and a sine whose second halves repeat their first")
    return Rotary


@stored
@dataclass(frozen=True)
class Rotation:
    """Stands for `original(q, k, cos, sin)`."""

    original: Callable[..., Any]
    interleaved: bool

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 4 or kwargs or not (hasattr(args[2], _MARK) and hasattr(args[3], _MARK)):
            return self.original(*args, **kwargs)
        q, k, cos, sin = args
        if not q.dtype == k.dtype == cos.dtype or q.ndim != 4:
            return self.original(*args)
        half = cos.shape[-1] // 2
        cos, sin = cos[:, None, :, :half], sin[:, None, :, :half]
        try:
            return tuple(ops.rope(x, cos, sin, interleaved=self.interleaved) for x in (q, k))
        except ArgumentError:
            return self.original(*args)


def recognise_rotation(function: Any) -> Callable[[Any], Rotation] | None:
    # Transformers wraps some of these functions in a module.
    code = function.forward if isinstance(function, nn.Module) else function
    if not (inspect.isfunction(code) or inspect.ismethod(code)) or "cos" not in inspect.signature(code).parameters:
        return None
    q, k = noise(2, 4, 5, 16), noise(2, 2, 5, 16)

    def matches(candidate: Rotation, pairs: int) -> bool | None:
        """None if the function has no answer."""
        angles = noise(2, 5, pairs).repeat(1, 1, 2) * 3
        cos, sin = angles.cos(), angles.sin()
        vars(cos)[_MARK] = vars(sin)[_MARK] = True
        try:
            expected = candidate.original(q, k, cos, sin)
        except Exception:
            return None
        return (
            isinstance(expected, tuple) and len(expected) == 2 and all(map(agree, candidate(q, k, cos, sin), expected))
        )

    candidates = (Rotation(function, interleaved) for interleaved in (False, True))
    # Many families rotate whole heads only, and raise on shorter tables.
    found = next((each for each in candidates if matches(each, 8) and matches(each, 2) is not False), None)
    return None if found is None else partial(Rotation, interleaved=found.interleaved)
