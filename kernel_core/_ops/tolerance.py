"""How far a kernel's result may lie from the float64 reference."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from .._errors import bad_argument

# The gap between neighbouring float32 values near 1: what one step of arithmetic may cost, relative to its operands.
_FLOAT32_STEP = 2.0**-23


class Tolerance(NamedTuple):
    """An element may be off by `atol + rtol * abs(expected)`."""

    rtol: float
    atol: float


# torch.testing.assert_close's defaults, except for float64, where those would pass float32 arithmetic.
ROUNDING = {
    torch.float16: Tolerance(1e-3, 1e-5),  # float32 arithmetic, then at most two roundings to 11 bits
    torch.bfloat16: Tolerance(1.6e-2, 1e-5),  # float32 arithmetic, then at most four roundings to 8 bits
    torch.float32: Tolerance(1.3e-6, 1e-5),  # about ten float32 steps: sums in any order, polynomial exp and erf
    torch.float64: Tolerance(1e-10, 1e-12),  # float64 arithmetic throughout
}

# Here `rtol` is relative to a gradient's largest element: each element is a sum, whose terms may cancel.
GRADIENT = {
    torch.float16: Tolerance(4e-3, 0),  # a backward pass may start from rounded outputs, and round its own steps
    torch.bfloat16: Tolerance(3.2e-2, 0),  # the same eight roundings, to 8 bits
    torch.float32: Tolerance(2e-5, 0),  # sums over rows in any order, of terms that are computed again
    torch.float64: Tolerance(1e-9, 0),  # float64 arithmetic throughout
}


def declared_tolerance(given: object) -> Mapping[torch.dtype, Tolerance]:
    if given is None:
        return ROUNDING
    if isinstance(given, Mapping) and all(isinstance(key, torch.dtype) for key in given):
        return ROUNDING | {dtype: _tolerance(each) for dtype, each in given.items()}
    return dict.fromkeys(ROUNDING, _tolerance(given))


def _tolerance(given: Any) -> Tolerance:
    paired = isinstance(given, (tuple, list)) and len(given) == 2
    if not paired or not all(isinstance(each, (int, float)) and each >= 0 for each in given):
        raise bad_argument("tolerance", f"{given!r:.60}", "(rtol, atol), or a dict of them by dtype", of="define_op")
    return Tolerance(*given)


def arithmetic_step(dtype: torch.dtype) -> float:
    """The relative cost of one step of the arithmetic behind an output of this dtype."""
    return 2.0**-52 if dtype == torch.float64 else _FLOAT32_STEP


def dot_product_slack(left: torch.Tensor, right: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """For `left @ right`: a sum errs in proportion to its terms, however small cancellation leaves the result.

    Summed in order, n terms of one sign drift by about sqrt(n) / 4 steps of their total.
    """
    steps = 2 + left.shape[-1] ** 0.5 / 4
    slack: torch.Tensor = steps * arithmetic_step(dtype) * (left.abs() @ right.abs())
    return slack


def rounding_variance(x: torch.Tensor, group_size: int) -> torch.Tensor:
    """Of each element, if its row is rounded to int8 in groups: it moves by up to half of its group's step."""
    steps = pad(x, (0, -x.shape[-1] % group_size)).unflatten(-1, (-1, group_size)).abs().amax(-1) / 127
    variance: torch.Tensor = steps.repeat_interleave(group_size, -1)[..., : x.shape[-1]].square() / 12
    return variance
