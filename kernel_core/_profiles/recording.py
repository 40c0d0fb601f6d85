"""A workload's calls, reduced to a few samples of each contest to be held."""

from dataclasses import dataclass, field
from math import prod
from typing import Any, cast

import torch

from .. import _cache
from .._calling.plan import Plan
from .._calling.sightings import device_of, is_pinnable
from .._calling.trace import Trace
from .._contracts.op import Arguments, Op
from .._plugins.call import Call
from .._plugins.records import SCOPE
from .._selection import scope
from .._selection.choice import Request, select
from .._selection.policy import Layer
from .._selection.profiles.ranges import exact_text
from .._selection.profiles.workload import Case, Workload
from ..testing._tensors import tensors
from .copies import snapshot

# A profile that is being renewed must not steer its own measurement, nor refuse to run because it is out of date.
UNSTEERED = Layer(strict=False, profile=False)

_SAMPLES = 3  # calls of different sizes that each contest checks
_SPARE_BYTES = 256 << 20  # once samples hold this much, each contest gets only its first


@dataclass
class Entry:
    """The calls of one case that the same kernels accept. `kernels` are ranked, so the first runs by default."""

    op: Op
    case: Case
    kernels: tuple[str, ...]
    call: Call
    device: torch.device
    scope: scope.Scope | None
    samples: dict[str, Arguments] = field(default_factory=dict)  # by exact text; the first is the one to time
    calls: int = 0
    work: int = 0  # elements read, over all its calls


class Recorder(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.workload = Workload()
        self.entries: dict[tuple[Case, tuple[str, ...]], Entry] = {}
        self._known: dict[object, Entry] = {}
        self._held = 0

    def _before(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_pinnable(plan, args, kwargs):
            return
        op, call = cast(Op, plan.op), plan.call
        with self._lock:
            case, text = self.workload.case_of(op, call), exact_text(op, call)
            key = (case, text, plan.kernel.id, scope.current_key())
            entry = self._known.get(key) or self._entry(op, call, case)
            _cache.store(self._known, key, entry)
            entry.calls += 1
            entry.work += sum(prod(each.shape) for each in call.values() if hasattr(each, "shape"))
            spare = len(entry.samples) < _SAMPLES and self._held < _SPARE_BYTES
            if text not in entry.samples and (spare or not entry.samples):
                own = {name: value for name, value in kwargs.items() if name in call}
                entry.samples[text] = snapshot(op, call, op.bind(args, own))
                self._held += sum(each.nbytes for _, each in tensors(entry.samples[text]))

    def _after(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """What ran is of no account: `_entry` asks what could."""

    def _entry(self, op: Op, call: Call, case: Case) -> Entry:
        device = device_of(call)
        within = scope.nested(scope.current.get(), UNSTEERED)
        entered = scope.current.set(within)
        try:
            choice = select(Request(op, dict(call), device, call.needs_grad, None, None), ask_all=True)
        finally:
            scope.current.reset(entered)
        kernels = tuple(each.id for each, reason in choice.verdicts if reason is None and each.backend != SCOPE)
        return self.entries.setdefault((case, kernels), Entry(op, case, kernels, call, device, within))
