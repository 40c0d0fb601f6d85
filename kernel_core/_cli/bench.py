"""`kernel-core bench`: each kernel that accepts a call, verified and then timed beside the reference."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from statistics import median
from typing import Any

import torch
from rich.text import Text

from .._calling.queries import explain
from .._errors import ArgumentError
from .._measure.contest import Contest
from .._measure.oracle import truth_of
from .._measure.timing import duration
from .._ops.arguments import Arguments, tensors
from .._ops.op import Op
from .._selection.process import all_ops, find_op
from .._selection.ranking import reference_kernel
from .._tables import Cell
from . import terminal, workloads
from .backends import describe_accelerator, describe_cpu
from .notation import add_call_arguments, parse_call, types_a_tensor

HELP = "verify and time each kernel that accepts a call, beside the reference"

_Workload = tuple[Op, str | None, Callable[[], Arguments]]  # the op, where the call is from, and its data's maker
_FIGURES_WIDTH = 30  # columns for the time, GB/s and speed-up, with the gaps around them
_BAR_WIDTH = 24
_TURN_SECONDS = 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", nargs="?", metavar="OP", help="default: every op, on shapes from real models")
    add_call_arguments(parser)
    parser.add_argument("--rounds", type=_count(10_000), default=15, metavar="N", help="turns each (default: 15)")
    parser.add_argument("--threads", type=_count(os.cpu_count() or 1), metavar="N", help="default: torch's own")


def _count(most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"got {text!r}, expected a whole number from 1 to {most}")
        return int(text)

    return read


def run(options: argparse.Namespace) -> int:
    results: list[dict[str, Any]] = []
    with redirect_stdout(sys.stderr), _threads(options.threads):  # whatever a plugin prints is no part of the result
        cpu, planned = describe_cpu(), list(_workloads(options))
        with terminal.progress() as show:
            for index, (op, source, make) in enumerate(planned):
                (advance := partial(show, op.name, index, len(planned)))()
                results.append({"source": source} | _contest(op, make(), options, advance))
    devices = sorted({each["device"] for each in results} - {"cpu"})
    accelerators = [describe_accelerator(torch.device(device)) for device in devices]
    if options.json:
        machine = {"cpu": cpu, "accelerators": accelerators, "torch": str(torch.__version__)}
        terminal.print_json({**machine, "results": results})
    else:
        for result in results:
            _print(result)
        hardware = [*(" ".join(each.values()) for each in accelerators), "{name}, {threads} threads".format(**cpu)]
        terminal.print_prose(Text(f"Median of {options.rounds} rounds on {', '.join(hardware)}.", "dim"))
        terminal.print_prose(Text("-> marks the kernel that dispatch picks. A longer bar is faster.", "dim"))
    return int(any(kernel["status"] == "failed" for each in results for kernel in each["kernels"]))


@contextmanager
def _threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _workloads(options: argparse.Namespace) -> Iterator[_Workload]:
    words, dtype, device = options.arguments, options.dtype, options.device
    workloads.check_present(device or torch.device("cpu"))
    for op in sorted(all_ops(), key=lambda op: op.name) if options.op is None else [find_op(options.op)]:
        calls: dict[str | None, list[str]] = {}
        if types_a_tensor(op, words):
            calls = {None: words}
        elif op.name in workloads.MODEL_CALLS:
            typed = tuple(word.partition("=")[0] + "=" for word in words)
            for model, call in workloads.MODEL_CALLS[op.name].items():
                calls[model] = [word for word in call.split() if not word.startswith(typed)] + words
        elif not words and (sample := workloads.largest_sample(op, dtype or torch.float32)):
            place = device or torch.device("cpu")
            yield op, sample, partial(workloads.sample_arguments, op, sample, dtype or torch.float32, place)
        elif words or not any(each.holds_tensors for each in op.parameters):
            calls = {None: words} if options.op else {}
        elif options.op:
            raise ArgumentError(f"{op.name} has no samples to time: give its arguments, with shapes such as 512x4096")
        else:
            terminal.print_problem("warning", f"{op.name} is left out: it has no samples, so it needs typed arguments")
        for source, call_words in calls.items():
            specs = parse_call(op, call_words, dtype, device)
            workloads.check_feasible(op, specs)
            yield op, source, partial(workloads.random_arguments, op, specs)


def _contest(
    op: Op, arguments: Arguments, options: argparse.Namespace, advance: Callable[[], object]
) -> dict[str, Any]:
    """One call's entry in the JSON. The reference takes part whatever `--backend` says."""
    reference, why = reference_kernel(op).kernel.id, explain(op.name, backend=options.backend, **arguments)
    # A whole backend that is out is news only if it was asked for.
    reasons = {each.id: each.reason for each in why.candidates if each.name or options.backend}
    reasons[reference] = None  # it is asked for by name, which strict mode allows
    truth = truth_of(op, arguments)
    device = next((each.device for _, each in tensors(arguments, packed=True) if not each.is_cpu), torch.device("cpu"))
    contest = Contest(op, [kernel for kernel, reason in reasons.items() if not reason], device, backward=False)
    for kernel in list(contest.right):
        if objection := contest.objection_to(kernel, truth):
            contest.remove(kernel, objection)
    chosen = explain(op.name, **arguments).chosen  # only now, since a kernel may have turned out to be unavailable
    contest.time(arguments, options.rounds, 0, _TURN_SECONDS, advance)

    # The least that a kernel must move: each input and each output once.
    results = truth.outputs[: op.returns]
    moved = workloads.bytes_in(arguments) + sum(each.values.numel() * each.dtype.itemsize for each in results)
    seconds = {kernel: median(times) for kernel, times in contest.times.items()}
    kernels = [
        {
            "kernel": kernel,
            "status": "timed" if kernel in seconds else "failed" if kernel in contest.faults else "declined",
            "reason": reason or (contest.faults | contest.declined).get(kernel),
            "chosen": chosen is not None and kernel == chosen.id,
            "reference": kernel == reference,
            "rounds": contest.times.get(kernel, []),
            "seconds": (own := seconds.get(kernel)),
            "gb_per_second": own and moved / own / 1e9,
            "speedup": own and seconds.get(reference) and seconds[reference] / own,
        }
        for kernel, reason in reasons.items()
    ]
    return {"op": op.name, "call": str(why.call), "device": str(device), "bytes": moved, "kernels": kernels}


