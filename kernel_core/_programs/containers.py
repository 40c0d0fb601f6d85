"""Dicts, lists, sets and named tuples that recorded code did not make itself."""

from typing import TYPE_CHECKING, Any, Protocol

from .graph import Graph
from .proxies import Handle, handle_of
from .reads import Reads, Ref, Tier
from .sizes import Size, hint, names_in, text
from .watch import ABSENT, contents

if TYPE_CHECKING:
    from collections.abc import Iterator

CONTAINERS = (dict, list, set, tuple, frozenset)
# Methods that change nothing, and so can run on a copy.
_READING = frozenset(
    """__add__ __and__ __contains__ __eq__ __getitem__ __iter__ __mul__ __ne__ __or__ __rand__ __reversed__ __ror__
    __rsub__ __sub__ copy count difference index intersection isdisjoint issubset issuperset union""".split()  # noqa: SIM905
)


class Reader(Protocol):
    graph: Graph
    reads: Reads

    def wrap(self, value: Any, ref: Ref) -> Any: ...
    def read(self, kind: str, owner: Any, ref: Ref, *key: tuple[Any, Ref]) -> Any: ...
    def refuse(self, reason: str) -> Any: ...
    def store(self, handle: Handle, key: Any, value: Any) -> None: ...
    def constant(self, value: Any) -> Any: ...


def _key(reader: Reader, key: Any) -> tuple[Any, Ref]:
    if type(key) is Size and (names := names_in(key)):
        is_held = all(reader.graph.sizes.symbols[name].is_setting for name in names)
        return hint(key), Ref(text(key), Tier.HELD if is_held else Tier.GIVEN)
    key = reader.constant(key)
    return key, reader.reads.constant(key)


def entry(reader: Reader, table: Handle, key: Any) -> Any:
    """The wrapped value, or `ABSENT`."""
    if table.stored or table.ref is None:
        key = reader.constant(key)
        if key in table.stored or table.ref is None:
            return table.stored.get(key, ABSENT)
    real, ref = _key(reader, key)
    if ref.text not in table.known:
        table.known[ref.text] = reader.read("entry", table.value, table.ref, (real, ref))
    return table.known[ref.text]


def _length(reader: Reader, handle: Handle) -> Any:
    if handle.ref is None or (handle.stored and issubclass(handle.kind, dict)):
        reader.refuse("counts the entries of a dict that it has changed")
    assert handle.ref is not None
    length = reader.read("length", handle.value, handle.ref)
    return length + len(handle.stored) if handle.stored else length


def _contents(reader: Reader, handle: Handle) -> Any:
    if handle.stored or handle.ref is None:
        reader.refuse("looks through a container that it has changed")
    assert handle.ref is not None
    if issubclass(handle.kind, (tuple, frozenset)):  # which need no watching
        items, (name, tier) = contents(handle.value), handle.ref
        return reader.wrap(items, reader.reads.let(f"contents({name})", tier) if tier else reader.reads.constant(items))
    return reader.read("contents", handle.value, handle.ref)


def _pairs(reader: Reader, table: Handle) -> "Iterator[tuple[Any, Any]]":
    parts = _contents(reader, table)
    return zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True)


def _copy(reader: Reader, value: Any) -> Any:
    """A container as the builtin that it derives from. Anything else is itself."""
    handle = handle_of(value)
    if handle is None or not issubclass(handle.kind, CONTAINERS):
        return value
    kind = next(each for each in CONTAINERS if issubclass(handle.kind, each))
    return kind(_pairs(reader, handle) if kind is dict else _contents(reader, handle))


def _on_a_copy(reader: Reader, handle: Handle, method: Any, args: tuple[Any, ...]) -> Any:
    name, kind = method.__name__, handle.kind.__name__
    if name not in _READING:
        reader.refuse(f"changes a {kind}, with {name}")
    if method.__objclass__ not in CONTAINERS:
        reader.refuse(f"calls {kind}.{name}")
    if name == "__iter__":  # the copy of a set may have another order
        return iter(_contents(reader, handle))
    takes_an_item = name in ("__contains__", "count", "index")
    return method(_copy(reader, handle.proxy), *(each if takes_an_item else _copy(reader, each) for each in args))


class _Keys:
    """Asking for one key reads no other."""

    def __init__(self, reader: Reader, table: Handle) -> None:
        self.reader, self.table = reader, table

    def __contains__(self, key: Any) -> bool:
        return entry(self.reader, self.table, key) is not ABSENT

    def __iter__(self) -> Any:
        return (key for key, _ in _pairs(self.reader, self.table))

    def __len__(self) -> int:
        return int(_length(self.reader, self.table))

    def _refuse(self, other: Any) -> Any:
        return self.reader.refuse("compares a dict's keys")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def _of_dict(reader: Reader, table: Handle, method: Any, args: tuple[Any, ...]) -> Any:
    name = method.__name__
    if name in ("__getitem__", "get", "__contains__"):
        value = entry(reader, table, args[0])
        if name == "__contains__":
            return value is not ABSENT
        if value is not ABSENT:
            return value
        if name == "get":
            return (*args, None)[1]
        if reader.reads.lookup(table.kind, "__missing__") is not ABSENT:
            reader.refuse("fills in a dict's missing entry")
        raise KeyError(args[0])
    if name == "__setitem__":
        return reader.store(table, reader.constant(args[0]), args[1])
    if name in ("keys", "__iter__"):
        return _Keys(reader, table) if name == "keys" else iter(_Keys(reader, table))
    if name in ("values", "items"):
        return [pair if name == "items" else pair[1] for pair in _pairs(reader, table)]
    return _on_a_copy(reader, table, method, args)


def _item(reader: Reader, items: Handle, index: Any) -> Any:
    assert items.ref is not None
    if items.stored or not -len(items.value) <= hint(index) < len(items.value):
        length = reader.read("length", items.value, items.ref)
        index = index + length + len(items.stored) if index < 0 else index
        if not 0 <= index < length + len(items.stored):
            raise IndexError("list index out of range")
        for place, each in items.stored.items():
            if index == length + place:
                return each
    return reader.read("item", items.value, items.ref, _key(reader, index))


def call_method(reader: Reader, handle: Handle, method: Any, args: tuple[Any, ...]) -> Any:
    name, is_list = method.__name__, issubclass(handle.kind, list)
    if name == "__len__":
        return _length(reader, handle)
    if issubclass(handle.kind, dict):
        return _of_dict(reader, handle, method, args)
    if is_list and name == "append":
        return reader.store(handle, len(handle.stored), args[0])
    if is_list and name == "__getitem__" and type(args[0]) in (int, Size):
        return _item(reader, handle, args[0])
    return _on_a_copy(reader, handle, method, args)
