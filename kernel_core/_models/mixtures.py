"""The experts of a mixture, held as two stacks of matrices."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._errors import ArgumentError
from .._layers.packed import PackedWeight, codes_of
from .._layers.replacement import Mismatch, Recipe, Replacement
from .._ops.builtin.activations import Activation
from .._programs.graph import Node
from .._torch import ORDINARY_TYPES, module_tables
from .._transformers.experts import STACKS
from ..stored import stored
from .forms import Question, arguments_of, form_of
from .linears import Linear
from .mlps import GatedMLP
from .replayed import Formed


@stored
class Experts(Formed):
    """Its form is its activation."""

    kind = "experts"

    def question(self) -> Question[Activation]:
        return _question(self.module)

    def as_written(self, /, *args: Any, **kwargs: Any) -> Any:
        """Its own code would turn all of the codes into floats."""
        return self.traced(*args, **kwargs) if any(map(codes_of, _stacks(self.module))) else self.own(*args, **kwargs)

    def traced(self, /, *args: Any, **kwargs: Any) -> Any:
        activation = self.traced_form()
        if len(args) != 3 or kwargs or activation is None or any(type(each) not in ORDINARY_TYPES for each in args):
            return self.own(*args, **kwargs)
        stacks = [getattr(self.module, name) for name in STACKS]
        codes = [codes_of(each) for each in stacks]
        if codes[0] is None or codes[1] is None:
            # There the reference would serve, which as traced code runs every expert on every row.
            learns = torch.is_grad_enabled() and any(each.requires_grad for each in (*args, *stacks))
            if learns or not args[0].is_cpu or any(type(each) not in ORDINARY_TYPES for each in stacks):
                return self.own(*args)
        gate_up, down = (stack if each is None else each for stack, each in zip(stacks, codes, strict=True))
        try:
            return ops.experts(args[0], gate_up, down, *args[1:], activation, quantize_input=codes[0] is not None)
        except ArgumentError:  # the module has its own error for a bad input, or its own meaning
            return self.own(*args)

    def describe(self) -> str:
        stacks = _stacks(self.module)
        widths = [f", int{codes.bits}" for each in stacks if (codes := codes_of(each))]
        is_written = any(isinstance(each, PackedWeight) and not codes_of(each) for each in stacks)
        written = f", {'partly ' * bool(widths)}float since its weights were written to" * is_written
        return f"experts, {self.present()}{''.join(dict.fromkeys(widths))}{written}"


def _stacks(module: nn.Module) -> list[Tensor | None]:
    return [module_tables(module)[0].get(name) for name in STACKS]


def recognise_experts(module: nn.Module) -> Recipe | None:
    stacks = [each for each in _stacks(module) if each is not None and not nn.parameter.is_lazy(each)]
    if [each.ndim for each in stacks] != [3, 3]:
        return None
    for each in stacks:
        dense = type(each) in (*ORDINARY_TYPES, PackedWeight) and each.layout == torch.strided
        if not dense or not each.is_floating_point():
            raise Mismatch("its weights are not dense floating tensors")
    activation = form_of(module, question := _question(module))
    with suppress(Mismatch):
        if form_of(module, question, training=True) == activation:
            return Experts
    raise Mismatch("in training it differs from a mixture of gated MLPs")


def _question(module: nn.Module) -> Question[Activation]:
    stacks = _stacks(module)

    def form(x: Node, out: Node) -> Activation | None:
        given = arguments_of(out, "experts")
        if given is None or given["x"] is not x or given["gate_up"].value is not stacks[0]:
            return None
        is_routed_as_told = all((given[name].kind, given[name].name) == ("input", name) for name in _ROUTING)
        return given["activation"] if given["down"].value is stacks[1] and is_routed_as_told else None

    return Question(list(getattr(stacks[0], "shape", ()))[2:], form, "a mixture of gated MLPs", beside=_ROUTING)


_ROUTING = {"indices": torch.int64, "weights": None}


def routers(model: nn.Module, found: Mapping[nn.Module, Replacement]) -> Iterator[nn.Module]:
    """The linear layers that say which experts run. Most routers are no linear layer."""
    for parent in model.modules():
        held = (each for child in parent.children() for each in _stacks(child))
        counts = {len(each) for each in held if each is not None and not nn.parameter.is_lazy(each) and each.ndim == 3}
        for name, child in parent.named_children():
            for each in () if isinstance(found.get(child), GatedMLP) else child.modules():
                if isinstance(linear := found.get(each), Linear) and (
                    "router" in name or ("gat" in name and linear.features()[1] in counts)
                ):
                    yield each
