"""The one comparator: whether a result is what it should be, and if not, where it is worst."""

from typing import NamedTuple

import torch

from .._ops.op import Op
from .._specs import dtype_name


class Gain(NamedTuple):
    """The sum of an output's errors times `weights` is the share by which `term` is too large."""

    term: str
    weights: torch.Tensor
    allowed: float


class Expected(NamedTuple):
    """One output: its true values, the dtype that a kernel must give, and how far each element may be off."""

    values: torch.Tensor
    dtype: torch.dtype
    allowed: torch.Tensor | float
    gains: tuple[Gain, ...] = ()


def expectation(op: Op, values: torch.Tensor, dtype: torch.dtype, slack: torch.Tensor | float) -> Expected:
    tolerance = op.tolerance.get(dtype.to_real() if dtype.is_complex else dtype)
    if tolerance is None:  # integers are exact
        return Expected(values, dtype, 0.0)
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
    return _wrong_elements(output, expected) or _wrong_gain(output, expected)


def _wrong_gain(output: torch.Tensor, expected: Expected) -> str | None:
    for term, weights, allowed in expected.gains:
        share = float(((output.detach().to(weights) - expected.values).nan_to_num(0, 0, 0) * weights).sum())
        if abs(share) > allowed:
            how = "large" if share > 0 else "small"
            return f"as a whole, {term} is {abs(share):.1%} too {how} (allowed {allowed:.1%})"
    return None


def _wrong_elements(output: torch.Tensor, expected: Expected) -> str | None:
    """The number of wrong elements, and the place and size of the worst."""
    true, allowed = expected.values, expected.allowed
    got = output.detach().to(true)
    if true.is_floating_point() or true.is_complex():
        error = (got - true).abs()
        if (error <= allowed).all():
            return None
        # A value beyond the output dtype's range is right as an infinity.
        right = (error <= allowed) | (got == true.to(expected.dtype)) | (got.isnan() & true.isnan())
    else:
        error, right = (got.double() - true.double()).abs(), got == true
    if right.all():
        return None
    allowed = torch.as_tensor(allowed, device=true.device).expand_as(error)
    excess = (error / allowed).nan_to_num(torch.inf, torch.inf).masked_fill(right, -1)
    place = tuple(int(index) for index in torch.unravel_index(excess.argmax(), excess.shape)) if excess.ndim else ()
    return (
        f"{int((~right).sum())} of {right.numel()} values are wrong; the worst, at {list(place)}, is "
        f"{got[place].item():.8g}, expected {true[place].item():.8g} "
        f"(off by {error[place].item():.3g}, allowed {allowed[place].item():.3g})"
    )


def not_near(result: object, expected: torch.Tensor, allowed: torch.Tensor | float) -> str | None:
    """For a standard that is no oracle, such as another implementation's result: NaN and infinity are near nothing."""
    values = expected.detach().to(torch.promote_types(expected.dtype, torch.float32))
    wanted = Expected(values, getattr(result, "dtype", expected.dtype), allowed)
    if not values.isfinite().all():
        return "the expected values are not finite"
    return wrong_form(result, wanted, contiguous=False) or wrong_values(result, wanted._replace(dtype=values.dtype))  # type: ignore[arg-type]
