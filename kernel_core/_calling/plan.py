"""A choice made ready to run: how the arguments of one call signature reach the kernel."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import increment_version

from .._ops.arguments import Arguments, map_items
from .._ops.op import Op
from .._plugins.call import Call
from .._plugins.records import Kernel
from .._plugins.registration import Registered
from .._torch import without_autocast
from .request import CheckedCall

_Run = Callable[..., Any]
_LateCall = Call | Callable[[], Call]


class Plan:
    """`run` takes the caller's own arguments. Few plans are asked for their call, so it may be made only then."""

    __slots__ = ("_call", "fallback", "kernel", "op", "run", "scope")

    def __init__(self, run: _Run, kernel: Kernel, call: _LateCall, fallback: str | None, op: Op, scope: object) -> None:
        self.run, self.kernel, self._call, self.fallback = run, kernel, call, fallback
        self.op, self.scope = op, scope  # the native key holds only their addresses, so the plan keeps them alive

    @property
    def call(self) -> Call:
        call = self._call = self._call() if callable(self._call) else self._call
        return call


traces: ContextVar[tuple[Any, ...]] = ContextVar("kernel_core.traces", default=())  # the open `Trace`s


def run_traced(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    watching = [each for each in traces.get() if each._open]
    for each in watching:
        each._before(plan, args, kwargs)
    result = plan.run(*args, **kwargs)
    for each in watching:
        each._after(plan, args, kwargs)
    return result


def runner(checked: CheckedCall, registered: Registered, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Run:
    """A function of the caller's own arguments, good for all calls that differ from this one only in sizes."""
    op, run = checked.request.op, _adapted(checked, registered, args, kwargs)
    if not op.mutates or checked.request.reference_only:
        return run
    written = [name for name in op.mutates if checked.request.arguments[name] is not None]
    positions = [index for index, parameter in enumerate(op.parameters[: len(args)]) if parameter.name in written]
    keywords = [name for name in written if name in kwargs]

    def marking_writes(*args: Any, **kwargs: Any) -> Any:
        # A kernel that writes through a pointer leaves autograd unaware that a saved tensor has changed. The mark
        # comes first, so that what the kernel itself saves for its backward pass stays valid.
        for index in positions:
            increment_version(args[index])
        for name in keywords:
            increment_version(kwargs[name])
        return run(*args, **kwargs)

    return marking_writes


def _adapted(checked: CheckedCall, registered: Registered, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Run:
    """The kernel's function itself where the caller's arguments suit it as they are; otherwise an adapter."""
    op, values = checked.request.op, checked.request.arguments
    fn = _with_steps(checked, registered.kernel.fn)
    by_position = tuple(p.name for p in op.parameters if not p.keyword_only)[: len(args)]
    given = dict(zip(by_position, args, strict=True)) | kwargs

    passed, constants = set(), {}
    left_out = [parameter.name for parameter in registered.left_out]
    for parameter in op.parameters:
        name = parameter.name
        if name in left_out:
            continue
        if name in given and (parameter.holds_tensors or given[name] is values[name]):
            passed.add(name)
        elif name in given or name not in registered.defaulted or fn is not registered.kernel.fn:
            constants[name] = values[name]  # equal in every call with this signature

    if fn is registered.kernel.fn and len(passed) == len(given) and registered.positional[: len(args)] == by_position:
        bare = isinstance(fn, partial) and type(fn) is partial and not (fn.args or fn.keywords)  # as a lease is
        return partial(fn, **constants) if constants else fn.func if bare else fn  # type: ignore[attr-defined]
    positions = [(name, index) for index, name in enumerate(by_position) if name in passed]
    keywords = [name for name in kwargs if name in passed]

    def adapter(*args: Any, **kwargs: Any) -> Any:
        arguments = constants.copy()
        for name, index in positions:
            arguments[name] = args[index]
        for name in keywords:
            arguments[name] = kwargs[name]
        return fn(**arguments)

    return adapter


def _with_steps(checked: CheckedCall, fn: _Run) -> _Run:
    """`fn`, with whatever must happen around it on each call; the result takes keywords only."""
    request = checked.request
    op, device = request.op, request.device
    assert isinstance(device, torch.device)
    if op.check_data and device.type == "cpu" and not request.reference_only:
        fn = partial(_checking, fn, op.check_data, request.arguments)
    if checked.casts or checked.joining:
        fn = partial(_converting, fn, checked.casts, checked.joining, device)
    if checked.autocast_off:
        fn = partial(_within, fn, without_autocast)
    if not checked.has_tensors:
        fn = partial(_within, fn, lambda: device)
    return fn


def _checking(fn: _Run, check: Callable[[Arguments], None], rest: Arguments, /, **arguments: Any) -> Any:
    check(rest | arguments)  # `rest` has the parameters that the kernel leaves out
    return fn(**arguments)


def _converting(
    fn: _Run, casts: dict[str, torch.dtype], joining: set[str], device: torch.device, /, **arguments: Any
) -> Any:
    def joined(name: str, value: Any) -> Any:  # a blocking copy: the caller may refill the buffer once the op returns
        return value.to(device, memory_format=torch.contiguous_format) if name in joining and value.is_cpu else value

    arguments = map_items(arguments, joined) if joining else arguments
    for name, dtype in casts.items():
        arguments[name] = arguments[name].to(dtype, memory_format=torch.contiguous_format)
    return fn(**arguments)


def _within(fn: _Run, context: Callable[[], Any], /, **arguments: Any) -> Any:
    with context():
        return fn(**arguments)
