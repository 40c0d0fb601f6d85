"""`kernelize` and `restore`, as users call them."""

from collections.abc import Iterable
from typing import Literal, TypeVar

from torch import nn

from .._errors import ArgumentError, bad_argument, kind_of
from .._layers.packed import BITS
from .._layers.replacement import RECORD, Record
from .._selection.settings import Kernels, Use, layer_of
from .._transformers.recognition import holds_pretrained, transformers_problem
from .changes import Skip, change, is_quantized, undo
from .reports import checked_model

_M = TypeVar("_M", bound=nn.Module)


def kernelize(
    model: _M,
    *,
    quantize: Literal["int8", "int4"] | None = None,
    freeze: bool = False,
    drop_padding: bool | None = None,
    fused_loss: bool | None = None,
    skip: Skip | Iterable[Skip] = (),
    kernel_registry: Kernels = (),
) -> _M:
    """Change this one model, in place, to call ops, and return it. `report` tells what was done.

    `quantize` rounds the weights of linear layers and frees the float ones, for good. `freeze` is for inference: it
    freezes those weights, so that kernels may pack them. `skip` spares modules, with all that is inside them: give
    names ("lm_head", "layers.0", "*.down_proj"), classes or the modules themselves.
    `kernel_registry` ranks ahead of every other kernel while this model runs. `drop_padding=True` lets an encoder's
    layers skip masked positions, where their outputs become zeros. With `fused_loss=True`, a call with `labels` takes
    its loss from `linear_cross_entropy`, and computes the logits only if something else uses them.

    A second call looks the model over again, and keeps the earlier `skip`, `kernel_registry`, `drop_padding` and
    `fused_loss` unless it has its own. Frozen layers stay frozen, unless it skips them.
    """
    checked_model(model, "kernelize")
    inner = getattr(model, "_orig_mod", None)  # torch.compile's wrapper
    if isinstance(inner, nn.Module):
        kernelize(
            inner,
            quantize=quantize,
            freeze=freeze,
            drop_padding=drop_padding,
            fused_loss=fused_loss,
            skip=skip,
            kernel_registry=kernel_registry,
        )
        return model
    if quantize is not None and (not isinstance(quantize, str) or quantize not in BITS):
        raise bad_argument("quantize", kind_of(quantize), "'int8', 'int4' or None", of="kernelize")
    if not isinstance(freeze, bool):
        raise bad_argument("freeze", kind_of(freeze), "True or False", of="kernelize")
    for name, flag in (("drop_padding", drop_padding), ("fused_loss", fused_loss)):
        if flag is not None and not isinstance(flag, bool):
            raise bad_argument(name, kind_of(flag), "True or False", of="kernelize")
    earlier: Record = vars(model).get(RECORD, Record())
    if quantize and earlier.quantize not in (None, quantize) and any(map(is_quantized, model.modules())):
        raise ArgumentError(
            f"kernelize: the model is already quantized to {earlier.quantize}, so it cannot become {quantize}. "
            "Load the float model again."
        )
    if quantize and holds_pretrained(model) and (problem := transformers_problem()):
        raise ArgumentError(f"kernelize: cannot quantize this model: {problem}")
    layer = layer_of("kernelize", kernels=kernel_registry)
    _register_quantizer(model, quantize is not None)
    return change(model, quantize, skip, Use(layer) if layer.kernels else None, freeze, drop_padding, fused_loss)


def restore(model: _M) -> _M:
    """Undo `kernelize`, and return the model. Frozen layers thaw, and quantized ones stay quantized."""
    checked_model(model, "restore")
    _register_quantizer(model, False)
    return undo(model)


def _register_quantizer(model: nn.Module, quantizing: bool) -> None:
    """A quantized model of Transformers' carries one."""
    if holds_pretrained(model) and (quantizing or any(map(is_quantized, model.modules()))):
        from . import loading  # noqa: F401
