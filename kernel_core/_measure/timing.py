"""Timing that is fair on a busy machine: contestants take short turns, so that a slow moment falls on them all."""

from collections.abc import Callable, Hashable, Mapping
from time import perf_counter
from typing import TypeVar

import torch

_Name = TypeVar("_Name", bound=Hashable)
_Run = Callable[[], object]
_LONG = 0.05  # seconds


def time_in_turns(
    contestants: Mapping[_Name, _Run],
    device: torch.device,
    *,
    rounds: int = 15,
    turn_seconds: float = 0.01,
    after_round: Callable[[], object] | None = None,
) -> dict[_Name, list[float]]:
    """Each contestant's seconds per call in each round. Times at one index were taken together, so they pair up.

    A turn is enough calls in a row to last `turn_seconds`, and ends when `device` has finished them. No first call,
    which may compile, is timed. Results are not looked at: verify them first.
    """
    calls = {name: _calls_per_turn(run, device, turn_seconds) for name, run in contestants.items()}
    names = list(contestants)
    times: dict[_Name, list[float]] = {name: [] for name in names}
    for index in range(rounds):
        first = index % max(len(names), 1)
        for name in names[first:] + names[:first]:
            # Untimed: the caches hold the data of the one before, which a very long call does not feel.
            if not times[name] or times[name][-1] < _LONG:
                contestants[name]()
            times[name].append(_seconds(contestants[name], device, calls[name]) / calls[name])
        if after_round:
            after_round()
    return times


def _calls_per_turn(run: _Run, device: torch.device, turn_seconds: float) -> int:
    run()
    calls = 1
    while _seconds(run, device, calls) < turn_seconds:
        calls *= 2
    return calls


def _seconds(run: _Run, device: torch.device, calls: int) -> float:
    _synchronize(device)
    start = perf_counter()
    for _ in range(calls):
        run()
    _synchronize(device)
    return perf_counter() - start


def _synchronize(device: torch.device) -> None:
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
