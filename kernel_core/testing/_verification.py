"""One kernel on one call, held against the oracle: what must pass before anything is timed."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from .._calling.dispatch import entry_point
from .._calling.queries import explain
from .._contracts.op import Arguments, Op
from .._errors import ArgumentError, KernelCoreError, NoKernelError
from ._gradients import Gradients, leaves
from ._oracle import Expected, as_outputs, copied, expected_outputs, returns_a_view, wrong_form, wrong_values
from ._tensors import overlap, same, tensors


class Truth(NamedTuple):
    outputs: list[Expected]
    written: list[Expected]  # the tensors that the op mutates, afterwards


class Objection(NamedTuple):
    status: Literal["declined", "failed"]
    reason: str


def truth_of(op: Op, arguments: Arguments) -> Truth:
    checked = op.checked(op.bind((), arguments))
    try:
        if op.check_data:
            op.check_data(copied(checked))
        expected = expected_outputs(op, checked, written=True)
    except KernelCoreError:
        raise
    except Exception as error:  # a plugin's op has no checks but those of its body
        raise ArgumentError(f"{op.name}: its reference cannot run these arguments: {summary_of(error)}") from None
    count = len(expected) - len(_written(op, checked))
    return Truth(expected[:count], expected[count:])


def objection_to(
    op: Op, kernel: str, arguments: Arguments, truth: Truth, gradients: Gradients | None = None
) -> Objection | None:
    """Run the kernel with this id on `arguments`, which a faulty one may damage. None if it is right.

    `gradients` are those of the arguments that require one.
    """
    inputs = [(name, each) for name, each in tensors(arguments, packed=True) if name not in op.mutates]
    kept = [each.detach().clone() for _, each in inputs]
    _spoil_free_memory(truth, inputs[0][1].device if inputs else torch.device("cpu"))
    try:
        run = partial(entry_point(op), backend=kernel, **arguments)
        result = run()
        problem = _wrong(op, result, arguments, truth)
        if gradients and not problem:
            problem = _wrong_gradients(as_outputs(result), arguments, gradients)
        problem = problem or _not_new(op, as_outputs(result), arguments, run)
    except NoKernelError as error:  # it raised KernelUnavailable
        reasons = [each.reason for each in explain(op.name, backend=kernel, **arguments).candidates if each.reason]
        return Objection("declined", reasons[0]) if reasons else Objection("failed", summary_of(error))
    except Exception as error:
        return Objection("failed", f"raised {summary_of(error)}")
    for (name, now), before in zip(inputs, kept, strict=True):
        if not same(now, before):
            problem = problem or f"wrote to its input '{name}'"
    return Objection("failed", problem) if problem else None


def trainable(arguments: Arguments) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for name, each in tensors(arguments) if each.requires_grad))


def _spoil_free_memory(truth: Truth, device: torch.device) -> None:
    """A kernel that leaves its output unwritten may be handed the block that held another kernel's right result."""
    for expected in truth.outputs:
        size = expected.values.numel() * expected.dtype.itemsize
        blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for _ in range(4)]  # NaN, or -1
        del blocks


def _written(op: Op, arguments: Arguments) -> list[tuple[str, torch.Tensor]]:
    return [(name, each) for name, each in tensors(op.bind((), arguments)) if name in op.mutates]


def _wrong(op: Op, result: Any, arguments: Arguments, truth: Truth) -> str | None:
    outputs = as_outputs(result)
    if len(outputs) != len(truth.outputs):
        return f"gave {len(outputs)} outputs, expected {len(truth.outputs)}"
    for index, (output, expected) in enumerate(zip(outputs, truth.outputs, strict=True)):
        if problem := wrong_form(output, expected, contiguous=op.body is None) or wrong_values(output, expected):
            return f"output {index}: {problem}"
    for (name, tensor), expected in zip(_written(op, arguments), truth.written, strict=True):
        if problem := wrong_values(tensor, expected):
            return f"argument '{name}': {problem}"
    return None


def _not_new(op: Op, outputs: list[torch.Tensor], arguments: Arguments, run: Callable[[], Any]) -> str | None:
    """Sparing an allocation makes a kernel faster, and its results right only until the next write."""
    for index, output in enumerate(outputs):
        for name, tensor in tensors(arguments, packed=True):
            if overlap(output, tensor):
                return None if returns_a_view(op, arguments) else f"output {index} shares memory with '{name}'"
    later = as_outputs(run()) if outputs else []
    if any(overlap(one, other) for one in outputs for other in later):
        return "two calls gave their outputs in the same memory"
    return None


def _wrong_gradients(outputs: list[torch.Tensor], arguments: Arguments, gradients: Gradients) -> str | None:
    ends = [outputs[index] for index in gradients.incoming]
    if not all(each.requires_grad for each in ends):
        return "an output has no gradient, though the kernel is declared differentiable"
    starts = leaves(arguments, trainable(arguments))
    incoming = [each.to(end.device, copy=True) for each, end in zip(gradients.incoming.values(), ends, strict=True)]
    found = torch.autograd.grad(ends, [each for _, each in starts], incoming, materialize_grads=True)
    for (name, _), gradient, expected in zip(starts, found, gradients.expected, strict=True):
        if problem := wrong_values(gradient, expected):
            return f"the gradient of '{name}': {problem}"
    return None


def summary_of(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
