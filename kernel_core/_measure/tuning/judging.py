"""The contest for one range of a workload's calls."""

from collections.abc import Callable

from ..._calling.queries import explain
from ..._errors import ArgumentError
from ..._selection.ranking import reference_kernel
from ..contest import HEAT_ROUNDS, Contest
from ..oracle import Truth, truth_of
from ..trial import Fault
from .random_inputs import random_inputs
from .workload import Calls

_FINAL_ROUNDS = 10
_TURN_SECONDS = 0.002


def hold(contest: Contest, calls: Calls, tick: Callable[[], object]) -> None:
    """`tick` is called between steps, and may raise to end the contest."""
    op, samples = calls.op, list(calls.samples.values())
    # The reference is the definition: where rounding takes it past the tolerance, nothing better is known.
    reference = reference_kernel(op).kernel.id

    def check(truth: Truth, *, real: bool) -> bool:
        """False if the values are not the workload's, and too hard for the reference itself."""
        for kernel in [each for each in contest.right if each != reference]:
            tick()
            if objection := contest.objection_to(kernel, truth):
                if not real and isinstance(contest.objection_to(reference, truth), Fault):
                    return False
                contest.remove(kernel, objection)
        return True

    for sample in samples:
        explain(op.name, **sample)  # refuses a tensor whose storage has been freed since
    for sample in samples:
        if {*contest.right} - {reference}:
            tick()
            check(truth_of(op, sample), real=True)
    for arguments in random_inputs(samples[0]) if {*contest.right} - {reference} else ():
        tick()
        try:
            truth = truth_of(op, arguments)
        except ArgumentError:  # the op has rules for its values
            continue
        if check(truth, real=False):
            break
    if len(contest.right) > 1:
        tick()
        contest.time(samples[0], HEAT_ROUNDS, _FINAL_ROUNDS, _TURN_SECONDS, tick)
