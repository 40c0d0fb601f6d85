"""What must happen around a kernel's function on each call. Each step takes keywords only."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from .. import _frozen
from .._ops.arguments import Arguments, as_outputs, items, map_items, tensors_of
from .._plugins.call import Call
from .._plugins.records import PARTS
from .._plugins.registration import Registered
from .._selection.devices import plain_description
from .._selection.process import is_reference
from .._selection.ranking import ranking
from .._torch import not_plain_memory, without_autocast
from .gradients import Differentiated
from .handles import on_copies_if_compiled
from .request import CheckedCall

_Run = Callable[..., Any]


def with_steps(checked: CheckedCall, registered: Registered, *, thawed: bool = False) -> _Run:
    """The kernel's function itself, if it needs none. `thawed` promises values in the place of each frozen weight."""
    request, kernel = checked.request, registered.kernel
    op, device = request.op, request.device
    assert isinstance(device, torch.device)
    fn, packs = kernel.fn, {name: pack for name, pack in (kernel.prepare or {}).items() if request.arguments[name]}
    if request.needs_grad and kernel.gradient:
        call = Call(op.name, request.arguments, plain_description(device), True)
        fn = Differentiated(
            op, registered, call, ranking(op, device, request.named).strict, partial(_packed, packs)
        ).run
    elif packs:
        fn = partial(_packing, fn, packs)
    if request.needs_grad and not (kernel.gradient or request.reference_only):
        is_ours = op.body is None and (kernel.backend == PARTS or is_reference(str(kernel.backend)))
        fn = fn if is_ours else partial(on_copies_if_compiled, fn)
    if op.check_data and device.type == "cpu" and not request.reference_only:
        fn = partial(_checking, fn, op.check_data, request.arguments)
    if frozen := {name for name, spec in items(request.arguments) if getattr(spec, "frozen", False)}:
        fn = partial(_unshared, fn, frozen) if op.body else fn
        fn = fn if thawed else partial(_thawing, fn, frozen)
    if checked.casts or checked.joining:
        fn = partial(_converting, fn, checked.casts, checked.joining, device)
    if checked.autocast_off:
        fn = partial(_within, fn, without_autocast)
    if not checked.has_tensors:
        fn = partial(_within, fn, lambda: device)
    return fn


def _packed(packs: Mapping[str, _Run], arguments: Arguments) -> Arguments:
    return arguments | {name: _frozen.packed(arguments[name], pack) for name, pack in packs.items()}


def _packing(fn: _Run, packs: Mapping[str, _Run], /, **arguments: Any) -> Any:
    return fn(**_packed(packs, arguments))


def _thawing(fn: _Run, names: set[str], /, **arguments: Any) -> Any:
    given = {name: arguments[name] for name in names}  # it keeps the owners alive
    return fn(**arguments | map_items(given, lambda _, value: _frozen.values_of(value)))


def _unshared(fn: _Run, names: set[str], /, **arguments: Any) -> Any:
    """An outsider's op may return a view of an input, through which a frozen weight could be written to."""
    private = {id(each.untyped_storage()) for each in tensors_of({name: arguments[name] for name in names})}
    result = fn(**arguments)
    outputs = [
        each.clone()
        if each.layout == torch.strided and not not_plain_memory(each) and id(each.untyped_storage()) in private
        else each
        for each in as_outputs(result)
    ]
    return tuple(outputs) if isinstance(result, tuple) else next(iter(outputs), None)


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
        value = arguments[name]
        frozen = _frozen.is_frozen(value)
        arguments[name] = (
            _frozen.cast(value, dtype) if frozen else value.to(dtype, memory_format=torch.contiguous_format)
        )
    return fn(**arguments)


def _within(fn: _Run, context: Callable[[], Any], /, **arguments: Any) -> Any:
    with context():
        return fn(**arguments)
