"""Running a composite op's body, while something other than the usual choice serves the ops that it calls."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal

from torch.compiler import is_dynamo_compiling

# A function of an op, its positional arguments and its keywords; or each op's reference, whatever the scope.
Server = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any] | Literal["references"]

server: ContextVar[Server | None] = ContextVar("kernel_core.server", default=None)


def served_by(serve: Server | None, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`serve` gets the ops that `fn` calls itself, and not those that their kernels call."""
    if is_dynamo_compiling():
        return fn(*args, **kwargs)
    token = server.set(serve)
    try:
        return fn(*args, **kwargs)
    finally:
        server.reset(token)
