"""From real values to those that recorded code gets, with a guard on each."""

import enum
import functools
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import combinations
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any, NoReturn

import numpy as np
import torch

from .functions import Globals, is_harmless
from .graph import Graph, Node, Refusal
from .proxies import Handle, handle_of
from .reads import Reads, Ref, Tier, is_immutable
from .sizes import Size, Symbol
from .tensors import Shape, input_node, is_tensor
from .watch import ABSENT

# Recorded code gets these as they are, since they cannot change. Guards compare the first, and identify the second.
EQUAL = (int, float, str, bytes, complex, range, frozenset, torch.device, torch.Size, torch.finfo, np.number, np.bool_)
UNIQUE = (
    type(None), bool, type(...), type(NotImplemented), type(ABSENT), enum.Enum, CodeType, UnionType, re.Pattern,
    torch.dtype, torch.layout, torch.memory_format,
)  # fmt: skip
NATIVE = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType, ClassMethodDescriptorType)
_LEAST_ADDRESS = 1 << 20


def running() -> Iterator[tuple[str, CodeType]]:
    """The package and the code of each recorded function that has not returned, the innermost first."""
    frame: Any = sys._getframe()
    while frame:
        if type(frame.f_globals) is Globals:
            yield str(frame.f_globals.own["__name__"]).partition(".")[0], frame.f_code
        frame = frame.f_back


def _is_unchanging(value: Any) -> bool:
    """Of a member of an enum, or a frozenset: it has no code of its own, and holds nothing that can change."""
    if type(value) is frozenset:
        return all(type(each) in (str, *UNIQUE) for each in value)
    if not issubclass(type(value), enum.Enum):
        return True
    found = [each for kind in type(value).__mro__ if kind.__module__ != "enum" for each in vars(kind).values()]
    has_code = any(
        isinstance(each, property) or getattr(each, "__globals__", vars(enum)) is not vars(enum) for each in found
    )
    return not has_code and type(value.value) in (int, float, str)


