"""Running code without running it: among proxies, on tensors that have no values, and with no effect on anything.

Python itself executes the code, and reaches the world only through the recorder. So every read is noted, and whatever
cannot be vouched for is refused before it happens.
"""

import functools
import re
from collections import defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import torch

from .._calling.dispatch import entry_point
from .._ops.op import OPS, Op
from .._torch import METHODS, is_tensor_function
from . import calls
from .bytecode import caught_by, identifies
from .containers import CONTAINERS, call_method, entry
from .functions import STAND_INS, copy_of
from .graph import mapped
from .proxies import BINARY, Handle, handle_of
from .reads import Ref, Tier, is_immutable
from .sizes import Size
from .tensors import ATTRIBUTES, QUESTIONS, Shape, learns
from .views import VIEWS
from .watch import ABSENT
from .wrapping import EQUAL, NATIVE, UNIQUE, Wrapping, running

_MEMOIZED = type(functools.cache(id))
_QUERY = re.compile(r"_?(is|get|has)_\w+|promote_types")
# No program runs under a tracer, and torch logs a use only once.
_SETTLED = {"_get_tracing_state": None, "_is_tracing": False, "_log_api_usage_once": None}
_TUPLE_FIELD = type(Ref.text)
# Their attributes are looked up in the usual way. Those of a `threading.local`, say, are not.
_USUAL = (
    object, type, ModuleType, FunctionType, BuiltinFunctionType, MethodType, functools.partial, SimpleNamespace,
    ContextVar, property, defaultdict, deque, *CONTAINERS,
)  # fmt: skip
# Each is shown the functions that recorded code calls. For one that it knows, and that no recording could follow, it
# gives what is to run among the proxies instead, and sees to the guards.
SUMMARIES: list[Callable[["Recorder", Handle], Callable[..., Any] | None]] = []


def _callers(trait: Callable[[CodeType], bool]) -> bool:
    return any(trait(code) for package, code in running() if package not in ("torch", "kernel_core"))


