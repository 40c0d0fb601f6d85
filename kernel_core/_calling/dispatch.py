"""An op's callable: look the call up, choose on a miss, run."""

import inspect
from collections.abc import Callable, Hashable
from functools import cache, partial, update_wrapper
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .. import _cache
from .._errors import KernelUnavailable
from .._ops.arguments import Arguments
from .._ops.bodies import served_by, server
from .._ops.op import Op
from .._ops.parameters import Options
from .._plugins.call import Call
from .._plugins.records import PARTS
from .._selection import scope
from .._selection.choice import holds_for_all_sizes, select, set_aside
from .._selection.contenders import Request
from .._selection.devices import plain_description
from .._selection.parts import names_for_parts
from .._selection.ranking import reference_kernel
from .._selection.recomputation import rejoin
from .._torch import PROFILING, within_autograd
from .arrays import Converted, shared_with_numpy
from .compiled import Compiled
from .fallback import announce
from .plan import Plan, runner
from .request import CheckedCall, check_call
from .signature import connect, signature, without_sizes
from .template import CallTemplate, suits_a_template
from .watching import everywhere, is_watched, run_watched, traces

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@cache
def entry_point(op: Op) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return compiled.trace(args, kwargs)
        return dispatch(op, args, kwargs)

    # Dynamo keeps its compiled versions, and their limit, per code object; profilers show the code's name.
    call.__code__ = call.__code__.replace(co_name=op.name, co_qualname=op.name)
    update_wrapper(call, op.declaration, updated=())
    vars(call).update(op_name=op.name, __signature__=_with_options(inspect.signature(op.declaration)))
    if "::" not in op.name:
        call.__module__ = "kernel_core.ops"
    compiled = Compiled(op, call)
    return call


def _with_options(declared: inspect.Signature) -> inspect.Signature:
    own = [each for each in declared.parameters.values() if each.kind is not each.VAR_KEYWORD]
    hints, kind = Options.__annotations__, inspect.Parameter.KEYWORD_ONLY
    options = [inspect.Parameter(name, kind, default=None, annotation=hint) for name, hint in hints.items()]
    return declared.replace(parameters=own + options)


def _in_python(op: Op, args: Args, kwargs: Kwargs) -> Any:
    return _run(op, args, kwargs, signature(op, args, kwargs))


def _run(op: Op, args: Args, kwargs: Kwargs, key: Hashable | None) -> Any:
    if (serve := server.get()) is not None:
        return served_by(None, _by_the_reference if serve == "references" else serve, op, args, kwargs)
    tables = _cache.tables
    plan, place = tables.plans.get(key), key
    if plan is None and within_autograd():
        if rejoined := rejoin():
            try:
                return dispatch(op, args, kwargs)
            finally:
                rejoined.undo()
        # The key tells such calls from all others. Their plans lie elsewhere, so that each of them comes this way.
        place = (key,)
        plan = tables.plans.get(place)
    if plan is None:
        if key is None and (detour := _detour(op, entry_point(op), args, kwargs)):
            return detour()
        plan = _plan(op, args, kwargs, tables, key, place)
    try:
        return run_watched(plan, args, kwargs) if is_watched() else plan.run(*args, **kwargs)
    except Exception as error:
        if not _may_go_on(plan, error):
            raise
    tables.plans.pop(place, None)
    return dispatch(op, args, kwargs)


def _may_go_on(plan: Plan, error: Exception) -> bool:
    """Whether the next kernel is to serve the call. A fallback hides no other error."""
    if isinstance(error, KernelUnavailable):
        set_aside(plan.kernel, plan.call, error)
    else:
        error.add_note(f"raised by kernel {plan.kernel.id} in {plan.call}")
    return isinstance(error, KernelUnavailable)


_WATCHERS = (traces, everywhere, PROFILING, server)
dispatch = connect(_cache.latest_plans, *_WATCHERS, _run, _may_go_on) if connect else _in_python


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


def _plan(op: Op, args: Args, kwargs: Kwargs, tables: _cache.Tables, key: Any, place: object) -> Plan:
    """The plan for a call that missed the cache, to be kept at `place`."""
    sizeless = without_sizes(key)
    template: CallTemplate | None = tables.templates.get(sizeless)
    if template is None:
        arguments, options = _bound(op, args, kwargs)
        checked = check_call(op, arguments, options.get("backend"), options.get("device_type"), has_cache_key=bool(key))
        if checked.request.reference_only and torch.compiler.is_exporting():
            return _exported(checked, args, kwargs)
        template = CallTemplate(checked, args, kwargs, len(sizeless or b""), scope.current_key())
        plan = _selected(template, checked.request.arguments, args, kwargs)
        if sizeless is not None and suits_a_template(checked):
            _cache.store(tables.templates, sizeless, template)
        if key is None or not checked.has_tensors or checked.joining:  # no key holds pinning or the default device
            return plan
    elif template.plan is None or tables.set_aside:
        plan = _selected(template, template.arguments(key), args, kwargs)
    else:
        plan = template.same_plan(template.plan, key, args, kwargs)
        if plan.fallback:
            announce(template.plan.call, plan.fallback)
    _cache.store(tables.plans, place, plan)
    return plan


def _selected(template: CallTemplate, arguments: Arguments, args: Args, kwargs: Kwargs) -> Plan:
    op, _, *rest = template.checked.request
    request = Request(op, arguments, *rest)  # type: ignore[arg-type]
    choice = select(request)
    registered = choice.chosen.registered if choice.chosen else None
    if registered is None:
        from .._selection.explanation import no_kernel_error

        raise no_kernel_error(choice)
    if choice.fallback:
        announce(choice.call, choice.fallback)
    is_new = registered not in template.runners
    if is_new:
        run = runner(template.checked, registered, args, kwargs)
        if registered.kernel.backend == PARTS and (names := names_for_parts(request.named)):
            run = partial(served_by, partial(_with_backend, names), run)
        template.runners[registered] = run
    plan = Plan(template.runners[registered], registered.kernel, choice.call, choice.fallback, op, template.scope)
    if is_new and not op.mutates and holds_for_all_sizes(request, choice):
        template.plan = plan
    return plan


def _by_the_reference(op: Op, args: Args, kwargs: Kwargs) -> Any:
    arguments, options = _bound(op, args, kwargs)
    checked = check_call(op, arguments, None, options.get("device_type"))
    return runner(checked, reference_kernel(op), args, kwargs)(*args, **kwargs)


def _with_backend(names: tuple[str, ...], op: Op, args: Args, kwargs: Kwargs) -> Any:
    return dispatch(op, args, kwargs if kwargs.get("backend") is not None else kwargs | {"backend": names})


def _exported(checked: CheckedCall, args: Args, kwargs: Kwargs) -> Plan:
    """An exported program runs without this library, so it gets the reference whatever `backend=` or a scope says."""
    request = checked.request
    assert isinstance(request.device, torch.device)
    registered = reference_kernel(request.op)
    call = Call(request.op.name, request.arguments, plain_description(request.device), request.needs_grad)
    return Plan(runner(checked, registered, args, kwargs), registered.kernel, call, None, request.op, None)
