"""One call, run by every kernel that accepts it: each is verified, and those that are right are timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Literal

import torch

from .._calling.dispatch import entry_point
from .._calling.queries import explain
from .._contracts.op import Arguments, Op
from .._selection.ranking import reference_kernel
from .._timing import time_in_turns
from ..testing._tensors import tensors
from ..testing._verification import Objection, objection_to, truth_of
from .workloads import bytes_in

Status = Literal["timed", "declined", "failed"]


@dataclass(frozen=True)
class Entry:
    """`chosen`: dispatch picks it for this call. `rounds` are seconds per call; `reason` is why there are none."""

    kernel: str
    status: Status
    reason: str | None = None
    chosen: bool = False
    reference: bool = False
    rounds: Sequence[float] = ()

    @property
    def seconds(self) -> float | None:
        return median(self.rounds) if self.rounds else None


@dataclass(frozen=True)
class Contest:
    """`bytes` is the least that a kernel must move: each input and each output once."""

    op: str
    call: str
    device: torch.device
    bytes: int
    entries: list[Entry]


def hold_contest(
    op: Op, make: Callable[[], Arguments], backends: list[str] | None, rounds: int, after_round: Callable[[], object]
) -> Contest:
    """`make` gives equal arguments each time. The reference takes part whatever `backends` says."""
    arguments = make()
    reference = reference_kernel(op).kernel.id
    why = explain(op.name, backend=backends, **arguments)
    # A whole backend that is out is news only if it was asked for.
    verdicts = {each.id: each.reason for each in why.candidates if each.name or backends}
    verdicts[reference] = None  # it is asked for by name, which strict mode allows
    truth = truth_of(op, arguments)

    entries = []
    for kernel, declined in verdicts.items():
        objection = Objection("declined", declined) if declined else objection_to(op, kernel, arguments, truth)
        entry = Entry(kernel, objection.status, objection.reason) if objection else Entry(kernel, "timed")
        if entry.status == "failed" or (op.mutates and not declined):
            arguments = make()
        entries.append(replace(entry, reference=kernel == reference))
    # Asked again, since a kernel may have turned out to be unavailable.
    chosen = explain(op.name, **arguments).chosen

    device = next((each.device for _, each in tensors(arguments, packed=True) if not each.is_cpu), torch.device("cpu"))
    right = [each.kernel for each in entries if each.status == "timed"]
    runs = {kernel: partial(entry_point(op), backend=kernel, **arguments) for kernel in right}
    times = time_in_turns(runs, device, rounds=rounds, after_round=after_round)
    entries = [
        replace(each, rounds=times.get(each.kernel, ()), chosen=chosen is not None and each.kernel == chosen.id)
        for each in entries
    ]
    moved = bytes_in(arguments) + sum(each.values.numel() * each.dtype.itemsize for each in truth.outputs)
    return Contest(op.name, str(why.call), device, moved, entries)
