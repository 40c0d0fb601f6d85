"""Looking a model over: what each module is, or why it is none of the things we know. Nothing is changed."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from .._layers.replacement import Mismatch, Recipe, Replacement, is_patched
from .attention import recognise_attention
from .linears import recognise_linear
from .mlps import recognise_mlp
from .norms import recognise_norm
from .probes import fingerprint, probing
from .rotary import recognise_rotary


@dataclass(frozen=True)
class Survey:
    found: dict[nn.Module, Replacement] = field(default_factory=dict)
    # The fast route and the generation loop, which stand on what was found.
    routes: list[Replacement] = field(default_factory=list)
    # By module and subject: "" for the module itself, else a route's kind.
    left: dict[tuple[nn.Module, str], str] = field(default_factory=dict)


def survey(model: nn.Module) -> Survey:
    result = Survey()
    verdicts: dict[Hashable, Recipe | Mismatch | None] = {}
    for module, records_attentions in _children_first(model, False, set()):
        if is_patched(module):
            result.left[module, ""] = "something else has already replaced its forward"
            continue
        if isinstance(module, torch.jit.ScriptModule):
            result.left[module, ""] = "it is TorchScript"
            continue
        key = _key(module, records_attentions, result)
        if key not in verdicts:
            verdicts[key] = _verdict(module, records_attentions, result)
        verdict = verdicts[key]
        if isinstance(verdict, Mismatch):
            result.left[module, ""] = str(verdict)
        elif verdict is not None:
            result.found[module] = verdict(module)
        elif reason := _unrecognised(module):
            result.left[module, ""] = reason
    return result


def _children_first(module: nn.Module, records: bool, seen: set[nn.Module]) -> Iterator[tuple[nn.Module, bool]]:
    """Each module, and whether the nearest of Transformers' models around it records attention weights by hooks."""
    if module in seen:
        return
    seen.add(module)
    if hasattr(type(module), "can_record_outputs"):
        records = "attentions" in (getattr(module, "_can_record_outputs", None) or ())
    for child in module.children():
        yield from _children_first(child, records, seen)
    yield module, records


def _key(module: nn.Module, records_attentions: bool, result: Survey) -> Hashable:
    children = list(module.children())
    if any(True for child in children for _ in child.children()):
        return module
    return fingerprint(module), records_attentions, *(child in result.found for child in children)


def _verdict(module: nn.Module, records_attentions: bool, result: Survey) -> Recipe | Mismatch | None:
    recognisers: list[Callable[[nn.Module], Recipe | None]] = [
        recognise_linear,
        partial(recognise_attention, records_attentions=records_attentions),
        recognise_rotary,
        recognise_norm,
        partial(recognise_mlp, found=result.found),
    ]
    try:
        with probing():
            return next(filter(None, (recognise(module) for recognise in recognisers)), None)
    except Mismatch as mismatch:
        return Mismatch(str(mismatch))  # without the traceback, which holds the stand-in


def _unrecognised(module: nn.Module) -> str | None:
    """A reason for each module that does work of its own; containers and activations need none."""
    if "attention" in type(module).__name__.lower() and not any(
        "attention" in type(child).__name__.lower() for child in module.children()
    ):
        return "its own code computes the attention"
    if any(True for _ in module.parameters(recurse=False)):
        return "no op computes it"
    return None
