"""Values that must stay the very objects that they were. Asking is paid for on every call of every layer."""

import gc
from collections.abc import Callable
from contextlib import suppress
from itertools import islice, repeat
from operator import is_
from typing import Any

from torch import Tensor

from .._torch import ORDINARY_TYPES, addresses_behind

_MOST_NEARBY = 600
ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "ABSENT"})()
field = object.__getattribute__  # which runs no code of a class's own


def contents(container: Any) -> tuple[Any, ...]:
    """A dict gives its keys and then its values."""
    kind: Any
    for kind in (list, set, tuple, frozenset):
        if isinstance(container, kind):
            return tuple(kind.__iter__(container))
    return *container.keys(), *container.values()


class Watch:
    """Each method reads a value, and notes it."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, Any], tuple[dict[Any, Any], Any, Any]] = {}
        self._fields: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._lengths: dict[int, tuple[Any, int]] = {}
        self._contents: dict[int, tuple[Any, tuple[Any, ...]]] = {}

    def entry(self, table: dict[Any, Any], key: Any) -> Any:
        return self._entries.setdefault((id(table), key), (table, key, dict.get(table, key, ABSENT)))[2]

    def field(self, owner: Any, name: str) -> Any:
        return self._fields.setdefault((id(owner), name), (owner, name, field(owner, name)))[2]

    def length(self, container: Any) -> int:
        return self._lengths.setdefault(id(container), (container, len(container)))[1]

    def contents(self, container: Any) -> tuple[Any, ...]:
        return self._contents.setdefault(id(container), (container, contents(container)))[1]

    def item(self, items: list[Any], index: int) -> Any:
        return self.contents(items)[index]

    def entries(self) -> list[tuple[dict[Any, Any], Any, Any]]:
        """The dict, the key and the value of each."""
        return list(self._entries.values())

    def checker(self) -> Callable[[], bool]:
        """A function that tells whether all that has been noted still holds."""
        tables: dict[int, list[Any]] = {}
        for table, length in self._lengths.values():
            if isinstance(table, dict):
                tables[id(table)] = [table, length]
        for table, key, value in self._entries.values():
            tables.setdefault(id(table), [table, None]).extend((key, value))
        grouped = tuple((table, tuple(rest)) for table, *rest in tables.values())
        holds = Checker(grouped, tuple(self._fields.values()), ABSENT)
        sized = [each for each in self._lengths.values() if not isinstance(each[0], dict)]
        wholes = list(self._contents.values())

        def all_hold() -> bool:
            alike = (len(now := contents(each)) == len(old) and all(map(is_, now, old)) for each, old in wholes)
            return holds() and all(len(each) == length for each, length in sized) and all(alike)

        vars(all_hold)["prefetch"] = getattr(holds, "prefetch", None)
        return all_hold if sized or wholes else holds


def python_checker(tables: tuple[Any, ...], fields: tuple[Any, ...], absent: object) -> Callable[[], bool]:
    """Each of `tables` is (dict, (its length or None, key, value, ...)), and each of `fields` (owner, name, value)."""
    entries = [(table, *pair) for table, (_, *rest) in tables for pair in zip(rest[::2], rest[1::2], strict=True)]
    counted = [(table, rest[0]) for table, rest in tables if rest[0] is not None]
    (dicts, keys, values), (owners, names, found) = (
        [*zip(*each, strict=True)] or [()] * 3 for each in (entries, fields)
    )

    def holds() -> bool:
        try:
            return (
                all(map(is_, map(dict.get, dicts, keys, repeat(absent)), values))
                and all(map(is_, map(field, owners, names), found))
                and all(len(table) == length for table, length in counted)
            )
        except (AttributeError, ValueError):  # a field was deleted, or a cell emptied
            return False

    return holds


Checker: Callable[..., Callable[[], bool]] = python_checker
with suppress(ImportError):  # the core was built without a compiler
    from . import _checks

    Checker = _checks.Checker


def prefetch_for(checker: Callable[[], bool], run: Any) -> None:
    """Has the checker ask for the memory of the objects that `run` holds, and of the weights' records behind them.

    A model's weights push all of those out of the caches between two calls, and fetching them one by one, as they are
    read, would take longer than the Python that reads them.
    """
    if not (prefetch := getattr(checker, "prefetch", None)):
        return
    found: list[Any] = [run, run.__closure__ or ()]
    seen: set[int] = set()
    for each in islice(found, 1, _MOST_NEARBY):
        if isinstance(each, Tensor) and type(each) in ORDINARY_TYPES:
            found += addresses_behind(each)
        elif not isinstance(each, int) and not callable(each):
            parts = [*gc.get_referents(each), getattr(each, "__dict__", None)]
            found += [part for part in parts if not isinstance(part, (int, str)) and id(part) not in seen]
            seen.update(map(id, parts))
    prefetch(found[:_MOST_NEARBY])
