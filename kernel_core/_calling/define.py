"""`define_op`: a declaration in a namespace of its own, made callable."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from .._errors import ArgumentError, bad_argument, did_you_mean, kind_of
from .._ops.declaration import declare
from .._ops.op import OPS
from .dispatch import entry_point

_P = ParamSpec("_P")
_Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _dispatching(declaring: Callable[_P, Any]) -> Callable[_P, _Decorator]:
    @wraps(declaring, assigned=("__doc__",))
    def define_op(name: str, **options: Any) -> _Decorator:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
            raise bad_argument("name", kind_of(name), "'namespace::name', such as 'acme::swish'", of="define_op")
        for option in options.keys() - inspect.signature(declare).parameters:
            raise ArgumentError(
                f"define_op: unknown option '{option}'.{did_you_mean(option, declare.__kwdefaults__ or ())}"
            )
        register = declare(name, **options)

        def define(fn: Callable[..., Any]) -> Callable[..., Any]:
            register(fn)
            return entry_point(OPS[name])

        return define

    define_op.__qualname__ = "define_op"
    return define_op  # type: ignore[return-value]


define_op = _dispatching(declare)