class Recorder(Wrapping):
    # Attributes, as Python looks them up.

    def attribute(self, handle: Handle, name: str) -> Any:
        try:
            return self.special(handle, "__getattribute__", name)
        except AttributeError:
            if self.reads.lookup(handle.kind, "__getattr__") is ABSENT:
                raise
        return self.special(handle, "__getattr__", name)

    def special(self, handle: Handle, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A method that Python looks up on the type."""
        found = self.reads.lookup(handle.kind, name)
        if name == "__hash__" and (handle.node or found is object.__hash__ or found is type.__hash__):
            return id(handle)
        if name == "__call__" and getattr(handle.kind, "recorded_as", None):
            return self.attribute(handle, handle.kind.recorded_as)(*args, **kwargs)  # type: ignore[attr-defined]
        if type(found) in NATIVE:
            return self._native_method(found, handle, args, kwargs)
        if found is not ABSENT and found is not None:
            result = self.bound(found, handle.proxy, handle.kind)(*args, **kwargs)
            return bool(result) if name == "__bool__" else result
        if name in BINARY:
            return NotImplemented
        if name == "__bool__":
            return self.reads.lookup(handle.kind, "__len__") is ABSENT or bool(self.special(handle, "__len__"))
        if name in ("__iter__", "__contains__", "__reversed__"):
            if name == "__contains__" and self.reads.lookup(handle.kind, "__iter__") is not ABSENT:
                return args[0] in list(self.special(handle, "__iter__"))
            if self.reads.lookup(handle.kind, "__getitem__") is not ABSENT:
                self.refuse(f"loops over a {handle.kind.__name__}")
        raise TypeError(f"a {handle.kind.__name__} has no {name}")

    def bound(self, found: Any, proxy: Any, kind: type) -> Any:
        """What a class's attribute gives for an instance; for the class itself if `proxy` is None."""
        own = type(found)
        if own is FunctionType or own in (MethodDescriptorType, WrapperDescriptorType, _MEMOIZED):
            return self.fixed(found) if proxy is None else MethodType(self.fixed(found), proxy)
        if own is staticmethod or own is classmethod:
            function = self.fixed(found.__func__)
            return function if own is staticmethod else MethodType(function, self.fixed(kind))
        if own is ClassMethodDescriptorType and id(found) in STAND_INS:
            return MethodType(self.fixed(found), self.fixed(kind))
        getter, handle = self.reads.lookup(own, "__get__"), handle_of(proxy)
        if type(getter) is FunctionType:
            return self.fixed(getter)(self.fixed(found), proxy, self.fixed(kind))
        is_for_instances = (
            own in (GetSetDescriptorType, MemberDescriptorType, _TUPLE_FIELD) or getter is property.__get__
        )
        if getter is ABSENT or own is MethodType or (is_for_instances and handle is None):
            return self.fixed(found)
        if handle is None or not is_for_instances:
            self.refuse(f"uses a {own.__name__}")
        if own is _TUPLE_FIELD:
            return call_method(self, handle, tuple.__getitem__, found.__reduce__()[1][:1])
        return (
            self.fixed(found.fget)(proxy)
            if getter is property.__get__
            else self._native_attribute(handle, found.__name__)
        )

    def _native_attribute(self, handle: Handle, name: str) -> Any:
        if name == "__class__":
            return self.fixed(handle.kind)
        if handle.node and name == "requires_grad":
            return learns(self.graph, handle.node)
        if handle.node and name in ATTRIBUTES:
            return ATTRIBUTES[name](handle.node)
        if handle.node and name in ("T", "mT"):
            return self.torch_call(None, (handle.proxy,), {}, name)
        if handle.node and name == "data":
            return self.torch_call(METHODS.detach, (handle.proxy,), {})
        if handle.node:
            self.refuse(f"reads a tensor's {name}")
        if name == "__dict__" and handle.ref is None:
            return handle.known["own"]
        if issubclass(handle.kind, type) and (name == "__dict__" or is_immutable(handle.value)):
            return self.refuse("looks into a class") if name == "__dict__" else self.fixed(getattr(handle.value, name))
        return self.field(handle, name)

    def _own_table(self, handle: Handle) -> Handle | None:
        if "own" not in handle.known:
            has_one = handle.ref is not None and handle.kind.__dictoffset__
            handle.known["own"] = self.field(handle, "__dict__") if has_one else None
        return handle_of(handle.known["own"])

    def _usual_attribute(self, handle: Handle, name: str) -> Any:
        lookup, proxy = self.reads.lookup, handle.proxy
        found = lookup(handle.kind, name)
        if handle.node and handle.node.dtype is None and name in ("shape", "device"):  # a quantized weight
            return getattr(handle.node, name)
        if found is not ABSENT and lookup(type(found), "__set__") is not ABSENT:
            return self.bound(found, proxy, handle.kind)
        if issubclass(handle.kind, type):
            if (inherited := lookup(handle.value, name)) is not ABSENT:
                return self.bound(inherited, None, handle.value)
        # A method that is set on one tensor is too rare to look for on every call.
        elif not (handle.node and found is not ABSENT) and (table := self._own_table(handle)):
            if (value := entry(self, table, name)) is not ABSENT:
                return value
            if issubclass(handle.kind, ModuleType) and (lazy := entry(self, table, "__getattr__")) is not ABSENT:
                return lazy(name) if found is ABSENT else self.bound(found, proxy, handle.kind)
        if found is ABSENT and handle.kind is MethodType:
            return getattr(self.field(handle, "__func__"), name)
        if found is ABSENT:
            raise AttributeError(name)
        return self.bound(found, proxy, handle.kind)

    def _assign(self, handle: Handle, name: str, value: Any) -> None:
        found = self.reads.lookup(handle.kind, name)
        if type(found) is property and found.fset:
            return self.fixed(found.fset)(handle.proxy, value)  # type: ignore[no-any-return]
        is_plain = self.reads.lookup(type(found), "__set__") is ABSENT and not (handle.node and found is not ABSENT)
        if is_plain and handle.node and handle.ref is None and handle not in self.changed:  # a mark on a new tensor
            handle.known["own"], self.changed[handle] = Handle(self, dict).proxy, None
        table = self._own_table(handle) if is_plain and not issubclass(handle.kind, type) else None
        if table is None or (table.ref and table.ref.tier != Tier.GIVEN):
            self.refuse(f"sets the attribute {name}")
        return self.store(table, name, value)

    def store(self, handle: Handle, key: Any, value: Any) -> None:
        """Only what came with the call may change, as a cache does."""
        if handle.ref and handle.ref.tier != Tier.GIVEN:
            self.refuse(f"changes a {handle.kind.__name__}")
        handle.stored[key] = value
        if handle.ref:
            self.changed[handle] = None

    # Calls.

    def _native_method(self, method: Any, handle: Handle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = method.__name__
        if name in ("__getattribute__", "__setattr__") and method.__objclass__ not in _USUAL:
            self.refuse(f"looks into a {handle.kind.__name__}")
        if name == "__getattribute__":
            return self._usual_attribute(handle, self.constant(args[0]))
        if name == "__setattr__":
            return self._assign(handle, *args)
        if name == "__call__":
            return self.call(handle, args, kwargs)
        if handle.node and is_tensor_function(method):
            return self.torch_call(method, (handle.proxy, *args), kwargs)
        if issubclass(handle.kind, CONTAINERS) and method.__objclass__ is not object and not kwargs:
            return call_method(self, handle, method, args)
        if method.__objclass__ is object and name in ("__init__", "__eq__", "__lt__", "__le__", "__gt__", "__ge__"):
            return None if name == "__init__" else NotImplemented
        if method is object.__ne__:
            equal = self.special(handle, "__eq__", *args)
            return equal if equal is NotImplemented else not equal
        if handle.kind is ContextVar and name in ("get", "set", "reset"):
            return self._context_variable(handle, name, *args)
        if issubclass(handle.kind, type) and name in ("__or__", "__ror__"):
            return handle.value | self.constant(args[0])
        return self.refuse(f"calls {handle.kind.__name__}.{name}")

    def _context_variable(self, handle: Handle, name: str, *args: Any) -> Any:
        """The code may set one for a while. `stored` has each value under its token."""
        assert handle.ref is not None
        if name == "set":
            handle.stored[token := object()] = args[0]
            return token
        if name == "reset":
            return None if handle.stored and handle.stored.popitem()[0] is args[0] else self.refuse("resets a variable")
        if handle.stored:
            return next(reversed(handle.stored.values()))
        ref = self.reads.let(f"{handle.ref.text}.get({'ABSENT' * len(args)})", Tier.GIVEN)
        value = self.wrap(handle.value.get(ABSENT) if args else handle.value.get(), ref)
        return args[0] if value is ABSENT else value

    def call(self, handle: Handle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value, kind = handle.value, handle.kind
        if stand_in := STAND_INS.get(id(value)):
            return stand_in(self, *args, **kwargs)
        if kind is FunctionType:
            if (op := OPS.get(vars(value).get("op_name", ""))) and entry_point(op) is value:
                return self.op_call(op, handle, args, kwargs)
            if "copy" not in handle.known:
                summaries = (each(self, handle) for each in SUMMARIES)
                handle.known["copy"] = next(filter(None, summaries), None) or copy_of(self, handle)
            return handle.known["copy"](*args, **kwargs)
        if kind is MethodType:
            return self.field(handle, "__func__")(self.field(handle, "__self__"), *args, **kwargs)
        if issubclass(kind, functools.partial):
            function, first, named = (self.field(handle, each) for each in ("func", "args", "keywords"))
            return function(*first, *args, **dict(named.items()) | kwargs)
        if issubclass(kind, type):
            return self._made(value, args, kwargs)
        if kind in (MethodDescriptorType, WrapperDescriptorType) and args and (receiver := handle_of(args[0])):
            return self._native_method(value, receiver, args[1:], kwargs)
        if kind is _MEMOIZED and handle.ref and handle.ref.tier == Tier.FIXED:  # only its first call has an effect
            if self.graph.has_drawn:  # guards ask first, so its own draws would come out of turn
                self.refuse("draws, and then calls a memoized function")
            return self._asked(value, args, kwargs)
        if kind is BuiltinFunctionType and (value.__module__ or "").startswith("torch"):
            if value.__name__.lstrip("_").startswith("has_torch_function"):
                return False
            if value.__name__ in _SETTLED:
                return _SETTLED[value.__name__]
            if _QUERY.fullmatch(value.__name__) and not any(map(handle_of, args)) and not kwargs:
                return self._asked(value, args, {})
            if is_tensor_function(value):
                return self.torch_call(value, args, kwargs)
        return self.refuse(f"calls {getattr(value, '__qualname__', None) or kind.__name__}")

    def _asked(self, question: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Every call asks again."""
        if question is torch.is_grad_enabled:
            return self.graph.gradients
        args, kwargs = self.constant(args), {name: self.constant(each) for name, each in kwargs.items()}
        name = self.reads.constant
        given = [*(name(each).text for each in args), *(f"{key}={name(each).text}" for key, each in kwargs.items())]
        answer = self._guarded(lambda: question(*args, **kwargs))
        return self.wrap(answer, self.reads.let(f"{name(question).text}({', '.join(given)})", Tier.GIVEN), given=False)

    def _made(self, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An instance of a plain class. It becomes real only if the program keeps it."""
        lookup = self.reads.lookup
        if (
            lookup(kind, "__new__") is not object.__new__
            or lookup(kind, "__del__") is not ABSENT
            or not kind.__dictoffset__
        ):
            self.refuse(f"makes a {kind.__name__}")
        handle = Handle(self, kind, object.__new__(kind))
        handle.known["own"] = Handle(self, dict).proxy
        self.special(handle, "__init__", *args, **kwargs)
        return handle.proxy

    def operand(self, value: Any) -> Any:
        """An argument, as the graph takes it."""
        if type(value) is Shape:
            return tuple(value)
        if handle := handle_of(value):
            if issubclass(handle.kind, list):
                return mapped(list(value), self.operand)
            return handle.node or self.refuse(f"gives torch a {handle.kind.__name__}")
        if not issubclass(type(value), (*EQUAL, *UNIQUE, Size)) and value not in (int, float, bool):
            self.refuse(f"gives torch a {type(value).__name__}")
        return value

    def torch_call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str | None = None) -> Any:
        operands, options = mapped((args, kwargs), self.operand)
        if name is None and fn.__name__ in QUESTIONS:
            return QUESTIONS[fn.__name__](*operands, **options)
        name = name or self._guarded(calls.name_of, fn)
        # It could not run afresh, to meet the error itself.
        if self.graph.effects and _callers(lambda code: bool(caught_by(code) - calls.never_raised(name, operands))):
            self.refuse("may catch a call's error after a write or a draw")
        if name == "contiguous" and _callers(identifies):
            self.refuse("may ask whether a tensor was contiguous")
        result = self._guarded(self.add_call, fn, operands, options, name)
        first = handle_of(args[0]) if args else None
        if first and type(result) is calls.Rebound:
            first.node = result[0]
            return args[0]
        return args[0] if first and result is first.node and name not in (*VIEWS, "getitem") else self._tensors(result)

    def add_call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
        return calls.call(self.graph, fn, args, kwargs, name)

    def op_call(self, op: Op, function: Handle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function.ref:
            self.reads.require(f"{function.ref.text} is {self.reads.constant(function.value).text}", function.ref.tier)
        return self._tensors(self._guarded(self.graph.op, op, *mapped((args, kwargs), self.operand)))

    def _tensors(self, result: Any) -> Any:
        if isinstance(result, (tuple, list)):
            return type(result)([self.tensor(each) for each in result])
        return None if result is None else self.tensor(result)
