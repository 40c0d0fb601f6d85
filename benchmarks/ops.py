"""Time whole `kc.ops` calls beside eager torch, torch.compile and the hardware's limit, and at ten times the size."""

import argparse
import sys
from pathlib import Path

from . import report
from .cases import CASES, OPS, PHASES
from .harness import describe_machine, machine
from .measuring import dtype_name, measure
from .results import DEFAULT_PATH, Results, load
from .scaling import PAIRS, measure_growth

DTYPES = ("float32", "bfloat16", "int8")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops", description=__doc__)
    parser.add_argument("--op", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--phase", nargs="+", choices=(*PHASES, "scaling"), default=(*PHASES, "scaling"))
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--shape", default="", metavar="TEXT", help="only shapes that contain this, such as int4")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contestant (default: %(default)s)")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.add_argument(
        "--results",
        type=Path,
        default=DEFAULT_PATH,
        metavar="PATH",
        help="the JSON file to merge the results into (default: build/benchmarks/ops.json)",
    )
    parser.add_argument("--resume", action="store_true", help="skip the cases that the file already holds")
    return parser


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}; expected 1 or more")

    def wanted(op: str, phase: str, dtype: str, shape: str) -> bool:
        return op in args.op and phase in args.phase and dtype in args.dtype and args.shape in shape

    cases = [case for case in CASES if wanted(case.op, case.phase, dtype_name(case.dtype), case.shape)]
    pairs = [pair for pair in PAIRS if wanted(pair.small.op, "scaling", "float32", pair.small.shape)]
    if not cases and not pairs:
        parser.error("no case has that op, phase, dtype and shape")
    everything = load(args.results) if args.results.exists() else Results(machine())
    if everything.machine != machine():
        parser.error(
            f"{args.results} holds figures from {describe_machine(everything.machine)}, and this is "
            f"{describe_machine()}. Delete the file, or name another with --results."
        )

    chosen = Results(machine())
    for case in cases:
        result = everything.cases.get((case.op, case.shape, dtype_name(case.dtype))) if args.resume else None
        if result is None or not (args.no_compile or "compile" in result.microseconds):
            result = measure(case, rounds=args.rounds, with_compile=not args.no_compile)
            everything.add(result)
            everything.save(args.results)
            print(*report.timing_row(result), sep=" | ", file=sys.stderr)
        chosen.add(result)
    for pair in pairs:
        growth = everything.growths.get((pair.small.op, pair.axis)) if args.resume else None
        if growth is None:
            growth = measure_growth(pair, rounds=args.rounds)
            everything.add(growth)
            everything.save(args.results)
            print(*report.growth_row(growth), sep=" | ", file=sys.stderr)
        chosen.add(growth)
    print(f"{report.as_text(chosen)}\n\nResults: {args.results}")
    if not everything.missing():
        print(f"Chart: {report.draw_beside(everything, args.results)}")


if __name__ == "__main__":
    main()
