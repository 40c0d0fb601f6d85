"""A checkpoint's recomputation, and an `autograd.Function`'s backward, run in the scope of their forward pass.

Torch offers no hook at the start of either pass. But until an op is called or a scope is entered, the scope is still
the one that the pass began in. So at those two events, `rejoin` notes it on the forward passes that are running, where
it lives as long as their graph does, or else puts the noted one in force.
"""

from contextvars import ContextVar
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils.checkpoint import CheckpointFunction

from .. import _torch
from .._errors import KernelCoreError
from . import scope
from .policy import Layer
from .process import environment_layer, process_layer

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
# For each Function whose forward is given no `ctx`: its latest scope, and the first of its nodes made in that one.
_latest: WeakKeyDictionary[type, tuple[scope.Key | None, int]] = WeakKeyDictionary()


def rejoin(*, for_block: bool = False) -> Rejoined | None:
    """For a thread that is `within_autograd`. The caller must undo a result, as `end_block` does for a block."""
    second, first = _torch.passes()
    outer, rejoined = _rejoined.get(), None
    if second is not None and (outer is None or outer.record is not second) and (forward := _forward_of(second)):
        rejoined = Rejoined(second, forward.scope, scope.current.get(), outer, for_block)
        scope.current.set(forward.scope)
        _rejoined.set(rejoined)
    for record in first:
        if not isinstance(record, type):
            if _NOTE not in vars(record):
                setattr(record, _NOTE, _Forward(scope.current.get(), process_layer()))
        elif record not in _latest:
            _latest[record] = scope.current_key(), 0
        elif _latest[record][0] is not scope.current_key():
            _latest[record] = scope.current_key(), _torch.sequence_number() - 1
    return rejoined


def end_block() -> None:
    rejoined = _rejoined.get()
    if rejoined and rejoined.for_block and scope.current.get() is rejoined.scope:
        rejoined.undo()


def _forward_of(record: object) -> _Forward | None:
    """None for a backward that has no forward scope to keep to: it runs in that of `backward()`."""
    forward: _Forward | None = vars(record).get(_NOTE)
    function = _torch.function_of(record)
    if forward is None and function is None:  # a checkpoint that is not reentrant goes unseen until calls are steered
        forward = _Forward(None, environment_layer())
    if not torch.is_grad_enabled():  # so nothing is being recomputed for its gradient
        return forward
    if forward is not None:
        if forward.settings is not process_layer() and forward.settings != process_layer():
            raise _unknown("configure() has changed the settings since", "Call it before the forward pass")
    elif function is CheckpointFunction and scope.steered:
        raise _unknown("the checkpointed function called no op then", "Pass use_reentrant=False to checkpoint")
    elif function is not None and function in _latest:
        key, since = _latest[function]
        if key is not scope.current_key() or _torch.sequence_number_of(record) < since:
            raise _unknown(
                f"{function.__name__} has run in another scope, and its forward takes no ctx on which to note that",
                "Give forward a ctx in place of setup_context, or call backward() in the forward pass's scope",
            )
    return forward


def _unknown(cause: str, advice: str) -> KernelCoreError:
    return KernelCoreError(f"cannot recompute in the scope of the forward pass: {cause}. {advice}.")
