"""The host's time for a GPU op and for a decoding layer, under a driver that runs nothing. It needs no GPU."""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from .harness import describe_machine, machine, table

_HERE = Path(__file__).parents[1]
_FORMS = ("16 bits", "16 bits, dense kernels", "int4")


def _worker(checkout: Path, layers: int) -> subprocess.Popen[str]:
    folders = [checkout, *(checkout / "plugins" / each for each in ("cpu_ref", "triton_kernels", "cuda", "rocm"))]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "KERNEL_CORE_DISABLE": "cpu_simd,onednn,liger"}
    command = [sys.executable, "-P", str(_HERE / "benchmarks/gpu_host_worker.py"), "--layers", str(layers)]
    return subprocess.Popen(
        command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _answer(worker: subprocess.Popen[str], question: str | None = None) -> str:
    assert worker.stdin is not None
    assert worker.stdout is not None
    if question:
        print(question, file=worker.stdin, flush=True)
    return worker.stdout.readline() or sys.exit("a worker failed, with the error above")


def measure(peer: Path | None, layers: int, rounds: int) -> dict[str, dict[str, list[float]]]:
    """Each turn's microseconds, by case and checkout. The first round compiles, and does not count."""
    turns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        workers = {"ours": stack.enter_context(_worker(_HERE, layers))}
        workers |= {"peer": stack.enter_context(_worker(peer.resolve(), 0))} if peer else {}
        cases = {name: json.loads(_answer(each)) for name, each in workers.items()}
        for _ in range(1 + rounds):
            for case in cases["ours"]:
                for name in (name for name in workers if case in cases[name]):
                    turns[case][name].append(float(_answer(workers[name], case)) * 1e6)
    return {case: {name: each[1:] for name, each in found.items()} for case, found in turns.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_host", description=__doc__)
    parser.add_argument("--peer", type=Path, metavar="CHECKOUT", help="another version, built in place, for the ops")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(args.rounds, args.layers) < 1:
        parser.error("--rounds and --layers must be 1 or more")
    if args.peer and not (args.peer / "plugins/triton_kernels").is_dir():
        parser.error(f"{args.peer} is no checkout of this repository")

    found = measure(args.peer, args.layers, args.rounds)
    if args.json:
        print(json.dumps({"machine": machine(), "microseconds": found}, indent=2))
        return
    layers, ops = [], []
    for family in [case.partition(",")[0] for case in found if case.endswith(", stock")]:
        stock, *forms = (found.pop(f"{family}, {form}")["ours"] for form in ("stock", *_FORMS))
        layers.append(
            [family, f"{median(stock):.0f}", *(f"{median(each):.0f} ({_ratio(each, stock)})" for each in forms)]
        )
    for case, times in found.items():
        beside = [f"{median(times['peer']):.1f}", _ratio(times["ours"], times["peer"])] if args.peer else []
        ops.append([case, f"{median(times['ours']):.1f}", *beside])
    print(describe_machine(), table(["op", "µs", *["the peer's", "ratio"] * bool(args.peer)], ops), sep="\n\n")
    print(f"\n{table(['layer', 'stock', *_FORMS], layers)}")


def _ratio(ours: list[float], theirs: list[float]) -> str:
    """Of turns that follow each other, since the machine's speed drifts."""
    return f"{median(one / other for one, other in zip(ours, theirs, strict=True)):.2f}"


if __name__ == "__main__":
    main()
