"""Which kernels served which calls: what a trace needs to pin them."""

import os
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from .. import _torch
from .._contracts.op import Op
from .._errors import ProfileWarning, warn_caller
from .._plugins.call import Call
from .._plugins.records import SCOPE, canonical
from .._selection import scope
from .._selection.profiles.ranges import exact_text
from .._selection.profiles.reading import rejected_at
from .._selection.profiles.records import Profile
from .._selection.profiles.workload import Case, Workload
from .._selection.profiles.writing import write_profile
from .._selection.ranking import ranking
from .plan import Plan
from .torch_op import tensors_of


def is_pinnable(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A scoped kernel belongs to the program, and there is no choice where only the reference can serve."""
    op = cast(Op, plan.op)
    if plan.kernel.backend == SCOPE or plan.call.device.type == "meta" or _torch.interception():
        return False
    if op.autocast is None and _torch.any_autocast():
        return False
    given = {**{str(index): value for index, value in enumerate(args)}, **kwargs}
    return not any(map(_torch.not_plain_memory, tensors_of(given)))


@dataclass
class _Sighting:
    example: str
    depth: int  # of the outermost scope that made such a call
    kernels: list[str] = field(default_factory=list)
    order: list[str] = field(default_factory=list)  # the ranking in that scope


class Sightings:
    """Its size follows the number of cases, however many calls there are."""

    def __init__(self) -> None:
        self._workload = Workload()
        self._cases: dict[Case, _Sighting] = {}
        self._profiles: dict[Profile, None] = {}  # those in force, whose rejections hold for the new one too

    def add(self, plan: Plan) -> None:
        op, call, kernel = cast(Op, plan.op), plan.call, canonical(plan.kernel.id)
        case, depth = self._workload.case_of(op, call), len(scope.layers_of(scope.current.get()))
        seen = self._cases.get(case)
        if seen is None or depth < seen.depth:
            kernels = seen.kernels if seen else []
            seen = self._cases[case] = _Sighting(exact_text(op, call), depth, kernels, _order(op, call))
        if guide := ranking(op, device_of(call), None).guide:
            self._profiles[guide.profile] = None
        if kernel not in seen.kernels:
            seen.kernels.append(kernel)

    def save(self, path: str) -> None:
        """Kernels that shared a case are listed as they ranked, so that each call finds its own again.

        One that ran only by an inner scope or `backend=` needs no higher place: those rank above a profile.
        """
        choices = {}
        for case, seen in self._cases.items():
            ranked = [each for each in seen.order if each in seen.kernels]
            choices[case] = (tuple(dict.fromkeys(ranked + seen.kernels)), seen.example)
        if choices or not os.path.exists(path):
            rejected: dict[str, dict[str, str]] = {}
            for known in (rejected_at(path), *(each.rejected for each in self._profiles)):
                for op, faults in known.items():
                    rejected.setdefault(op, {}).update(faults)
            write_profile(path, self._workload.sections(choices), rejected)
        if not choices:
            warn_caller(f"the trace pins nothing: it saw no call to pin. An earlier {path} is kept", ProfileWarning)


def device_of(call: Call) -> torch.device:
    device = call.device
    return torch.device(device.type) if device.index is None else torch.device(device.type, device.index)


def _order(op: Op, call: Call) -> list[str]:
    ranked = ranking(op, device_of(call), None)
    if ranked.guide:
        ranked = ranked.guide.steering(call, None).ranking
    return [canonical(each.id) for each in ranked.contenders]
