"""`check`: choosing where a backend's kernels run, and carrying on when one of them brings its process down."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import inf
from typing import Any

import torch

from .._errors import ArgumentError, BackendError, as_list, bad_argument, did_you_mean, kind_of
from .._ops.op import OPS
from .._plugins.discovery import discover
from .._plugins.plugin import Plugin
from .._plugins.records import backend_of, canonical
from .._plugins.registry import plugins
from .._selection.devices import cpu
from .._selection.process import find_op
from .._specs import checked_device, dtype_name
from ._cases import DTYPES
from ._collector import Progress, ResultCollector
from ._processes import Worker, may_fork
from ._report import Report
from ._worker import Job, work

_OpName = str | Callable[..., Any]
_OWN_WORK = 600.0  # seconds for imports and references, which a kernel's timeout must not cut short
_UNPROTECTED = "Kernels ran in the calling process, without a timeout or guard pages."


def check(
    backend: str,
    *,
    ops: _OpName | Iterable[_OpName] | None = None,
    dtypes: torch.dtype | Iterable[torch.dtype] | None = None,
    device: torch.device | str | None = None,
    quick: bool = False,
    combinations: bool = True,
    timeout: float | None = 120.0,
    progress: Progress | None = None,
    case: str | None = None,
    isolate: bool = True,
) -> Report:
    """Hold each kernel of a backend, or the one with this id, to its op's contract.

    `ops` and `dtypes` default to all, and `device` to the backend's own. `quick` keeps a few small cases of each kind,
    and `case` only the one of that name. `combinations=False` leaves out those that cross sizes with options.
    `timeout` is the seconds that one call of a kernel may take. `progress(done, total, op)` is called as the work goes
    on. Kernels run in another process, unless `isolate` is False, as a debugger needs.
    """
    started = time.perf_counter()
    plugin = _plugin(backend)
    if timeout is not None and not (isinstance(timeout, (int, float)) and 0 < timeout < inf):
        raise bad_argument("timeout", kind_of(timeout), "a positive number of seconds, or None", of="check")
    if not isinstance(case, str | None):
        raise bad_argument("case", kind_of(case), "a case's name, such as 'float32: width 7'", of="check")
    if progress is not None and not callable(progress):
        raise bad_argument("progress", kind_of(progress), "a function of (done, total, op)", of="check")
    where, threads = None if device is None else str(checked_device(device, "check")), torch.get_num_threads()
    combined, features = case is not None or (combinations and not quick), sorted(cpu().features)
    job = Job(canonical(backend), _op_names(ops), _dtypes(dtypes), where, quick, combined, case, threads, features)
    some_dtypes = len(job.dtypes) < len(DTYPES)
    collector = ResultCollector(progress, one_case=case is not None, some_dtypes=some_dtypes, timeout=timeout)
    notes = ["Only the quick cases ran."] if quick and case is None else []
    notes += ["The combinations of sizes and options did not run."] * (not combined and not quick)
    notes += [f"Only cases in {', '.join(map(dtype_name, job.dtypes))} ran."] * some_dtypes

    remaining: Job | None = job
    if isolate and _is_installed(plugin):
        _supervise(job, collector, timeout, fork=False)
        # An emulator does not follow its program into a new interpreter, which then sees the real CPU.
        remaining = job if collector.other_cpu else _only_here(job, plugin, collector)
    elif job.ops:
        plugin.backend()
        for name in job.ops:
            find_op(name)
    if remaining and isolate and may_fork() and _is_on_the_cpu(job, plugin):
        _supervise(remaining, collector, timeout, fork=True)
    elif remaining:
        notes.append(_UNPROTECTED)
        work(remaining, collector.record, fenced=False)

    results = collector.results()
    if not results and not collector.problems:
        if collector.other_kernels:
            others = sorted(collector.other_kernels)
            hint = f"{did_you_mean(backend, others)} Its kernels: {', '.join(others)}"
            raise BackendError(f"no kernel is named '{backend}'.{hint}.")
        collector.on_problem(f"backend '{backend}' has no kernel for {', '.join(job.ops or ['any op'])}")
    elif ops is not None and not collector.problems:
        for missing in sorted(set(job.ops or ()) - {each.op for each in results}):
            collector.on_problem(f"backend '{backend}' has no kernel for {missing}")
    met_a_case = any(each.cases or each.declined or each.status == "skipped" for each in results)
    if case is not None and results and not collector.problems and not met_a_case:
        raise ArgumentError(f"check: no case is named {case!r}; a name looks like 'float32: width 7'")
    return Report(
        backend, collector.device, results, tuple(collector.problems), tuple(notes), time.perf_counter() - started
    )


def assert_conforms(backend: str, **options: Any) -> Report:
    """Run `check` with these options, and raise `AssertionError` with its report unless that is ok."""
    __tracebackhide__ = True  # pytest shows the caller's line instead
    report = check(backend, **options)
    if not report.ok:
        raise AssertionError(f"{backend} does not conform\n{report}")
    return report


def _plugin(backend: object) -> Plugin:
    if not isinstance(backend, str):
        raise bad_argument("backend", kind_of(backend), "a backend's name or a kernel's id", of="check")
    name = backend_of(canonical(backend))
    if name not in plugins():
        hint = f"{did_you_mean(name, plugins())} Installed: {', '.join(plugins()) or 'none'}"
        raise BackendError(f"no backend named '{name}' is installed or registered.{hint}.")
    return plugins()[name]


def _op_names(ops: object) -> list[str] | None:
    if ops is None:
        return None
    listed = as_list(ops)
    if not listed:
        raise bad_argument("ops", "an empty list", "one or more ops, or None for all", of="check")
    return [each if isinstance(each, str) else find_op(each).name for each in listed]


def _dtypes(dtypes: object) -> list[torch.dtype]:
    listed = as_list(DTYPES if dtypes is None else dtypes)
    if not listed or not all(isinstance(each, torch.dtype) and each in DTYPES for each in listed):
        expected = f"one or more of {', '.join(map(str, DTYPES))}, or None for all"
        raise bad_argument("dtypes", f"{dtypes!r:.60}", expected, of="check")
    return [each for each in DTYPES if each in listed]


def _is_installed(plugin: Plugin) -> bool:
    """Whether a new interpreter would find this very plugin. One that was registered has a source from the start."""
    if plugin.source is None:
        return True
    installed = discover()[0].get(canonical(plugin.name))
    if installed is not None and not plugin.broken:
        installed.backend()
    return installed is not None and (bool(plugin.broken) or installed.source is plugin.source)


def _is_on_the_cpu(job: Job, plugin: Plugin) -> bool:
    backend = plugin.backend()
    return (
        torch.device(job.device).type == "cpu" if job.device else not backend or backend.device_type in ("cpu", "any")
    )


def _only_here(job: Job, plugin: Plugin, collector: ResultCollector) -> Job | None:
    """The job for the ops that this program has defined itself, which a new interpreter does not know."""
    if collector.known_ops is None or collector.device is None:
        return None
    unknown = [name for name in job.ops or list(OPS) if name not in collector.known_ops]
    served = [name for name in unknown if plugin.kernels(find_op(name))]
    return replace(job, ops=served) if served else None


def _supervise(job: Job, collector: ResultCollector, timeout: float | None, *, fork: bool) -> None:
    """Run workers until one finishes. Each that dies costs the kernel that it was running, or else the sample."""
    while True:
        collector.start_worker()
        worker, hung = Worker(job, fork=fork), False
        try:
            while not collector.finished:
                limit = timeout if collector.running or timeout is None else max(timeout, _OWN_WORK)
                if (event := worker.next_event(limit)) is None:
                    break
                collector.record(*event)
        except TimeoutError:
            hung = True
        finally:
            how, output = worker.stop()
        if collector.finished:
            return
        what = f"gave no answer in {limit:g} s" if hung else f"ended with {how}"
        output = f"\n{output}" if output else ""
        if collector.sample is None:
            collector.on_problem(f"the process that loads the backend {what}{output}")
            return
        index, sample = collector.sample
        if collector.running and collector.case:
            hint = ", as it does on any access beyond a tensor" if "Segmentation" in how else ""
            message = f"its process {what}{hint}; the kernel's other cases did not run{output}"
            collector.on_failed("timeout" if hung else "crash", message)
            job = replace(job, done=index, dropped=(*job.dropped, collector.case[:2]))
        else:
            suspect = f"; the last kernel to run was {collector.case[1]}" if collector.case else ""
            collector.on_problem(f"{sample}: outside any kernel, the process {what}{suspect}{output}")
            if collector.case is None:  # no kernel is to blame, so the next worker would fare no better
                return
            job = replace(job, done=index + 1, dropped=(*job.dropped, collector.case[:2]))
