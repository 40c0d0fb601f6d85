"""One kernel on one case: run it through the dispatcher in guarded memory, and find the first thing that is wrong."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import combinations
from traceback import extract_tb, format_exception_only
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from .._calling.dispatch import entry_point
from .._calling.queries import explain
from .._errors import NoKernelError
from .._plugins.records import Kernel
from ._cases import Case
from ._gradients import Gradients, leaves
from ._memory import Guarded, GuardedAllocations, Placement
from ._oracle import as_outputs, wrong_form, wrong_values
from ._tensors import overlap, same, spread, tensors


class Declined(Exception):
    """The kernel does not take this case; the message is its reason."""


class Fault(Exception):
    """The kernel broke its op's contract. `kind` is the check that it failed."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def _require(kind: str, problem: str | None, about: str = "") -> None:
    if problem:
        raise Fault(kind, f"{about}: {problem}" if about else problem)


@dataclass(frozen=True)
class _Run:
    inputs: Guarded
    allocations: GuardedAllocations
    outputs: list[Any]  # the results, then the tensors that the op writes to


class Trial:
    """`watch(True)` and `watch(False)` bracket the kernel's own code, so that a crash or a hang there is its own."""

    def __init__(self, kernel: Kernel, case: Case, placement: Placement, watch: Callable[[bool], None]) -> None:
        self._kernel, self._case, self._op = kernel, case, case.truth.op
        self._roomy, self._watch = placement, watch
        self._guard_allocations = True

    def forward(self) -> None:
        first = self._run(self._roomy)
        self._check_outputs(first)
        kept = [each.clone() for each in first.outputs]
        try:
            second = self._run(replace(self._roomy, tight=True))
        except Declined:  # its `accepts` may ask for an alignment
            second = self._run(self._roomy)
        self._check_forms(second)
        for index, (one, other) in enumerate(zip(first.outputs, second.outputs, strict=True)):
            if overlap(one, other):
                raise Fault("aliasing", f"{self._label(index)} shares memory with that of the call before")
        if _same(kept, second.outputs):
            return
        # A sum may be split in another way at another alignment. That result must be right too, and each repeatable.
        self._check_outputs(second, " (on a second call, with the inputs at their least alignment)")
        if not _same(kept, self._run(self._roomy).outputs):
            raise Fault("repeatability", "two calls with the same inputs gave different results")

    def backward(self) -> bool:
        """Whether gradients were compared: those of all floating inputs or, if the kernel declines, of fewer."""
        floating = [name for name, each in tensors(self._case.arguments) if each.is_floating_point()]
        names = tuple(name for name in dict.fromkeys(floating) if name not in self._op.mutates)
        for count in range(len(names), 0, -1):
            if (wanted := self._case.truth.gradients(names[:count])) is None:
                return False
            try:
                self._check_gradients(names[:count], wanted, strided=False)
                self._check_gradients(names[:count], wanted, strided=True)
            except Declined:
                continue
            return True
        return False

    def _run(self, placement: Placement, gradients_of: tuple[str, ...] = ()) -> _Run:
        inputs, allocations = Guarded(self._case.arguments, placement), GuardedAllocations(placement)
        leaves(inputs.arguments, gradients_of)
        try:
            with self._running(allocations):
                result = entry_point(self._op)(**inputs.arguments, **self._options())
        except Fault as fault:
            error = fault.__cause__
            # The dispatcher adds a note to whatever comes out of a kernel.
            if isinstance(error, NoKernelError) and not hasattr(error, "__notes__"):
                candidates = explain(self._op.name, **inputs.arguments, **self._options()).candidates
                raise Declined(next((each.reason for each in candidates if each.reason), str(error))) from None
            if self._guard_allocations and "not resizable" in str(error):  # as guarded storage is
                self._guard_allocations = False
                return self._run(placement, gradients_of)
            raise
        results = as_outputs(result)
        if len(results) != self._op.returns:
            raise Fault("form", f"it returned {len(results)} results, expected {self._op.returns}")
        _require("memory", allocations.damage(results) or inputs.damage(self._op.mutates))
        written = [each for name, each in tensors(inputs.arguments) if name in self._op.mutates]
        return _Run(inputs, allocations, results + written)

    def _options(self) -> dict[str, Any]:
        return {"backend": self._kernel.id, "device_type": self._roomy.device.type}

    @contextmanager
    def _running(self, allocations: GuardedAllocations) -> Iterator[None]:
        self._watch(True)
        try:
            with allocations if self._guard_allocations else nullcontext():
                yield
        except (Exception, SystemExit) as error:
            raise Fault("error", f"it raised {format_exception_only(error)[0].strip()}{_place(error)}") from error
        finally:
            # After an illegal access this raises for good, and ends the worker as a crash would.
            if self._roomy.device.type != "cpu":
                torch.accelerator.synchronize(self._roomy.device)
            self._watch(False)

    def _label(self, index: int) -> str:
        if index < self._op.returns:
            return f"output {index}"
        written = [name for name, _ in tensors(self._case.arguments) if name in self._op.mutates]
        return f"'{written[index - self._op.returns]}' after the call"

    def _check_forms(self, run: _Run) -> None:
        for index, (output, wanted) in enumerate(zip(run.outputs, self._case.truth.outputs, strict=True)):
            contiguous = self._op.body is None and index < self._op.returns
            _require("form", wrong_form(output, wanted, contiguous=contiguous), self._label(index))
            if output.device != self._roomy.device:
                raise Fault("form", f"{self._label(index)} is on {output.device}, expected {self._roomy.device}")

    def _check_outputs(self, run: _Run, when: str = "") -> None:
        self._check_forms(run)
        results = [(self._label(index), each) for index, each in enumerate(run.outputs[: self._op.returns])]
        given = [(f"'{name}'", each) for name, each in tensors(run.inputs.arguments, packed=True)]
        pairs = [*combinations(results, 2), *((result, each) for result in results for each in given)]
        for (label, one), (other_label, other) in pairs:
            if overlap(one, other) and not self._case.truth.may_alias:
                raise Fault("aliasing", f"{label} shares memory with {other_label}")
        for index, (output, wanted) in enumerate(zip(run.outputs, self._case.truth.outputs, strict=True)):
            if problem := wrong_values(output, wanted):
                if _holds_poison(output) and not wanted.values.isnan().any():
                    problem += "; some were never written, or come from memory outside the inputs"
                raise Fault("values", f"{self._label(index)}{when}: {problem}")

    def _check_gradients(self, of: tuple[str, ...], wanted: Gradients, *, strided: bool) -> None:
        """Autograd hands a backward pass gradients of any layout, whatever limits the kernel declares."""
        run = self._run(self._roomy, of)
        self._check_outputs(run, " (with gradients required)")
        for index in wanted.incoming:
            if not run.outputs[index].requires_grad:
                raise Fault("gradient", f"output {index} has no gradient, though the kernel is declared differentiable")
        given = {f"the gradient of output {n}": spread(g) if strided else g for n, g in wanted.incoming.items()}
        incoming, inputs = Guarded(given, self._roomy), leaves(run.inputs.arguments, of)
        kept = [each.detach().clone() for each in run.outputs]
        # Given tensors, `grad` would pass through the mode that guards allocations, which is off for what it calls.
        ends = [get_gradient_edge(run.outputs[index]) for index in wanted.incoming]
        starts = [get_gradient_edge(each) for _, each in inputs]
        with self._running(run.allocations):
            found = torch.autograd.grad(ends, starts, list(incoming.arguments.values()), allow_unused=True)
        damage = run.allocations.damage() or run.inputs.damage(self._op.mutates) or incoming.damage()
        _require("memory", damage or (None if _same(kept, run.outputs) else "it wrote to an output"), "backward")
        for (name, _), gradient, expected in zip(inputs, found, wanted.expected, strict=True):
            about = f"the gradient of '{name}'" + " (from a strided incoming gradient)" * strided
            gradient = torch.zeros_like(expected.values) if gradient is None else gradient
            _require("gradient", wrong_values(gradient, expected), about)


def _place(error: BaseException) -> str:
    """The innermost line that is neither the core's nor torch's."""
    ours = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep)
    frames = extract_tb(error.__traceback__)
    theirs = [each for each in frames if not each.filename.startswith(ours)]
    return f"\nat {theirs[-1].filename}:{theirs[-1].lineno}, in {theirs[-1].name}" if theirs else ""


def _same(ones: list[torch.Tensor], others: list[torch.Tensor]) -> bool:
    return all(same(one, other) for one, other in zip(ones, others, strict=True))


def _holds_poison(output: torch.Tensor) -> bool:
    if not output.is_floating_point():
        return False
    raw = output.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return bool((raw.view(-1, output.itemsize) == 0xFF).all(-1).any())
