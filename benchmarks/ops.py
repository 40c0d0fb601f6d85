"""Time whole `kc.ops` calls beside eager torch, torch.compile and a plain copy."""

import argparse
import json
import sys
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

import kernel_core as kc
from kernel_core import testing

from .cases import CASES, PHASES, Case
from .harness import Contestant, describe_machine, machine, race, table

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}
# Torch's routes round after each step, so they are held to a looser bound than the op's own: enough to show that they
# compute the same thing. It is relative, plus that much of the result's root mean square.
PEER_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Result:
    op: str
    phase: str
    shape: str
    dtype: str
    kernel: str
    eager_route: str  # the fastest
    microseconds: dict[str, float]  # by contestant

    def speedup(self, peer: str) -> float:
        return self.microseconds[peer] / self.microseconds["kc"]


def measure(case: Case, dtype: str, *, rounds: int, with_compile: bool) -> Result:
    torch.manual_seed(0)
    inputs: dict[str, Any] = case.inputs(DTYPES[dtype])
    op, source = getattr(kc.ops, case.op), inputs[case.copied]
    expected = op(**inputs, backend="cpu_ref")
    verify_peer = partial(_assert_near, expected)
    contestants = {
        "kc": Contestant(partial(op, **inputs), lambda result: testing.assert_matches(case.op, result, **inputs)),
        **{name: Contestant(partial(route, **inputs), verify_peer) for name, route in case.routes.items()},
        "copy": Contestant(source.clone, partial(torch.testing.assert_close, expected=source, rtol=0, atol=0)),
    }
    if with_compile:
        torch.compiler.reset()  # past a few recompilations of one function, torch.compile gives up
        compiled = torch.compile(next(iter(case.routes.values())), fullgraph=True, dynamic=False)
        contestants["compile"] = Contestant(partial(compiled, **inputs), verify_peer)
    microseconds = {name: seconds * 1e6 for name, seconds in race(contestants, rounds).items()}
    chosen = kc.explain(case.op, **inputs).chosen
    assert chosen is not None  # the op has just run
    fastest = min(case.routes, key=microseconds.__getitem__)
    return Result(case.op, case.phase, case.shape, dtype, f"{chosen.backend}/{chosen.name}", fastest, microseconds)


def _assert_near(expected: object, result: object) -> None:
    pairs = zip(*(value if isinstance(value, tuple) else (value,) for value in (result, expected)), strict=True)
    for actual, wanted in pairs:
        assert isinstance(wanted, torch.Tensor)
        tolerance = PEER_TOLERANCE[wanted.dtype]
        spread = float(wanted.float().square().mean().sqrt())
        torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance * spread)


def _row(result: Result) -> list[str]:
    def cell(peer: str) -> str:
        if peer not in result.microseconds:
            return "-"
        return f"{result.microseconds[peer]:,.1f} ({result.speedup(peer):.1f}x)"

    ours, copy = (f"{result.microseconds[name]:,.1f}" for name in ("kc", "copy"))
    eager = f"{cell(result.eager_route)} {result.eager_route}"
    return [result.op, result.shape, result.dtype, result.kernel, ours, eager, cell("compile"), copy]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops", description=__doc__)
    parser.add_argument("--op", nargs="+", choices=sorted({case.op for case in CASES}))
    parser.add_argument("--phase", nargs="+", choices=list(PHASES))
    parser.add_argument("--dtype", nargs="+", choices=list(DTYPES), default=list(DTYPES))
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contestant (default: %(default)s)")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.add_argument("--json", action="store_true", help="print every contestant's time as JSON")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}; expected 1 or more")
    chosen = [
        (case, dtype)
        for case in CASES
        for dtype in args.dtype
        if case.op in (args.op or [case.op]) and case.phase in (args.phase or PHASES) and DTYPES[dtype] in case.dtypes
    ]
    if not chosen:
        parser.error("no case has that op, phase and dtype")

    results = []
    for case, dtype in chosen:
        print(f"{case.op}, {case.shape}, {dtype}", file=sys.stderr)
        results.append(measure(case, dtype, rounds=args.rounds, with_compile=not args.no_compile))
    if args.json:
        print(json.dumps({"machine": machine(), "results": [asdict(result) for result in results]}, indent=2))
        return
    print(f"{describe_machine()}\nMedian microseconds per call; in brackets, how many times faster kc.ops is.\n")
    header = ["op", "shape", "dtype", "kernel", "kc.ops", "fastest eager route", "torch.compile", "copy"]
    print(table(header, [_row(result) for result in results]))


if __name__ == "__main__":
    main()
