"""Refusing what could not work: Trainer with nothing to train, and a save that could not be loaded."""

from contextvars import ContextVar
from typing import Any, TypeVar

from torch import nn

from .._layers.callers import caller
from .._layers.packed import codes_of, is_frozen
from ..stored import stored

_M = TypeVar("_M", bound=nn.Module)

# Set while our own `save_pretrained` runs Transformers'.
saving: ContextVar[bool] = ContextVar("kernel_core.saving", default=False)


@stored
class LeftToLearn:
    """`is_quantized` for a model that is not Transformers': true, so that Trainer refuses it, while no layer can learn.

    Transformers' own flag would also refuse a wrapper whose head, or whose inner model's adapter, is there to train.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __bool__(self) -> bool:
        layers = (each for each in self.model.modules() if not isinstance(each, nn.Embedding))
        return not any(each.ndim > 1 and each.requires_grad for layer in layers for each in layer.parameters(False))


@stored
def train(model: _M, mode: bool = True) -> _M:
    """Trainer looks only at the outermost model, and only when it is made. But each of its steps comes through here."""
    if mode and (step := caller("transformers", "Trainer.training_step")):
        own = set(model.parameters())
        if LeftToLearn(model) and all(
            each in own for each in step.f_locals["model"].parameters() if each.requires_grad
        ):
            if any(map(is_frozen, own)) and not any(map(codes_of, own)):
                raise ValueError(
                    "Trainer cannot fine-tune this model: kernelize(freeze=True) has frozen its layers' weights, so "
                    "next to nothing would learn. Add a PEFT adapter, or call kc.restore(model) first."
                )
            raise ValueError(
                "Trainer cannot fine-tune a purely quantized model: its layers' weights are frozen, so next to nothing "
                "would learn. Add a PEFT adapter, or train before quantizing."
            )
    return type(model).train(model, mode)


@stored
class SaveGuard(dict[str, str]):
    """A quantized layer's `_tied_weights_keys`, of which it has none.

    A model that is given a quantized part later knows nothing of it, and its `save_pretrained` would write a config
    that says nothing of quantization. That method alone asks every module for these keys, before it writes any weight.
    """

    def __bool__(self) -> bool:
        return True

    def keys(self) -> Any:
        if not saving.get():
            raise RuntimeError(
                "save_pretrained: a part of this model was quantized by itself, so from_pretrained could not load "
                "what would be saved. Call kc.kernelize(model) on the whole model, which rounds nothing more, and "
                "save again."
            )
        return super().keys()
