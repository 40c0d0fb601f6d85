"""RMS norms and layer norms, whatever their class calls itself."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import ops
from .._errors import ArgumentError
from .._layers.replacement import Mismatch, Recipe
from .._programs.graph import Node
from .._torch import ORDINARY_TYPES, any_autocast
from ..stored import stored
from .forms import RANKS, Question, arguments_of, form_of
from .replayed import Formed

_ANY_WIDTH = 24


@stored
@dataclass(frozen=True)
class NormForm:
    """`weight` and `bias` name parameters."""

    centred: bool
    weight: str | None
    bias: str | None
    eps: float
    offset: float = 0.0


@stored
class Norm(Formed):
    kind = "norm"

    def question(self) -> Question[NormForm]:
        return _question(self.module)

    def traced(self, /, *args: Any, **kwargs: Any) -> Any:
        module, form = self.module, self.traced_form()
        if not form or len(args) != 1 or kwargs or type(x := args[0]) not in ORDINARY_TYPES or x.ndim not in RANKS:
            return self.own(*args, **kwargs)
        weight = getattr(module, form.weight) if form.weight else None
        # Families differ in which dtype wins a mix. A constant epsilon may be the dtype's own.
        mixed = weight is not None and (type(weight) not in ORDINARY_TYPES or weight.dtype != x.dtype)
        untried = x.dtype != torch.float32 and (any_autocast() or x.dtype == torch.float64)
        if mixed or untried:
            return self.own(x)
        try:
            if form.centred:
                return ops.layer_norm(x, weight, getattr(module, form.bias) if form.bias else None, form.eps)
            if form.offset:
                return ops.rms_norm(x, weight, form.eps, offset=form.offset)
            return ops.rms_norm(x, weight, form.eps)
        except ArgumentError:  # a nested tensor, say, or a bad input that the module has its own error for
            return self.own(x)

    def describe(self) -> str:
        form = self.present()
        return "layer_norm" if form.centred else "rms_norm, times 1 + weight" if form.offset else "rms_norm"


def recognise_norm(module: nn.Module) -> Recipe | None:
    parameters = dict(module.named_parameters())
    named_so = "norm" in type(module).__name__.lower()
    if next(module.children(), None) is not None:
        return None
    if not named_so and (not parameters or any(each.ndim != 1 for each in parameters.values())):
        return None
    form_of(module, _question(module))
    return Norm


def _question(module: nn.Module) -> Question[NormForm]:
    parameters = dict(module.named_parameters())
    shapes = {each.shape for each in parameters.values()}
    if len(parameters) > 2 or len(shapes) > 1 or any(len(shape) != 1 for shape in shapes):
        raise Mismatch("its parameters are not a weight and a bias over one dimension")
    if next(module.buffers(), None) is not None:
        raise Mismatch("it has buffers, and the norm ops keep no state")

    declared = getattr(module, "normalized_shape", ())
    width = shapes.pop()[0] if shapes else declared if isinstance(declared, int) else (_ANY_WIDTH, *declared)[-1]
    names = {id(each): name for name, each in parameters.items()}

    def form(x: Node, out: Node) -> NormForm | None:
        given = arguments_of(out, "rms_norm") or arguments_of(out, "layer_norm")
        if given is None or given["x"] is not x:
            return None
        weight, bias = (given.get(name) and names.get(id(given[name].value), "") for name in ("weight", "bias"))
        if "" in (weight, bias):
            return None
        return NormForm(out.name == "layer_norm", weight, bias, given["eps"], given.get("offset", 0.0))

    return Question([width], form, "rms_norm or layer_norm")
