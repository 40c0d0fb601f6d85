"""Values that must stay the very objects that they were. Asking is paid for on every call of every layer."""

from itertools import repeat
from operator import is_
from typing import Any

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "ABSENT"})()
field = object.__getattribute__  # which runs no code of a class's own


def contents(container: Any) -> tuple[Any, ...]:
    """A dict gives its keys and then its values."""
    for kind in (list, set, tuple):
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

    def checker(self, *others: "Watch") -> Any:
        """A function that tells whether all that these watches have noted still holds."""
        watches = (self, *others)
        groups = [
            [each for watch in watches for each in getattr(watch, name).values()]
            for name in ("_entries", "_fields", "_lengths", "_contents")
        ]
        return _checker(*groups)


def _checker(entries: list[Any], fields: list[Any], lengths: list[Any], wholes: list[Any]) -> Any:
    tables, keys, values = zip(*entries, strict=True) if entries else ((), (), ())
    owners, names, found = zip(*fields, strict=True) if fields else ((), (), ())
    containers, counts = [each for each, _ in lengths], [count for _, count in lengths]

    def holds() -> bool:
        try:
            return (
                all(map(is_, map(dict.get, tables, keys, repeat(ABSENT)), values))
                and all(map(is_, map(field, owners, names), found))
                and list(map(len, containers)) == counts
                and all(len(now := contents(each)) == len(old) and all(map(is_, now, old)) for each, old in wholes)
            )
        except (AttributeError, ValueError):  # a field was deleted, or a cell emptied
            return False

    return holds
