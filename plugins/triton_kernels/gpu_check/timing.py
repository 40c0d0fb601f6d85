"""Wall-clock times that include the device's work. Contestants take turns, so that a slow moment falls on them all."""

import statistics
from collections.abc import Callable, Mapping
from time import perf_counter

import torch

Run = Callable[[], object]

_ROUNDS = 7
_TURN = 0.002  # seconds: long beside the wait for the device that ends it


def seconds(run: Run, device: torch.device, calls: int = 1) -> float:
    """For each of so many calls in a row."""
    _wait(device)
    start = perf_counter()
    for _ in range(calls):
        run()
    _wait(device)
    return (perf_counter() - start) / calls


def median_seconds(runs: Mapping[str, Run], device: torch.device) -> dict[str, float]:
    """On a card, no first call is timed. The interpreter's times mean nothing, so it gets one call of each."""
    if device.type != "cuda":
        return {name: seconds(run, device) for name, run in runs.items()}
    for run in runs.values():
        run()
    calls = {name: 1 + int(_TURN / seconds(run, device)) for name, run in runs.items()}
    rounds = [{name: seconds(run, device, calls[name]) for name, run in runs.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in runs}


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
