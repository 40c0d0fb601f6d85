"""`kernel-core bench`: each kernel that accepts a call, verified and then timed beside the reference."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from rich.text import Text

from .._contracts.op import Arguments, Op
from .._errors import ArgumentError
from .._selection.process import all_ops, find_op
from . import terminal, workloads
from .backends import describe_accelerator, describe_cpu
from .contest import Contest, Entry, hold_contest
from .notation import add_call_arguments, parse_call, types_a_tensor

HELP = "verify and time each kernel that accepts a call, beside the reference"

_Workload = tuple[Op, str | None, Callable[[], Arguments]]  # the op, where the call is from, and its data's maker
_FIGURES_WIDTH = 30  # columns for the time, GB/s and speed-up, with the gaps around them
_BAR_WIDTH = 24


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
    contests = []
    with redirect_stdout(sys.stderr), _threads(options.threads):  # whatever a plugin prints is no part of the result
        cpu, planned = describe_cpu(), list(_workloads(options))
        with terminal.progress("", len(planned) * options.rounds) as advance:
            for op, source, make in planned:
                advance(op.name, steps=0)
                contests.append((source, hold_contest(op, make, options.backend, options.rounds, advance)))
    devices = {contest.device for _, contest in contests if contest.device.type != "cpu"}
    accelerators = [describe_accelerator(device) for device in sorted(devices, key=str)]
    if options.json:
        machine = {"cpu": cpu, "accelerators": accelerators, "torch": str(torch.__version__)}
        terminal.print_json({**machine, "results": [_as_dict(*each) for each in contests]})
    else:
        for source, contest in contests:
            _print(source, contest)
        hardware = [*(" ".join(each.values()) for each in accelerators), "{name}, {threads} threads".format(**cpu)]
        terminal.print_prose(Text(f"Median of {options.rounds} rounds on {', '.join(hardware)}.", "dim"))
        terminal.print_prose(Text("-> marks the kernel that dispatch picks. A longer bar is faster.", "dim"))
    return int(any(entry.status == "failed" for _, contest in contests for entry in contest.entries))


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


def _figures(contest: Contest, entry: Entry) -> dict[str, float | None]:
    seconds = entry.seconds
    reference = next(each.seconds for each in contest.entries if each.reference)
    return {
        "seconds": seconds,
        "gb_per_second": seconds and contest.bytes / seconds / 1e9,
        "speedup": seconds and reference and reference / seconds,
    }


def _as_dict(source: str | None, contest: Contest) -> dict[str, Any]:
    kernels = [asdict(each) | _figures(contest, each) for each in contest.entries]
    return {"op": contest.op, "call": contest.call, "source": source, "bytes": contest.bytes, "kernels": kernels}


def _print(source: str | None, contest: Contest) -> None:
    terminal.print_prose(Text.assemble((contest.call, "bold"), f", from {source}" if source else ""))
    entries = sorted(contest.entries, key=lambda each: (each.seconds is None, each.seconds or 0))
    names = max(len(each.kernel) for each in entries) + len("-> ")
    columns = max(4, min(_BAR_WIDTH, (terminal.width() or 80) - names - _FIGURES_WIDTH))
    rows: list[list[terminal.Cell]] = []
    for entry in entries:
        name = Text(f"-> {entry.kernel}", "bold") if entry.chosen else Text(f"   {entry.kernel}")
        if entry.seconds is None:
            failed = entry.status == "failed"
            rows.append([name, Text(f"FAILED: {entry.reason}", "red") if failed else Text(str(entry.reason), "dim")])
            continue
        figures = _figures(contest, entry)
        speedup = f"{figures['speedup']:.2f}x" if figures["speedup"] else "-"
        bar = terminal.bar(min(each.seconds for each in entries if each.seconds) / entry.seconds, columns)
        rate = f"{figures['gb_per_second']:.1f}"
        rows.append([name, _duration(entry.seconds), rate, speedup, Text(bar, "blue" if entry.reference else "green")])
    terminal.print_table(["   kernel", "time", "GB/s", "speedup", ""], rows, right=(1, 2, 3))
    terminal.print_text()


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
