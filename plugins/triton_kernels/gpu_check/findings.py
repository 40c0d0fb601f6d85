"""What a run of `make gpu` set out to do, what it found, and the verdict that this supports."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from .benchmark import COMPILED, Key, Timing
from .conformance import DTYPES, OPS, Outcome, Shard
from .whole_model import FORMATS, ModelCheck, ModelPlan, ModelSpeed

STAGES = ("conformance", "model", "speed")


@dataclass(frozen=True)
class Scope:
    """What was asked for. The defaults are everything."""

    arch: str
    interpreted: bool = False
    stages: Sequence[str] = STAGES
    ops: Sequence[str] = OPS
    dtypes: Sequence[torch.dtype] = DTYPES
    quick: bool = False

    def limits(self) -> dict[str, str]:
        """Each way in which it is less than everything: in a word or two, and in a sentence."""
        limits = {}
        if self.interpreted:
            limits["interpreted"] = "Nothing ran on a GPU. The sizes are tiny, and the times say nothing of any card."
        if left_out := [each for each in STAGES if each not in self.stages]:
            limits[f"no {' or '.join(left_out)} stage"] = f"Only these stages ran: {', '.join(self.stages)}."
        if set(self.ops) != set(OPS):
            limits[f"only {', '.join(self.ops)}"] = f"`--op` left out {len(OPS) - len(self.ops)} of {len(OPS)} ops."
        if "conformance" in self.stages and set(self.dtypes) != set(DTYPES):
            others = dtype_names([each for each in DTYPES if each not in self.dtypes])
            limits[f"only {dtype_names(self.dtypes)}"] = f"Conformance did not run in {others}."
        if "conformance" in self.stages and self.quick:
            limits["quick cases"] = "Conformance ran only a few small cases of each kind."
        return limits


@dataclass
class Findings:
    """It fills as the run goes on. A string in place of a result says what went wrong, and None that none came."""

    scope: Scope
    machine: dict[str, str]
    planned: Sequence[Shard] = ()  # quick ones first
    outcomes: dict[Shard, Outcome] = field(default_factory=dict)
    model: ModelPlan | None = None
    model_checks: list[ModelCheck] = field(default_factory=list)
    model_speeds: dict[str, ModelSpeed] = field(default_factory=dict)
    timings: dict[Key, Timing | str | None] = field(default_factory=dict)
    bandwidth: float | None = None
    errors: list[str] = field(default_factory=list)  # of stages that broke off

    def failures(self) -> list[str]:
        failed = [
            f"{shard.op} in {dtype_names(shard.dtypes)}:\n{outcome}"
            for shard, outcome in self.outcomes.items()
            if status_of(outcome) == "failed"
        ]
        failed += [f"the model in {each.weights}: {problem}" for each in self.model_checks for problem in each.problems]
        failed += [f"{' '.join(key)}: {each}" for key, each in self.timings.items() if isinstance(each, str)]
        return failed + self.errors

    def unfinished(self) -> list[str]:
        """What was planned and has no result. A shard of quick cases is needless once that of all cases is planned."""
        needed = [each for each in self.planned if each.quick == self.scope.quick]
        left = []
        if shards := sum(each not in self.outcomes for each in needed):
            left.append(f"{shards} of {len(needed)} shards of conformance")
        if self.model:
            checked = [each.weights for each in self.model_checks]
            left += [f"the model's check in {each}" for each in FORMATS if each not in checked]
            if COMPILED not in self.model_speeds:
                left.append(f"the model's timing{f' under {COMPILED}' if self.model_speeds else ''}")
        if workloads := sum(each is None for each in self.timings.values()):
            left.append(f"{workloads} of {len(self.timings)} timings of ops")
        return left

    def untested(self) -> dict[str, list[torch.dtype]]:
        """By "op/kernel", the dtypes in which its shards ended with every case declined or skipped."""
        ran: dict[tuple[str, torch.dtype], bool] = {}
        for shard, outcome in self.outcomes.items():
            for dtype in shard.dtypes:
                key = f"{shard.op}/{shard.kernel}", dtype
                ran[key] = ran.get(key, False) or status_of(outcome) != "not covered"
        untested: dict[str, list[torch.dtype]] = {}
        for (kernel, dtype), any_case in ran.items():
            if not any_case:
                untested.setdefault(kernel, []).append(dtype)
        return untested

    def uncovered(self) -> list[str]:
        """A kernel need not take every dtype, but it must take one."""
        return [kernel for kernel, dtypes in self.untested().items() if set(dtypes) == set(self.scope.dtypes)]

    def verdict(self) -> str:
        if self.failures():
            return "FAILED"
        # A kernel for float32 alone is beyond a run in bfloat16, and the title says so.
        beyond_scope = set(self.scope.dtypes) != set(DTYPES) and "passed" in map(status_of, self.outcomes.values())
        return "INCOMPLETE" if self.unfinished() or (self.uncovered() and not beyond_scope) else "PASSED"

    def proves_the_card(self) -> bool:
        return self.verdict() == "PASSED" and not self.scope.limits()


def status_of(outcome: Outcome) -> str:
    if isinstance(outcome, str) or outcome.problems or any(each.status == "failed" for each in outcome.results):
        return "failed"
    return "passed" if outcome.ok else "not covered"


def dtype_names(dtypes: Sequence[torch.dtype]) -> str:
    return ", ".join(str(each).removeprefix("torch.") for each in dtypes)
