"""What a check found."""

from dataclasses import dataclass
from textwrap import indent
from typing import Any, Literal

from .._specs import as_json
from ..stored import stored

Status = Literal["passed", "failed", "untested", "skipped"]
_STATUSES: tuple[Status, ...] = ("passed", "failed", "untested", "skipped")
_SHOWN = 3


@stored
@dataclass(frozen=True)
class Failure:
    """`kind` is values, form, memory, aliasing, repeatability, stale, gradient, error, crash or timeout."""

    case: str
    inputs: str
    kind: str
    message: str
    reproduce: str  # Python

    def __str__(self) -> str:
        return f"case {self.case!r}\n" + indent(f"inputs: {self.inputs}\n{self.kind}: {self.message}", "  ")


@stored
@dataclass(frozen=True)
class KernelResult:
    """One kernel of one op. `cases` ran, `gradients` of them with a backward pass; `declined` others did not."""

    op: str
    kernel: str
    status: Status
    cases: int
    gradients: int
    declined: int
    reason: str | None  # why it is untested or skipped
    failures: tuple[Failure, ...]

    @property
    def summary(self) -> str:
        if self.reason:
            return self.reason
        counts = {"failed": len(self.failures), "with gradients": self.gradients, "declined": self.declined}
        ran = f"{self.cases} case{'s' * (self.cases != 1)}"
        return ", ".join([ran, *(f"{count} {label}" for label, count in counts.items() if count)])


@stored
@dataclass(frozen=True)
class Report:
    """`problems` kept the check, or part of it, from running. `notes` say how it ran, where that limits it."""

    backend: str
    device: str | None
    results: tuple[KernelResult, ...]
    problems: tuple[str, ...]
    notes: tuple[str, ...]
    seconds: float

    @property
    def ok(self) -> bool:
        """Some kernel passed, and so did every other that this device can run."""
        return not self.problems and {each.status for each in self.results} - {"skipped"} == {"passed"}

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **as_json(self)}

    def __str__(self) -> str:
        from .._tables import as_text

        table = as_text(None, [(each.op, each.kernel, each.status, each.summary) for each in self.results])
        return "\n\n".join(filter(None, [table, findings(self)]))


def findings(report: Report) -> str:
    """All that follows the table: the first failures of each kernel, the problems, and the verdict."""
    parts = []
    for result in report.results:
        if not result.failures:
            continue
        # One of each kind comes before the second of any.
        firsts = {each.kind: each for each in reversed(result.failures)}.values()
        shown = sorted(result.failures, key=lambda each: each not in firsts)[:_SHOWN]
        lines = [str(each) for each in shown]
        if rest := [repr(each.case) for each in result.failures if each not in shown]:
            lines.append(f"and {len(rest)} more: {', '.join(rest[:5])}{', ...' * (len(rest) > 5)}")
        lines.append("to reproduce the first:\n" + indent(shown[0].reproduce, "  "))
        parts.append(f"{result.op}, {result.kernel}:\n" + indent("\n".join(lines), "  "))
    problems = list(report.problems[:_SHOWN])
    if len(report.problems) > _SHOWN:
        problems.append(f"and {len(report.problems) - _SHOWN} more problems")
    statuses = [each.status for each in report.results]
    counts = ", ".join(f"{statuses.count(each)} {each}" for each in _STATUSES if each in statuses) or "no kernel ran"
    where = f"{report.backend} on {report.device}" if report.device else report.backend
    verdict = f"{where}: {'ok' if report.ok else 'NOT OK'} ({counts}; {report.seconds:.1f} s)"
    return "\n\n".join([*parts, "\n".join([*problems, *report.notes, verdict])])
