"""Timing that a busy machine treats fairly: verify every result, then take the contestants in turns."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Contestant:
    run: Callable[[], object]
    verify: Callable[[object], None]  # raises AssertionError if `run`'s result is wrong


def machine() -> dict[str, str | int]:
    capabilities = torch.cpu.get_capabilities()
    return {
        "cpu": str(capabilities.get("cpu_name") or platform.processor() or platform.machine()),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


def describe_machine() -> str:
    return "{cpu} ({instructions}), {threads} threads, torch {torch}, Python {python}".format(**machine())


def race(contestants: Mapping[str, Contestant], rounds: int = 15, turn_seconds: float = 0.01) -> dict[str, float]:
    """Each contestant's median seconds per call. A turn is enough calls in a row to last `turn_seconds`."""
    for name, contestant in contestants.items():
        try:
            contestant.verify(contestant.run())
        except AssertionError as error:
            error.add_note(f"{name} gave a wrong result, so nothing was timed")
            raise
    calls = {name: _calls_per_turn(contestant.run, turn_seconds) for name, contestant in contestants.items()}
    names = list(contestants)
    turns: dict[str, list[float]] = {name: [] for name in names}
    for round_ in range(rounds):
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            contestants[name].run()  # untimed: the previous contestant left its own data in the caches
            turns[name].append(_seconds(contestants[name].run, calls[name]) / calls[name])
    return {name: statistics.median(seconds) for name, seconds in turns.items()}


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, padded so that it reads in a terminal too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _seconds(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return time.perf_counter() - start


def _calls_per_turn(run: Callable[[], object], turn_seconds: float) -> int:
    calls = 1
    while _seconds(run, calls) < turn_seconds:
        calls *= 2
    return calls
