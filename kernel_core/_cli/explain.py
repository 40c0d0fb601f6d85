"""`kernel-core explain`: which kernel a call would run, and why each other would not."""

import argparse
import sys
from contextlib import redirect_stdout

from rich.text import Text

from .._calling.queries import explain
from .._contracts.parameters import REQUIRED
from .._errors import ArgumentError
from .._plugins.registry import plugins
from .._selection.explanation import Candidate, Explanation, verdict_on_chosen
from .._selection.process import find_op
from .._selection.ranking import INSTALL_HINT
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
        terminal.print_table(None, [_row(why, each) for each in why.candidates])
        if why.misfit:
            terminal.print_prose(Text(why.misfit, "yellow"), indent=3)
        if why.chosen is None:
            hint = "" if "cpu_ref" in plugins() else f" {INSTALL_HINT}"
            terminal.print_prose(Text(f"No kernel accepts this call.{hint}", "red"))
    return 0 if why.chosen else 1


def _row(why: Explanation, candidate: Candidate) -> list[terminal.Cell]:
    if candidate.reason:
        return [f"   {candidate.id}", Text(candidate.reason, "dim")]
    note = f" ({candidate.note})" if candidate.note else ""
    if candidate is not why.chosen:
        return [f"   {candidate.id}", f"accepts, but ranks lower{note}"]
    verdict, style = verdict_on_chosen(why), "yellow" if why.fallback else "green"
    return [Text(f"-> {candidate.id}", f"bold {style}"), Text(verdict + note, style)]
