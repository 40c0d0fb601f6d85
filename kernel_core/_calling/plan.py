"""A choice made ready to run: how the arguments of one call signature reach the kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.autograd.graph import increment_version

from .._frozen import FrozenWeight, values_of
from .._ops.arguments import items
from .._ops.op import Op
from .._plugins.call import Call
from .._plugins.records import Kernel
from .._plugins.registration import Registered
from .request import CheckedCall
from .steps import with_steps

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


def runner(checked: CheckedCall, registered: Registered, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Run:
    """A function of the caller's own arguments, good for all calls that differ from this one only in sizes."""
    op, places = checked.request.op, _frozen_places(checked, len(args))
    run = _adapted(checked, with_steps(checked, registered, thawed=bool(places)), registered, args, kwargs)
    run = _thawing_by_position(run, places) if places else run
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


def _frozen_places(checked: CheckedCall, count: int) -> list[int]:
    """Where the frozen weights stand among `count` positional arguments, if all of them do and no cast adds any."""
    frozen = {name for name, spec in items(checked.request.arguments) if getattr(spec, "frozen", False)}
    given = checked.request.op.parameters[:count]
    places = [index for index, each in enumerate(given) if each.name in frozen and not each.many]
    return places if len(places) == len(frozen) and not checked.casts else []


def _thawing_by_position(run: _Run, places: list[int]) -> _Run:
    """The step would bind every name, at several times the cost of a dispatch. Models pass the values themselves."""

    def thawing(*args: Any, **kwargs: Any) -> Any:
        for index in places:
            if type(args[index]) is FrozenWeight:
                return run(*map(values_of, args), **kwargs)
        return run(*args, **kwargs)

    return thawing


def _adapted(
    checked: CheckedCall, fn: _Run, registered: Registered, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Run:
    """The kernel's function itself where the caller's arguments suit it as they are; otherwise an adapter."""
    op, values = checked.request.op, checked.request.arguments
    by_position = tuple(p.name for p in op.parameters if not p.keyword_only)[: len(args)]
    given = dict(zip(by_position, args, strict=True)) | kwargs

    passed, constants = set(), {}
    left_out = [parameter.name for parameter in registered.leaves_out(needs_grad=checked.request.needs_grad)]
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
