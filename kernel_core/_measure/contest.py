"""The one contest: each kernel for a call is checked, those that are right are timed, and one must win clearly."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import median, quantiles

import torch

from .._calling.dispatch import entry_point
from .._errors import summary_of
from .._ops.arguments import Arguments, as_outputs
from .._ops.op import Op
from .gradients import leaves, trainable
from .memory import copies_with_layout
from .oracle import Truth
from .timing import time_in_turns
from .trial import Declined, Fault, Trial

HEAT_ROUNDS = 5
_OUTCLASSED = 2.0  # a kernel whose best time in the heat is this many times another's needs no more rounds
_MARGIN = 0.95  # a challenger must take less than this share of the default's time, in three rounds of four


class _Raised(Exception):
    """A kernel that passed its checks failed when it was called again. Its arguments are that kernel and the fault."""


class Contest:
    """Filled in as it goes, so that the faults found stay known if it is cut short.

    With `backward`, a call that needs a gradient is checked and timed with its backward pass.
    """

    def __init__(self, op: Op, kernels: Iterable[str], device: torch.device, *, backward: bool) -> None:
        self.op, self.device, self._backward = op, device, backward
        self.right = list(kernels)  # as ranked
        self.faults: dict[str, str] = {}
        self.declined: dict[str, str] = {}
        self.times: dict[str, list[float]] = {}

    def objection_to(self, kernel: str, truth: Truth) -> Fault | Declined | None:
        try:
            Trial(truth, self.device, backend=kernel).verify(backward=self._backward)
        except (Fault, Declined) as objection:
            return objection.with_traceback(None)
        except Exception as error:
            return Fault("form", f"its result cannot be checked: {summary_of(error)}")
        return None

    def remove(self, kernel: str, objection: Exception) -> None:
        self.right.remove(kernel)
        (self.declined if isinstance(objection, Declined) else self.faults)[kernel] = str(objection)

    def time(
        self, arguments: Arguments, rounds: int, final_rounds: int, turn: float, after_round: Callable[[], object]
    ) -> None:
        """All that are right take `rounds` turns of `turn` seconds, and those that come close `final_rounds` more."""
        own = copies_with_layout(arguments)
        runs = {kernel: self._runner(kernel, own) for kernel in self.right}
        timed = partial(time_in_turns, device=self.device, turn_seconds=turn, after_round=after_round)
        try:
            times = timed(runs, rounds=rounds)
            best = min(map(min, times.values()), default=0.0)
            finalists = {kernel: run for kernel, run in runs.items() if min(times[kernel]) < _OUTCLASSED * best}
            if len(finalists) > 1 and final_rounds:
                for kernel, more in timed(finalists, rounds=final_rounds).items():
                    times[kernel] += more
        except _Raised as raised:
            self.remove(*raised.args)
            return self.time(arguments, rounds, final_rounds, turn, after_round)
        self.times = times
        return None

    def _runner(self, kernel: str, arguments: Arguments) -> Callable[[], object]:
        forward = partial(entry_point(self.op), backend=kernel, **arguments)
        starts = [each for _, each in leaves(arguments, trainable(arguments))] if self._backward else []

        def run() -> None:
            try:
                result = forward()
                if starts and (ends := [each for each in as_outputs(result) if each.requires_grad]):
                    torch.autograd.grad(ends, starts, [torch.ones_like(each) for each in ends], allow_unused=True)
            except Exception as error:
                raise _Raised(kernel, Fault("error", f"it raised {summary_of(error)} while it was timed")) from error

        return run


def winner(ranked: Sequence[str], times: Mapping[str, Sequence[float]]) -> str:
    """The first kernel keeps its place unless another beats it beyond the noise; of those that do, likewise."""
    best = ranked[0]
    for challenger in ranked[1:]:
        if _beats(times[challenger], times[best]):
            best = challenger
    return best


def _beats(challenger: Sequence[float], holder: Sequence[float]) -> bool:
    """Times at one index were taken together, so a slow moment of the machine cancels in their ratio."""
    ratios = [mine / theirs for mine, theirs in zip(challenger, holder, strict=False)]
    if len(ratios) > HEAT_ROUNDS:
        return quantiles(ratios, n=4)[2] < _MARGIN
    heat = min(challenger[:HEAT_ROUNDS]) * _OUTCLASSED <= min(holder[:HEAT_ROUNDS])
    return heat or (len(challenger) > len(holder) and median(ratios) < _MARGIN)
