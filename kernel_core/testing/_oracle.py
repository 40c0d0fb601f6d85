"""What a result should be: the reference in float64, within the op's tolerance."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._contracts.inputs import Inputs
from .._contracts.op import Arguments, Op
from .._quantized import QuantizedWeight
from .._selection.process import find_op
from .._selection.ranking import reference_kernel
from .._specs import dtype_name
from ._tensors import overlap, tensors

_DRAWS = 8


@dataclass(frozen=True)
class Expected:
    """One output: its true values, the dtype that a kernel must give, and how far each element may be off."""

    values: torch.Tensor
    dtype: torch.dtype
    allowed: torch.Tensor


def samples(op: str | Callable[..., Any], dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Arguments]]:
    """The op's sample inputs on the CPU, as `(name, keyword arguments)`. The same call gives the same values."""
    for name, build in find_op(op).samples.items():
        yield name, build(Inputs(dtype))


def assert_matches(op: str | Callable[..., Any], result: Any, /, *args: Any, **kwargs: Any) -> None:
    """Raise `AssertionError` unless `result` is right for these arguments: shape, dtype, contiguity and values."""
    found = find_op(op)
    expected = expected_outputs(found, found.checked(found.bind(args, kwargs)))
    outputs = as_outputs(result)
    if len(outputs) != len(expected):
        raise AssertionError(f"{found.name}: got {len(outputs)} outputs, expected {len(expected)}")
    for index, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        problem = wrong_form(output, wanted, contiguous=found.body is None) or wrong_values(output, wanted)
        if problem:
            raise AssertionError(f"{found.name}, output {index}: {problem}")


def as_outputs(result: Any) -> list[Any]:
    return [] if result is None else list(result) if isinstance(result, tuple) else [result]


def copied(arguments: Arguments, *, widen: bool = False) -> Arguments:
    """The arguments on the CPU, detached from the originals; floating ones in float64 if `widen`."""

    def copy(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dtype = torch.float64 if widen and value.is_floating_point() else value.dtype
            return value.detach().to("cpu", dtype, copy=True)
        if isinstance(value, QuantizedWeight):
            return value.to("cpu")
        return tuple(map(copy, value)) if isinstance(value, (list, tuple)) else value

    return {name: copy(value) for name, value in arguments.items()}


def expected_outputs(op: Op, arguments: Arguments, *, written: bool = False) -> list[Expected]:
    """`arguments` are bound and checked, and are left untouched. `written` adds the tensors that the op mutates."""
    reference = reference_kernel(op).kernel.fn
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        if op.outputs:
            dtypes = [dtype for _, dtype in op.outputs(**arguments)]
        else:
            dtypes = [each.dtype for each in as_outputs(reference(**copied(arguments)))]
        wide = copied(op.rounded(arguments) if op.rounded else arguments, widen=True)
        slacks = [op.slack(wide, dtype) if op.slack else 0.0 for dtype in dtypes]
        results = as_outputs(reference(**wide)) + _written(op, wide)
        dtypes += [each.dtype for each in _written(op, arguments)]
        slacks += [0.0] * (len(results) - len(slacks))
        if op.jittered:
            slacks = _jitter_slacks(op, arguments, results, dtypes[0])
    expected = [expectation(op, *each) for each in zip(results, dtypes, slacks, strict=True)]
    return expected if written else expected[: len(expected) - len(_written(op, arguments))]


def _written(op: Op, arguments: Arguments) -> list[torch.Tensor]:
    return [tensor for name, tensor in tensors(arguments) if name in op.mutates]


def _jitter_slacks(
    op: Op, arguments: Arguments, results: list[torch.Tensor], dtype: torch.dtype
) -> list[torch.Tensor | float]:
    """Six deviations of what rounding does to each element, or to its row where a few draws happened to miss it."""
    assert op.jittered is not None
    reference, generator = reference_kernel(op).kernel.fn, torch.Generator().manual_seed(0)
    variances = [torch.zeros_like(each) for each in results]
    for _ in range(_DRAWS):
        moved = op.jittered(copied(arguments, widen=True), dtype, generator)
        others = as_outputs(reference(**moved)) + _written(op, moved)
        for variance, result, other in zip(variances, results, others, strict=True):
            variance += (other - result).square() / _DRAWS
    # An element's own variance rests on few draws, so it counts twice.
    return [6 * torch.maximum(2 * each, each.mean(-1, keepdim=True)).sqrt() for each in variances]


def returns_a_view(op: Op, arguments: Arguments) -> bool:
    """Whether an outsider's op itself gives a result that shares memory with an input or with another result."""
    if op.body is None:
        return False
    given = copied(arguments)
    with torch.no_grad():
        results = as_outputs(op.body(**given))
    everything = results + [each for _, each in tensors(given)]
    return any(overlap(one, other) for index, one in enumerate(results) for other in everything[index + 1 :])


def expectation(op: Op, values: torch.Tensor, dtype: torch.dtype, slack: torch.Tensor | float = 0.0) -> Expected:
    tolerance = op.tolerance.get(dtype.to_real() if dtype.is_complex else dtype)
    if tolerance is None:  # integers are exact
        return Expected(values, dtype, torch.zeros(values.shape, dtype=torch.float64, device="cpu"))
    slack = slack.nan_to_num(0, 0, 0) if isinstance(slack, torch.Tensor) else slack
    return Expected(values, dtype, tolerance.atol + tolerance.rtol * values.abs().nan_to_num(0, 0, 0) + slack)


def wrong_form(output: object, expected: Expected, *, contiguous: bool = True) -> str | None:
    if not isinstance(output, torch.Tensor):
        return f"it is a {type(output).__name__}, expected a tensor"
    if output.shape != expected.values.shape:
        return f"its shape is {list(output.shape)}, expected {list(expected.values.shape)}"
    if output.dtype != expected.dtype:
        return f"its dtype is {dtype_name(output.dtype)}, expected {dtype_name(expected.dtype)}"
    if contiguous and not output.is_contiguous():
        return f"its strides are {list(output.stride())}, expected a contiguous tensor"
    return None


def wrong_values(output: torch.Tensor, expected: Expected) -> str | None:
    """The number of wrong elements, and the place and size of the worst."""
    true = expected.values
    got = output.detach().to("cpu", true.dtype)
    if true.is_floating_point() or true.is_complex():
        error = (got - true).abs()
        if (error <= expected.allowed).all():
            return None
        # A value beyond the output dtype's range is right as an infinity.
        right = (error <= expected.allowed) | (got == true.to(expected.dtype)) | (got.isnan() & true.isnan())
    else:
        error, right = (got.double() - true.double()).abs(), got == true
    if right.all():
        return None
    excess = (error / expected.allowed).nan_to_num(torch.inf, torch.inf).masked_fill(right, -1)
    place = tuple(int(index) for index in torch.unravel_index(excess.argmax(), excess.shape)) if excess.ndim else ()
    return (
        f"{int((~right).sum())} of {right.numel()} values are wrong; the worst, at {list(place)}, is "
        f"{got[place].item():.8g}, expected {true[place].item():.8g} "
        f"(off by {error[place].item():.3g}, allowed {expected.allowed[place].item():.3g})"
    )
