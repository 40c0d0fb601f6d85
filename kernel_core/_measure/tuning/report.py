"""What tuning found, as users read it. Times are kept here and not in the file, where they would fill every diff."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...stored import stored
from ..timing import duration


@stored
@dataclass(frozen=True)
class TuningResult:
    """The contest for one range of calls. `winner` is None if it reached no verdict, and `skipped` then says why.

    `default` runs without a profile. `seconds` has the median time of a call of each kernel that was timed, and
    `rejected` the fault of each that may not win.
    """

    op: str
    call: str
    calls: int
    default: str
    winner: str | None
    seconds: Mapping[str, float]
    rejected: Mapping[str, str]
    skipped: str | None

    def __str__(self) -> str:
        if self.winner is None:
            verdict = f"not tuned: {self.skipped}"
        elif self.winner == self.default:
            verdict = f"keeps {self._timed(self.winner)}"
        else:
            verdict = f"{self._timed(self.winner)} replaces {self._timed(self.default)}"
        faults = [f"\n    {kernel} is rejected: {fault}" for kernel, fault in self.rejected.items()]
        return f"{self.call}: {verdict}{''.join(faults)}"

    def _timed(self, kernel: str) -> str:
        return f"{kernel} ({duration(self.seconds[kernel])})" if kernel in self.seconds else kernel


@stored
@dataclass(frozen=True)
class Tuning:
    """`results` begin with the heaviest calls."""

    path: str
    results: tuple[TuningResult, ...]

    def __str__(self) -> str:
        return "\n".join([*map(str, self.results), summary(self)])


def summary(tuning: Tuning) -> str:
    tuned = [each for each in tuning.results if each.winner]
    changed = sum(each.winner != each.default for each in tuned)
    return f"{tuning.path}: {len(tuned)} of {len(tuning.results)} ranges of calls tuned, {changed} changed"
