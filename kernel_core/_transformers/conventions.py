"""What a model with quantized or frozen layers carries, so that torch, Transformers and PEFT treat it rightly."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from .._layers.moving import convert, own_packed_weights
from .._layers.packed import PackedWeight, codes_of
from .._layers.replacement import Method, override
from .._layers.state_dicts import add_hooks, remove_hooks
from ..stored import stored
from .guards import LeftToLearn, SaveGuard, train
from .recognition import is_pretrained, pretrained_around
from .saving import mark_config, save_pretrained

_M = TypeVar("_M", bound=nn.Module)
_MARKS = ("is_quantized", "quantization_method", "hf_quantizer")


def declare(model: nn.Module) -> None:
    """Bring all of this up to date with the weights that the model has now."""
    packed, quantized = _around(model, lambda _: True), _around(model, lambda weight: weight.store.rounded)
    for module in model.modules():
        if module not in quantized:
            _retract(module)
        if module in packed:
            add_hooks(module)
        if weights := own_packed_weights(module):
            override(module, "_apply", convert)
        if module not in quantized:  # frozen floats save and load as any others do
            continue
        if weights and not hasattr(module, "_tied_weights_keys"):
            vars(module)["_tied_weights_keys"] = SaveGuard()
        if is_pretrained(module):
            mark_config(module)
            override(module, "save_pretrained", save_pretrained)
            override(module, "get_memory_footprint", memory_footprint)
            override(module, "half", cast_to_half)
            override(module, "float", cast_to_float)
    if model in packed:
        override(model, "train", train)
    if model not in quantized:
        return
    if not hasattr(model, "is_quantized"):
        vars(model)["is_quantized"] = LeftToLearn(model)
    for outer in pretrained_around(model):
        override(outer, "save_pretrained", save_pretrained)


def _retract(module: nn.Module) -> None:
    remove_hooks(module)
    held = vars(module)
    ours = [name for name, value in held.items() if isinstance(value, (Method, SaveGuard, LeftToLearn))]
    for name in (*ours, *(_MARKS if held.get("quantization_method") == "kernel_core" else ())):
        held.pop(name, None)


def _around(model: nn.Module, counts: Callable[[PackedWeight], bool]) -> set[nn.Module]:
    """The layers that hold such a weight, and all modules that contain those."""
    paths = dict(model.named_modules(remove_duplicate=False))
    layers = [
        path.split(".") for path, module in paths.items() if any(map(counts, own_packed_weights(module).values()))
    ]
    return {paths[".".join(path[:depth])] for path in layers for depth in range(len(path) + 1)}


@stored
def cast_to_half(model: _M) -> _M:
    """Transformers refuses `half` and `float` to a quantized model. Ours can take them."""
    return nn.Module.half(model)


@stored
def cast_to_float(model: _M) -> _M:
    return nn.Module.float(model)


@stored
def memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    tensors = [*model.parameters(), *(model.buffers() if return_buffers else ())]
    return sum((codes_of(each) or each).nbytes for each in tensors)
