"""A record of which kernels ran."""

import os
import threading
from dataclasses import dataclass
from typing import Any, Self

import torch

from .. import _cache, _torch
from .._files import checked_path
from .._ops.arguments import tensors_of
from .._plugins.call import Call
from .._plugins.records import SCOPE, canonical
from .._profiles.recording import ProfileRecorder
from .._selection import scope
from .._selection.pinned import PinnedRanking
from .._selection.process import last_resort
from .._selection.ranking import ranking
from ..stored import public
from .plan import Plan, traces


@public
@dataclass(frozen=True)
class TraceRecord:
    """How often one kernel served one op. `fallback` is the reason, if those calls were fallbacks."""

    op: str
    backend: str
    name: str
    calls: int
    fallback: str | None


@public
class Trace:
    """Counts the calls made in its block, by this thread and by tasks started there."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, str, str, str | None], int] = {}
        self._recorder = ProfileRecorder()
        self._plans: dict[int, Plan] = {}  # those already recorded, held so that their ids stay their own
        self._open = False
        self._lock = threading.Lock()  # asyncio.to_thread carries a trace into other threads

    def __enter__(self) -> Self:
        self._open = True
        if self not in traces.get():
            traces.set((*traces.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        self._open = False  # for tasks that outlive the block
        traces.set(tuple(each for each in traces.get() if each is not self))

    @property
    def records(self) -> list[TraceRecord]:
        """In the order of their first calls."""
        return [TraceRecord(op, b, name, calls, why) for (op, b, name, why), calls in self._calls.copy().items()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a profile that pins the kernels that ran, for `use(profile=path)`."""
        with self._lock:
            self._recorder.save(checked_path(path, "path", "Trace.save"), last_resort())

    def _before(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a subclass that needs the arguments before the kernel writes to them."""

    def _after(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        key = (plan.call.op, str(plan.kernel.backend), str(plan.kernel.name), plan.fallback)
        with self._lock:
            self._calls[key] = self._calls.get(key, 0) + 1
            if id(plan) not in self._plans:
                _cache.store(self._plans, id(plan), plan)
                if is_pinnable(plan, args, kwargs):
                    self._record(plan)

    def _record(self, plan: Plan) -> None:
        ranked = ranking(plan.op, device_of(plan.call), None)
        order = [canonical(each.id) for each in ranked.for_call(plan.call, None).contenders]
        profile = ranked.lookup.profile if isinstance(ranked, PinnedRanking) else None
        depth = len(scope.layers_of(scope.current.get()))
        self._recorder.add(plan.op, plan.call, canonical(plan.kernel.id), order, depth, profile)

    def __str__(self) -> str:
        from .._tables import as_text

        rows = [(each.op, f"{each.backend}/{each.name}", str(each.calls), each.fallback or "") for each in self.records]
        header = ("op", "kernel", "calls", "fallback" * any(row[3] for row in rows))
        return as_text(header, rows, right=[2]) if rows else "no op was called"


def trace() -> Trace:
    """`with trace() as t:` counts the kernels that run; see `t.records`, or print `t`."""
    return Trace()


def is_pinnable(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A scoped kernel belongs to the program, and there is no choice where only the reference can serve."""
    if plan.kernel.backend == SCOPE or plan.call.device.type == "meta" or _torch.interception():
        return False
    if plan.op.autocast is None and _torch.any_autocast():
        return False
    return not any(map(_torch.not_plain_memory, tensors_of(dict(enumerate(args)) | kwargs)))


def device_of(call: Call) -> torch.device:
    return torch.device(call.device.type, call.device.index)  # type: ignore[arg-type]
