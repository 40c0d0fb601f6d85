"""An op's callable: look the call up, choose on a miss, run."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .. import _cache
from .._contracts.op import Arguments, Op
from .._errors import KernelUnavailable
from .._plugins.call import Call
from .._selection import scope
from .._selection.choice import select, set_aside
from .._selection.devices import plain_description
from .._selection.explanation import no_kernel_error
from .._selection.ranking import reference_kernel
from .._selection.recomputation import rejoin
from .._torch import within_autograd
from .arrays import Converted, shared_with_numpy
from .compiled import Compiled
from .fallback import announce
from .form import Form, form_of
from .plan import Plan, runner
from .request import Prepared, prepare
from .signature import signature, without_sizes
from .trace import active, run_traced

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@cache
def entry_point(op: Op) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return compiled.trace(args, kwargs)
        plans = _cache.tables.plans
        key = place = signature(op, args, kwargs)
        plan = plans.get(key)
        if plan is None and within_autograd():
            if rejoined := rejoin():
                try:
                    return call(*args, **kwargs)
                finally:
                    rejoined.undo()
            # The key tells such calls from all others. Their plans lie elsewhere, so that each of them comes this way.
            place = (key,)
            plan = plans.get(place)
        if plan is None:
            if key is None and (detour := _detour(op, call, args, kwargs)):
                return detour()
            plan = _plan(op, args, kwargs, plans, key, place)
        try:
            if traces := active.get():
                return run_traced(traces, plan, args, kwargs)
            return plan.run(*args, **kwargs)
        except KernelUnavailable as error:
            set_aside(plan.kernel, plan.call, error)
            plans.pop(place, None)
        except Exception as error:
            error.add_note(f"raised by kernel {plan.kernel.id} in {plan.call}")
            raise
        return call(*args, **kwargs)

    # Dynamo keeps its compiled versions, and their limit, per code object; profilers show the code's name.
    call.__code__ = call.__code__.replace(co_name=op.name, co_qualname=op.name)
    call.__name__ = call.__qualname__ = op.name
    call.op_name = op.name  # type: ignore[attr-defined]
    compiled = Compiled(op, call)
    return call


def _bound(op: Op, args: Args, kwargs: Kwargs) -> tuple[Arguments, Kwargs]:
    """The op's own arguments by name, and the options that every op takes."""
    if "backend" not in kwargs and "device_type" not in kwargs:
        return op.bind(args, kwargs), {}
    named = dict(kwargs)
    options: Kwargs = {name: named.pop(name) for name in ("backend", "device_type") if name in named}
    return op.bind(args, named), options


def _detour(op: Op, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Callable[[], Any] | None:
    """The way of a call that holds arrays, or torch.fx's proxies, in place of tensors."""
    if quick := shared_with_numpy(op, call, args, kwargs):
        return quick
    arguments, options = _bound(op, args, kwargs)
    converted = Converted(op, arguments)
    if converted.changed:
        return lambda: converted.result(call(**converted.arguments, **options))
    if any(isinstance(value, torch.fx.Proxy) for value in arguments.values()):
        return partial(torch.overrides.handle_torch_function, call, arguments.values(), *args, **kwargs)
    return None


def _plan(op: Op, args: Args, kwargs: Kwargs, plans: dict[Any, Any], key: Hashable | None, place: object) -> Plan:
    """The plan for a call that missed the cache, to be kept at `place`."""
    forms, within, sizeless = _cache.tables.forms, scope.current_key(), without_sizes(key)
    form: Form | None = forms.get(sizeless)
    if form is not None:
        prepared, request = form.prepared, form.request(args, kwargs)
    else:
        arguments, options = _bound(op, args, kwargs)
        prepared = prepare(op, arguments, options.get("backend"), options.get("device_type"), vouched=key is not None)
        request = prepared.request
        if request.reference_only and torch.compiler.is_exporting():
            return _exported(prepared, args, kwargs)
        if sizeless is not None and (form := form_of(prepared, args, within)):
            _cache.store(forms, sizeless, form)
    choice = select(request)
    registered = choice.chosen.registered if choice.chosen else None
    if registered is None:
        raise no_kernel_error(choice)
    if choice.fallback:
        announce(choice.call, choice.fallback)
    runners = form.runners if form else {}
    if registered not in runners:
        runners[registered] = runner(prepared, registered, args, kwargs)
    plan = Plan(runners[registered], registered.kernel, choice.call, choice.fallback, op, within)
    # The key holds neither pinning nor torch's default device.
    if key is not None and prepared.has_tensors and not prepared.joining:
        _cache.store(plans, place, plan)
    return plan


def _exported(prepared: Prepared, args: Args, kwargs: Kwargs) -> Plan:
    """An exported program runs without this library, so it gets the reference whatever `backend=` or a scope says."""
    request = prepared.request
    assert isinstance(request.device, torch.device)
    registered = reference_kernel(request.op)
    call = Call(request.op.name, request.arguments, plain_description(request.device), request.needs_grad)
    return Plan(runner(prepared, registered, args, kwargs), registered.kernel, call, None, request.op, None)
