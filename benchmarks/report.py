"""Print the tables and targets of a file of results, draw its chart, and put the tables and chart in the docs."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean

from .cases import ROW_WISE
from .harness import describe_machine, table
from .measuring import Result
from .results import DEFAULT_PATH, ROOT, Results, load
from .scaling import Growth

_PAGE_HEAD = """\
# The speed of each op

`python -m benchmarks.report --docs` writes this page. [Performance](../performance.md#ops) has the method.

![Each op's speed beside eager torch and torch.compile](ops.png)"""


def _of_models(results: Results) -> list[Result]:
    return [each for each in results.timed() if each.phase != "large"]


def mean_speedup(results: Sequence[Result]) -> float:
    """Each op has the same weight, half of it for decoding and half for prefill, however many cases it has."""
    speedups: dict[str, dict[str, list[float]]] = {}
    for result in results:
        speedups.setdefault(result.op, {}).setdefault(result.phase, []).append(result.speedup())
    return geometric_mean(geometric_mean(map(geometric_mean, phases.values())) for phases in speedups.values())


def timing_row(result: Result) -> list[str]:
    times = result.microseconds

    def cell(peer: str) -> str:
        return f"{_time(times[peer])} ({result.speedup(peer):.2f}x)" if peer in times else "-"

    rate, unit = (result.multiply_adds, "GMAC/s") if result.limit == "arithmetic" else (result.nbytes, "GB/s")
    limit = f"{cell('limit')} {result.limit}, {rate / times['limit'] / 1e3:.0f} {unit}"
    eager = f"{cell(result.eager_route)} {result.eager_route}"
    return [result.op, result.shape, result.dtype, result.kernel, _time(times["kc"]), eager, cell("compile"), limit]


def growth_row(growth: Growth) -> list[str]:
    extra = " to ".join(f"{each / 1e6:.1f}" for each in growth.extra_bytes) if growth.extra_bytes else "-"
    factors = (f"{growth.work:.0f}x", f"{growth.time:.1f}x")
    return [growth.op, growth.shape, growth.axis, *factors, extra, f"{growth.nbytes / 1e6:.0f}"]


def _time(microseconds: float) -> str:
    return f"{microseconds:,.{int(microseconds < 100)}f}"


def targets(results: Results) -> Iterator[list[str]]:
    """Rows of (target, figure, whether it is met), for the targets that these results bear on."""

    def worst(
        target: str, among: Sequence[Result], peer: str | None, least: float, show: Callable[[float], str]
    ) -> None:
        if among:
            last = min(among, key=lambda each: each.speedup(peer))
            short = sum(each.speedup(peer) < least for each in among)
            figure = f"{show(last.speedup(peer))} at worst: {last.op}, {last.shape}, {last.dtype}"
            rows.append([target, figure, f"no, in {short} of {len(among)}" if short else "yes"])

    rows: list[list[str]] = []
    timed, times = results.timed(), "{:.2f}x".format
    if of_models := _of_models(results):
        mean, ops = mean_speedup(of_models), len({each.op for each in of_models})
        rows.append(["geometric mean at least 2.5x eager", f"{mean:.2f}x over {ops} ops", _yes(mean >= 2.5)])
    worst("no case below 0.9x eager", timed, None, 0.9, times)
    norms = [each for each in timed if (each.op, each.phase) == ("rms_norm", "prefill")]
    worst("rms_norm in prefill at least 2.5x eager", norms, None, 2.5, times)
    compiled = [each for each in timed if each.op in ROW_WISE and "compile" in each.microseconds]
    worst("row-wise ops ahead of torch.compile", compiled, "compile", 1, times)
    large = [each for each in timed if each.phase == "large"]
    worst("4096 x 4096 within 1.3x of moving its bytes", large, "limit", 1 / 1.3, lambda share: times(1 / share))
    streaming = [each for each in timed if (each.op, each.phase) == ("quantized_linear", "decode")]
    for bits, least in (("int8", 0.8), ("int4", 0.7)):
        among = [each for each in streaming if each.shape.split(", ")[1] == bits]
        worst(f"one row of {bits} at {least:.0%} of read bandwidth", among, "limit", least, "{:.0%}".format)
    yield from rows
    yield from _growth_targets(results.scaled())


def _growth_targets(growths: Sequence[Growth]) -> Iterator[list[str]]:
    if growths:
        last = max(growths, key=lambda each: each.time / each.work)
        figure = f"{last.time:.1f}x for {last.work:.0f}x at worst: {last.op}, {last.axis}"
        yield ["time grows no faster than the work, within 10%", figure, _yes(last.time <= 1.1 * last.work)]
    if sizes := [(each, each.extra_bytes[0], each.extra_bytes[1]) for each in growths if each.extra_bytes]:
        last, _, most = max(sizes, key=lambda each: each[2])
        # The peak is known to about a megabyte.
        met = all(large <= each.work * small + 2**20 for each, small, large in sizes)
        figure = f"{most / 1e6:.1f} MB beyond the output at most: {last.op}, {last.axis}"
        yield ["memory grows no faster than the work", figure, _yes(met)]


def _yes(met: bool) -> str:
    return "yes" if met else "no"


def _tables(results: Results) -> list[str]:
    parts = []
    if timed := results.timed():
        header = ["op", "shape", "dtype", "kernel", "kc.ops", "fastest eager route", "torch.compile", "limit"]
        note = "Median microseconds for a call. A bracket says how many times faster `kc.ops` is."
        parts += [note, table(header, [*map(timing_row, timed)])]
    if scaled := results.scaled():
        header = ["op", "from", "ten times the", "work", "time", "MB beyond the output", "MB in and out"]
        parts += ["Growth, in float32.", table(header, [*map(growth_row, scaled)])]
    return parts


def as_text(results: Results) -> str:
    verdicts = table(["target", "measured", "met"], list(targets(results)))
    return "\n\n".join([f"{describe_machine(results.machine)}.", verdicts, *_tables(results)])


def as_page(results: Results) -> str:
    """The docs give the figures alone, without targets."""
    mean = f"As a geometric mean, `kc.ops` is {mean_speedup(_of_models(results)):.2f}x the fastest eager route."
    return "\n\n".join([_PAGE_HEAD, f"{describe_machine(results.machine)}.", mean, *_tables(results)]) + "\n"


def draw_beside(results: Results, path: Path) -> Path:
    from .chart import draw  # matplotlib takes a second to import

    of_models = _of_models(results)
    if not of_models:
        raise SystemExit(f"{path} holds no decode or prefill case to draw")
    draw(of_models, mean_speedup(of_models), describe_machine(results.machine), path.with_suffix(".png"))
    return path.with_suffix(".png")


def publish(results: Results, folder: Path) -> None:
    results.save(folder / "ops.json")
    draw_beside(results, folder / "ops.json")
    (folder / "ops.md").write_text(as_page(results))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=DEFAULT_PATH, help="as written by benchmarks.ops")
    parser.add_argument("--docs", action="store_true", help="rewrite docs/benchmarks/")
    args = parser.parse_args()
    results = load(args.results)
    if args.docs and results.missing():
        parser.error(f"{args.results} lacks {results.missing()} cases; run `python -m benchmarks.ops --resume`")
    print(as_text(results))
    if args.docs:
        publish(results, ROOT / "docs" / "benchmarks")
    else:
        print(f"\nChart: {draw_beside(results, args.results)}")


if __name__ == "__main__":
    main()
