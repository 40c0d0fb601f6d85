"""The work of a check, told as a stream of events so that another process can follow it and outlive it."""

import faulthandler
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from .._calling.placement import current_device
from .._errors import NoKernelError, PluginWarning, place_of
from .._measure.trial import Declined, Fault
from .._ops.arguments import map_tensors, tensors
from .._ops.op import OPS, Op
from .._plugins.call import listed
from .._plugins.records import backend_of, canonical
from .._plugins.registration import Registered
from .._plugins.registry import plugins
from .._selection import scope
from .._selection.devices import cpu
from .._selection.process import all_ops
from .._selection.ranking import ranking, reference_kernel
from .._specs import spec_of
from .._torch import plain_modes
from ._cases import Case, Recipe, Sample, case_name, is_case_of, recipes
from ._guards import Placement
from ._subsets import Names
from ._trial import GuardedTrial

Emit = Callable[..., None]  # an event's name, then its values, which JSON can hold


@dataclass(frozen=True)
class Job:
    backend: str  # canonical: a name, or a kernel's id
    ops: list[str] | None
    dtypes: list[torch.dtype]
    device: str | None
    quick: bool
    combinations: bool
    case: str | None
    threads: int
    features: list[str]  # of the caller's CPU
    # After a crash: how many samples are done, and the (op, kernel) pairs that must not run again.
    done: int = 0
    dropped: tuple[tuple[str, str], ...] = ()


def work(job: Job, emit: Emit, *, fenced: bool) -> None:
    if sorted(cpu().features) != job.features:
        emit("fact", "other_cpu", True)
        emit("finished", 0)
        return
    with _default_settings():
        device = _usable_device(job, emit)
        served = _survey(job, device, emit) if device else {}
        steps = [step for op, kernels in served.items() for step in _steps(job, op, kernels, emit)]
        picky: set[Registered] = set()
        exhausted: dict[Registered, set[Names]] = {}
        quick = job.quick and job.case is None
        for index, (recipe, dtype) in list(enumerate(steps))[job.done :]:
            assert device is not None
            op, name = recipe.op, recipe.name
            emit("sample", index, len(steps), op.name, case_name(name, dtype))
            kernels = [each for each in recipe.kernels if (op.name, each.kernel.id) not in job.dropped]
            if not (kernels := [each for each in kernels if not recipe.spare or job.case or each in picky]):
                continue
            try:
                sample = Sample(recipe, dtype, quick=quick)
                for registered in kernels:
                    own = None if quick else exhausted.setdefault(registered, set())
                    for case in sample.cases(registered):
                        placement = Placement(device, fenced, registered.kernel.alignment)
                        if job.case in (None, case.name) and not _try(registered, case, placement, own, emit):
                            picky.update([registered] * recipe.combined)
            except Exception as error:
                if device.type != "cpu":
                    torch.accelerator.synchronize(device)  # raises if a kernel has ruined the device's context
                emit("problem", f"{op.name}, {case_name(name, dtype)}: the sample or its reference raised {error!r}")
        emit("finished", len(steps))


@contextmanager
def _default_settings() -> Iterator[None]:
    """No scope, `configure` or variable hides a kernel, and no mode of the caller's changes what it computes."""
    token = scope.current.set(scope.DEFAULTS)
    try:
        with plain_modes(gradients=True):
            yield
    finally:
        scope.current.reset(token)


def _usable_device(job: Job, emit: Emit) -> torch.device | None:
    name = backend_of(job.backend)
    plugin = plugins().get(name)
    if plugin is None:
        emit("problem", f"a new Python process does not find backend '{name}'; pass isolate=False")
        return None
    backend = plugin.backend()
    emit("fact", "known_ops", [op.name for op in all_ops()])
    if plugin.unavailable() or backend is None:
        emit("problem", f"backend '{name}' is unavailable: {plugin.unavailable()}")
        return None
    wanted = job.device or ("cpu" if backend.device_type == "any" else backend.device_type)
    try:
        device = torch.device(wanted)
        device = torch.ones(1, device=current_device(device.type) if device.index is None else device).device
        torch.ones(1, device=device).item()
    except Exception as error:
        emit("problem", f"torch cannot use device '{wanted}' here: {str(error).strip().splitlines()[0]}")
        return None
    emit("fact", "device", str(device))
    return device


def _survey(job: Job, device: torch.device, emit: Emit) -> dict[Op, list[Registered]]:
    """The kernels that this device can run, by op."""
    name, _, kernel_name = job.backend.partition("/")
    plugin = plugins()[name]
    offered = {op: plugin.kernels(op) for op in list(OPS.values()) if job.ops is None or op.name in job.ops}
    if plugin.broken:
        emit("problem", f"backend '{name}' is unavailable: {plugin.broken}")
        return {}
    served: dict[Op, list[Registered]] = {}
    for op, kernels in offered.items():
        contenders = ranking(op, device, (name,)).contenders if kernels else ()
        whole_backend = next((each.excluded_because for each in contenders if each.registered is None), None)
        outs = {each.registered: each.excluded_because for each in contenders}
        for registered in kernels:
            kernel = registered.kernel
            chosen = not kernel_name or canonical(kernel.id) == job.backend
            out = outs.get(registered, whole_backend)
            emit("kernel", op.name, kernel.id, chosen, out)
            if chosen and not out:
                served.setdefault(op, []).append(registered)
    return served


def _steps(job: Job, op: Op, kernels: list[Registered], emit: Emit) -> list[tuple[Recipe, torch.dtype]]:
    try:
        reference_kernel(op)
        found = recipes(op, kernels, quick=job.quick and job.case is None, combinations=job.combinations)
    except Exception as error:
        emit("problem", str(error) if isinstance(error, NoKernelError) else f"{op.name}: its samples raised {error!r}")
        return []
    if not found:
        emit("no_samples", op.name)
    steps = [(each, dtype) for dtype in job.dtypes for each in found]
    return [(each, dtype) for each, dtype in steps if not job.case or is_case_of(job.case, each.name, dtype)]


def _try(registered: Registered, case: Case, placement: Placement, exhausted: set[Names] | None, emit: Emit) -> bool:
    """False if the kernel declines."""
    inputs = listed(map_tensors(case.arguments, lambda _, tensor: spec_of(tensor), packed=False))
    emit("case", case.truth.op.name, registered.kernel.id, case.name, inputs)
    trial = GuardedTrial(registered.kernel, case, placement, lambda running: emit("fact", "running", running))
    try:
        trial.forward()
        empty = any(not each.numel() for _, each in tensors(case.arguments, packed=True))
        emit("passed", case.with_gradients and trial.backward(exhausted), empty)
    except Declined as reason:
        emit("declined", str(reason))
        return False
    except Fault as fault:
        emit("failed", fault.kind, str(fault) + place_of(fault.__cause__, "\nat {file}:{line}, in {name}"))
    return True


def serve(job: Job, channel: int) -> NoReturn:
    """Be a worker: events go to the descriptor `channel`, and whatever else is printed to descriptor 2."""
    status = 1
    try:
        os.dup2(2, 1)
        sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
        warnings.simplefilter("ignore", PluginWarning)  # the report has the cause
        faulthandler.enable(all_threads=False)
        torch.set_num_threads(job.threads)
        # The descriptor stays open: the parent ends a worker whose channel closes, perhaps before it has said why.
        with open(channel, "w", buffering=1, closefd=False) as events:

            def emit(*event: Any) -> None:
                events.write(json.dumps(event) + "\n")

            events.write("\n")  # ends whatever Python's start-up has printed
            work(job, emit, fenced=True)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # a forked worker must never return into its parent's program
