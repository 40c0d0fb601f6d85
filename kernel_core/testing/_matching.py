"""For tests of one's own: an op's samples, and the comparisons."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._measure.comparison import not_near
from .._measure.oracle import Truth
from .._measure.trial import Fault, check_forms, check_values, results_of
from .._ops.arguments import Arguments, as_outputs
from .._ops.samples import Inputs
from .._selection.process import find_op


def samples(op: str | Callable[..., Any], dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Arguments]]:
    """The op's sample inputs on the CPU, as `(name, keyword arguments)`. The same call gives the same values."""
    for name, build in find_op(op).samples.items():
        yield name, build(Inputs(dtype))


def assert_matches(op: str | Callable[..., Any], result: Any, /, *args: Any, **kwargs: Any) -> None:
    """Raise `AssertionError` unless `result` is right for these arguments: shape, dtype, contiguity and values.

    The tensors that the op wrote to may follow its results. The arguments are then copies from before the call.
    """
    found = find_op(op)
    truth = Truth(found, found.checked(found.bind(args, kwargs)))
    try:
        outputs = as_outputs(result) if len(as_outputs(result)) == len(truth.outputs) else results_of(truth, result)
        check_forms(truth, outputs)
        check_values(truth, outputs)
    except Fault as fault:
        raise AssertionError(f"{found.name}, {fault}") from None


def assert_near(result: torch.Tensor, expected: torch.Tensor, allowed: torch.Tensor | float) -> None:
    """Raise `AssertionError` unless the shapes are equal, and each element is finite and off by at most `allowed`."""
    if problem := not_near(result, expected, allowed):
        raise AssertionError(problem)
