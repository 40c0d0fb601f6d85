"""The JSON file in which runs of `benchmarks.ops` collect their results."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .cases import CASES
from .measuring import Result, dtype_name
from .scaling import PAIRS, Growth

ROOT = Path(__file__).parents[1]
DEFAULT_PATH = ROOT / "build" / "benchmarks" / "ops.json"
_CASE_KEYS = [(case.op, case.shape, dtype_name(case.dtype)) for case in CASES]
_PAIR_KEYS = [(pair.small.op, pair.axis) for pair in PAIRS]


@dataclass(frozen=True)
class Results:
    machine: dict[str, str | int]
    cases: dict[tuple[str, str, str], Result] = field(default_factory=dict)  # by op, shape and dtype
    growths: dict[tuple[str, str], Growth] = field(default_factory=dict)  # by op and axis

    def timed(self) -> list[Result]:
        return [self.cases[key] for key in _CASE_KEYS if key in self.cases]

    def scaled(self) -> list[Growth]:
        return [self.growths[key] for key in _PAIR_KEYS if key in self.growths]

    def missing(self) -> int:
        return len(CASES) + len(PAIRS) - len(self.timed()) - len(self.scaled())

    def add(self, result: Result | Growth) -> None:
        if isinstance(result, Result):
            self.cases[result.op, result.shape, result.dtype] = result
        else:
            self.growths[result.op, result.axis] = result

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that an interrupted run leaves it whole."""
        lists = {"results": [*map(asdict, self.timed())], "scaling": [*map(asdict, self.scaled())]}
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.draft")
        draft.write_text(json.dumps({"machine": self.machine, **lists}, indent=1) + "\n")
        draft.replace(path)


def load(path: Path) -> Results:
    try:
        data = json.loads(path.read_text())
        results = Results(data["machine"])
        for row in data["results"]:
            results.add(Result(**row))
        for row in data["scaling"]:
            results.add(Growth(**row))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"{path} is not a file of results from `python -m benchmarks.ops`: {error!r}") from None
    return results
