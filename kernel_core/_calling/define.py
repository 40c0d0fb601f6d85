"""`define_op`: a declaration in a namespace of its own, made callable."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from .._errors import bad_argument, kind_of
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
        register = declare(name, **options)

        def define(fn: Callable[..., Any]) -> Callable[..., Any]:
            register(fn)
            return entry_point(OPS[name])

        return define

    return define_op  # type: ignore[return-value]


define_op = _dispatching(declare)
