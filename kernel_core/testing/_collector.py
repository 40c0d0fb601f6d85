"""Workers' events, gathered into results. Each event is the method of that name with `on_` before it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ._report import Failure, KernelResult, Status

Progress = Callable[[int, int, str], None]


@dataclass
class _Tally:
    """By case, since a worker that follows a crash repeats the sample that was under way."""

    skipped: str | None
    passed: dict[str, bool] = field(default_factory=dict)  # whether with gradients
    saw_values: bool = False  # whether a case that it passed had no empty tensor
    declined: dict[str, str] = field(default_factory=dict)
    failed: dict[str, Failure] = field(default_factory=dict)


class ResultCollector:
    def __init__(self, progress: Progress | None, *, one_case: bool, some_dtypes: bool, timeout: float | None) -> None:
        self._progress, self._one_case, self._some_dtypes, self._timeout = progress, one_case, some_dtypes, timeout
        self._tallies: dict[tuple[str, str], _Tally] = {}
        self._without_samples: set[str] = set()
        self.problems: dict[str, None] = {}
        self.device: str | None = None
        self.known_ops: list[str] | None = None
        self.other_kernels: set[str] = set()
        self.other_cpu = False
        self.start_worker()

    def start_worker(self) -> None:
        self.finished = self.running = False
        self.sample: tuple[int, str] | None = None
        self.case: tuple[str, str, str, str] | None = None  # op, kernel, name, inputs

    def record(self, event: str, *values: Any) -> None:
        getattr(self, f"on_{event}")(*values)

    def on_fact(self, name: str, value: object) -> None:
        """One of `device`, `known_ops`, `other_cpu` and `running`."""
        setattr(self, name, value)

    def on_problem(self, message: str) -> None:
        self.problems[message] = None

    def on_kernel(self, op: str, kernel: str, chosen: bool, skipped: str | None) -> None:
        if chosen:
            self._tallies.setdefault((op, kernel), _Tally(skipped))
        else:
            self.other_kernels.add(kernel)

    def on_no_samples(self, op: str) -> None:
        self._without_samples.add(op)

    def on_sample(self, index: int, total: int, op: str, name: str) -> None:
        self.sample = index, f"{op}, {name}"
        if self._progress:
            self._progress(index, total, op)

    def on_case(self, op: str, kernel: str, name: str, inputs: str) -> None:
        self.case = op, kernel, name, inputs

    def on_passed(self, with_gradients: bool, empty: bool) -> None:
        assert self.case is not None
        tally = self._tallies[self.case[:2]]
        tally.passed[self.case[2]] = with_gradients
        tally.saw_values |= not empty

    def on_declined(self, reason: str) -> None:
        assert self.case is not None
        self._tallies[self.case[:2]].declined[self.case[2]] = reason

    def on_failed(self, kind: str, message: str) -> None:
        assert self.case is not None
        op, kernel, name, inputs = self.case
        patience = f", timeout={self._timeout!r}" if kind == "timeout" else ""
        call = f"assert_conforms({kernel!r}, ops=[{op!r}], device={self.device!r}, case={name!r}{patience})"
        reproduce = f"from kernel_core.testing import assert_conforms\n{call}"
        self._tallies[op, kernel].failed[name] = Failure(name, inputs, kind, message, reproduce)

    def on_finished(self, total: int) -> None:
        self.finished = True
        if self._progress and total:
            self._progress(total, total, "done")

    def results(self) -> tuple[KernelResult, ...]:
        return tuple(self._result(op, kernel, tally) for (op, kernel), tally in self._tallies.items())

    def _result(self, op: str, kernel: str, tally: _Tally) -> KernelResult:
        cases, gradients = len(tally.passed | tally.failed), sum(tally.passed.values())
        # A width of zero is a multiple of any tile, so empty cases alone say nothing about a kernel.
        ran: Status = "passed" if tally.saw_values or (cases and self._one_case) else "untested"
        status: Status = "skipped" if tally.skipped else "failed" if tally.failed else ran
        reason = tally.skipped
        if status == "untested" and op in self._without_samples:
            reason = "the op has no samples: give define_op some, as samples=[(x,), ...]"
        elif status == "untested" and not (cases or tally.declined):
            reason = "no case ran" if self.problems else "no case has a dtype that it takes"
            status = "skipped" if self._some_dtypes and not self.problems else status
        elif status == "untested":
            common = [reason for reason, _ in Counter(tally.declined.values()).most_common(3)]
            declined = f"it declined every case{' but empty ones' * bool(cases)}: {'; '.join(common)}"
            hint = "" if self._one_case else ". Kernel(samples=...) can give it inputs that it takes"
            reason = declined + hint if common else "every case was empty"
        failures = tuple(tally.failed.values())
        return KernelResult(op, kernel, status, cases, gradients, len(tally.declined), reason, failures)
