"""What a model with quantized layers carries, so that torch, Transformers and PEFT treat it as they should."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor, nn

from .._layers.callers import caller
from .._layers.packed import PackedWeight, codes_of
from .._layers.state_dicts import add_hooks, remove_hooks
from .._torch import module_tables
from ..stored import stored
from .pretrained import is_pretrained, pretrained_around
from .replacement import Replacement, is_patched

_M = TypeVar("_M", bound=nn.Module)
_MARKS = ("is_quantized", "quantization_method", "hf_quantizer")

# Set while our own `save_pretrained` runs Transformers'.
saving: ContextVar[bool] = ContextVar("kernel_core.saving", default=False)


@stored
class Method(Replacement):
    """`function(module, ...)` in the place of a method."""

    reported = False

    def __init__(self, module: nn.Module, attribute: str, function: Callable[..., Any]) -> None:
        super().__init__(module)
        self.attribute, self.function = attribute, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)


def declare(model: nn.Module) -> None:
    """Bring all of this up to date with the weights that the model has now."""
    quantized = _around_packed_weights(model)
    for module in model.modules():
        if module not in quantized:
            _retract(module)
            continue
        add_hooks(module)
        if _own_packed_weights(module):
            override(module, "_apply", convert)
            if not hasattr(module, "_tied_weights_keys"):
                vars(module)["_tied_weights_keys"] = SaveGuard()
        if is_pretrained(module):
            from .saving import declare_pretrained

            declare_pretrained(module)
    if model not in quantized:
        return
    override(model, "train", train)
    if not hasattr(model, "is_quantized"):
        vars(model)["is_quantized"] = LeftToLearn(model)
    for outer in pretrained_around(model):
        from .saving import save_pretrained

        override(outer, "save_pretrained", save_pretrained)


def override(module: nn.Module, attribute: str, function: Callable[..., Any]) -> None:
    if not is_patched(module, attribute):
        vars(module)[attribute] = Method(module, attribute, function)


def _retract(module: nn.Module) -> None:
    remove_hooks(module)
    held = vars(module)
    ours = [name for name, value in held.items() if isinstance(value, (Method, SaveGuard, LeftToLearn))]
    for name in (*ours, *(_MARKS if held.get("quantization_method") == "kernel_core" else ())):
        held.pop(name, None)


def _own_packed_weights(module: nn.Module) -> dict[str, PackedWeight]:
    return {name: each for name, each in module_tables(module)[0].items() if isinstance(each, PackedWeight)}


def _around_packed_weights(model: nn.Module) -> set[nn.Module]:
    """The layers that hold one, and all modules that contain those."""
    paths = dict(model.named_modules(remove_duplicate=False))
    layers = [path.split(".") for path, module in paths.items() if _own_packed_weights(module)]
    return {paths[".".join(path[:depth])] for path in layers for depth in range(len(path) + 1)}


@stored
def convert(module: _M, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _M:
    """Stands for `_apply`, which is behind `.to()` and its kin, and would work on the floats."""
    parameters, packed = module_tables(module)[0], _own_packed_weights(module)
    try:
        for name, weight in packed.items():
            if weight.whole:
                gradient, weight.grad, parameters[name] = weight.grad, None, None
                weight.rebind(weight.store.converted(fn))
                weight.grad = None if gradient is None else fn(gradient)
        return type(module)._apply(module, fn, *([] if recurse else [recurse]))  # type: ignore[no-any-return, no-untyped-call]
    finally:
        parameters.update(packed)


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
