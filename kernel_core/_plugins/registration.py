"""The check of a kernel against its op, made when the kernel is registered."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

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
    for_forward: tuple[Parameter, ...] = ()  # those that its gradient's forward leaves out
    for_backward: tuple[str, ...] = ()  # those that its gradient's backward takes

    def leaves_out(self, *, needs_grad: bool) -> tuple[Parameter, ...]:
        return self.for_forward if needs_grad and self.kernel.gradient else self.left_out


def register_kernels(op: Op, backend: str, kernels: Iterable[object]) -> tuple[Registered, ...]:
    """Check each kernel, and give a copy of it the backend's name and an id of its own."""
    registered: dict[str, Registered] = {}
    packs: dict[int, Callable[..., Any]] = {}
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
        if given.prepare:  # weights hold packs weakly by these, and kernels with one function share its packs
            kernel.__dict__["prepare"] = {
                key: packs.setdefault(id(fn), partial(fn)) for key, fn in given.prepare.items()
            }
        registered[canonical(name)] = _with_gradient(op, _fitted(op, kernel, kernel.fn))
    return tuple(registered.values())


def _misfit(op: Op, who: str, problem: str) -> ArgumentError:
    names = ", ".join(parameter.name for parameter in op.parameters)
    return ArgumentError(f"{who} {problem}; the parameters of {op.name} are {names}")


def _declared(fn: Callable[..., Any], misfit: Callable[[str], ArgumentError]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn).parameters
    except (TypeError, ValueError):
        raise misfit("has no signature that can be read (wrap it in a Python function)") from None


def _with_gradient(op: Op, registered: Registered) -> Registered:
    kernel = registered.kernel
    if kernel.gradient is None:
        return registered
    if op.mutates:
        problem = "has a Gradient, which an op that writes to its arguments cannot use: declare differentiable=True"
        raise _misfit(op, f"kernel {kernel.id}", problem)
    misfit = partial(_misfit, op, f"the backward of kernel {kernel.id}")
    declared = list(_declared(kernel.gradient.backward, misfit).values())
    leading = [each for each in declared if each.kind <= each.VAR_POSITIONAL][:3]
    if len(leading) < 3 and all(each.kind is not each.VAR_POSITIONAL for each in leading):
        raise misfit("must begin with the parameters grads, saved and needs")
    offered = [
        p.name for p in op.parameters if p.kind != "tensor" or p.or_quantized or p.name in (kernel.prepare or ())
    ]
    taken = []
    for each in declared[len(leading) :]:
        if each.kind is each.VAR_KEYWORD or each.name in offered:
            taken += offered if each.kind is each.VAR_KEYWORD else [each.name]
        elif any(each.name == parameter.name for parameter in op.parameters):
            raise misfit(f"takes the tensor '{each.name}', which forward must save for it")
        elif each.default is each.empty and each.kind is not each.VAR_POSITIONAL:
            raise misfit(f"needs the unknown parameter '{each.name}'")
    forward = _fitted(op, kernel, kernel.gradient.forward, "the forward of ")
    return replace(registered, for_forward=forward.left_out, for_backward=tuple(dict.fromkeys(taken)))


def _fitted(op: Op, kernel: Kernel, fn: Callable[..., Any], role: str = "") -> Registered:
    names, misfit = [parameter.name for parameter in op.parameters], partial(_misfit, op, f"{role}kernel {kernel.id}")
    declared = _declared(fn, misfit)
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
    weights = {p.name for p in op.parameters if p.holds_tensors and not p.many and p not in left_out}
    for name in (kernel.prepare or {}).keys() - (weights - {*op.mutates}):
        raise misfit(f"prepares {name!r}, which is no single tensor that it takes and that the op only reads")

    defaulted = frozenset(
        p.name
        for p in op.parameters
        if p.name in named and type(named[p.name].default) is type(p.default) and named[p.name].default == p.default
    )
    positional = tuple(
        name if p.kind is p.POSITIONAL_OR_KEYWORD else "" for name, p in declared.items() if p.kind < p.VAR_POSITIONAL
    )
    # A decorator's wrapper reports the signature of what it wraps, yet may itself take keywords only.
    wrapped = hasattr(fn, "__wrapped__")
    return Registered(kernel, left_out, () if wrapped else positional, frozenset() if wrapped else defaulted)
