"""What recorded code gets in the place of each object, so that nothing that it reads or does goes unseen."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from .graph import Node
from .reads import Ref


class Owner(Protocol):
    def attribute(self, handle: "Handle", name: str) -> Any: ...
    def special(self, handle: "Handle", name: str, /, *args: Any, **kwargs: Any) -> Any: ...


@dataclass(eq=False, repr=False, slots=True)
class Handle:
    """All that the recorder knows of the object behind a proxy."""

    owner: Owner
    kind: type
    value: Any = None  # None for a tensor that the program computes
    ref: Ref | None = None  # None for all that the recorded code made itself
    node: Node | None = None  # of a tensor
    # What the code has stored in a dict or appended to a list. The real one changes only when the program runs.
    stored: dict[Any, Any] = field(default_factory=dict)
    known: dict[Any, Any] = field(default_factory=dict)  # parts that have been wrapped already
    proxy: Any = field(init=False)

    def __post_init__(self) -> None:
        self.proxy = Proxy()
        object.__setattr__(self.proxy, "handle", self)


class Proxy:
    __slots__ = ("handle",)

    def __getattribute__(self, name: str) -> Any:
        handle = _handle(self)
        return handle.owner.attribute(handle, name)


_handle: Callable[[Any], Handle] = vars(Proxy)["handle"].__get__


def handle_of(value: Any) -> Handle | None:
    return _handle(value) if type(value) is Proxy else None


def _special(name: str) -> Callable[..., Any]:
    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        handle = _handle(self)
        return handle.owner.special(handle, name, *args, **kwargs)

    return method


_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
BINARY = frozenset(
    [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")]
    + [f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")]
)
_OTHERS = """abs bool call complex contains delattr delitem dir enter exit float format getitem hash index int invert
    iter len neg next pos repr reversed round setattr setitem str"""
for _name in (*BINARY, *(f"__{name}__" for name in _OTHERS.split())):
    setattr(Proxy, _name, _special(_name))
