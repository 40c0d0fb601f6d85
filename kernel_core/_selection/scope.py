"""The stack of layers that a thread or task has entered."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass

from .. import _cache
from .leases import Lease
from .policy import Layer


@dataclass(frozen=True, eq=False)
class Key:
    """Stands for a scope in the caches, and owns none of its functions. Equal scopes share one."""

    leases: frozenset[Lease]


@dataclass(eq=False, slots=True)
class Scope:
    """Never changed; not frozen, which would cost each entry half a microsecond."""

    layer: Layer
    outer: "Scope | None"
    key: Key


current: ContextVar[Scope | None] = ContextVar("kernel_core.scope", default=None)
DEFAULTS = Scope(Layer(), None, Key(frozenset()))  # within it, not even the process's settings hold
steered: set[bool] = set()  # empty until the first scope or `configure`; a set, so that the native key can hold it


def current_key() -> Key | None:
    scope = current.get()
    return None if scope is None else scope.key


def nested(outer: Scope | None, layer: Layer) -> Scope:
    around = None if outer is None else outer.key
    key = layer.latest.get(around)
    if key is None:
        steered.add(True)
        layer.latest.clear()
        key = layer.latest[around] = _key_of(around, layer)
    return Scope(layer, outer, key)


def _key_of(around: Key | None, layer: Layer) -> Key:
    kernels = tuple([each.kernel for each in layer.registered])
    settings = (around, kernels, layer.prefer, layer.disable, layer.only, layer.strict, layer.profile)
    key: Key | None = _cache.scope_keys.get(settings)
    if key is None:
        own = frozenset(lease for each in kernels for lease in each._functions())
        key = Key(own | around.leases if around else own)
        _cache.store(_cache.scope_keys, settings, key)
    return key


def layers_of(scope: Scope | None, down_to: Scope | None = None) -> list[Layer]:
    """Innermost first."""
    layers = []
    while scope is not None and scope is not down_to:
        layers.append(scope.layer)
        scope = scope.outer
    return layers


def stacked(outer: Scope | None, layers: Iterable[Layer]) -> Scope | None:
    """`outer` with layers, given outermost first, on top."""
    for layer in layers:
        outer = nested(outer, layer)
    return outer


def enter(layer: Layer) -> None:
    current.set(nested(current.get(), layer))


def leave(layer: Layer) -> None:
    """Not always the innermost layer: a generator that was suspended inside a block ends it whenever it is closed."""
    inner = []
    scope = current.get()
    while scope is not None and scope.layer is not layer:
        inner.append(scope.layer)
        scope = scope.outer
    if scope is not None:
        current.set(stacked(scope.outer, reversed(inner)))
