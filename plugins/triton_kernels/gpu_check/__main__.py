"""`make gpu`: conformance, a whole model and the ops' speed, in one report. Exits with 0 only if it says PASSED."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from . import benchmark, cards, models
from .conformance import DTYPES, OPS, Outcome, Shard, run_shards
from .findings import STAGES, Findings, Scope, dtype_names, status_of
from .machine import find_card, software
from .processes import Place, run_tasks
from .report import LLAMA_2_LAYERS, markdown
from .whole_model import ModelCheck, ModelPlan, ModelSpeed, check_and_time, layers_that_fit

_Result = TypeVar("_Result")

_QUICK_SHARE = 0.4  # of the time, at most, before the model has its turn
_BYTES_FOR_A_JOB = 1.5e9  # a process's context on the card
_TINY = models.Model("tiny", 64, 96, 2, 1, 32, 200)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu", description=__doc__)
    add, dtypes = parser.add_argument, [dtype_names([each]) for each in DTYPES]
    add("--device", type=int, default=0, metavar="INDEX", help="which card (default: 0)")
    add("--minutes", type=float, default=9.0, help="what has not ended by then is stopped (default: 9)")
    add("--stage", dest="stages", action="append", choices=STAGES, help="only this stage; may be repeated")
    add("--op", dest="ops", action="append", choices=OPS, metavar="OP", help="only this op, and no model; likewise")
    add(
        "--dtype", dest="dtypes", action="append", default=[], choices=dtypes, help="conformance only in this; likewise"
    )
    add("--quick", action="store_true", help="conformance only on the quick cases")
    add("--layers", type=int, metavar="N", help="of the model (default: one for each minute, up to 32, if they fit)")
    add("--report", type=Path, default=Path("gpu-report.md"), metavar="PATH")
    add("--interpret", choices=cards.PROCESSORS, metavar="ARCH", help="no card: Triton's interpreter, on small sizes")
    options = parser.parse_args()
    if options.layers is not None and options.layers < 1:
        parser.error(f"--layers is {options.layers}; expected 1 or more")
    return options


def _scope(options: argparse.Namespace, arch: str) -> Scope:
    interpreted = bool(options.interpret)
    stages = options.stages or [each for each in STAGES if each != "model" or not options.ops]
    dtypes = [each for each in DTYPES if dtype_names([each]) in options.dtypes] or DTYPES[: 1 if interpreted else None]
    ops = [each for each in OPS if each in (options.ops or OPS)]
    return Scope(arch, interpreted, stages, ops, dtypes, options.quick or interpreted)


def _shards(scope: Scope, place: Place) -> list[Shard]:
    kernels = [(op, name) for op in scope.ops for name in place.kernels(op)]
    depths = [True] if scope.quick else [True, False]
    return [Shard(op, (dtype,), quick, name) for quick in depths for dtype in scope.dtypes for op, name in kernels]


class _Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.started, self.seconds, self.path = time.monotonic(), 60 * options.minutes, options.report
        self.jobs = len(os.sched_getaffinity(0))
        if options.interpret:
            self.place, arch, tokens = Place(options.interpret), options.interpret, 20
            card = {"card": f"no card (Triton's interpreter, configured for {arch})"}
            model = ModelPlan(_TINY, options.layers or 2, prompts=(19,), steps=3)
        else:
            self.place, card, free = find_card(options.device)
            self.jobs, arch = max(1, min(self.jobs, int(free // _BYTES_FOR_A_JOB))), card["architecture"]
            tokens = 8192 if free > 16e9 else 2048  # the first makes every tensor larger than an H100's cache
            # torch.compile takes some seconds for each layer.
            layers = max(1, min(LLAMA_2_LAYERS, layers_that_fit(models.LLAMA_2, free), int(options.minutes)))
            # After the short prompt, one wrong place in the cache shows.
            model = ModelPlan(models.LLAMA_2, options.layers or layers, prompts=(19, 512), steps=32)
        scope = _scope(options, arch)
        self.workloads = benchmark.workloads(scope.ops, model.shape, tokens) if "speed" in scope.stages else {}
        self.findings = Findings(
            scope,
            card | software(interpreting=scope.interpreted),
            planned=_shards(scope, self.place) if "conformance" in scope.stages else (),
            model=model if "model" in scope.stages else None,
            timings=dict.fromkeys(self.workloads),
        )

    def go(self) -> None:
        """The most telling results first."""
        findings = self.findings
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._save(f"checking {findings.machine['card']} with {self.jobs} processes")
        self._conformance([each for each in findings.planned if each.quick], _QUICK_SHARE)
        if findings.model or self.workloads:
            self._alone("the copy", benchmark.copy_bandwidth, None, self._copied)
        if findings.model:
            self._alone("the model", check_and_time, findings.model, self._modelled)
        if self.workloads:
            self._alone("the timing of ops", benchmark.measure_each, self.workloads, self._timed)
        left = [each for each in findings.planned if each not in findings.outcomes]
        self._conformance([each for each in left if each.quick == findings.scope.quick], 1.0)

    def _save(self, step: str) -> None:
        """After each step, so that a crash or an outer time limit leaves the report so far."""
        self.path.write_text(markdown(self.findings), encoding="utf-8")
        print(f"{time.monotonic() - self.started:4.0f} s  {step}", flush=True)

    def _conformance(self, shards: list[Shard], share: float) -> None:
        def told(shard: Shard, outcome: Outcome) -> None:
            self.findings.outcomes[shard] = outcome
            cases = f"{dtype_names(shard.dtypes)}, {'quick' if shard.quick else 'all'} cases"
            self._save(f"{shard.op}, {shard.kernel}, {cases}: {status_of(outcome)}")

        run_shards(self.place, shards, self.jobs, self.started + share * self.seconds, told)

    def _alone(
        self, stage: str, work: Callable[[Place, Any], Iterable[_Result]], task: Any, record: Callable[[_Result], str]
    ) -> None:
        """What is timed has the card and the host to itself."""

        def told(_: object, result: _Result | str) -> None:
            if isinstance(result, str):
                self.findings.errors.append(f"{stage} broke off: {result}")
            self._save(f"{stage} broke off" if isinstance(result, str) else record(result))

        run_tasks(self.place, work, [task], 1, self.started + self.seconds, told)

    def _copied(self, bandwidth: float) -> str:
        self.findings.bandwidth = bandwidth
        return "timed a copy"

    def _modelled(self, result: ModelCheck | dict[str, ModelSpeed]) -> str:
        if isinstance(result, ModelCheck):
            self.findings.model_checks.append(result)
            return f"the model in {result.weights}: {'failed' if result.problems else 'passed'}"
        self.findings.model_speeds = result
        return f"timed the model: {'; '.join(result)}"

    def _timed(self, result: tuple[benchmark.Key, benchmark.Timing | str]) -> str:
        key, timing = result
        self.findings.timings[key] = timing
        return f"{' '.join(key)}: {'failed' if isinstance(timing, str) else 'timed'}"


def main() -> int:
    run = _Run(_options())
    run.go()
    print(f"The report is in {run.path}:\n\n{markdown(run.findings)}", end="")
    return int(run.findings.verdict() != "PASSED")


if __name__ == "__main__":
    sys.exit(main())
