"""`fused_loss`: a model that tells its head when it is given labels, and a head that then puts its logits off."""

import inspect
import operator
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._errors import ArgumentError
from .._layers.deferred import LabelledCall, deferred
from .._layers.logits import HeadCall
from .._layers.packed import PackedWeight, codes_of, frozen_floats_of
from .._layers.replacement import Replacement, is_patched, replacements_on
from .._layers.values import Matrix
from .._torch import (
    ORDINARY_TYPES,
    any_autocast,
    between_graphs,
    has_output_hooks,
    interception,
    is_sharded,
    may_break_graph,
    not_plain_memory,
    uncompiled,
)
from .._transformers.parts import adapters, declared_layers
from .._transformers.recognition import holds_pretrained
from ..stored import stored
from .linears import Linear
from .sparing import Found

_call: ContextVar[LabelledCall | None] = ContextVar("kernel_core.labelled_call", default=None)


@stored
class FusedLoss(Replacement):
    """A model's own forward, during which its heads know that it has labels."""

    kind = "loss"

    def _attach(self) -> None:
        self._last: LabelledCall | None = None
        self._compiled = False
        self._place = _place_of_labels(self.module)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        place = self._place
        if (args[place] if place is not None and place < len(args) else kwargs.get("labels")) is None:
            return self.own(*args, **kwargs)
        if not is_dynamo_compiling():
            return self._labelled(*args, **kwargs)
        if may_break_graph():
            return _labelled_between_graphs(self, *args, **kwargs)
        if not torch.compiler.is_exporting():
            self._compiled = True
        return self.own(*args, **kwargs)

    def _labelled(self, /, *args: Any, **kwargs: Any) -> Any:
        outer = _call.get()
        call = outer if outer and outer.is_open else LabelledCall()
        token = _call.set(call)
        try:
            result = type(self.module).forward(self.module, *args, **kwargs)  # Dynamo would trace it anew for `own`
        finally:
            _call.reset(token)
            call.is_open = call is outer
        self._last, self._compiled = call, False
        return result

    def obstacle(self) -> str | None:
        if self._compiled:
            return "the last loss was not fused, since the call was compiled with fullgraph=True"
        if self._last is None or self._last.fused:
            return None
        return f"the last loss was not fused, since {self._last.obstacle or 'no logits of the head met cross_entropy'}"

    def describe(self) -> str:
        if self._last is None:
            return "its loss is fused, when it is called with labels"
        also = f", but {self._last.obstacle}" * bool(self._last.obstacle)
        return f"the last loss was fused as linear_cross_entropy{also}"


_labelled_between_graphs = between_graphs(FusedLoss._labelled)


class _Labels:
    # Dynamo does not look into a property that is written in C. It guards on the value, so each compiled call asks.
    given = property(operator.call)

    def __call__(self) -> bool:
        return (call := _call.get()) is not None and call.is_open


_labels = _Labels()


@stored
class Head(Linear):
    """One that is `skipped` runs its own code whenever it gives logits at once."""

    def __init__(self, module: nn.Module, transposed: bool, skipped: bool) -> None:
        super().__init__(module, transposed)
        self.skipped = skipped

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if _labels.given and (not is_dynamo_compiling() or may_break_graph()):
            logits = uncompiled(self._deferred, args[0] if len(args) == 1 and not kwargs else None)
            if logits is not None:
                return logits
        return self.own(*args, **kwargs) if self.skipped else Linear.run(self, *args, **kwargs)

    def _deferred(self, x: Any) -> Tensor | None:
        call = _call.get()
        assert call is not None
        put_off = self._put_off(call, x)
        if isinstance(put_off, HeadCall):
            return deferred(put_off, call)
        call.note(put_off)
        return None

    def _put_off(self, call: LabelledCall, x: Any) -> HeadCall | str:
        """Or why it cannot be."""
        if watcher := interception():
            return watcher
        if has_output_hooks(self.module):
            return "the head has hooks"
        if call.is_in_checkpoint():
            return "the head is in a checkpoint"
        if self.present() is None:
            return "the head's code has changed since kernelize"
        own: Any = self.module.weight
        weight, bias = self._matrix(), getattr(self.module, "bias", None)
        tensors = [x, *(each for each in (weight, bias) if isinstance(each, Tensor))]
        if not isinstance(x, Tensor) or any(map(not_plain_memory, tensors)) or x.layout != torch.strided or x.is_nested:
            return "the head's input or weight is no ordinary tensor"
        dtypes = {own.dtype, *(each.dtype for each in tensors)}
        mixes = x.is_floating_point() and torch.float64 not in dtypes and (any_autocast() or codes_of(own))
        fits = x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
        if not (fits and (len(dtypes) == 1 or mixes) and all(each.device == own.device for each in tensors)):
            return "the head's input does not suit its weight"
        if not x.numel() or not own.numel():
            return "the head's input is empty"
        return HeadCall(x, weight, bias, own.dtype, lent=is_sharded(self.module))

    def _matrix(self) -> Matrix:
        """As (outputs, inputs)."""
        weight: Any = self.module.weight
        if type(weight) is PackedWeight:
            for held in (codes_of(weight), frozen_floats_of(weight, self.transposed)):
                if held is not None:
                    return held
            weight = weight if weight.requires_grad else weight.floats()
        matrix: Tensor = weight.T if self.transposed and type(weight) in ORDINARY_TYPES else weight
        return matrix


def _place_of_labels(module: nn.Module) -> int | None:
    """Among the positional arguments."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return names.index("labels") if "labels" in names else None


def _heads(model: nn.Module, found: Found) -> dict[nn.Module, list[Linear]]:
    """By the module that declares them. A plain model that takes labels, or is fused, has its last linear layer."""
    added = set(adapters(model))

    def linears(modules: list[nn.Module]) -> list[Linear]:
        """Of what PEFT has added, only a copy of a whole layer gives logits."""
        every = [each for module in modules if isinstance(each := found.get(module), Linear)]
        whole = {each.features() for each in every if each.module not in added}
        return [each for each in every if each.features() in whole]

    heads = {module: linears(declared_layers(module, "get_output_embeddings")) for module in model.modules()}
    plain = [module for module in heads if any(isinstance(each, FusedLoss) for each in replacements_on(module))]
    if not any(heads.values()) and "labels" in inspect.signature(type(model).forward).parameters:
        plain.append(model)
    for module in plain:
        if not heads[module] and not holds_pretrained(module):
            heads[module] = linears(list(module.modules()))[-1:]
    return {module: each for module, each in heads.items() if each}


def fusing(model: nn.Module, found: Found, skipped: Collection[nn.Module], *, asked: bool) -> list[Replacement]:
    """The replacements that fuse the model's loss. Only a call that has `asked` for that gets an error."""
    heads = _heads(model, found)
    models = [FusedLoss(module) for module in heads if not is_patched(module)]
    if asked and not heads:
        raise ArgumentError(
            f"kernelize: fused_loss=True, but {type(model).__name__} has no head that it could fuse. That is the "
            "linear layer that get_output_embeddings() gives, or the last one of a plain module whose forward takes "
            "`labels`; and nothing else may have replaced its forward."
        )
    if asked and not models:
        raise ArgumentError(
            f"kernelize: fused_loss=True, but something else has replaced the forward of {type(model).__name__}. Call "
            "kernelize first, before Accelerate's prepare, say."
        )
    linears = {each.module: each for group in heads.values() for each in group}
    return [*models, *(Head(module, each.transposed, module in skipped) for module, each in linears.items())]
