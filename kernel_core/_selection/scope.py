"""The stack of layers that a thread or task has entered."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache

from .policy import Layer


@dataclass(frozen=True, eq=False)
class Scope:
    """Compared by identity, so that it is cheap in a cache key; `nested` hands out one object for equal stacks."""

    layer: Layer
    outer: "Scope | None"


current: ContextVar[Scope | None] = ContextVar("kernel_core.scope", default=None)


@lru_cache(maxsize=512)
def nested(outer: Scope | None, layer: Layer) -> Scope:
    return Scope(layer, outer)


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
    while scope is not None and scope.layer != layer:
        inner.append(scope.layer)
        scope = scope.outer
    if scope is not None:
        current.set(stacked(scope.outer, reversed(inner)))
