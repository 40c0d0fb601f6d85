"""Timing that a busy machine treats fairly: verify every result, then take the contestants in turns."""

import itertools
import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from kernel_core._measure.timing import time_in_turns


@dataclass(frozen=True)
class Contestant:
    run: Callable[[], object]
    verify: Callable[[object], None]  # raises AssertionError if `run`'s result is wrong


def _cpu_name() -> str:
    """A virtual machine often hides the model's name, and then only its family and number tell the generation."""
    name = str(torch.cpu.get_capabilities().get("cpu_name") or platform.processor() or platform.machine())
    listing = Path("/proc/cpuinfo")
    found = re.search(r"^cpu family\s*: (\d+)\nmodel\s*: (\d+)", listing.read_text() if listing.exists() else "", re.M)
    return f"{name}, family {found[1]} model {found[2]}" if found else name


def machine() -> dict[str, str | int]:
    return {
        "cpu": _cpu_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


def describe_machine(described: Mapping[str, object] | None = None) -> str:
    return "{cpu} ({instructions}), {threads} threads, torch {torch}, Python {python}".format(**described or machine())


def verify(name: str, contestant: Contestant) -> float:
    """Runs the contestant once, checks its result, and returns the seconds that the run took."""
    start = time.perf_counter()
    result = contestant.run()
    seconds = time.perf_counter() - start
    try:
        contestant.verify(result)
    except AssertionError as error:
        error.add_note(f"{name} gave a wrong result, so nothing was timed")
        raise
    return seconds


def race(contestants: Mapping[str, Contestant], rounds: int = 15, turn_seconds: float = 0.01) -> dict[str, float]:
    """Each contestant's median seconds per call, once all are verified."""
    for name, contestant in contestants.items():
        verify(name, contestant)
    return take_turns({name: contestant.run for name, contestant in contestants.items()}, rounds, turn_seconds)


def take_turns(runs: Mapping[str, Callable[[], object]], rounds: int, turn_seconds: float = 0.01) -> dict[str, float]:
    """Median seconds per call. A turn is enough calls in a row to last `turn_seconds`."""
    times = time_in_turns(runs, torch.device("cpu"), rounds=rounds, turn_seconds=turn_seconds)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def copies_beyond_cache(nbytes: int) -> int:
    """How many blocks of this size fill 256 MB, or four times the largest cache if that is more."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    cache = max((int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes), default=0)
    return -(-max(256 << 20, 4 * cache) // nbytes)


def rotating(runs: Sequence[Callable[[], object]]) -> Callable[[], object]:
    """Calls the next of `runs` each time."""
    if len(runs) == 1:
        return runs[0]
    turn = itertools.cycle(runs)
    return lambda: next(turn)()


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown, padded so that it reads in a terminal too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
