"""A record of which kernels ran."""

import os
import threading
from dataclasses import dataclass
from typing import Any, Self

import torch

from .. import _cache, _torch
from .._errors import bad_argument, kind_of
from .._files import checked_path
from .._ops.arguments import tensors_of
from .._plugins.call import Call
from .._plugins.records import SCOPE, canonical, id_of
from .._profiles.recording import ProfileRecorder
from .._selection import scope
from .._selection.pinned import PinnedRanking
from .._selection.process import last_resort
from .._selection.ranking import ranking
from ..stored import public
from .plan import Plan
from .watching import everywhere, traces


@public
@dataclass(frozen=True)
class TraceRecord:
    """How often one kernel served one op. `fallback` is the reason, if those calls were fallbacks.

    `seconds`, in a timed trace, is the total of those calls, less the time of any ops that they made themselves.
    """

    op: str
    backend: str
    name: str
    calls: int
    fallback: str | None
    seconds: float | None = None


@public
class Trace:
    """Counts the calls made in its block, by this thread and by tasks started there."""

    def __init__(self, *, time: bool = False, threads: bool = False) -> None:
        for name, given in (("time", time), ("threads", threads)):
            if not isinstance(given, bool):
                raise bad_argument(name, kind_of(given), "True or False", of="trace")
        self._timed, self._threads = time, threads
        self._calls: dict[tuple[str, str, str, str | None], tuple[int, float]] = {}
        self._recorder = ProfileRecorder()
        self._plans: dict[int, Plan] = {}  # those already recorded, held so that their ids stay their own
        self._open = False
        self._lock = threading.Lock()  # asyncio.to_thread carries a trace into other threads

    def __enter__(self) -> Self:
        self._open = True
        _cache.training.steer(id(self))
        if self._threads and self not in everywhere:
            everywhere.append(self)
        if self not in traces.get():
            traces.set((*traces.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        self._open = False  # for tasks that outlive the block
        _cache.training.steer(id(self), holds=False)
        if self in everywhere:
            everywhere.remove(self)
        traces.set(tuple(each for each in traces.get() if each is not self))

    @property
    def records(self) -> list[TraceRecord]:
        """In the order of their first calls."""
        return [
            TraceRecord(op, backend, name, calls, why, seconds if self._timed else None)
            for (op, backend, name, why), (calls, seconds) in self._calls.copy().items()
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a profile that pins the kernels that ran, for `use(profile=path)`."""
        with self._lock:
            self._recorder.save(checked_path(path, "path", "Trace.save"), last_resort())

    def _before(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For a subclass that needs the arguments before the kernel writes to them."""

    def _after(self, plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any], seconds: float) -> None:
        key = (plan.call.op, str(plan.kernel.backend), str(plan.kernel.name), plan.fallback)
        with self._lock:
            calls, total = self._calls.get(key, (0, 0.0))
            self._calls[key] = calls + 1, total + seconds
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

        header = (
            "op",
            "kernel",
            "calls",
            *["ms"] * self._timed,
            "fallback" * any(each.fallback for each in self.records),
        )
        rows = [
            (
                each.op,
                id_of(each.backend, each.name),
                str(each.calls),
                *[f"{(each.seconds or 0) * 1e3:.3f}"] * self._timed,
                each.fallback or "",
            )
            for each in self.records
        ]
        return as_text(header, rows, right=range(2, len(header) - 1)) if rows else "no op was called"


def trace(*, time: bool = False, threads: bool = False) -> Trace:
    """`with trace() as t:` counts the kernels that run; see `t.records`, or print `t`.

    `time` also times them, and so waits for an accelerator around each call. `threads` takes in every thread's calls.
    """
    return Trace(time=time, threads=threads)


def is_pinnable(plan: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A scoped kernel belongs to the program, and there is no choice where only the reference can serve."""
    if plan.kernel.backend == SCOPE or plan.call.device.type == "meta" or _torch.interception():
        return False
    if plan.op.autocast is None and _torch.any_autocast():
        return False
    return not any(map(_torch.not_plain_memory, tensors_of(dict(enumerate(args)) | kwargs)))


def device_of(call: Call) -> torch.device:
    return torch.device(call.device.type, call.device.index)  # type: ignore[arg-type]
