"""Finding the program that serves a call, and making one if none does."""

from collections.abc import Callable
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
from .emitting import MISFITS, REFUSED
from .recording import Recording, record
from .watch import Watch, prefetch_for

_MOST_RECORDINGS = 48  # of one class
_MOST_BINDINGS = 12  # of one module
# Code that reads something new on each call would be recorded on each. So a search costs as much as this many calls
# earn, and a module can save up for only so many searches.
_PRICE, _SAVINGS = 16, 32 * 16


@stored
class Library:
    """The recordings that the modules of one model share. A copy of it is empty."""

    def __init__(self) -> None:
        self.shelves: dict[type, tuple[tuple[Any, Recording], ...]] = {}  # each with its state, the latest first

    def __reduce__(self) -> tuple[Any, ...]:
        return Library, ()


class _Binding(NamedTuple):
    state: Any
    tables: Callable[[], object]
    shared_holds: Callable[[], bool]
    holds: Callable[[], bool]
    run: Callable[..., Any]
    recording: Recording


class Replayer:
    """For the calls `function(module, ...)`. It gives `(result,)`, or None if the code is to run as written.

    Modules of one `kind` try each other's recordings.
    """

    def __init__(self, function: Callable[..., Any], library: Library, kind: type) -> None:
        self._function, self._library, self._kind = function, library, kind
        self._bindings: tuple[_Binding, ...] = ()
        self._overdrawn_until = 0  # in calls
        self.calls = self.misses = 0
        self.last: Recording | None = None  # that served the last call
        self.reason: str | None = None  # for the last call that none did

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._rejoined(module, args, kwargs) if within_autograd() else self._replay(module, args, kwargs)

    def _replay(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        if self.calls % 1024 == 8 and self._bindings:  # by now it is decoding, if it ever will
            prefetch_for(self._bindings[0].holds, self._bindings[0].run)
        state, tables = signature(None, (), {}), _cache.tables
        if state is None or (function_modes() and foreign_function_modes()):
            return self._missed(interception() or "a torch function mode is active")
        for own, own_tables, shared_holds, holds, run, recording in self._bindings:
            if own == state and own_tables() is tables and shared_holds() and holds() and (outcome := run(args, kwargs)):
                if outcome is REFUSED or recording is not self._bindings[0].recording:
                    return self._served(recording, outcome)
                self.last = recording
                return outcome
        return self._search(state, module, args, kwargs)

    _rejoined = rejoining(_replay)

    def _served(self, recording: Recording, outcome: Any) -> Any:
        self._bindings = tuple(sorted(self._bindings, key=lambda each: each.recording is not recording))
        if outcome is REFUSED:
            return self._missed(recording.refusal or "a call in it failed")
        self.last = recording
        return outcome

    def _missed(self, reason: str) -> None:
        self.last, self.reason = None, reason
        self.misses += 1

    def _search(self, state: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._bindings = tuple(each for each in self._bindings if each.tables() is _cache.tables and each.shared_holds() and each.holds())
        if self._overdrawn_until > self.calls + _SAVINGS:
            return self._missed("what its code reads changes from call to call")
        self._overdrawn_until = max(self._overdrawn_until, self.calls) + _PRICE
        shelves, bound = self._library.shelves, {each.recording for each in self._bindings}
        shelf = tuple(each for each in shelves.get(self._kind, ()) if each[1].tables() is _cache.tables)
        recordings = [each for own, each in shelf if own == state and each not in bound]
        for recording in (*recordings, None):
            with without_saved_tensor_hooks():
                recording = recording or record(self._function, module, args, kwargs)
            if (binding := _bound(state, recording, module)) and (outcome := binding.run(args, kwargs)):
                others = (each for each in shelf if each[1] is not recording)
                shelves[self._kind] = ((state, recording), *others)[:_MOST_RECORDINGS]
                self._bindings = (binding, *self._bindings)[:_MOST_BINDINGS]
                return self._served(recording, outcome)
        return self._missed("what its code reads changed while it was recorded")


def _bound(state: Any, recording: Recording, module: Any) -> _Binding | None:
    watch = Watch()
    try:
        run = recording.code.bind(watch, module)
    except MISFITS:  # it is not built as the recorded one was
        return None
    if run is None or not recording.holds():
        return None
    return _Binding(state, recording.tables, recording.holds, watch.checker(), run, recording)


never_compile_alone(Replayer.__call__)
