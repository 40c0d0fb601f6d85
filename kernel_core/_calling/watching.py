"""Calls that a trace or torch's profiler watches. While nothing does, a call pays only for asking."""

import time
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from .._torch import is_profiling, profiled
from .plan import Plan

traces: ContextVar[tuple[Any, ...]] = ContextVar("kernel_core.traces", default=())  # the open `Trace`s
everywhere: list[Any] = []  # those that count every thread's calls
hidden: ContextVar[bool] = ContextVar("kernel_core.hidden", default=False)  # from those too
_inner: ContextVar[list[float] | None] = ContextVar("kernel_core.inner_seconds", default=None)


def is_watched() -> bool:
    return bool(traces.get() or everywhere or is_profiling())


def run_watched(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    watching = [each for each in dict.fromkeys((*traces.get(), *(() if hidden.get() else everywhere))) if each._open]
    for each in watching:
        each._before(plan, args, kwargs)
    with profiled(f"kc::{plan.op.name} {plan.kernel.id}") if is_profiling() else nullcontext():
        if any(each._timed for each in watching):
            result, seconds = _timed(plan, args, kwargs)
        else:
            result, seconds = plan.run(*args, **kwargs), 0.0
    for each in watching:
        each._after(plan, args, kwargs, seconds)
    return result


def _timed(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, float]:
    """The result, and the seconds that the kernel took, less those of the ops that it called."""
    device, accelerator = plan.call.device, torch.accelerator.current_accelerator()

    def now() -> float:
        if accelerator is not None and accelerator.type == device.type:
            torch.accelerator.synchronize(device.index)
        return time.perf_counter()

    outer, inner = _inner.get(), [0.0]
    token, start = _inner.set(inner), now()
    try:
        result = plan.run(*args, **kwargs)
    finally:
        seconds = now() - start
        _inner.reset(token)
        if outer is not None:
            outer[0] += seconds
    return result, max(seconds - inner[0], 0.0)
