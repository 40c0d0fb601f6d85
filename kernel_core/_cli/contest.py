"""One call, run by every kernel that accepts it: each is verified, and those that are right are timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any, Literal

import torch

from .._calling.dispatch import entry_point
from .._calling.queries import explain
from .._contracts.op import Arguments, Op
from .._errors import ArgumentError, KernelCoreError, NoKernelError
from .._selection.ranking import reference_kernel
from .._timing import time_in_turns
from ..testing._oracle import Expected, as_outputs, copied, expectation, expected_outputs, wrong_form, wrong_values
from .workloads import bytes_in, tensors_in

Status = Literal["timed", "declined", "failed"]


@dataclass(frozen=True)
class Entry:
    """`chosen`: dispatch picks it for this call. `rounds` are seconds per call; `reason` is why there are none."""

    kernel: str
    status: Status
    reason: str | None = None
    chosen: bool = False
    reference: bool = False
    rounds: Sequence[float] = ()

    @property
    def seconds(self) -> float | None:
        return median(self.rounds) if self.rounds else None


@dataclass(frozen=True)
class Contest:
    """`bytes` is the least that a kernel must move: each input and each output once."""

    op: str
    call: str
    device: torch.device
    bytes: int
    entries: list[Entry]


@dataclass(frozen=True)
class _Truth:
    outputs: list[Expected]
    written: dict[str, list[Expected]]  # the arguments that the op mutates, afterwards


def hold_contest(
    op: Op, make: Callable[[], Arguments], backends: list[str] | None, rounds: int, after_round: Callable[[], object]
) -> Contest:
    """`make` gives equal arguments each time. The reference takes part whatever `backends` says."""
    arguments = make()
    reference = reference_kernel(op).kernel.id
    why = explain(op.name, backend=backends, **arguments)
    # A whole backend that is out is news only if it was asked for.
    verdicts = {each.id: each.reason for each in why.candidates if each.name or backends}
    verdicts[reference] = None  # it is asked for by name, which strict mode allows
    truth = _truth(op, arguments)

    entries = []
    for kernel, declined in verdicts.items():
        entry = Entry(kernel, "declined", declined) if declined else _verified(op, kernel, arguments, truth)
        if entry.status == "failed" or (op.mutates and not declined):
            arguments = make()
        entries.append(replace(entry, reference=kernel == reference))
    # Asked again, since a kernel may have turned out to be unavailable.
    chosen = explain(op.name, **arguments).chosen

    device = next((each.device for each in tensors_in(arguments) if not each.is_cpu), torch.device("cpu"))
    right = [each.kernel for each in entries if each.status == "timed"]
    runs = {kernel: partial(entry_point(op), backend=kernel, **arguments) for kernel in right}
    times = time_in_turns(runs, device, rounds=rounds, after_round=after_round)
    entries = [
        replace(each, rounds=times.get(each.kernel, ()), chosen=chosen is not None and each.kernel == chosen.id)
        for each in entries
    ]
    moved = bytes_in(arguments) + sum(each.values.numel() * each.dtype.itemsize for each in truth.outputs)
    return Contest(op.name, str(why.call), device, moved, entries)


def _truth(op: Op, arguments: Arguments) -> _Truth:
    checked = op.checked(op.bind((), arguments))
    try:
        if op.check_data:
            op.check_data(copied(checked))
        outputs = expected_outputs(op, checked)
        written = {}
        if op.mutates:
            wide = copied(checked, widen=True)
            reference_kernel(op).kernel.fn(**wide)
            for name in op.mutates:
                pairs = zip(tensors_in(wide[name]), tensors_in(checked[name]), strict=True)
                written[name] = [expectation(op, after, before.dtype) for after, before in pairs]
    except KernelCoreError:
        raise
    except Exception as error:  # a plugin's op has no checks but those of its body
        raise ArgumentError(f"{op.name}: its reference cannot run these arguments: {_summary(error)}") from None
    return _Truth(outputs, written)


def _verified(op: Op, kernel: str, arguments: Arguments, truth: _Truth) -> Entry:
    kept = [
        (name, each, each.clone()) for name in arguments.keys() - op.mutates for each in tensors_in(arguments[name])
    ]
    try:
        problem = _wrong(op, entry_point(op)(backend=kernel, **arguments), arguments, truth)
    except NoKernelError as error:  # it raised KernelUnavailable
        reasons = [each.reason for each in explain(op.name, backend=kernel, **arguments).candidates if each.reason]
        return Entry(kernel, "declined", reasons[0]) if reasons else Entry(kernel, "failed", _summary(error))
    except Exception as error:
        return Entry(kernel, "failed", f"raised {_summary(error)}")
    for name, tensor, before in kept:
        if not ((tensor == before) | ((tensor != tensor) & (before != before))).all():
            problem = problem or f"wrote to its input '{name}'"
    return Entry(kernel, "failed" if problem else "timed", problem)


def _wrong(op: Op, result: Any, arguments: Arguments, truth: _Truth) -> str | None:
    outputs = as_outputs(result)
    if len(outputs) != len(truth.outputs):
        return f"gave {len(outputs)} outputs, expected {len(truth.outputs)}"
    for index, (output, expected) in enumerate(zip(outputs, truth.outputs, strict=True)):
        if problem := wrong_form(output, expected, contiguous=op.body is None) or wrong_values(output, expected):
            return f"output {index}: {problem}"
    for name, wanted in truth.written.items():
        for tensor, expected in zip(tensors_in(arguments.get(name)), wanted, strict=True):
            if problem := wrong_values(tensor, expected):
                return f"argument '{name}': {problem}"
    return None


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
