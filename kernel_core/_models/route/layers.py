"""A decoder's layers as arguments of the block ops, and the watch that tells when those are out of date."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import Any, NamedTuple

from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..._layers.packed import PackedWeight
from ..._layers.replacement import Mismatch, is_patched
from ..._quantized import QuantizedWeight
from ..._torch import GLOBAL_HOOK_TABLES, ORDINARY_TYPES, hook_tables, module_tables
from ...stored import stored
from ..attention_functions import has_foreign_hooks
from ..mlps import GatedMLP
from ..norms import Norm
from ..rewiring import globals_read

# What the decoder's own forward reads from its config on each call.
_SETTINGS = ("num_hidden_layers", "sliding_window", "layer_types", "is_causal", "_attn_implementation_internal")
# A layer's attributes that the route reads anew, or that matter only in training.
_FREE = ("training", "scaling", "gradient_checkpointing", "attention_dropout")
_forward = attrgetter("forward")


@stored
@dataclass(frozen=True)
class Parts:
    """One layer's modules, by role. A layer that holds a skipped part is `opaque`, and is called as a module."""

    layer: nn.Module
    attention: nn.Module
    projections: tuple[nn.Module, ...]  # query, key, value, output
    norms: tuple[Norm, ...]  # before attention, before the MLP, and perhaps of query heads and key heads
    mlp: GatedMLP
    sliding: bool
    opaque: bool


class Arguments(NamedTuple):
    """`attention_block(x, *head, cos, sin, keys, values, mask, *tail)` and `mlp_block(x, *mlp)`."""

    head: tuple[Any, ...]
    tail: tuple[Any, ...]
    mlp: tuple[Any, ...]
    opaque: nn.Module | None


def settings_of(decoder: nn.Module) -> list[Any]:
    held = vars(decoder.config)
    return [tuple(value) if isinstance(value := held.get(name), list) else value for name in _SETTINGS]


def constants_of(layers: Sequence[Parts]) -> list[tuple[nn.Module, str, object]]:
    """The plain attributes, such as `is_causal`, that the trial vouches for only at the values that it saw."""
    return [
        (module, name, value)
        for parts in layers
        for module in (parts.layer, parts.attention)
        for name, value in vars(module).items()
        if isinstance(value, (int, float, str, type(None))) and name not in _FREE and not name.startswith("_")
    ]


def inventory(roots: Sequence[nn.Module]) -> list[tuple[nn.Module, type]]:
    return [(each, type(each)) for root in roots for each in root.modules()]


class Watch:
    """Notes entries of dicts, to tell in one pass, with no Python loop, whether any was replaced."""

    def __init__(self) -> None:
        self._tables: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[object] = []
        self._hooks: list[dict[int, Any]] = list(GLOBAL_HOOK_TABLES)

    def entries(self, table: dict[str, Any], *keys: str) -> None:
        for key in keys:
            self._tables.append(table)
            self._keys.append(key)
            self._values.append(table.get(key))

    def module(self, module: nn.Module) -> None:
        for table in module_tables(module):
            self.entries(table, *table)
        if isinstance(weight := module_tables(module)[0].get("weight"), PackedWeight):
            self.entries(vars(weight), "store")
            self.entries(vars(weight.store), "matrix")
        self.entries(vars(module), "forward")
        self._hooks += hook_tables(module)[:2]

    def unchanged(self) -> bool:
        return all(map(is_, map(dict.get, self._tables, self._keys), self._values))

    def hooked(self) -> bool:
        return any(self._hooks) and has_foreign_hooks(self._hooks)


class Code:
    """The modules' classes, their `forward`s and the globals that those read, to tell whether any was patched."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules, self._kinds = modules, list(map(type, modules))
        self._distinct = list(dict.fromkeys(self._kinds))
        self._methods = list(map(_forward, self._distinct))
        self._sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
        self._globals = Watch()
        for method in self._methods:
            self._globals.entries(getattr(inspect.unwrap(method), "__globals__", {}), *globals_read(method))

    def unchanged(self) -> bool:
        return (
            list(map(type, self._modules)) == self._kinds
            and list(map(_forward, self._distinct)) == self._methods
            and ALL_ATTENTION_FUNCTIONS["sdpa"] is self._sdpa
            and self._globals.unchanged()
        )


def arguments_of(parts: Parts, window: int | None, watch: Watch) -> Arguments:
    """Raises `Mismatch` if the block ops cannot stand for the layer as it is now."""
    for module in (parts.layer, parts.attention, parts.mlp.module):
        watch.entries(vars(module), "training")
    watch.entries(vars(parts.attention), "scaling")
    watch.entries(vars(parts.mlp.module), *(name for name, _ in parts.mlp.bypassed))
    for norm in parts.norms:
        watch.entries(vars(norm.module), *([norm.form.eps] if isinstance(norm.form.eps, str) else []))
    if parts.layer.training or parts.attention.training or parts.mlp.module.training:
        raise Mismatch("the model is in training mode")
    if any(is_patched(module) for module in parts.layer.modules()):
        raise Mismatch("something else has replaced a module's forward")
    if any(getattr(parts.mlp.module, name, None) is not part for name, part in parts.mlp.bypassed):
        raise Mismatch("an activation has been replaced")

    before, after, *per_head = parts.norms
    if any(norm.eps() != before.eps() for norm in per_head):
        raise Mismatch("the norms of its attention differ in epsilon")
    form = parts.mlp.form
    feeding = [getattr(parts.mlp.module, name) for name in (form.gate, form.up, form.down)]
    if any(layer.bias is not None for layer in feeding):
        raise Mismatch("its MLPs have biases")
    matrices = [_weight(layer, "weight") for layer in (*parts.projections, *feeding)]
    biases = [_weight(layer, "bias") for layer in parts.projections]
    gains = [_weight(norm.module, str(norm.form.weight)) for norm in parts.norms]
    quantized = any(isinstance(each, QuantizedWeight) for each in matrices)
    window = window if parts.sliding else None
    return Arguments(
        (gains[0], *matrices[:4]),
        (*biases, *(gains[2:] or (None, None)), before.eps(), parts.attention.scaling, window, quantized),
        (gains[1], *matrices[4:], after.eps(), form.activation, quantized),
        parts.layer if parts.opaque else None,
    )


def _weight(module: nn.Module, name: str) -> Any:
    value = getattr(module, name)
    plain = value.store.matrix if isinstance(value, PackedWeight) and value.whole and not value.transposed else value
    # A pruned or parametrized weight is no parameter: it is computed anew for each call.
    if value is not None and (
        type(plain) not in (*ORDINARY_TYPES, QuantizedWeight) or name not in module_tables(module)[0]
    ):
        raise Mismatch("a weight is not a plain parameter")
    return plain
