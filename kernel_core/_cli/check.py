"""`kernel-core check`: the conformance suite."""

import argparse

from rich.text import Text

from ..testing import check
from ..testing._report import findings
from . import terminal
from .notation import floating_dtype

HELP = "test a backend's kernels against their ops' contracts"

_STYLES = {"passed": "green", "failed": "bold red", "untested": "yellow", "skipped": "dim"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("backend", metavar="BACKEND", help="a backend's name, or a kernel's id such as cpu_simd/avx2")
    add("--op", dest="ops", action="append", metavar="OP", help="only this op; may be repeated")
    add(
        "--dtype",
        dest="dtypes",
        type=floating_dtype,
        action="append",
        metavar="DTYPE",
        help="only this dtype; may be repeated",
    )
    add("--device", help="a torch device such as cuda:1 (default: the backend's own)")
    add("--quick", action="store_true", help="only a few small cases of each kind, for emulators and sanitizers")
    add("--case", metavar="NAME", help="only the case of this name, such as 'float32: width 7'")
    add("--timeout", type=float, default=120.0, metavar="SECONDS", help="for one call of a kernel (default: 120)")
    add("--no-isolate", dest="isolate", action="store_false", help="run kernels in this process, as a debugger needs")


def run(options: argparse.Namespace) -> int:
    names = ("ops", "dtypes", "device", "quick", "case", "timeout", "isolate")
    chosen = {name: getattr(options, name) for name in names}
    with terminal.progress() as show:
        report = check(options.backend, progress=lambda done, total, op: show(op, done, total), **chosen)
    if options.json:
        terminal.print_json(report.to_dict())
    else:
        if report.results:
            rows = [(r.op, r.kernel, Text(r.status, _STYLES[r.status]), r.summary) for r in report.results]
            terminal.print_table(("op", "kernel", "result", ""), rows)
            terminal.print_text()
        terminal.print_text(findings(report))
    return 0 if report.ok else 1