class Wrapping(ABC):
    def __init__(self, graph: Any = None) -> None:
        self.graph: Graph = graph or Graph()
        self.reads = Reads()
        self.refusal: str | None = None
        self.changed: dict[Handle, None] = {}  # the dicts and lists that the program is to write to
        self.handles: dict[int, Handle] = {}  # by the id of the real object
        self.inputs: list[Node] = []
        self._wrapped: dict[str, Any] = {}  # by variable
        self._large: list[Any] = []  # the integers that may be an object's id

    def refuse(self, reason: str) -> NoReturn:
        """The first reason stands, even if the code catches everything."""
        _, code = min(running(), key=lambda each: each[0] == "torch", default=("", None))
        where = code.co_qualname if code else "it"
        self.refusal = self.refusal or f"{where.replace('.<locals>', '')} {reason}"
        raise Refusal(self.refusal)

    def finish(self) -> None:
        for one, other in combinations(self._large, 2) if self.graph.sizes.addresses else ():
            one == other  # noqa: B015
        if any(each.kind is ContextVar and each.stored for each in self.handles.values()):
            self.refusal = self.refusal or "it leaves a context variable set"
        if self.refusal:
            raise Refusal(self.refusal)

    def release(self) -> None:
        """Its parts refer to each other, and would keep the call's tensors until the next garbage collection."""
        for handle in self.handles.values():
            handle.value = None
            handle.known.clear()
        for node in self.inputs:
            node.value = None

    @abstractmethod
    def attribute(self, handle: Handle, name: str) -> Any: ...

    @abstractmethod
    def special(self, handle: Handle, name: str, /, *args: Any, **kwargs: Any) -> Any: ...

    def fixed(self, value: Any) -> Any:
        return self.wrap(value, self.reads.constant(value))

    def read(self, kind: str, owner: Any, ref: Ref, *key: tuple[Any, Ref]) -> Any:
        try:
            value, own = self.reads.read(kind, owner, ref, *key, fresh=is_tensor)
        except (AttributeError, ValueError):
            self.refuse("reads a slot or a variable that is not set")
        wrapped = self.wrap(value, own, given=ref.tier == Tier.GIVEN)
        if kind == "entry" and (handle := handle_of(wrapped)) and handle.node and key[0][1].tier == Tier.FIXED:
            handle.node.place = handle.node.place or (ref, key[0][0])
        return wrapped

    def field(self, handle: Handle, name: str) -> Any:
        if handle.ref is None:
            self.refuse(f"uses the slot {name} of an object that it made")
        if (name,) not in handle.known:
            handle.known[name,] = self.read("field", handle.value, handle.ref, (name, self.reads.constant(name)))
        return handle.known[name,]

    def wrap(self, value: Any, ref: Ref, given: bool | None = None) -> Any:
        """`given` says that it came with the call, so that its sizes, if it is a tensor, may change."""
        if ref.text not in self._wrapped:
            self._wrapped[ref.text] = self._wrap(value, ref, ref.tier == Tier.GIVEN if given is None else given)
        return self._wrapped[ref.text]

    def _wrap(self, value: Any, ref: Ref, given: bool) -> Any:
        kind, reads, name = type(value), self.reads, ref.text
        is_unique = issubclass(kind, (*UNIQUE, type, ModuleType, *NATIVE))
        if is_unique and ref.tier:
            reads.require(f"{name} is {reads.constant(value).text}", ref.tier)
            return self.fixed(value)
        if (issubclass(kind, UNIQUE) and _is_unchanging(value)) or is_harmless(value):
            return value
        if (earlier := self.handles.get(id(value))) and earlier.ref:
            reads.require(f"{name} is {earlier.ref.text}", max(ref.tier, earlier.ref.tier))
            return earlier.proxy
        reads.require(f"type({name}) is {reads.constant(kind).text}", ref.tier)
        if kind is int:
            symbol = Symbol(value, is_setting=ref.tier == Tier.HELD)
            number = self.graph.sizes.new(name, symbol) if ref.tier else value
            self._large += [number] * (value >= _LEAST_ADDRESS)
            return number
        if issubclass(kind, EQUAL) and (kind in EQUAL or kind.__module__ == "numpy") and _is_unchanging(value):
            same = f"{name} == {reads.constant(value).text}"
            is_odd = kind is float and (value == 0 or value != value)  # zero has two signs, and NaN equals nothing
            reads.require(f"repr({name}) == {repr(value)!r}" if is_odd else same, ref.tier)
            return Shape(value) if kind is torch.Size else value
        handle = Handle(self, kind, value, ref)
        if kind is tuple:
            reads.require(f"len({name}) == {len(value)}", ref.tier)
            parts = (self.wrap(each, reads.part(each, ref, f"[{n}]"), given) for n, each in enumerate(value))
            handle.proxy = tuple(parts)
        if ref.tier < Tier.GIVEN and not is_immutable(kind):  # a program may assign `__class__`
            reads.read("field", value, ref, ("__class__", reads.constant("__class__")), fresh=is_tensor)
        if is_tensor(value):
            handle.node = node = self._guarded(self.input, value, ref, given)
            self.inputs += [node, *(node.matrix or ())[:1]]
        self.handles[id(value)] = handle
        return handle.proxy

    def input(self, value: Any, ref: Ref, given: bool) -> Node:
        return input_node(self.graph, self.reads, value, ref, symbolic=given)

    def tensor(self, node: Node, kind: type = torch.Tensor) -> Any:
        return Handle(self, kind, node=node).proxy

    def constant(self, value: Any) -> Any:
        """The real value behind one that is the same in every call."""
        if type(value) in (tuple, Shape):
            return (tuple if type(value) is tuple else torch.Size)(map(self.constant, value))
        if handle := handle_of(value):
            is_fixed = handle.ref and handle.ref.tier == Tier.FIXED and not handle.node
            return handle.value if is_fixed else self.refuse(f"uses a {handle.kind.__name__} as a constant")
        if type(value) in (MethodType, FunctionType, functools.partial):  # code among proxies
            self.refuse("uses an object of its own as a constant")
        return int(value) if type(value) is Size else value

    def _guarded(self, work: Any, *args: Any) -> Any:
        """The code's own handlers must not take an error of ours for one of torch's."""
        asked = self.graph.sizes.asked.copy()
        try:
            return work(*args)
        except Refusal as refusal:
            reason = str(refusal)
        except Exception as error:
            reason = f"makes a call that fails: {str(error).partition(chr(10))[0]:.100}"
        finally:
            self.graph.sizes.asked = asked
        return self.refuse(reason)
