"""The one function that chooses a kernel. Dispatch, `explain` and error messages all use its result."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _cache
from .._contracts.op import Op
from .._errors import KernelUnavailable, kind_of
from .._plugins.call import Call, tensor_specs
from .._plugins.records import Kernel
from .._specs import Device, TensorSpec
from .contenders import Contender, Verdict
from .limits import input_limit
from .ranking import ranking


# These two are tuples, since every cache miss makes both and a frozen dataclass costs a microsecond more.
class Request(NamedTuple):
    op: Op
    arguments: dict[str, Any]  # specs and plain values, checked
    device: torch.device | Device  # a `Device` is an assumed one
    needs_grad: bool
    reference_only: str | None  # why only torch code can serve the call
    named: tuple[str, ...] | None


class Choice(NamedTuple):
    call: Call
    chosen: Contender | None
    verdicts: list[Verdict]
    fallback: str | None
    profile: str | None  # its path, if it decided; certain only with `ask_all`
    misfit: str | None  # why the profile's choice could not be kept


def select(request: Request, *, ask_all: bool = False) -> Choice:
    """Take the first candidate that accepts. `ask_all` also hears those ranked below it, which changes nothing."""
    ranked = ranking(request.op, request.device, request.named)
    call = Call(request.op.name, request.arguments, ranked.device, request.needs_grad)
    tensors = tensor_specs(call)
    first = ranked.guide.undisputed if ranked.guide and not ask_all else None
    if first and _declines(first, call, tensors, request.reference_only) is None:
        return Choice(call, first, [(first, None)], None, None, None)
    steering = ranked.guide.steering(call, request.reference_only) if ranked.guide else None
    if steering:
        ranked = steering.ranking
    chosen = fallback = profile = misfit = None
    verdicts: list[Verdict] = []
    for contender in ranked.contenders:
        reason = contender.out or _declines(contender, call, tensors, request.reference_only)
        if reason is None and chosen is None:
            if contender.reference and not request.reference_only and not contender.names & ranked.asked_for:
                broken = [(each, each.out) for each in ranked.contenders if each.registered is None]
                fallback = _fallback_reason([*verdicts, *broken])
            if fallback and ranked.strict:
                reason = "would be a fallback, which strict mode forbids"
            else:
                chosen = contender
        verdicts.append((contender, reason))
        if chosen and not ask_all:
            break
    if steering:
        chosen, verdicts, profile, misfit = steering.review(call, chosen, verdicts, quiet=ask_all)
    return Choice(call, chosen, verdicts, fallback if chosen and chosen.reference else None, profile, misfit)


def set_aside(kernel: Kernel, call: Call, error: KernelUnavailable) -> None:
    aside = _cache.tables.set_aside
    if kernel not in aside:
        _cache.store(aside, kernel, {})
    _cache.store(aside.get(kernel, {}), repr(call), str(error) or "raised KernelUnavailable")
    # The same call may be cached under other spellings and in other scopes.
    plans = _cache.tables.plans
    for key, plan in plans.copy().items():
        if plan.kernel.fn is kernel.fn and plan.call.arguments == call.arguments:
            plans.pop(key, None)


def _declines(
    contender: Contender, call: Call, tensors: list[tuple[str, TensorSpec]], reference_only: str | None
) -> str | None:
    assert contender.registered is not None
    kernel = contender.registered.kernel
    if reference_only and not contender.reference:
        return f"only the reference can serve this call: {reference_only}"
    if reason := input_limit(contender.registered, call, tensors):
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


def _fallback_reason(verdicts: list[Verdict]) -> str | None:
    by_reason: dict[str, list[str]] = {}
    for contender, reason in verdicts:
        if contender.expected and reason:
            by_reason.setdefault(reason, []).append(contender.id)
    return "; ".join(f"{', '.join(ids)}: {reason}" for reason, ids in by_reason.items()) or None
