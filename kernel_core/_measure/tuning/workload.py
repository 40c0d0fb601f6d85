"""A workload's calls, reduced to a few samples of each contest to be held."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from ... import _cache
from ..._calling.plan import Plan
from ..._calling.trace import Trace, device_of, is_pinnable
from ..._frozen import FrozenWeight, owner_of
from ..._ops.arguments import Arguments, items, map_items, tensors
from ..._ops.op import Op
from ..._plugins.call import Call
from ..._plugins.records import PARTS, SCOPE
from ..._profiles.ranges import exact_text
from ..._profiles.workload import Case, Workload
from ..._quantized import QuantizedWeight
from ..._selection import scope
from ..._selection.choice import select
from ..._selection.contenders import Request
from ..._selection.policy import Layer
from ..._specs import QuantizedSpec, TensorSpec
from ..memory import copy_with_layout

# A profile that is being renewed must not steer its own measurement, nor refuse to run because it is out of date.
UNSTEERED = Layer(strict=False, profile=False)

_SAMPLES = 3  # calls of different sizes that each contest checks
_SMALL = 4 << 20  # bytes
_SPARE_BYTES = 256 << 20  # once samples hold this much, each contest gets only its first


@dataclass
class Calls:
    """The calls of one case that the same kernels accept. `kernels` are ranked, so the first runs by default."""

    op: Op
    case: Case
    kernels: tuple[str, ...]
    call: Call
    device: torch.device
    scope: scope.Scope | None
    backends_of_parts: set[str]  # those that a composite's body would run on
    samples: dict[str, Arguments] = field(default_factory=dict)  # by exact text; the first is the one to time
    calls: int = 0
    work: int = 0  # elements read, over all its calls


class WorkloadRecorder(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.workload = Workload()
        self.entries: dict[tuple[Case, tuple[str, ...]], Calls] = {}
        self._known: dict[object, Calls] = {}
        self._held = 0

    def _before(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_pinnable(plan, args, kwargs):
            return
        op, call = plan.op, plan.call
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
                entry.samples[text] = _snapshot(op, call, op.bind(args, own))
                self._held += sum(each.nbytes for _, each in tensors(entry.samples[text]))

    def _after(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any], seconds: float) -> None:
        """What ran is of no account: `_entry` asks what could."""

    def _entry(self, op: Op, call: Call, case: Case) -> Calls:
        device = device_of(call)
        within = scope.nested(scope.current.get(), UNSTEERED)
        entered = scope.current.set(within)
        try:
            choice = select(Request(op, dict(call), device, call.needs_grad, None, None), ask_all=True)
        finally:
            scope.current.reset(entered)
        kernels = tuple(each.id for each, reason in choice.verdicts if reason is None and each.backend != SCOPE)
        inner = {each.chosen.backend for each, _ in choice.parts.calls[0] if each.chosen} if PARTS in kernels else set()
        return self.entries.setdefault((case, kernels), Calls(op, case, kernels, call, device, within, inner - {SCOPE}))


def _snapshot(op: Op, call: Call, given: Arguments) -> Arguments:
    """The arguments as the kernel gets them, after autocast, to be used when the workload has ended.

    Weights are shared with the caller, and so is any large tensor that the op only reads.
    """
    values = (value for _, value in items(given) if isinstance(value, (torch.Tensor, QuantizedWeight, FrozenWeight)))

    def held(name: str, spec: Any) -> Any:
        if not isinstance(spec, (TensorSpec, QuantizedSpec)):
            return spec
        value = next(values)
        if spec.frozen:
            return owner_of(value).to(getattr(spec, "dtype", spec.device))
        if isinstance(value, QuantizedWeight):
            return value.to(spec.device)
        assert isinstance(spec, TensorSpec)
        assert isinstance(value, torch.Tensor)
        tensor = value.detach()
        if (tensor.dtype, tensor.device) != (spec.dtype, spec.device):
            tensor = tensor.to(spec.device, spec.dtype, memory_format=torch.contiguous_format)
        elif name in op.mutates or (tensor.nbytes <= _SMALL and not isinstance(value, torch.nn.Parameter)):
            tensor = copy_with_layout(tensor)
        return tensor.requires_grad_() if call.needs_grad and spec.requires_grad else tensor

    return map_items(call, held)
