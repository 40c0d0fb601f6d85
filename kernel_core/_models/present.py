"""What a module comes down to now, which is asked often and so is watched, not recorded each time."""

import copy
import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from .._layers.replacement import Mismatch
from .._programs.emitting import bound_to, emit
from .._programs.graph import Graph, leaves
from .._programs.reads import Reads, Tier
from .._programs.watch import ABSENT, Watch
from .._torch import module_tables
from .forms import Question, form_of

_MOST_FORMS = 2  # of one module, under torch.compile: each costs a compilation
_TORCHS = vars(nn.Module()).keys() - {"training"} | {"forward"}
_PLAIN = (bool, int, float, str, type(None))


class _Answer(NamedTuple):
    training: bool | None  # as `form_of` takes it
    form: Any  # or None
    holds: Callable[[], bool]  # whether the globals and classes are as they were
    bind: Callable[..., Any]


class _Standing(NamedTuple):
    form: Any = None
    # (owner, name, value) of the attributes that the code read: those to compare, and those to identify.
    equal: tuple[tuple[Any, str, Any], ...] = ()
    same: tuple[tuple[Any, str, Any], ...] = ()


class Present:
    """Like modules try each other's `answers`."""

    def __init__(self, module: nn.Module, ask: Callable[[], Question[Any]], answers: deque[_Answer]) -> None:
        self._module, self._ask, self._answers = module, ask, answers
        self._standing = _Standing()
        self._holds: Callable[[], bool] = lambda: False
        self._offered: list[Any] = []

    def form(self) -> Any:
        """As `kernelize` would find it now, or None."""
        return self._found(False)[0]

    def traced_form(self) -> Any:
        """One that may stand for the module in any call, or None.

        Dynamo holds back the writes of the code that it traces, so those show only to reads that it traces too.
        """
        form, equal, same = self._now
        is_equal = all(getattr(owner, name) == value for owner, name, value in equal)
        return form if is_equal and all(getattr(owner, name) is value for owner, name, value in same) else None

    # Dynamo does not look into a property that is written in C. It guards on the value, so each compiled call asks.
    _now = property(operator.call)

    def __call__(self) -> _Standing:
        if not self._holds():
            form, watch, self._holds = self._found(None)
            self._offered += [form] * (form not in (None, *self._offered) and len(self._offered) < _MOST_FORMS)
            read = list(_attributes(self._module, watch))
            equal = tuple((owner, name, copy.copy(value)) for owner, name, value in read if _is_plain(value))
            same = tuple(each for each in read if callable(each[2]))
            self._standing = _Standing(form, equal, same) if form in self._offered else _Standing()
        return self._standing

    def _found(self, training: bool | None) -> tuple[Any, Watch, Callable[[], bool]]:
        for each in list(self._answers):
            if each.training is training and (bound := self._bound(each)):
                return each.form, *bound
        reads = Reads()
        try:
            form = form_of(self._module, self._ask(), training, reads)
        except Mismatch:
            form = None
        answer = _Answer(training, form, reads.fixed.checker(), emit(Graph(), reads, [], refused=True))
        # Without reads, its code was not even tried.
        if bound := self._bound(answer) if reads.lines[Tier.HELD] else None:
            self._answers.appendleft(answer)
        return form, *(bound or (Watch(), lambda: False))

    def _bound(self, answer: _Answer) -> tuple[Watch, Callable[[], bool]] | None:
        watch = Watch()
        run = bound_to(self._module, answer.bind, watch) if answer.holds() else None
        if run is None or not run((), {}):
            return None
        holds = watch.checker()
        return watch, lambda: answer.holds() and holds() and bool(run((), {}))


def _is_plain(value: Any) -> bool:
    return all(type(each) in _PLAIN for each in leaves(value))


def _attributes(module: nn.Module, watch: Watch) -> Iterator[tuple[Any, str, Any]]:
    owners = list(module.modules())
    owners += [vars(each)["config"] for each in owners if hasattr(vars(each).get("config"), "__dict__")]
    tables = {id(vars(each)): each for each in owners}
    tables |= {id(table): each for each in module.modules() for table in module_tables(each)}
    for table, name, value in watch.entries():
        if id(table) in tables and value is not ABSENT and name not in _TORCHS:
            yield tables[id(table)], name, value
