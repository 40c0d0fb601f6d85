"""What `make gpu` found, as one Markdown page."""

from collections.abc import Sequence

from . import cards, ranking
from .benchmark import COMPILED, EAGER, Timing
from .conformance import Shard
from .findings import Findings, dtype_names
from .models import ROW_WISE
from .whole_model import ALLOWED, STOCK, ModelPlan

LLAMA_2_LAYERS = 32


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _bandwidth(findings: Findings, rate: float) -> list[str]:
    return [f"{rate / 1e9:.0f}", f"{rate / findings.bandwidth:.0%}" if findings.bandwidth else ""]


def _gaps(findings: Findings) -> dict[str, str]:
    """Each in a word or two for the title, and in a sentence."""
    gaps = findings.scope.limits()
    if unfinished := findings.unfinished():
        cause = "cut short" if findings.errors else "cut short by time"
        gaps[cause] = f"These did not end: {'; '.join(unfinished)}."
    if uncovered := findings.uncovered():
        which = uncovered[0] if len(uncovered) == 1 else f"{len(uncovered)} kernels"
        gaps[f"{which} not covered"] = f"Every case was declined or skipped for {', '.join(uncovered)}."
    return gaps


def _coverage(findings: Findings) -> str:
    lines = [f"**{brief}:** {sentence}" for brief, sentence in _gaps(findings).items()]
    lines = lines or ["Every kernel ran all the conformance cases that it takes, and every stage ended."]
    for kernel, dtypes in findings.untested().items():
        if kernel not in findings.uncovered():
            lines.append(f"{kernel} took no case in {dtype_names(dtypes)}.")
    if findings.model and findings.model.layers < LLAMA_2_LAYERS:
        lines.append(f"The model has {findings.model.layers} layers, where Llama-2-7B has {LLAMA_2_LAYERS}.")
    return "\n".join(f"- {line}" for line in lines)


def _conformance(findings: Findings) -> list[str]:
    # Quick shards come first, and give way to the full ones that have ended.
    furthest: dict[tuple[str, str, str], Shard] = {}
    for shard in findings.planned:
        key = shard.op, shard.kernel, dtype_names(shard.dtypes)
        if shard in findings.outcomes or key not in furthest:
            furthest[key] = shard
    rows = []
    for key, shard in sorted(furthest.items()):
        outcome, cases = findings.outcomes.get(shard, ""), "quick" if shard.quick else "all"
        if isinstance(outcome, str):
            rows.append([*key, cases, "failed" if outcome else "did not end"])
        else:
            rows += [[*key, cases, f"{each.status}: {each.summary}"] for each in outcome.results]
    return ["## Conformance", "With torch's TF32 off.", _table(["op", "kernel", "dtype", "cases", "result"], rows)]


def _model(findings: Findings, plan: ModelPlan) -> list[str]:
    if not findings.model_checks:
        return []
    checks = [
        [each.weights, "failed" if each.problems else "passed", f"{each.distance:.2%}", f"{each.allowed:.2%}"]
        for each in findings.model_checks
    ]
    parts = [
        "## Model",
        f"Random weights, {plan.layers} layers of shape {plan.shape.name}, one sequence: "
        f"{findings.model_checks[0].source}. The logits of prompts of {' and '.join(map(str, plan.prompts))} tokens, "
        f"and of {plan.steps} decoding steps after each, are compared with those of the stock model holding the same "
        f"values. The worst token may be {ALLOWED:g} times as far off as the stock model is from itself in float32.",
        _table(["weights", "result", "distance", "allowed"], checks),
        "\n".join(f"- Kernels in {each.weights}: {', '.join(each.kernels)}" for each in findings.model_checks),
    ]
    if speeds := findings.model_speeds:
        rows = []
        for name, each in speeds.items():
            prefill = f"{plan.prompts[-1] / each.prefill:.0f}", f"{speeds[STOCK].prefill / each.prefill:.2f}x"
            decode = f"{1 / each.decode:.1f}", f"{speeds[STOCK].decode / each.decode:.2f}x"
            rows.append([name, *prefill, *decode, *_bandwidth(findings, each.moved / each.decode)])
        parts += [
            f"After a prompt of {plan.prompts[-1]} tokens, from Python, with no CUDA graph. The stock model is in "
            "bfloat16, and `torch.compile` is given it in the default mode. A step reads the weights and the cache.",
            _table(["model", "prefill tokens/s", "vs stock", "decode tokens/s", "vs stock", "GB/s", "of copy"], rows),
        ]
    return parts


def _speed(findings: Findings) -> list[str]:
    rows = []
    for (phase, label), timing in findings.timings.items():
        if not isinstance(timing, Timing):
            rows.append([phase, label, "failed" if timing else "did not end", *[""] * 7])
            continue
        # Training keeps tensors between its two passes, so its least traffic is not that of its inputs and results.
        memory_bound = phase == "decode" or (phase == "prefill" and label in ROW_WISE)
        for name in timing.kernels:
            ours, kernel = timing.device[name], name + " (default)" * (name == timing.default)
            share = _bandwidth(findings, timing.moved / ours) if memory_bound else ["", ""]
            speedups = [f"{timing.device[peer] / ours:.2f}x" for peer in (EAGER, COMPILED)]
            host = [f"{timing.host[each] * 1e6:.1f}" for each in (name, EAGER)]
            rows.append([phase, label, kernel, f"{ours * 1e6:.1f}", *share, *speedups, *host])
    header = ["phase", "call", "kernel", "µs", "GB/s", "of copy", "vs eager", "vs compile", "µs from Python", "eager's"]
    return [
        "## Speed",
        "Every kernel that takes the call, in bfloat16; the median of replayed graphs, which take turns over copies of "
        "the inputs. Training is forward and backward. In place of a quantized weight, the peers multiply by the dense "
        "one. The last two columns are without graphs, and so include the host's work.",
        _table(header, rows),
    ]


def _ranking(findings: Findings) -> list[str]:
    arch, timings = findings.scope.arch, [each for each in findings.timings.values() if isinstance(each, Timing)]
    plugin = cards.backend_of(arch)
    return [
        "## Ranking",
        "This entry names the kernels that beat the default in every call that both took. Paste it into "
        f"`RUN_ON_HARDWARE` in `plugins/{plugin}/kernel_core_{plugin}/_targets.py`.",
        f"```python\n{ranking.entry(arch, timings)}\n```",
    ]


def markdown(findings: Findings) -> str:
    gaps = "; ".join(_gaps(findings))
    machine = findings.machine | (
        {"a copy moves": f"{findings.bandwidth / 1e9:.0f} GB/s"} if findings.bandwidth else {}
    )
    parts = [
        f"# kernel-core on {machine['card']}: {findings.verdict()}{gaps and f' ({gaps})'}",
        "\n".join(f"- {name}: {value}" for name, value in machine.items()),
        "## Coverage",
        _coverage(findings),
        *(_conformance(findings) if findings.planned else ()),
        *(_model(findings, findings.model) if findings.model else ()),
        *(_speed(findings) if findings.timings else ()),
        *(_ranking(findings) if findings.proves_the_card() else ()),
    ]
    if failures := findings.failures():
        parts += ["## Failures", *(f"```text\n{each}\n```" for each in failures)]
    return "\n\n".join(parts) + "\n"
