"""The one comparator: whether a result is what it should be, and if not, where it is worst."""

from typing import NamedTuple

import torch

from .._specs import dtype_name


class Expected(NamedTuple):
    """One output: its true values, the dtype that a kernel must give, and how far each element may be off."""

    values: torch.Tensor
    dtype: torch.dtype
    allowed: torch.Tensor | float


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
