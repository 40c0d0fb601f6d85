"""One kernel on one call: run it through the dispatcher on copies, and find the first thing that is wrong."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from .._calling.dispatch import entry_point
from .._calling.queries import explain
from .._errors import NoKernelError, summary_of
from .._ops.arguments import Arguments, as_outputs, tensors, written
from .comparison import wrong_form, wrong_values
from .gradients import Gradients, leaves, trainable
from .memory import copies_with_layout, overlap, same
from .oracle import Truth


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


class Copies:
    """The arguments that a kernel gets, which a faulty one may damage."""

    def __init__(self, originals: Arguments) -> None:
        self._originals, self.arguments = originals, copies_with_layout(originals)

    def damage(self, mutable: Collection[str] = (), outputs: Sequence[object] = ()) -> str | None:
        pairs = zip(tensors(self._originals, packed=True), tensors(self.arguments, packed=True), strict=True)
        changed = (name for (name, before), (_, now) in pairs if name not in mutable and not same(before, now))
        return next((f"it wrote to its input '{name}'" for name in changed), None)


class Run(NamedTuple):
    inputs: Copies
    outputs: list[Any]  # the results, then the tensors that the op writes to


def check_forms(truth: Truth, outputs: Sequence[object]) -> None:
    """`outputs` may end with the results."""
    for index, (output, wanted) in enumerate(zip(outputs, truth.outputs, strict=False)):
        contiguous = truth.op.body is None and index < truth.op.returns
        _require("form", wrong_form(output, wanted, contiguous=contiguous), label(truth, index))


def check_values(truth: Truth, outputs: Sequence[torch.Tensor], when: str = "") -> None:
    for index, (output, wanted) in enumerate(zip(outputs, truth.outputs, strict=False)):
        if problem := wrong_values(output, wanted):
            if _holds_poison(output) and not wanted.values.isnan().any():
                problem += "; some were never written, or come from memory outside the inputs"
            raise Fault("values", f"{label(truth, index)}{when}: {problem}")


def results_of(truth: Truth, result: object) -> list[Any]:
    results = as_outputs(result)
    if len(results) != truth.op.returns:
        raise Fault("form", f"it returned {len(results)} results, expected {truth.op.returns}")
    return results


def label(truth: Truth, index: int) -> str:
    if index < truth.op.returns:
        return f"output {index}"
    names = [name for name, _ in tensors(truth.arguments) if name in truth.op.mutates]
    return f"'{names[index - truth.op.returns]}' after the call"


class Trial:
    """Each method raises `Fault` or `Declined`. The conformance suite's subclass adds guarded memory."""

    def __init__(self, truth: Truth, device: torch.device, **options: str) -> None:
        self.truth, self.op, self.device, self._options = truth, truth.op, device, options

    def verify(self, *, backward: bool) -> None:
        """What must pass before a kernel is timed. With `backward`, so must the gradients that the call needs."""
        of = trainable(self.truth.arguments) if backward else ()
        wanted = self.truth.gradients(of) if of else None
        first = self.run(Copies(self.truth.arguments), of)
        self.check_outputs(first)
        if wanted:
            incoming = {f"the gradient of output {n}": each.to(self.device) for n, each in wanted.incoming.items()}
            self.check_gradients(first, of, wanted, Copies(incoming))
        if self.op.returns:
            self.check_new(first, self.run(Copies(self.truth.arguments), of))

    def run(self, inputs: Copies, gradients_of: tuple[str, ...] = ()) -> Run:
        leaves(inputs.arguments, gradients_of)
        try:
            with self.running(inputs):
                result = entry_point(self.op)(**inputs.arguments, **self._options)
        except Fault as fault:
            error = fault.__cause__
            # The dispatcher adds a note to whatever comes out of a kernel.
            if isinstance(error, NoKernelError) and not hasattr(error, "__notes__"):
                candidates = explain(self.op.name, **inputs.arguments, **self._options).candidates
                raise Declined(next((each.reason for each in candidates if each.reason), str(error))) from None
            raise
        results = results_of(self.truth, result)
        _require("memory", inputs.damage(self.op.mutates, results))
        return Run(inputs, results + written(self.op.mutates, inputs.arguments))

    @contextmanager
    def running(self, inputs: Copies) -> Iterator[None]:
        """Around the kernel's own code."""
        self.poison()
        try:
            yield
        except (Exception, SystemExit) as error:
            raise Fault("error", f"it raised {summary_of(error)}") from error

    def poison(self) -> None:
        """A kernel that leaves its output unwritten may be handed the block that held another's right result."""
        for expected in self.truth.outputs[: self.op.returns]:
            size = expected.values.numel() * expected.dtype.itemsize
            blocks = [torch.full((size,), 0xFF, dtype=torch.uint8, device=self.device) for _ in range(4)]  # NaN, or -1
            del blocks

    def check_outputs(self, run: Run, when: str = "") -> None:
        check_forms(self.truth, run.outputs)
        results = [(label(self.truth, index), each) for index, each in enumerate(run.outputs[: self.op.returns])]
        given = [(f"'{name}'", each) for name, each in tensors(run.inputs.arguments, packed=True)]
        pairs = [*combinations(results, 2), *((result, each) for result in results for each in given)]
        for (name, one), (other_name, other) in pairs:
            if overlap(one, other) and not self.truth.may_alias:
                raise Fault("aliasing", f"{name} shares memory with {other_name}")
        check_values(self.truth, run.outputs, when)

    def check_new(self, first: Run, second: Run) -> None:
        """Sparing an allocation makes a kernel faster, and its results right only until the next call."""
        check_forms(self.truth, second.outputs)
        for index, one in enumerate(first.outputs):
            if any(overlap(one, other) for other in second.outputs):
                raise Fault("aliasing", f"{label(self.truth, index)} shares memory with that of the call before")

    def check_gradients(
        self, run: Run, of: tuple[str, ...], wanted: Gradients, incoming: Copies, how: str = ""
    ) -> None:
        """`wanted` may be for more inputs than `of`, which then need not reach every output."""
        expectations = [each for name, each in wanted.expected if name in of]
        given = dict(zip(wanted.incoming, incoming.arguments.values(), strict=True))
        for index in [each for each in given if not run.outputs[each].requires_grad]:
            if len(expectations) == len(wanted.expected):
                raise Fault("gradient", f"output {index} has no gradient, though the kernel is declared differentiable")
            del given[index]
        inputs, kept = leaves(run.inputs.arguments, of), [each.detach().clone() for each in run.outputs]
        # Given tensors, `grad` would pass through the mode that guards allocations, which is off for what it calls.
        ends = [get_gradient_edge(run.outputs[index]) for index in given]
        starts = [get_gradient_edge(each) for _, each in inputs]
        with self.running(run.inputs):
            found = (
                torch.autograd.grad(ends, starts, [*given.values()], allow_unused=True)
                if ends
                else [None] * len(starts)
            )
        damage = run.inputs.damage(self.op.mutates) or incoming.damage()
        _require(
            "memory", damage or (None if all(map(same, kept, run.outputs)) else "it wrote to an output"), "backward"
        )
        for (name, _), gradient, expected in zip(inputs, found, expectations, strict=True):
            gradient = torch.zeros_like(expected.values) if gradient is None else gradient
            _require("gradient", wrong_values(gradient, expected), f"the gradient of '{name}'{how}")


def _holds_poison(output: torch.Tensor) -> bool:
    if not output.is_floating_point():
        return False
    raw = output.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return bool((raw.view(-1, output.itemsize) == 0xFF).all(-1).any())
