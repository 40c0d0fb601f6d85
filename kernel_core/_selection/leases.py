"""Scoped kernels as the caches hold them: without owning their functions.

A scope owns its kernels. What is cached for it outlasts it, so that an equal scope finds it again, but only for as long
as the program keeps those functions.
"""

import copy
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from types import MethodType
from typing import Any, cast

from .. import _cache
from .._plugins.records import Gradient, Kernel
from .._plugins.registration import Registered

Lease = Callable[..., Any]  # calls a function that it does not keep alive; there is one for each function

# By the address of the function. The reference's callback removes the entry before that address can be reused.
_leases: dict[Hashable, tuple[Lease, weakref.ref[Any]]] = {}


def leased(registered: Registered, owner: Kernel) -> Registered:
    """A copy that works for as long as `owner`, the user's record of this kernel, or its functions live."""
    kernel = copy.copy(registered.kernel)
    fields: dict[str, Any] = dict(fn=_lease(owner, attrgetter("fn")), samples=None)
    if owner.accepts is not None:
        fields["accepts"] = _lease(owner, attrgetter("accepts"))
    if owner.gradient:
        fields["gradient"] = Gradient(
            *[_lease(owner, attrgetter(f"gradient.{each}")) for each in ("forward", "backward")]
        )
    if owner.prepare:
        fields["prepare"] = {name: _lease(owner, partial(_pack_of, name)) for name in owner.prepare}
    kernel.__dict__.update(fields)
    return replace(registered, kernel=kernel)


def _pack_of(name: str, kernel: Any) -> Any:
    return kernel.prepare[name]


def _lease(owner: Kernel, field: Callable[[Kernel], Any]) -> Lease:
    fn = field(owner)
    key: Hashable
    try:
        if isinstance(fn, MethodType):  # a new object at each mention
            key = id(fn.__self__), id(fn.__func__)
            watch: Any = weakref.WeakMethod(fn, partial(_end, key))
            lease = partial(_call_method, weakref.WeakMethod(fn))
        else:
            key = id(fn)
            watch = weakref.ref(fn, partial(_end, key))
            lease = partial(cast(Lease, weakref.proxy(fn)))
    except TypeError:  # it takes no weak reference, so the record stands in for it
        key = id(owner), id(fn), None
        watch = weakref.ref(owner, partial(_end, key))
        lease = partial(_call_field, weakref.ref(owner), field)
    return _leases.setdefault(key, (lease, watch))[0]


def _call_method(method: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    return method()(*args, **kwargs)


def _call_field(owner: Callable[[], Any], field: Callable[[Kernel], Any], /, *args: Any, **kwargs: Any) -> Any:
    return field(owner())(*args, **kwargs)


def _end(key: Hashable, _: object) -> None:
    """Drop all that was cached for scopes that cannot come again. It runs in any thread, between any two steps."""
    lease, tables = _leases.pop(key)[0], _cache.tables
    for table in (tables.plans, tables.templates):
        for entry, value in table.copy().items():
            if value.scope and lease in value.scope.leases:
                table.pop(entry, None)
    for entry in tables.rankings.copy():
        if entry[-1] and lease in entry[-1].leases:
            tables.rankings.pop(entry, None)
    for kernel in tables.set_aside.copy():
        if lease in kernel._functions():
            tables.set_aside.pop(kernel, None)
    for entry, scope in _cache.scope_keys.copy().items():
        if lease in scope.leases:
            _cache.scope_keys.pop(entry, None)
