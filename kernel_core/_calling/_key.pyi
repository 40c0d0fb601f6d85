from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

def configure(
    types: tuple[type, ...],
    native_access: tuple[int, ...],
    scope: ContextVar[Any],
    unusual: tuple[Callable[[], object], ...],
    function_modes: Callable[[], object],
    autograd: tuple[Callable[..., object], ...],
    steered: set[bool],
    forward_ad: dict[str, Any],
    dual_level: str,
    in_python: Callable[[object, tuple[Any, ...], dict[str, Any]], Hashable | None],
    /,
) -> None: ...
def connect(
    latest_plans: list[dict[Any, Any]],
    traces: ContextVar[Any],
    on_miss: Callable[..., Any],
    on_error: Callable[..., bool],
    /,
) -> Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]: ...
def signature(op: object, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Hashable | None: ...
def without_sizes(key: Hashable | None, /) -> bytes | None: ...
