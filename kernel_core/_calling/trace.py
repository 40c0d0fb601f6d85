"""A record of which kernels ran."""

import os
import threading
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

from .. import _cache
from .._files import checked_path
from .plan import Plan
from .sightings import Sightings, is_pinnable

active: ContextVar[tuple["Trace", ...]] = ContextVar("kernel_core.traces", default=())


@dataclass(frozen=True)
class TraceRecord:
    """How often one kernel served one op. `fallback` is the reason, if those calls were fallbacks."""

    op: str
    backend: str
    name: str
    calls: int
    fallback: str | None


class Trace:
    """Counts the calls made in its block, by this thread and by tasks started there."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, str, str, str | None], int] = {}
        self._sightings = Sightings()
        self._plans: dict[int, Plan] = {}  # those already sighted, held so that their ids stay their own
        self._open = False
        self._lock = threading.Lock()  # asyncio.to_thread carries a trace into other threads

    def __enter__(self) -> Self:
        self._open = True
        if self not in active.get():
            active.set((*active.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        self._open = False  # for tasks that outlive the block
        active.set(tuple(each for each in active.get() if each is not self))

    @property
    def records(self) -> list[TraceRecord]:
        """In the order of their first calls."""
        return [TraceRecord(op, b, name, calls, why) for (op, b, name, why), calls in self._calls.copy().items()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a profile that pins the kernels that ran, for `use(profile=path)`."""
        with self._lock:
            self._sightings.save(checked_path(path, "path", "Trace.save"))

    def _before(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a subclass that needs the arguments before the kernel writes to them."""

    def _after(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        key = (plan.call.op, str(plan.kernel.backend), str(plan.kernel.name), plan.fallback)
        with self._lock:
            self._calls[key] = self._calls.get(key, 0) + 1
            if id(plan) not in self._plans:
                _cache.store(self._plans, id(plan), plan)
                if is_pinnable(plan, args, kwargs):
                    self._sightings.add(plan)

    def __str__(self) -> str:
        rows = [(each.op, f"{each.backend}/{each.name}", str(each.calls), each.fallback) for each in self.records]
        if not rows:
            return "no op was called"
        rows.insert(0, ("op", "kernel", "calls", "fallback" if any(row[3] for row in rows) else None))
        op, kernel, calls = (max(len(row[column] or "") for row in rows) for column in range(3))
        return "\n".join(
            f"{row[0]:{op}}  {row[1]:{kernel}}  {row[2]:>{calls}}  {row[3] or ''}".rstrip() for row in rows
        )


def trace() -> Trace:
    """`with trace() as t:` counts the kernels that run; see `t.records`, or print `t`."""
    return Trace()


def run_traced(traces: tuple[Trace, ...], plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for each in traces:
        if each._open:
            each._before(plan, args, kwargs)
    result = plan.run(*args, **kwargs)
    for each in traces:
        if each._open:
            each._after(plan, args, kwargs)
    return result
