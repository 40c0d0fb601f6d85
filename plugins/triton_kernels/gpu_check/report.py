"""What `make gpu` found, as one Markdown page."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .benchmark import Timing
from .conformance import Outcome, Shard
from .models import WITH_A_BACKWARD_KERNEL


@dataclass(frozen=True)
class Findings:
    """The dictionaries fill as the run goes on. A string in place of a result says what went wrong."""

    machine: dict[str, str]
    planned: Sequence[Shard]
    outcomes: dict[Shard, Outcome] = field(default_factory=dict)
    timings: dict[tuple[str, str], Timing | str | None] = field(default_factory=dict)  # by phase and workload
    bandwidth: list[float] = field(default_factory=list)

    def failures(self) -> list[str]:
        failed = [
            f"{shard.op} in {_dtypes(shard)}:\n{outcome}"
            for shard, outcome in self.outcomes.items()
            if isinstance(outcome, str) or not outcome.ok
        ]
        return failed + [f"{' '.join(key)}: {each}" for key, each in self.timings.items() if isinstance(each, str)]

    def verdict(self) -> str:
        if self.failures():
            return "FAILED"
        complete = len(self.outcomes) == len(self.planned) and all(self.timings.values())
        return "PASSED" if complete else "INCOMPLETE"


def _dtypes(shard: Shard) -> str:
    return ", ".join(str(each).removeprefix("torch.") for each in shard.dtypes)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _conformance(findings: Findings) -> str:
    # Quick shards come first, and give way to the full ones that have ended.
    furthest: dict[tuple[str, str, str], Shard] = {}
    for shard in findings.planned:
        if shard in findings.outcomes or (shard.op, shard.kernel, _dtypes(shard)) not in furthest:
            furthest[shard.op, shard.kernel, _dtypes(shard)] = shard
    rows = []
    for (op, kernel, dtypes), shard in sorted(furthest.items()):
        outcome, cases = findings.outcomes.get(shard, "no time was left"), "quick" if shard.quick else "all"
        if isinstance(outcome, str):
            rows.append([op, kernel, dtypes, cases, outcome])
        else:
            rows += [[op, kernel, dtypes, cases, f"{each.status}: {each.summary}"] for each in outcome.results]
    return _table(["op", "kernel", "dtype", "cases", "result"], rows)


def _speed(findings: Findings) -> str:
    rows = []
    for (phase, label), timing in findings.timings.items():
        if not isinstance(timing, Timing):
            rows.append([phase, label, "failed" if timing else "no time was left", *[""] * 7])
            continue
        ours, rate = timing.device["ours"], timing.moved / timing.device["ours"]
        # Training keeps tensors between its two passes, so its least traffic is not that of its inputs and results.
        memory_bound = phase == "decode" or (phase == "prefill" and label in WITH_A_BACKWARD_KERNEL)
        share = [f"{rate / 1e9:.0f}", f"{rate / findings.bandwidth[0]:.0%}"] if memory_bound else ["", ""]
        speedups = [f"{timing.device[peer] / ours:.2f}x" for peer in ("eager", "compiled")]
        host = [f"{timing.host[each] * 1e6:.1f}" for each in ("ours", "eager")]
        rows.append([phase, label, timing.kernel, f"{ours * 1e6:.1f}", *share, *speedups, *host])
    header = ["phase", "call", "kernel", "µs", "GB/s", "of copy", "vs eager", "vs compile", "µs from Python", "eager's"]
    return _table(header, rows)


def markdown(findings: Findings) -> str:
    parts = [
        f"# kernel-core on {findings.machine['card']}: {findings.verdict()}",
        "\n".join(f"- {name}: {value}" for name, value in findings.machine.items()),
        f"## Conformance\n\n{len(findings.outcomes)} of {len(findings.planned)} shards ended. "
        "They run with torch's TF32 and reduced-precision reductions off; the timings keep its settings.",
        _conformance(findings),
        "## Speed",
        "In bfloat16; the median of replayed graphs, which take turns over copies of the inputs. Training is "
        "forward and backward. The peers of `quantized_linear` multiply by the dense weight. The last two columns are "
        "without graphs, and so include the host's work."
        + "".join(f" A copy moves {each / 1e9:.0f} GB/s." for each in findings.bandwidth),
        _speed(findings),
    ]
    if failures := findings.failures():
        parts += ["## Failures", *(f"```text\n{each}\n```" for each in failures)]
    return "\n\n".join(parts) + "\n"
