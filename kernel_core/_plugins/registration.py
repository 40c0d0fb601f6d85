"""The check of a kernel against its op, made when the kernel is registered."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .._errors import ArgumentError, bad_argument, kind_of
from .._ops.op import Op
from .._ops.parameters import REQUIRED, Parameter
from .records import Kernel, canonical


@dataclass(frozen=True, eq=False)
class Registered:
    """A kernel that fits its op, and how its function takes the op's parameters."""

    kernel: Kernel
    left_out: tuple[Parameter, ...]
    positional: tuple[str, ...]  # the function's leading parameters, in its own order
    defaulted: frozenset[str]  # those whose default in the function is the op's


def register_kernels(op: Op, backend: str, kernels: Iterable[object]) -> tuple[Registered, ...]:
    """Check each kernel, and give a copy of it the backend's name and an id of its own."""
    registered: dict[str, Registered] = {}
    for given in kernels:
        if not isinstance(given, Kernel):
            raise bad_argument("kernels", kind_of(given), "Kernel records", of=op.name)
        if given.op != op.name:
            continue
        name, repeat = str(given.name), 1
        while canonical(name) in registered:
            repeat += 1
            name = f"{given.name}_{repeat}"
        kernel = copy.copy(given)
        kernel.__dict__.update(backend=backend, name=name)
        registered[canonical(name)] = _fitted(op, kernel)
    return tuple(registered.values())


def _fitted(op: Op, kernel: Kernel) -> Registered:
    names = [parameter.name for parameter in op.parameters]

    def misfit(problem: str) -> ArgumentError:
        return ArgumentError(f"kernel {kernel.id} {problem}; the parameters of {op.name} are {', '.join(names)}")

    try:
        declared = inspect.signature(kernel.fn).parameters
    except (TypeError, ValueError):
        raise misfit("has no signature that can be read (wrap it in a Python function)") from None
    named = {name: p for name, p in declared.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    for name, each in declared.items():
        if each.default is each.empty and each.kind is each.POSITIONAL_ONLY:
            raise misfit(f"takes '{name}' by position only")
        if each.default is each.empty and name in named and name not in names:
            raise misfit(f"needs the unknown parameter '{name}'")
    takes_all = any(each.kind is each.VAR_KEYWORD for each in declared.values())
    left_out = () if takes_all else tuple(p for p in op.parameters if p.name not in named)
    for parameter in left_out:
        if parameter.default is REQUIRED:
            raise misfit(f"lacks the parameter '{parameter.name}'")
    if isinstance(kernel.dtypes, Mapping):
        for name in kernel.dtypes.keys() - {p.name for p in op.parameters if p.kind == "tensor"}:
            raise misfit(f"limits the dtypes of '{name}', which is not a tensor parameter")

    defaulted = frozenset(
        p.name
        for p in op.parameters
        if p.name in named and type(named[p.name].default) is type(p.default) and named[p.name].default == p.default
    )
    positional = tuple(
        name if p.kind is p.POSITIONAL_OR_KEYWORD else "" for name, p in declared.items() if p.kind < p.VAR_POSITIONAL
    )
    # A decorator's wrapper reports the signature of what it wraps, yet may itself take keywords only.
    wrapped = hasattr(kernel.fn, "__wrapped__")
    return Registered(kernel, left_out, () if wrapped else positional, frozenset() if wrapped else defaulted)
