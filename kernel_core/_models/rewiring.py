"""A copy of a function that sees other values under some of its global names.

Attention modules reach their rotation and their attention through globals. A copy can be given ours for one instance,
where patching the module or the config, which models often share, would change every other model too.
"""

import dis
import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any


class _Globals(dict[str, Any]):
    """Other names are read from the real module each time, so a later patch of it is seen."""

    def __init__(self, real: dict[str, Any], overrides: Mapping[str, object]) -> None:
        super().__init__(overrides, __builtins__=real["__builtins__"], __name__=real.get("__name__"))
        self.real = real

    def __missing__(self, name: str) -> Any:
        return self.real[name]


class Shadow:
    """A Python module in which, however deep, one function is another."""

    def __init__(self, module: ModuleType, old: object, new: object) -> None:
        self.__parts = module, old, new

    def __getattr__(self, name: str) -> Any:
        module, old, new = self.__parts
        value = getattr(module, name)
        return new if value is old else Shadow(value, old, new) if isinstance(value, ModuleType) else value


def globals_read(function: Callable[..., Any]) -> dict[str, Any]:
    """What the code under any decorators reads. Empty if it assigns to a global, which a copy would keep to itself."""
    inner = inspect.unwrap(function)
    if not isinstance(inner, FunctionType):
        return {}
    steps = list(dis.get_instructions(inner))
    if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in steps):
        return {}
    names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    return {name: inner.__globals__[name] for name in names if name in inner.__globals__}


def rewired(function: Any, overrides: Mapping[str, object]) -> Callable[..., Any] | None:
    """The copy, decorators included. None if one of those does not hold what it wraps in its closure."""
    if not isinstance(function, FunctionType):
        return None
    namespace, closure = function.__globals__, function.__closure__
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        namespace = _Globals(namespace, overrides)
    else:
        inner = rewired(wrapped, overrides)
        holds = [_holds(cell, wrapped) for cell in closure or ()]
        if inner is None or not any(holds):
            return None
        closure = tuple(CellType(inner) if held else cell for cell, held in zip(closure or (), holds, strict=True))
    new = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False
