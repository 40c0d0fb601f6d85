"""`kernel-core ops`: which backend has kernels for which op; or one op's signature, meaning and kernels."""

import argparse
import inspect
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

from rich.text import Text

from .._calling.queries import BackendInfo, backends
from .._ops.op import Op
from .._ops.parameters import REQUIRED
from .._plugins.records import Kernel, canonical
from .._plugins.registry import plugins
from .._selection.process import all_ops, find_op
from .._specs import dtype_name
from . import terminal

HELP = "show which backend has kernels for which op, or describe one op"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", metavar="OP", help="show this op's signature, meaning and kernels")


def run(options: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):  # whatever a plugin prints is no part of the result
        found = backends()  # first, since a plugin that breaks here takes its ops with it
        ops = sorted(all_ops(), key=lambda op: op.name) if options.op is None else [find_op(options.op)]
        described = [_describe(op, found) for op in ops]
    unavailable = {each.name: each.reason for each in found if not each.available}
    if options.json:
        terminal.print_json({"ops": described, "unavailable": unavailable})
        return 0
    if options.op is None:
        _print_matrix(described, [each.name for each in found if each.available])
    else:
        _print_op(described[0])
    if unavailable:
        terminal.print_text()
        rows = [(name, Text(f"unavailable: {reason}", "yellow")) for name, reason in unavailable.items()]
        terminal.print_table(None, rows)
    return 0


def _describe(op: Op, found: list[BackendInfo]) -> dict[str, Any]:
    kernels = [
        each.kernel for info in found if op.name in info.ops for each in plugins()[canonical(info.name)].kernels(op)
    ]
    return {
        "name": op.name,
        "signature": _signature(op),
        "meaning": inspect.getdoc(op.declaration) or "",
        "mutates": list(op.mutates),
        "kernels": [
            {"backend": each.backend, "name": each.name, "limits": _limits(each), "note": each.note} for each in kernels
        ],
    }


def _signature(op: Op) -> str:
    declared = inspect.signature(op.declaration).parameters
    bare = [declared[each.name].replace(annotation=REQUIRED, default=each.default) for each in op.parameters]
    return f"{op.name}{inspect.Signature(bare)}"


def _limits(kernel: Kernel) -> list[str]:
    named = kernel.dtypes.items() if isinstance(kernel.dtypes, Mapping) else [("", kernel.dtypes)]
    limits = [f"{name}: " * bool(name) + ", ".join(map(dtype_name, each)) for name, each in named if each is not None]
    if kernel.device_type not in (None, "any"):
        limits.append(f"{kernel.device_type} devices")
    if kernel.features:
        limits.append(f"needs {', '.join(kernel.features)}")
    for word, bound in zip(("from", "up to"), kernel.capability or (), strict=False):
        if bound:
            limits.append(f"capability {word} {bound[0]}.{bound[1]}")
    if kernel.contiguous:
        limits.append("contiguous last dimension" if kernel.contiguous == "last" else "contiguous")
    if kernel.alignment:
        limits.append(f"aligned to {kernel.alignment} bytes")
    limits += [f"frozen {name}" for name in kernel.prepare or ()]
    return limits if kernel.differentiable or kernel.gradient else [*limits, "no gradients"]


def _print_matrix(described: list[dict[str, Any]], names: list[str]) -> None:
    def cell(op: dict[str, Any], backend: str) -> Text:
        count = sum(kernel["backend"] == backend for kernel in op["kernels"])
        return Text(str(count), "green") if count else Text("-", "dim")

    rows = [[op["name"], *(cell(op, name) for name in names)] for op in described]
    terminal.print_table(["op", *names], rows, right=range(1, len(names) + 1))
    terminal.print_text()
    terminal.print_prose("Each number counts a backend's kernels; `kernel-core ops OP` lists them.")


def _print_op(op: dict[str, Any]) -> None:
    terminal.print_prose(Text(op["signature"], "bold"))
    written = [f"It writes to {', '.join(op['mutates'])}."] if op["mutates"] else []
    for paragraph in filter(None, [*op["meaning"].split("\n\n"), *written]):
        terminal.print_text()
        terminal.print_prose(" ".join(paragraph.split()), indent=2)
    terminal.print_text()
    rows = [
        (f"{each['backend']}/{each['name']}", "; ".join(filter(None, [*each["limits"], each["note"]])) or "none")
        for each in op["kernels"]
    ]
    if rows:
        terminal.print_table(["kernel", "declared limits"], rows)
    else:
        terminal.print_prose("No available backend has a kernel for it.")
