"""Transformers' "sdpa" and "eager" attention functions, on `ops.attention`.

The model keeps its implementation's name, so Transformers goes on building the masks that go with that name.
"""

import dis
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.output_capturing import _active_collector

from .. import ops
from .._errors import ArgumentError
from .._layers.replacement import Mismatch
from .._torch import ORDINARY_TYPES, hook_tables
from ..stored import stored
from .probes import agree, noise, stand_in
from .sdpa import Overrides, attend

_EAGER_OPTIONS = frozenset({"scaling", "dropout", "softcap", "position_bias"})
_SDPA_PARAMETERS = ("dropout", "scaling", "is_causal", "position_bias", "kwargs")


def has_foreign_hooks(tables: Iterable[dict[int, Any]]) -> bool:
    """Transformers leaves its recording hooks in place for good; they do nothing unless a call asks for outputs."""
    hooks = (hook for table in filter(None, tables) for hook in table.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if bias is None or mask is None:
        return mask if bias is None else bias
    return torch.where(mask, bias, torch.finfo(bias.dtype).min) if mask.dtype == torch.bool else bias + mask


def _sdpa(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **options: Any) -> Any:
    if len(args) + ("attention_mask" in options) == 1 and not options.get("dropout") and options.get("softcap") is None:
        mask, bias = args[0] if args else options["attention_mask"], options.get("position_bias")
        causal = options.get("is_causal")
        causal = mask is None and q.shape[2] > 1 and (getattr(module, "is_causal", True) if causal is None else causal)
        if not options.get("output_attentions"):  # Transformers warns that it has none to give
            out = attend(q, k, v, _with_bias(mask, bias), bool(causal), options.get("scaling"))
            if out is not None:
                return out.transpose(1, 2).contiguous(), None
    return sdpa_attention_forward(module, q, k, v, *args, **options)


@stored
@dataclass(frozen=True)
class Eager:
    """Stands for one family's eager function, which reads the options in `reads` and ignores all others."""

    original: Callable[..., Any]
    reads: frozenset[str]

    def __call__(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **options: Any) -> Any:
        # Only this function gives attention weights, so it runs whenever someone may want them.
        recording = _active_collector.get()  # type: ignore[no-untyped-call]
        wanted = recording is None or any("attentions" in name for name in recording)
        if not wanted and not options.get("output_attentions") and not has_foreign_hooks(hook_tables(module)):
            out = self.attend(q, k, v, *args, **options)
            if out is not None:
                return out, None
        return self.original(module, q, k, v, *args, **options)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **options: Any) -> Tensor | None:
        given = {name: value for name in self.reads if (value := options.get(name)) is not None}
        if len(args) + ("attention_mask" in options) != 1 or given.keys() - _EAGER_OPTIONS or "scaling" not in given:
            return None
        mask = args[0] if args else options["attention_mask"]
        if given.get("dropout") or type(q) not in ORDINARY_TYPES or (mask is not None and mask.dtype == torch.bool):
            return None
        mask = _with_bias(mask, given.get("position_bias"))
        try:
            out = ops.attention(q, k, v, mask, scale=given["scaling"], softcap=given.get("softcap"))
        except ArgumentError:
            return None
        return out.transpose(1, 2).contiguous()


@stored
@dataclass(frozen=True)
class Functions:
    """Stands for Transformers' table of attention functions. Flash, flex and users' own functions pass through."""

    table: Any
    sdpa: bool
    eager: Eager | None

    def get_interface(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        function: Callable[..., Any] = self.table.get_interface(name, default)
        if function is sdpa_attention_forward and self.sdpa:
            return _sdpa
        return self.eager if self.eager and function is self.eager.original else function

    def __getitem__(self, name: str) -> Any:
        return self.table[name]

    def __contains__(self, name: str) -> bool:
        return name in self.table


def recognise_functions(module: nn.Module, read: dict[str, Any], records_attentions: bool) -> Overrides:
    """What to put under the global names in `read`."""
    tables = [name for name, value in read.items() if value is ALL_ATTENTION_FUNCTIONS]
    if not tables:
        return {}
    children = {child: nn.Identity() for child in module.children()}
    double = stand_in(module, children)
    functions = [value for value in read.values() if inspect.isfunction(value)]
    eager = next(filter(None, (_verified_eager(double, each) for each in functions if records_attentions)), None)
    sdpa = _sdpa_matches(double)
    name = getattr(getattr(module, "config", None), "_attn_implementation", None) or "eager"
    if name not in ("sdpa", "eager"):
        raise Mismatch(f"it uses the attention implementation {name!r}")
    if name == "eager" and not records_attentions:
        raise Mismatch("it is eager, and its model may use the attention weights")
    if not (sdpa if name == "sdpa" else eager):
        raise Mismatch(f"its {name} attention differs from the op")
    return dict.fromkeys(tables, partial(Functions, sdpa=sdpa, eager=eager))


def _inputs(double: nn.Module, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    """The scores are large enough to show a cap or a clamp."""
    groups = getattr(double, "num_key_value_groups", 1)
    return noise(2, 2 * groups, queries, 16) * 4, noise(2, 2, keys, 16) * 4, noise(2, 2, keys, 16)


def _sdpa_matches(double: nn.Module) -> bool:
    if tuple(inspect.signature(sdpa_attention_forward).parameters)[5:] != _SDPA_PARAMETERS:
        return False
    for queries, keys, masked in ((5, 5, False), (3, 7, False), (1, 7, False), (3, 7, True)):
        q, k, v = _inputs(double, queries, keys)
        mask = (noise(2, 1, queries, keys) > 0).index_fill(3, torch.tensor([1]), True) if masked else None
        for options in ({"scaling": 0.1}, {"position_bias": noise(1, q.shape[1], queries, keys), "is_causal": False}):
            ours, theirs = (run(double, q, k, v, mask, **options)[0] for run in (_sdpa, sdpa_attention_forward))
            if not agree(ours, theirs, 1e-4):
                return False
    return True


def _verified_eager(double: nn.Module, function: Callable[..., Any]) -> Eager | None:
    parameters = list(inspect.signature(function).parameters.values())
    if [each.name for each in parameters[4:5]] != ["attention_mask"]:
        return None
    loaded = {name for step in dis.get_instructions(function) if "LOAD" in step.opname for name in _names(step.argval)}
    if any(each.kind is each.VAR_KEYWORD and each.name in loaded for each in parameters):
        return None  # it may read any option
    named = [each for each in parameters[5:] if each.kind is not each.VAR_KEYWORD]
    if any(each.name in ("softcap", "position_bias") and each.default not in (None, each.empty) for each in named):
        return None
    candidate = Eager(function, frozenset(each.name for each in named))
    for queries, keys, masked in ((5, 5, False), (3, 7, True)):
        q, k, v = _inputs(double, queries, keys)
        extras = {"softcap": 5.0, "position_bias": noise(1, q.shape[1], queries, keys)}
        for extra in ({}, {name: value for name, value in extras.items() if name in candidate.reads}):
            mask, options = noise(2, 1, queries, keys) if masked else None, {"scaling": 0.3, "dropout": 0.0, **extra}
            try:
                expected = function(double, q, k, v, mask, **options)[0]
            except Exception:
                return None
            if not agree(candidate.attend(q, k, v, mask, **options), expected, 1e-4):
                return None
    return candidate


def _names(operand: object) -> list[str]:
    """Python 3.13 loads two variables in one instruction."""
    return [each for each in (operand if isinstance(operand, tuple) else (operand,)) if isinstance(each, str)]
