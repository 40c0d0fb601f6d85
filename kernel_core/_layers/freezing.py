"""Freezing a parameter, and thawing it. The object stays, so an optimizer or a tie that holds it still reaches it."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from .._torch import module_tables
from .moving import own_packed_weights
from .packed import LEARNED, PackedWeight, is_frozen
from .values import Values

_OURS = ("store", "whole", "_is_param", "_copies_being_saved", LEARNED)


@contextmanager
def freezing(model: nn.Module, layers: Iterable[tuple[nn.Module, bool]]) -> Iterator[None]:
    """Freezes each layer's weight, given with whether it is transposed, and thaws them if the block is cut short.

    One at a time, so that the model is never there twice.
    """
    with ExitStack() as undo:
        for layer, transposed in layers:
            if not is_frozen(layer.weight):
                undo.callback(_thaw, model, layer)
                _freeze(model, layer, transposed)
        yield
        undo.pop_all()


@contextmanager
def thawing(model: nn.Module, layers: Iterable[nn.Module]) -> Iterator[None]:
    """The reverse. Codes stay codes, and floats become ordinary parameters."""
    with ExitStack() as undo:
        for layer in layers:
            for name in list(own_packed_weights(layer)):  # pruning, for one, gives the weight another name
                if (store := module_tables(layer)[0][name].store).frozen:
                    undo.callback(_freeze, model, layer, store.transposed, name)
                _thaw(model, layer, name)
        yield
        undo.pop_all()


def _freeze(model: nn.Module, layer: nn.Module, transposed: bool, name: str = "weight") -> None:
    weight = module_tables(layer)[0][name]
    learned = weight.requires_grad
    if is_frozen(weight):
        return
    if isinstance(weight, PackedWeight):
        weight.store.freeze(weight.store.matrix)
        weight.requires_grad = False
    else:
        store = Values(weight.detach(), weight.dtype, transposed)
        store.freeze(store.matrix)
        with torch.inference_mode(False):
            weight = _exchanged(model, weight, nn.Parameter(PackedWeight(store), requires_grad=False))
    vars(weight)[LEARNED] = learned


def _thaw(model: nn.Module, layer: nn.Module, name: str = "weight") -> None:
    weight = module_tables(layer)[0][name]
    if not isinstance(weight, PackedWeight) or (weight.store.rounded and not weight.store.frozen):
        return
    weight.store.thaw()
    if not weight.quantized:
        with torch.inference_mode(False):  # in the store's memory, so that earlier views stay views
            learns = weight.requires_grad or vars(weight).get(LEARNED, False)
            _exchanged(model, weight, nn.Parameter(weight.floats().detach(), learns))


def _exchanged(model: nn.Module, old: Tensor, new: Tensor) -> Tensor:
    """`old`, turned into `new`; or `new` in its place throughout the model, where torch cannot do that."""
    vars(new).update({name: value for name, value in vars(old).items() if name not in _OURS})
    new.grad = old.grad
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:
        for module in model.modules():
            parameters = module_tables(module)[0]
            parameters.update({name: new for name, each in parameters.items() if each is old})
        warnings.warn(
            "a view, an autograd graph or compiled code holds a weight that is being frozen or restored, so its layer "
            "gets a new parameter. Writes to the old one, as by an optimizer, no longer reach the layer.",
            stacklevel=1,  # so that a whole model shows it once
        )
        return new
    return old