def _print(result: dict[str, Any]) -> None:
    terminal.print_prose(Text.assemble((result["call"], "bold"), f", from {result['source']}" * bool(result["source"])))
    entries = sorted(result["kernels"], key=lambda each: (each["seconds"] is None, each["seconds"] or 0))
    names = max(len(each["kernel"]) for each in entries) + len("-> ")
    columns = max(4, min(_BAR_WIDTH, (terminal.width() or 80) - names - _FIGURES_WIDTH))
    rows: list[list[Cell]] = []
    for each in entries:
        name = Text(f"-> {each['kernel']}", "bold") if each["chosen"] else Text(f"   {each['kernel']}")
        if each["seconds"] is None:
            failed = each["status"] == "failed"
            rows.append([name, "", "", "", Text("FAILED: " * failed + each["reason"], "red" if failed else "dim")])
            continue
        bar = Text(
            terminal.bar(entries[0]["seconds"] / each["seconds"], columns), "blue" if each["reference"] else "green"
        )
        speedup = f"{each['speedup']:.2f}x" if each["speedup"] else "-"
        rows.append([name, duration(each["seconds"]), f"{each['gb_per_second']:.1f}", speedup, bar])
    terminal.print_table(["   kernel", "time", "GB/s", "speedup", ""], rows, right=(1, 2, 3))
    terminal.print_text()
