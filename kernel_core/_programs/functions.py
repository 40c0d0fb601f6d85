"""A function's own code, run among proxies: a copy of it gets other globals, cells, defaults and builtins."""

import abc
import builtins
import collections
import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any, Protocol, SupportsInt

import torch

from .bytecode import what_goes_unseen
from .containers import Reader, entry
from .proxies import Handle, Proxy, handle_of
from .reads import Tier
from .sizes import Size
from .tensors import Shape
from .watch import ABSENT

# These act on their arguments only through Python's protocols, which proxies serve, and have no effect of their own.
_PURE = """abs all any bool bytes chr complex dict divmod enumerate filter float format frozenset getattr hasattr int
    iter list map max min next ord pow range repr reversed round set setattr slice sorted str sum tuple zip"""
_HARMLESS = [
    *(getattr(builtins, name) for name in _PURE.split()),
    *(functools.partial, functools.reduce, itertools.chain, itertools.product, itertools.repeat, itertools.accumulate),
    *(itertools.islice, itertools.zip_longest, torch.finfo, torch.iinfo, torch.device, torch.dtype, type(None)),
    *(collections.OrderedDict, collections.defaultdict),
]
_HARMLESS_IDS = frozenset(map(id, _HARMLESS))
# The ways of `isinstance` that look at a value's type, and not at what it holds.
_PLAIN_CHECKS = [
    type(each).__instancecheck__ for each in (object, abc.ABC, SupportsInt, torch.nn.Parameter, torch.nn.Buffer)
]


class Host(Reader, Protocol):
    def fixed(self, value: Any) -> Any: ...
    def field(self, handle: Handle, name: str) -> Any: ...
    def bound(self, found: Any, proxy: Any, kind: type) -> Any: ...
    def attribute(self, handle: Handle, name: str) -> Any: ...
    def special(self, handle: Handle, name: str, /, *args: Any, **kwargs: Any) -> Any: ...


def is_harmless(value: Any) -> bool:
    """Whether recorded code may have the function or the class itself."""
    if issubclass(type(value), type) and issubclass(value, BaseException):
        return True
    return id(value) in _HARMLESS_IDS or (type(value) is type(abs) and value.__module__ in ("math", "_operator"))


class Globals(dict[str, Any]):
    """It stays empty, so that each name is asked for."""

    def __init__(self, host: Host, real: Handle) -> None:
        self.own = {"__builtins__": {"__import__": functools.partial(_imported, host)}}
        self.own["__name__"] = real.value.get("__name__")
        super().__init__(self.own)
        self.host, self.real = host, real

    def __missing__(self, name: str) -> Any:
        value = entry(self.host, self.real, name)
        if value is ABSENT:
            value = entry(self.host, _handle(self.host.fixed(vars(builtins))), name)
        if value is ABSENT:
            raise NameError(name)
        return value


def _handle(proxy: Any) -> Handle:
    handle = handle_of(proxy)
    assert handle is not None
    return handle


def _imported(host: Host, name: str, _: Any = None, __: Any = None, names: Any = (), level: int = 0) -> Any:
    if level:
        package = sys._getframe(1).f_globals["__package__"].rsplit(".", level - 1)[0]
        name = f"{package}.{name}" if name else package
    modules = _handle(host.fixed(sys.modules))
    if handle_of(entry(host, modules, name)) is None:
        host.refuse(f"imports {name}")
    return entry(host, modules, name if names else name.partition(".")[0])


def copy_of(host: Host, function: Handle) -> Callable[..., Any]:
    assert function.ref is not None
    real, reads = function.value, host.reads
    code = host.field(function, "__code__")
    if reason := what_goes_unseen(code):
        host.refuse(f"calls {code.co_qualname}, which {reason}")
    where = reads.part(real.__globals__, function.ref, ".__globals__")
    reads.require(f"{where.text} is {reads.constant(real.__globals__).text}", where.tier)
    held = [
        host.read(
            "field", cell, reads.part(cell, function.ref, f".__closure__[{index}]"), _named(host, "cell_contents")
        )
        for index, cell in enumerate(real.__closure__ or ())
    ]
    cells = tuple(map(CellType, held))
    namespace = Globals(host, _handle(host.fixed(real.__globals__)))
    copy = FunctionType(code, namespace, real.__name__, host.field(function, "__defaults__"), cells)
    if code.co_kwonlyargcount and (defaults := host.field(function, "__kwdefaults__")):
        copy.__kwdefaults__ = dict(defaults.items())
    return copy


def _named(host: Host, name: str) -> Any:
    return name, host.reads.constant(name)


