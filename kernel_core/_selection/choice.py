"""The one function that chooses a kernel. Dispatch, `explain` and error messages all use its result."""

from dataclasses import replace
from functools import partial

import numpy as np

from .. import _cache
from .._errors import KernelUnavailable, kind_of
from .._plugins.call import Call
from .._plugins.records import PARTS, Kernel
from .contenders import Choice, Contender, Ranking, Request, Verdict
from .limits import input_limit
from .parts import Parts
from .ranking import ranking


def select(request: Request, *, ask_all: bool = False) -> Choice:
    """Take the first contender that accepts. `ask_all` also hears those ranked below it, which changes nothing."""
    ranked = ranking(request.op, request.device, request.named)
    call = Call(request.op.name, request.arguments, ranked.device, request.needs_grad)
    ranked = ranked.for_call(call, request.reference_only)
    chosen = fallback = None
    verdicts: list[Verdict] = []
    parts = Parts(request, partial(select, ask_all=True)) if request.op.parts else None
    for contender in parts.in_order(ranked) if parts else ranked.contenders:
        reason = contender.excluded_because or _declines(contender, call, request.reference_only)
        # The reference would do for an op of the body just what its own call may not.
        unasked_reference = contender.reference and not contender.names & ranked.asked_for
        if parts and not reason and (contender.backend == PARTS or unasked_reference):
            reason = parts.objection(ranked, len(verdicts), in_any_case=ask_all)
        if reason is None and chosen is None:
            fallback = fallback or _fallback_reason(contender, request, ranked, verdicts)
            reason = "would be a fallback, which strict mode forbids" if fallback and ranked.strict else None
            chosen = None if reason else contender
        verdicts.append((contender, reason))
        if chosen and not ask_all:
            break
    return ranked.reviewed(Choice(call, chosen, verdicts, fallback if chosen else None, parts=parts), quiet=ask_all)


def holds_for_all_sizes(request: Request, choice: Choice) -> bool:
    """Whether `select` would choose the same for any shapes and strides, for as long as no kernel is set aside."""
    ranked = ranking(request.op, request.device, request.named)
    asked_the_parts = choice.parts and choice.parts.was_asked
    return not _cache.tables.set_aside and not asked_the_parts and ranked.holds_for_all_sizes(choice)


def set_aside(kernel: Kernel, call: Call, error: KernelUnavailable) -> None:
    tables = _cache.tables
    if kernel not in tables.set_aside:
        _cache.store(tables.set_aside, kernel, {})
    _cache.store(tables.set_aside.get(kernel, {}), repr(call), str(error) or "raised KernelUnavailable")
    # The same call may be cached under other spellings and in other scopes.
    for key, plan in tables.plans.copy().items():
        if plan.kernel.fn is kernel.fn and plan.call.arguments == call.arguments:
            tables.plans.pop(key, None)


def _declines(contender: Contender, call: Call, reference_only: str | None) -> str | None:
    assert contender.registered is not None
    kernel = contender.registered.kernel
    if reference_only and not contender.reference and contender.backend != PARTS:
        return f"only the reference can serve this call: {reference_only}"
    if reason := input_limit(contender.registered, call):
        return reason
    aside = _cache.tables.set_aside
    if aside and kernel in aside and (reason := aside.get(kernel, {}).get(repr(call))):
        return reason
    if contender.device is not call.device:
        call = replace(call, device=contender.device)
    try:
        reason = _reason(kernel.accepts(call)) if kernel.accepts else None
        return reason or (_reason(contender.hook(call=call)) if contender.hook else None)
    except Exception as error:
        error.add_note(f"raised while asking kernel {kernel.id} whether it accepts {call}")
        raise


def _reason(answer: object) -> str | None:
    if isinstance(answer, np.bool_):
        answer = bool(answer)
    if answer is None or answer is True:
        return None
    if answer is False or isinstance(answer, str):
        return answer or "declines these inputs"
    raise TypeError(f"the answer must be True, None, False or a reason, and it was {kind_of(answer)}")


def _fallback_reason(accepting: Contender, request: Request, ranked: Ranking, verdicts: list[Verdict]) -> str | None:
    """Why those that were expected to run do not, if that leaves the call to a reference that nobody asked for."""
    if not accepting.reference or request.reference_only or accepting.names & ranked.asked_for:
        return None
    broken = [(each, each.excluded_because) for each in ranked.contenders if each.registered is None]
    by_reason: dict[str, list[str]] = {}
    for contender, reason in (*verdicts, *broken):
        if contender.expected and reason:
            by_reason.setdefault(reason, []).append(contender.id)
    return "; ".join(f"{', '.join(ids)}: {reason}" for reason, ids in by_reason.items()) or None
