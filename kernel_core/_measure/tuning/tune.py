"""From a workload to a profile: record, hold the contests while time lasts, and write the winners."""

import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import median
from time import monotonic

from ..._errors import ArgumentError, ProfileWarning, bad_argument, kind_of, warn_caller
from ..._files import check_writable, checked_path
from ..._plugins.call import shown
from ..._plugins.records import PARTS, backend_of, canonical
from ..._profiles.reading import rejected_at
from ..._profiles.records import Rejected
from ..._profiles.workload import Case
from ..._profiles.writing import write_profile
from ..._selection.process import last_resort
from ..._selection.ranking import reference_kernel
from ..._selection.settings import Use
from ..contest import Contest, winner
from .isolation import as_recorded, random_state_kept
from .judging import hold
from .report import Tuning, TuningResult, summary
from .workload import UNSTEERED, Calls, WorkloadRecorder

_NO_TIME = "the time budget ran out"


class _OutOfTime(Exception):
    pass


def tune(
    fn: Callable[[], object], path: str | os.PathLike[str], *, budget: float = 60.0, progress: bool = True
) -> Tuning:
    """Run `fn()` once, check and time every kernel that accepts the calls it made, and write the winners to `path`.

    `budget` is the seconds that checking and timing may take, after `fn` has returned; the heaviest calls go first.
    `progress` prints a line to stderr as each is done. The random generators are put back as they were before
    `fn` ran, unless the process has another thread, which may be drawing from them.
    """
    if not callable(fn):
        raise bad_argument("fn", kind_of(fn), "a function without arguments, such as lambda: model(x)", of="tune")
    if isinstance(budget, bool) or not isinstance(budget, (int, float)) or not budget >= 0:
        raise bad_argument("budget", kind_of(budget), "seconds: zero or more, or math.inf", of="tune")
    if not isinstance(progress, bool):
        raise bad_argument("progress", kind_of(progress), "True or False", of="tune")
    path = checked_path(path, "path", "tune")

    def say(line: str) -> None:
        if progress:
            print(line, file=sys.stderr, flush=True)

    check_writable(path, "profile")
    with random_state_kept():
        recorder = _recorded(fn)
    entries = sorted(recorder.entries.values(), key=lambda each: -each.work)
    say(f"tuning {sum(each.calls for each in entries)} calls in {len(entries)} ranges, for up to {budget:g} s")
    # A fault may show on few inputs, so passing on this workload's does not clear a kernel.
    rejected = rejected_at(path)
    held = _held(entries, rejected, monotonic() + budget, say)

    results = [_result(*each, rejected) for each in held]
    # The backends of calls that were not tuned are recorded too, or strict mode would leave those to the reference.
    untuned = [
        next((backend_of(kernel) for kernel in entry.kernels if kernel not in result.rejected), None)
        for entry, result in zip(entries, results, strict=True)
        if result.skipped
    ]
    if results or not os.path.exists(path):
        backends = [*filter(None, untuned), *last_resort()]
        backends += [name for entry in entries for name in entry.backends_of_parts]
        write_profile(path, recorder.workload.sections(_choices(entries, results)), rejected, backends)
    tuning = Tuning(path, tuple(results))
    say(summary(tuning))
    _warn(tuning)
    return tuning


def _recorded(fn: Callable[[], object]) -> WorkloadRecorder:
    with Use(UNSTEERED), WorkloadRecorder() as recorder:
        result = fn()
    if inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        came = f"a function that returns {kind_of(result)}"
        if not inspect.isasyncgen(result):
            result.close()
        raise bad_argument("fn", came, "one that does its work when called: use list() or asyncio.run()", of="tune")
    return recorder


