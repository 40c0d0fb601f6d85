"""Looking a model over: what each module is, or why it is none of the things we know. Nothing is changed."""

import inspect
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._layers.replacement import Mismatch, Recipe, Replacement, is_patched, replacement_in
from .._torch import module_tables
from .._transformers.recognition import is_pretrained
from .linears import Linear, recognise_linear
from .mixtures import recognise_experts
from .mlps import recognise_mlp
from .norms import recognise_norm
from .replayed import Attention, ReplayedLayer

_BASE_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}


@dataclass(frozen=True)
class Survey:
    found: dict[nn.Module, Replacement] = field(default_factory=dict)
    # By module and subject, which is "" for the module itself.
    left: dict[tuple[nn.Module, str], str] = field(default_factory=dict)


def survey(model: nn.Module, skipped: Collection[nn.Module] = (), *, only_linears: bool = False) -> Survey:
    result = Survey()
    verdicts: dict[Hashable, Recipe | Mismatch | None] = {}
    layers = {layer for module in model.modules() if _repeats(module) for layer in module.children()}
    for module in _children_first(model, set()):
        if is_patched(module):
            result.left[module, ""] = "something else has already replaced its forward"
            continue
        if isinstance(module, torch.jit.ScriptModule):
            result.left[module, ""] = "it is TorchScript"
            continue
        key = _key(module, result)
        if key not in verdicts:
            verdicts[key] = _verdict(module, result, only_linears)
        verdict = verdicts[key]
        whole = ReplayedLayer if module in layers and _is_layer(module) else Attention if _attends(module) else None
        if callable(verdict):
            result.found[module] = verdict(module)
        elif whole is None:
            if verdict or any(True for _ in module.parameters(recurse=False)):
                result.left[module, ""] = str(verdict or "no op computes it")
        # A program would run the skipped module on ops too. A skipped linear layer only keeps its float weight.
        elif any(each in skipped and not isinstance(result.found.get(each), Linear) for each in module.modules()):
            result.left[module, whole.kind] = "it holds a skipped module"
        else:
            result.found[module] = whole(module)
    return result


def _repeats(module: nn.Module) -> bool:
    """A list of a model's layers, or a sequence of like blocks."""
    kinds = [type(each) for each in module.children()]
    return isinstance(module, nn.ModuleList) or (
        isinstance(module, nn.Sequential) and len(set(kinds)) == 1 < len(kinds)
    )


def _is_layer(module: nn.Module) -> bool:
    """A stage that holds many like layers is left to call them."""
    if (
        is_pretrained(module)
        or isinstance(module, (nn.ModuleList, nn.ModuleDict))
        or not any(True for _ in module.children())
    ):
        return False
    stacks = [list(each.children()) for each in module.modules() if _repeats(each)]
    return not any(
        len(stack) > 1 and len(set(map(type, stack))) == 1 and any(map(_attends, stack[0].modules()))
        for stack in stacks
    )


def _attends(module: nn.Module) -> bool:
    """Only a guess at what is worth recording."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if not {"get_interface", "scaled_dot_product_attention"}.isdisjoint(getattr(code, "co_names", ())):
        return not is_pretrained(module)
    names = [type(each).__name__.lower() for each in (module, *module.children())]
    return "attention" in names[0] and len(names) > 1 and not any("attention" in each for each in names[1:])


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


def _key(module: nn.Module, result: Survey) -> Hashable:
    children = list(module.children())
    if any(True for child in children for _ in child.children()):
        return module
    return _fingerprint(module), *(child in result.found for child in children)


def _verdict(module: nn.Module, result: Survey, only_linears: bool) -> Recipe | Mismatch | None:
    recognisers: list[Callable[[nn.Module], Recipe | None]] = [
        recognise_linear,
        recognise_experts,
        recognise_norm,
        partial(recognise_mlp, found=result.found),
    ]
    try:
        return next(filter(None, (recognise(module) for recognise in recognisers[: 1 if only_linears else None])), None)
    except Mismatch as mismatch:
        return Mismatch(str(mismatch))  # without the traceback


def _fingerprint(module: nn.Module) -> Hashable:
    """Equal for modules whose code would do the same, so that one look serves every layer of a model."""

    def of(value: Any) -> Hashable:
        if isinstance(value, (tuple, list)):
            return tuple(map(of, value))
        return value if isinstance(value, (bool, int, float, str)) else id(value)

    def size_of(tensor: Tensor | None) -> Hashable:
        if tensor is None or nn.parameter.is_lazy(tensor):
            return None
        return type(tensor), tensor.dtype, tensor.layout, tensor.shape

    parameters, buffers, children = module_tables(module)
    own = [each for each in vars(module).items() if each[0] not in _BASE_ATTRIBUTES]
    return (
        type(module),
        *((name, of(value)) for name, value in own if not replacement_in(value)),
        *((name, size_of(each)) for name, each in parameters.items()),
        *((name, id(each)) for name, each in buffers.items()),
        *((name, None if each is None else _fingerprint(each)) for name, each in children.items()),
    )
