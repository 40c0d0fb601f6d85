"""`kernel-core explain`: which kernel a call would run, and why each other would not."""

import argparse
import sys
from contextlib import redirect_stdout

from rich.text import Text

from .._calling.queries import explain
from .._errors import ArgumentError
from .._ops.parameters import REQUIRED
from .._selection.explanation import Candidate, Explanation, rows_of
from .._selection.process import find_op, install_hint
from . import terminal
from .notation import add_call_arguments, parse_call
from .workloads import MODEL_CALLS

HELP = "say which kernel a call would run, and why each other would not"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help="an op's name, such as rms_norm")
    add_call_arguments(parser)
    parser.add_argument("--assume", metavar="HARDWARE", help="as if on cuda:sm_90 or rocm:gfx942, say")


def run(options: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # whatever a plugin prints is no part of the result
        op = find_op(options.op)
        required = [f"{each.name}=..." for each in op.parameters if each.default is REQUIRED]
        if required and not options.arguments:
            example = next(iter(MODEL_CALLS.get(op.name, {}).values()), " ".join(required))
            raise ArgumentError(f"{op.name}: give its arguments, as in: kernel-core explain {op.name} {example}")
        arguments = parse_call(op, options.arguments, options.dtype, options.device)
        device_type = options.device.type if options.device else None
        why = explain(op.name, backend=options.backend, device_type=device_type, assume=options.assume, **arguments)
    if options.json:
        terminal.print_json(why.to_dict())
    else:
        terminal.print_prose(Text(str(why.call), "bold"))
        terminal.print_table(None, [_styled(why, *row) for row in rows_of(why)])
        if why.misfit:
            terminal.print_prose(Text(why.misfit, "yellow"), indent=3)
        if why.chosen is None:
            terminal.print_prose(Text(f"No kernel accepts this call.{install_hint()}", "red"))
    return 0 if why.chosen else 1


def _styled(why: Explanation, name: str, verdict: str, candidate: Candidate) -> list[Text]:
    if candidate is not why.chosen:
        return [Text(name), Text(verdict, "dim" if candidate.reason else "")]
    style = "yellow" if why.fallback else "green"
    return [Text(name, f"bold {style}"), Text(verdict, style)]