def _held(
    entries: Sequence[Calls], rejected: dict[str, dict[str, str]], deadline: float, say: Callable[[str], None]
) -> list[tuple[Calls, Contest, str | None]]:
    """Each contest, and why it was skipped if it was. Adds the faults that are found to `rejected`."""

    def tick() -> None:
        if monotonic() >= deadline:
            raise _OutOfTime

    held = []
    for entry in entries:
        op, skipped = entry.op, None
        allowed = [each for each in entry.kernels if canonical(each) not in rejected.get(op.name, {})]
        contest = Contest(op, allowed, entry.device, backward=True)
        try:
            if op.mutates and entry.call.needs_grad and len(entry.kernels) > 1:
                skipped = "a call that writes to its arguments and needs a gradient cannot be repeated"
            else:
                with as_recorded(entry):
                    hold(contest, entry, tick)
        except _OutOfTime:
            skipped = _NO_TIME
        except ArgumentError as error:  # the workload has since freed or changed a tensor that was not copied
            skipped = str(error)
        # A kernel that is wrong on one call of an op is trusted with none. The reference is the last resort, and
        # a fault of the parts is that of another op's kernel.
        for kernel, fault in contest.faults.items():
            if kernel not in (reference_kernel(op).kernel.id, PARTS):
                rejected.setdefault(op.name, {})[canonical(kernel)] = f"on {_brief(entry)}, {fault}"
        held.append((entry, contest, skipped))
        if skipped != _NO_TIME:
            say(f"[{len(held)}/{len(entries)}] {_result(*held[-1], rejected)}")
    return held


def _result(entry: Calls, contest: Contest, skipped: str | None, rejected: Rejected) -> TuningResult:
    known = rejected.get(entry.op.name, {})
    faults = contest.faults | {each: known[canonical(each)] for each in entry.kernels if canonical(each) in known}
    right = [each for each in contest.right if each not in faults]
    skipped = skipped or (None if right else "no kernel gave a right result")
    seconds = {kernel: median(times) for kernel, times in contest.times.items()}
    best = None if skipped else winner(right, contest.times)
    return TuningResult(entry.op.name, _brief(entry), entry.calls, entry.kernels[0], best, seconds, faults, skipped)


def _brief(entry: Calls) -> str:
    given = [shown(each) for each in entry.call.values() if hasattr(each, "shape")]
    if len(given) > 3:  # a fused op: what it writes to is what varies
        given = [*given[:1], *(shown(entry.call[name]) for name in entry.op.mutates[:1]), "..."]
    return f"{entry.op.name}({', '.join(given)})"


def _choices(entries: Sequence[Calls], results: Sequence[TuningResult]) -> dict[Case, tuple[tuple[str, ...], str]]:
    """Where a case had several contests, a winner that accepted calls which another won is listed after that one."""
    by_case: dict[Case, list[tuple[Calls, str]]] = {}
    for entry, result in zip(entries, results, strict=True):
        if result.winner:
            by_case.setdefault(entry.case, []).append((entry, result.winner))
    choices = {}
    for case, won in by_case.items():
        losses = Counter(kernel for entry, best in won for kernel in entry.kernels if kernel != best)
        kernels = sorted(dict.fromkeys(best for _, best in won), key=losses.__getitem__)
        choices[case] = (tuple(map(canonical, kernels)), next(iter(won[0][0].samples)))
    return choices


def _warn(tuning: Tuning) -> None:
    faults = {(each.op, kernel): fault for each in tuning.results for kernel, fault in each.rejected.items()}
    messages = [
        f"tune rejected {kernel} for {op}: {fault}. It runs no such call under {tuning.path}. Once it is mended, "
        'remove it from "rejected" there.'
        for (op, kernel), fault in faults.items()
    ]
    for reason, count in Counter(each.skipped for each in tuning.results if each.skipped).items():
        messages.append(f"the profile {tuning.path} leaves out {count} of {len(tuning.results)} ranges: {reason}")
    if not tuning.results:
        messages.append(f"tune pins nothing: fn() called no op in this thread. An earlier {tuning.path} is kept")
    for message in messages:
        warn_caller(message, ProfileWarning)