class _Super:
    def __init__(self, host: Host, start: type, proxy: Any) -> None:
        object.__setattr__(self, "parts", (host, start, proxy))

    def __getattribute__(self, name: str) -> Any:
        host, start, proxy = object.__getattribute__(self, "parts")
        handle = _handle(proxy)
        if issubclass(handle.kind, type):
            host.refuse("calls super() in a class method")
        found = host.reads.lookup(handle.kind, name, start)
        if found is ABSENT:
            raise AttributeError(name)
        return host.bound(found, proxy, handle.kind)


def _super(host: Host, start: Any = None, proxy: Any = None) -> _Super:
    if start is None:
        frame = sys._getframe(1)
        while type(frame.f_globals) is not Globals:
            frame = frame.f_back  # type: ignore[assignment]
        start, proxy = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    return _Super(host, _handle(start).value, proxy)


def kind_of(value: Any) -> type:
    """The type that it would have outside a recording."""
    kind = type(value)
    return _handle(value).kind if kind is Proxy else int if kind is Size else torch.Size if kind is Shape else kind


def _classes(host: Host, given: Any) -> Any:
    if type(given) is tuple:
        return tuple(_classes(host, each) for each in given)
    kind = host.constant(given)
    asks = type(kind).__instancecheck__ if isinstance(kind, type) else None
    if asks and (asks not in _PLAIN_CHECKS or getattr(kind, "_is_protocol", False)):
        host.refuse(f"asks whether something is a {kind.__name__}")
    return kind


def _isinstance(host: Host, value: Any, classes: Any) -> bool:
    handle = handle_of(value)
    if handle and handle.value is not None:
        return isinstance(handle.value, _classes(host, classes))
    return issubclass(kind_of(value), _classes(host, classes))


def _len(host: Host, value: Any) -> Any:
    return host.special(handle, "__len__") if (handle := handle_of(value)) else len(value)


def _callable(host: Host, value: Any) -> bool:
    return host.reads.lookup(kind_of(value), "__call__") is not ABSENT


def _id(host: Host, value: Any) -> Any:
    handle = handle_of(value)
    if handle is None or handle.ref is None or handle.ref.tier == Tier.GIVEN:
        return host.refuse("calls id")
    if handle.ref.tier == Tier.FIXED:
        return host.fixed(id(handle.value))
    ref = host.reads.let(f"id({handle.ref.text})", Tier.HELD)
    host.graph.sizes.addresses.add(ref.text)
    return host.wrap(id(handle.value), ref)


def _type(host: Host, value: Any) -> Any:
    return host.fixed(kind_of(value))


def _signature(host: Host, function: Any) -> inspect.Signature:
    is_bound = type(function) is MethodType
    inner = outer = function.__func__ if is_bound else function
    while inner is not None:  # all that it will look at
        if kind_of(inner) is not FunctionType or hasattr(inner, "__signature__"):
            host.refuse("asks for an unusual signature")
        inner.__code__, inner.__defaults__, inner.__kwdefaults__  # noqa: B018
        inner = getattr(inner, "__wrapped__", None)
    real = _handle(outer).value
    return inspect.signature(MethodType(real, object) if is_bound else real)


def _without_gradients(host: Host) -> Any:
    return host.refuse("turns gradients off") if host.graph.gradients else contextlib.nullcontext()


def _applied(host: Host, function: Any, *args: Any) -> Any:
    """Without gradients, an autograd function is its forward pass."""
    if host.graph.gradients:
        host.refuse(f"calls {function.__name__}, which has a backward pass of its own")
    is_apart = function.setup_context is not host.fixed(torch.autograd.Function).setup_context
    return function.forward(*[] if is_apart else [host.fixed(torch.autograd.function.FunctionCtx)()], *args)


_APPLY = vars(torch.autograd.Function)["apply"]  # a class method, which is native from torch 2.14

# By the id of each function or class that would see through a proxy, or do more than the recorder can follow.
STAND_INS: dict[int, Callable[..., Any]] = {
    id(super): _super,
    id(isinstance): _isinstance,
    id(issubclass): lambda host, kind, classes: issubclass(host.constant(kind), _classes(host, classes)),
    id(len): _len,
    id(callable): _callable,
    id(type): _type,
    id(inspect.signature): _signature,
    id(torch.no_grad): _without_gradients,
    id(getattr(_APPLY, "__func__", _APPLY)): _applied,
    id(id): _id,
    id(vars): lambda host, value: value.__dict__,
    id(torch.Size): lambda host, sizes: Shape(sizes),
    id(MethodType): lambda host, function, owner: MethodType(function, owner),
}
