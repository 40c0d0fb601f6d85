"""How many mechanical mutants of right kernels `check` fails: python -m benchmarks.mutants"""

import argparse
import resource
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

import kernel_core as kc
from kernel_core.testing import check

from ..harness import table
from . import kernels
from .judge import INPUTS, TOLERANCE, Judge
from .mutation import mutants

TARGET = 0.95
_MEMORY = 4 << 30  # bytes; a mutant may broadcast a long row against a long column
# Each round takes only the mutants that passed the one before, which spares most of them the whole suite.
_ROUNDS: list[dict[str, Any]] = [
    dict(dtypes=torch.float32, quick=True),
    dict(dtypes=torch.float32, combinations=False),
    dict(dtypes=torch.bfloat16, combinations=False),
    {},
]


def _kernel(op: str, name: str, functions: Mapping[str, Any]) -> kc.Kernel:
    pack, backward = functions.get(f"{op}_pack"), functions.get(f"{op}_backward")
    gradient = backward and kc.Gradient(functions[f"{op}_forward"], backward)
    return kc.Kernel(
        op, functions[op], name=name, dtypes=list(TOLERANCE), gradient=gradient, prepare=pack and {"weight": pack}
    )


def _failed(op: str, candidates: Mapping[str, Mapping[str, Any]], **options: Any) -> set[str]:
    offered = [_kernel(op, name, functions) for name, functions in candidates.items()]
    plugin = SimpleNamespace(
        provides_backend=kc.hookimpl(lambda: kc.Backend("mutants", "cpu")),
        kernel_for_op=kc.hookimpl(lambda op: offered),
    )
    kc.register(plugin)
    try:
        report = check("mutants", ops=op, **options)
    finally:
        kc.unregister(plugin)
    if report.problems or (options == {} and report.results[0].status != "passed"):
        raise SystemExit(f"the kernel for {op} must pass before it is mutated:\n{report.results[0]}\n{report.problems}")
    return {each.kernel.partition("/")[2] for each in report.results if each.status == "failed"}


def measure(op: str, every: int = 1) -> tuple[int, int, list[str]]:
    """The number of mutants, the number that are wrong, and the wrong ones that `check` passes."""
    judge, made = Judge(op), list(mutants(op))[::every]
    left = wrong = {f"m{n}": each for n, each in enumerate(made) if judge.is_wrong(each.functions)}
    for options in _ROUNDS:
        failed = _failed(
            op, {"right": vars(kernels)} | {name: each.functions for name, each in left.items()}, **options
        )
        left = {name: each for name, each in left.items() if name not in failed}
    return len(made), len(wrong), [each.change for each in left.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", action="append", choices=list(INPUTS), help="default: all")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth mutant")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    torch.set_num_threads(1)
    counts = {}
    for op in options.op or INPUTS:
        made, wrong, missed = measure(op, options.every)
        counts[op] = made, wrong, wrong - len(missed)
        print(f"{op}: {wrong} of {made} are wrong, and check passes {len(missed)}", *missed, sep="\n  ", flush=True)
    _, wrong, failed = counts["all"] = tuple(map(sum, zip(*counts.values(), strict=True)))  # type: ignore[assignment]
    print(table(["op", "mutants", "wrong", "failed by check"], [[op, *map(str, each)] for op, each in counts.items()]))
    print(f"\n{failed / wrong:.1%} of the wrong mutants fail; the target is {TARGET:.0%}")
    raise SystemExit(failed < TARGET * wrong)


if __name__ == "__main__":
    main()
