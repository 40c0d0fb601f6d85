"""One contest: every kernel is checked, those that are right are timed, and a challenger must win clearly."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median, quantiles

import torch

from .._calling.dispatch import entry_point
from .._calling.queries import explain
from .._contracts.op import Arguments, Op
from .._errors import ArgumentError
from .._plugins.records import canonical
from .._selection.ranking import reference_kernel
from .._timing import time_in_turns
from ..testing._gradients import expected_gradients, leaves
from ..testing._oracle import as_outputs
from ..testing._verification import objection_to, summary_of, trainable, truth_of
from .copies import twins
from .invention import invented
from .recording import Entry

_HEAT_ROUNDS, _FINAL_ROUNDS = 5, 10
_TURN_SECONDS = 0.002
_OUTCLASSED = 2.0  # a kernel whose best time in the heat is this many times another's needs no more rounds
_MARGIN = 0.95  # a challenger must take less than this share of the default's time, in three rounds of four

Times = Mapping[str, Sequence[float]]


class _Raised(Exception):
    """A kernel that passed its checks failed when it was called again."""

    def __init__(self, kernel: str, error: Exception) -> None:
        self.kernel, self.reason = kernel, f"raised {summary_of(error)} while it was timed"


@dataclass
class Contest:
    """Filled in as it goes, so that the faults found stay known if time runs out."""

    entry: Entry
    right: list[str] = field(default_factory=list)  # as ranked
    faults: dict[str, str] = field(default_factory=dict)
    times: dict[str, list[float]] = field(default_factory=dict)
    skipped: str | None = None

    def hold(self, banned: Collection[str], tick: Callable[[], object]) -> None:
        """`tick` is called between steps, and may raise to end the contest."""
        op = self.entry.op
        reference = reference_kernel(op).kernel.id
        self.right = [each for each in self.entry.kernels if canonical(each) not in banned]
        for sample in self.entry.samples.values():
            explain(op.name, **sample)  # refuses a tensor whose storage has been freed since
        for sample in self.entry.samples.values():
            self._check(sample, reference, tick, real=True)
        for arguments in invented(next(iter(self.entry.samples.values()))):
            if self._check(arguments, reference, tick, real=False):
                break
        while len(self.right) > 1 and not self.times:
            try:
                self._time(tick)
            except _Raised as raised:
                self.right.remove(raised.kernel)
                self.faults[raised.kernel] = raised.reason

    def _check(self, arguments: Arguments, reference: str, tick: Callable[[], object], *, real: bool) -> bool:
        """False if invented values turn out to say nothing about the kernels."""
        op = self.entry.op
        if self.right in ([], [reference]):
            return True
        tick()
        try:
            truth = truth_of(op, arguments)
        except ArgumentError:
            if not real:  # the op has rules for its values
                return False
            raise
        gradients = expected_gradients(op, arguments, trainable(arguments)) if trainable(arguments) else None
        for kernel in list(self.right):
            tick()
            # The reference is the definition: where rounding takes it past the tolerance, nothing better is known.
            if kernel != reference and (found := objection_to(op, kernel, twins(arguments), truth, gradients)):
                own = None if real else objection_to(op, reference, twins(arguments), truth, gradients)
                if own and own.status == "failed":
                    return False  # these values are too hard for the tolerance, and the workload never had them
                self.right.remove(kernel)
                if found.status == "failed":
                    self.faults[kernel] = found.reason
        return True

    def _time(self, tick: Callable[[], object]) -> None:
        entry = self.entry
        arguments = twins(next(iter(entry.samples.values())))
        runs = {kernel: _runner(entry.op, kernel, arguments) for kernel in self.right}
        timed = partial(time_in_turns, device=entry.device, turn_seconds=_TURN_SECONDS, after_round=tick)
        tick()
        times = timed(runs, rounds=_HEAT_ROUNDS)
        best = min(map(min, times.values()))
        finalists = {kernel: run for kernel, run in runs.items() if min(times[kernel]) < _OUTCLASSED * best}
        if len(finalists) > 1:
            for kernel, more in timed(finalists, rounds=_FINAL_ROUNDS).items():
                times[kernel] += more
        self.times = times


def winner(ranked: Sequence[str], times: Times) -> str:
    """The first kernel keeps its place unless another beats it beyond the noise; of those that do, likewise."""
    best = ranked[0]
    for challenger in ranked[1:]:
        if _beats(times[challenger], times[best]):
            best = challenger
    return best


def _beats(challenger: Sequence[float], holder: Sequence[float]) -> bool:
    """Times at one index were taken together, so a slow moment of the machine cancels in their ratio."""
    ratios = [mine / theirs for mine, theirs in zip(challenger, holder, strict=False)]
    if len(ratios) > _HEAT_ROUNDS:
        return quantiles(ratios, n=4)[2] < _MARGIN
    heat = min(challenger[:_HEAT_ROUNDS]) * _OUTCLASSED <= min(holder[:_HEAT_ROUNDS])
    return heat or (len(challenger) > len(holder) and median(ratios) < _MARGIN)


def _runner(op: Op, kernel: str, arguments: Arguments) -> Callable[[], object]:
    """A call that needs a gradient is timed with its backward pass."""
    forward = partial(entry_point(op), backend=kernel, **arguments)
    starts = [each for _, each in leaves(arguments, trainable(arguments))]

    def run() -> None:
        try:
            result = forward()
            if starts and (ends := [each for each in as_outputs(result) if each.requires_grad]):
                torch.autograd.grad(ends, starts, [torch.ones_like(each) for each in ends], allow_unused=True)
        except Exception as error:
            raise _Raised(kernel, error) from error

    return run
