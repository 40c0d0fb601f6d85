"""Finding the program that serves a call, and making one if none does."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import _cache
from .._calling.signature import signature
from .._selection.recomputation import rejoining
from .._torch import (
    foreign_function_modes,
    function_modes,
    interception,
    never_compile_alone,
    within_autograd,
    without_saved_tensor_hooks,
)
from ..stored import stored
from .emitting import REFUSED, bound_to
from .recording import Recording, record
from .watch import Watch, prefetch_for

_MOST_RECORDINGS = 48  # of one class
_MOST_STALE = 2
_MOST_BINDINGS = 12  # of one module
_FAILED = "a call in it failed"
_RESTLESS = "what its code reads changes from call to call"


@dataclass(slots=True)
class _Allowance:
    """Code that reads something new on each call must not cost a search on each. Time is counted in calls."""

    price: int
    saved: int  # how many it can pay for in a row
    _paid_until: int = 0
    _last: int = 0

    def permits(self, now: int) -> bool:
        """Like layers ask at the same time, and pay once."""
        if now != self._last:
            if self._paid_until >= now + self.price * self.saved:
                return False
            self._paid_until, self._last = max(self._paid_until, now) + self.price, now
        return True


@dataclass(slots=True)
class _Shelf:
    recordings: tuple[tuple[Any, Recording], ...] = ()  # each with its state, the latest first
    allowance: _Allowance = field(default_factory=lambda: _Allowance(price=128, saved=32))
    answers: deque[Any] = field(default_factory=lambda: deque(maxlen=_MOST_RECORDINGS))  # what its modules come down to

    def put(self, state: Any, recording: Recording) -> None:
        """One whose globals have changed keeps the old ones alive, but serves again if they are changed back."""
        others = [each for each in self.recordings if each[1] is not recording and each[1].tables()]
        dropped = [each for each in others if not each[1].holds()][_MOST_STALE:]
        self.recordings = ((state, recording), *(each for each in others if each not in dropped))[:_MOST_RECORDINGS]


@stored
class Library:
    """The recordings that the modules of one model share. A copy of it is empty."""

    def __init__(self) -> None:
        self._shelves: dict[type, _Shelf] = {}

    def shelf(self, kind: type) -> _Shelf:
        return self._shelves.setdefault(kind, _Shelf())

    def __reduce__(self) -> tuple[Any, ...]:
        return Library, ()


class _Binding(NamedTuple):
    state: Any  # the scope, and torch's modes
    tables: Callable[[], object]
    shared_holds: Callable[[], bool]
    holds: Callable[[], bool]
    run: Callable[..., Any]
    recording: Recording


class Replayer:
    """For the calls `function(module, ...)`. It gives `(result,)`, or None if the code is to run as written.

    Modules of one `kind` try each other's recordings.
    """

    __slots__ = ("_allowance", "_bindings", "_function", "_shelf", "_unpadded", "calls", "last", "misses", "reason")

    def __init__(self, function: Callable[..., Any], library: Library, kind: type, unpadded: bool = False) -> None:
        self._function, self._shelf, self._unpadded = function, library.shelf(kind), unpadded
        self._bindings: tuple[_Binding, ...] = ()
        self._allowance = _Allowance(price=8, saved=128)
        self.calls = self.misses = 0
        self.last: Recording | None = None  # that served the last call
        self.reason = _FAILED  # for the last call that none did

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._rejoined(module, args, kwargs) if within_autograd() else self._replay(module, args, kwargs)

    def _replay(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        bindings, state, tables = self._bindings, signature(None, (), {}), _cache.tables
        if state is None or (function_modes() and foreign_function_modes()):
            return self._missed(interception() or "a torch function mode is active")
        if self.calls % 1024 == 8 and bindings:  # by now it is decoding, if it ever will
            prefetch_for(bindings[0].holds, bindings[0].run)
        for own, own_tables, shared_holds, holds, run, recording in bindings:
            if (
                own == state
                and own_tables() is tables
                and shared_holds()
                and holds()
                and (outcome := run(args, kwargs))
            ):
                if outcome is REFUSED or recording is not self.last:
                    return self._served(recording, outcome)
                return outcome
        return self._search(state, module, args, kwargs)

    _rejoined = rejoining(_replay)

    def _served(self, recording: Recording, outcome: Any) -> Any:
        if self._bindings[:1] and self._bindings[0].recording is not recording:
            self._bindings = tuple(sorted(self._bindings, key=lambda each: each.recording is not recording))
        if outcome is REFUSED:
            return self._missed(recording.refusal or _FAILED)
        self.last = recording
        return outcome

    def _missed(self, reason: str) -> None:
        self.last, self.reason = None, reason
        self.misses += 1

    def _search(self, state: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shelf, tables = self._shelf, _cache.tables
        self._bindings = tuple(
            each for each in self._bindings if each.tables() is tables and each.shared_holds() and each.holds()
        )
        if not self._allowance.permits(self.calls):
            return self._missed(_RESTLESS)
        bound = {each.recording for each in self._bindings}
        for recording in (*(each for own, each in shelf.recordings if own == state and each not in bound), None):
            if recording is None:
                if not shelf.allowance.permits(self.calls):
                    break
                with without_saved_tensor_hooks():
                    recording = record(self._function, module, args, kwargs, self._unpadded)
            binding = _bound(state, recording, module) if recording.tables() is _cache.tables else None
            if binding and (outcome := binding.run(args, kwargs)):
                shelf.put(state, recording)
                self._bindings = (binding, *self._bindings)[:_MOST_BINDINGS]
                return self._served(recording, outcome)
        return self._missed(_RESTLESS)


def _bound(state: Any, recording: Recording, module: Any) -> _Binding | None:
    watch = Watch()
    run = recording.holds() and bound_to(module, recording.bind, watch)
    return _Binding(state, recording.tables, recording.holds, watch.checker(), run, recording) if run else None


never_compile_alone(Replayer.__call__)
