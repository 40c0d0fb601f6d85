"""A checkpoint's recomputation, and an `autograd.Function`'s backward, run in the scope of their forward pass.

Torch offers no hook at the start of either pass. But until an op is called or a scope is entered, the scope is still
the one that the pass began in. So at those two events, `rejoin` notes it on the forward passes that are running, where
it lives as long as their graph does, or else puts the noted one in force.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch.utils.checkpoint import CheckpointFunction

from .. import _torch
from .._errors import KernelCoreError
from . import scope
from .policy import Layer
from .process import process_layer

_P = ParamSpec("_P")
_T = TypeVar("_T")
_NOTE = "_kernel_core_forward"


class _Forward(NamedTuple):
    scope: scope.Scope | None
    settings: Layer  # the process's


class Rejoined(NamedTuple):
    """A forward pass's scope that is in force, and what it has displaced."""

    record: object
    scope: scope.Scope | None
    displaced: scope.Scope | None
    outer: "Rejoined | None"
    for_block: bool

    def undo(self) -> None:
        scope.current.set(self.displaced)
        _rejoined.set(self.outer)


_rejoined: ContextVar[Rejoined | None] = ContextVar("kernel_core.rejoined", default=None)
# For each Function whose forward is given no `ctx`: its latest settings, and the first node made under them.
_latest: dict[_torch.Source | None, tuple[object, int]] = {}


def rejoin(*, for_block: bool = False) -> Rejoined | None:
    """For a thread that is `within_autograd`. The caller must undo a result, as `end_block` does for a block."""
    return _torch.uncompiled(_rejoin, for_block)


def _rejoin(for_block: bool) -> Rejoined | None:
    second, first = _torch.passes()
    outer, rejoined = _rejoined.get(), None
    if second is not None and (outer is None or outer.record is not second) and (forward := _forward_of(second)):
        rejoined = Rejoined(second, forward.scope, scope.current.get(), outer, for_block)
        scope.current.set(forward.scope)
        _rejoined.set(rejoined)
    for record in first:
        if not isinstance(record, tuple):
            if _NOTE not in vars(record):
                setattr(record, _NOTE, _Forward(scope.current.get(), process_layer()))
        elif record not in _latest:
            _latest[record] = _settings(), 0
        elif _latest[record][0] != _settings():
            _latest[record] = _settings(), _torch.sequence_number() - 1
    return rejoined


def rejoining(fn: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a function that reads the scope, or adds to it."""

    @wraps(fn)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        rejoined = _torch.within_autograd() and rejoin()
        try:
            return fn(*args, **kwargs)
        finally:
            if rejoined:
                rejoined.undo()

    return call


def end_block() -> None:
    rejoined = _rejoined.get()
    if rejoined and rejoined.for_block and scope.current.get() is rejoined.scope:
        rejoined.undo()


def _forward_of(record: object) -> _Forward | None:
    """None for a backward that has no forward scope to keep to: it runs in that of `backward()`."""
    forward: _Forward | None = vars(record).get(_NOTE)
    function = _torch.function_of(record)
    if forward is None and function is None:  # a checkpoint that is not reentrant goes unseen until calls are steered
        forward = _Forward(None, process_layer(amended=False))
    if function not in (None, CheckpointFunction) and not torch.is_grad_enabled():  # so it recomputes nothing
        return forward
    if forward is not None:
        if forward.settings is not process_layer() and forward.settings != process_layer():
            raise _unknown("configure() has changed the settings since", "Call it before the forward pass")
    elif function is CheckpointFunction and scope.steered:
        raise _unknown("that pass called no op outside inference mode", "Pass use_reentrant=False to checkpoint")
    elif function is not None and (latest := _latest.get(_torch.forward_of(function))):
        settings, since = latest
        if settings != _settings() or _torch.sequence_number_of(record) < since:
            raise _unknown(
                f"{function.__name__} has run in another scope, and its forward takes no ctx on which to note that",
                "Give forward a ctx in place of setup_context, or call backward() in the forward pass's scope",
            )
    return forward


def _settings() -> object:
    return scope.current_key(), process_layer()


def _unknown(cause: str, advice: str) -> KernelCoreError:
    return KernelCoreError(f"cannot recompute in the scope of the forward pass: {cause}. {advice}.")
