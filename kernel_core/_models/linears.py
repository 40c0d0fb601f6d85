"""Linear layers, those that hold their weight transposed included."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import ops
from .._errors import ArgumentError
from .._layers.arithmetic import project
from .._layers.packed import PackedWeight, codes_of, frozen_floats_of, is_frozen
from .._layers.replacement import Mismatch, Recipe
from .._programs.graph import Node
from .._torch import ORDINARY_TYPES, any_autocast, interception, module_tables
from ..stored import stored
from .forms import Question, arguments_of, form_of
from .replayed import Formed


@stored
class Linear(Formed):
    kind = "linear"

    def __init__(self, module: nn.Module, transposed: bool) -> None:
        super().__init__(module)
        self.transposed = transposed

    def question(self) -> Question[bool]:
        return _question(self.module)

    def present(self) -> bool | None:
        """Its weight may have been packed for the way round that it had."""
        return self.transposed if super().present() == self.transposed else None

    def features(self) -> tuple[int, int]:
        """(inputs, outputs)"""
        weight: Any = self.module.weight
        rows, columns = weight.shape
        return (rows, columns) if self.transposed else (columns, rows)

    def as_written(self, /, *args: Any, **kwargs: Any) -> Any:
        """A tracer would see the floats of a packed weight, and torch serves only some uses of it from the codes."""
        is_packed = type(module_tables(self.module)[0].get("weight")) is PackedWeight
        return self.traced(*args, **kwargs) if is_packed and interception() else self.own(*args, **kwargs)

    def traced(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or type(x := args[0]) not in ORDINARY_TYPES:
            return self.own(*args, **kwargs)
        if self.traced_form() != self.transposed:
            return self.own(*args, **kwargs)
        weight: Any = self.module.weight
        bias = getattr(self.module, "bias", None)
        transposed = self.transposed
        if type(weight) is PackedWeight:
            if (floats := frozen_floats_of(weight, transposed)) is not None:
                weight, transposed = floats, False
            elif (codes := codes_of(weight)) is not None:
                return project(x, codes, bias, weight.dtype)
            elif not weight.requires_grad and not torch.compiler.is_dynamo_compiling():
                weight = weight.floats(lent=True)
        if type(weight) not in ORDINARY_TYPES or (weight.dtype != x.dtype and not any_autocast()):
            return self.own(x)
        try:
            return ops.linear(x, weight.T if transposed else weight, bias)
        except ArgumentError:  # a sparse tensor, say, or a bad input that the module has its own error for
            return self.own(x)

    def describe(self) -> str:
        weight = self.module.weight
        frozen = ", frozen" * is_frozen(weight)
        if codes := codes_of(weight):
            return f"quantized_linear, int{codes.bits}{frozen}"
        was_quantized = isinstance(weight, PackedWeight) and weight.store.rounded
        return f"linear{frozen}" + ", float since its weight was written to" * was_quantized


def recognise_linear(module: nn.Module) -> Recipe | None:
    parameters, buffers, children = module_tables(module)
    weight = parameters.get("weight")
    if isinstance(weight, nn.UninitializedParameter):
        raise Mismatch("its weight does not exist until its first call")
    if weight is None or weight.ndim != 2 or isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return None
    dense = type(weight) in (*ORDINARY_TYPES, PackedWeight) and weight.layout == torch.strided
    if not dense or not weight.is_floating_point():
        raise Mismatch("its weight is not a dense floating tensor")
    if type(module).forward is nn.Linear.forward:
        return partial(Linear, transposed=False)
    if buffers or children or parameters.keys() - {"weight", "bias"}:
        raise Mismatch("it holds more than a weight and a bias")
    transposed = form_of(module, question := _question(module))
    with suppress(Mismatch):
        if form_of(module, question, training=True) == transposed:
            return partial(Linear, transposed=transposed)
    raise Mismatch("in training it differs from a linear layer")


def _question(module: nn.Module) -> Question[bool]:
    weight, bias = map(module_tables(module)[0].get, ("weight", "bias"))

    def form(x: Node, out: Node) -> bool | None:
        given = arguments_of(out, "linear")
        if given is None or given["x"] is not x or (given["bias"] and given["bias"].value) is not bias:
            return None
        transposed = given["weight"].name == "permute"
        return transposed if (given["weight"].args[0] if transposed else given["weight"]).value is weight else None

    return Question(list(getattr(weight, "shape", ()))[::-1], form, "a linear layer")
