"""The product of two matrices that carry their own scales and zero points."""

from math import nan
from typing import Annotated, Unpack

import torch

from ..._frozen import FrozenWeight
from ..arguments import Arguments
from ..checks import check_broadcasts, check_rank, check_shape
from ..declaration import declare
from ..op import Output
from ..parameters import FLOATS, INTEGERS, A, Array, Floats, Options
from ..samples import Inputs, having, sized
from ..tolerance import dot_product_slack

_Zero = Annotated[Array, (*INTEGERS, *FLOATS)]


def _scale(t: Inputs, *shape: int) -> torch.Tensor:
    return t(*shape, scale=0.002, mean=0.02)


def _int8(t: Inputs, m: int, k: int, n: int) -> Arguments:
    return dict(a=t.int8(m, k), b=t.int8(k, n), a_scale=_scale(t, m, 1), b_scale=_scale(t, 1, n))


def _extremes(t: Inputs) -> Arguments:
    a = having(having(t.int8(3, 512), -128, 0), 127, 1)
    return dict(a=a, b=having(having(t.int8(512, 3), -128, (..., 0)), 127, (..., 1)))


def _slack(arguments: Arguments, dtype: torch.dtype) -> torch.Tensor:
    """A kernel may multiply the matrices as they are and correct for the zeros after, so both count as terms."""

    def magnitude(name: str) -> torch.Tensor:
        zero, scale = arguments[f"{name}_zero"], arguments[f"{name}_scale"]
        size: torch.Tensor = arguments[name].double().abs() + (0 if zero is None else zero.double().abs())
        return size if scale is None else size * scale.abs()

    return dot_product_slack(magnitude("a"), magnitude("b"), dtype)


def _outputs(given: Arguments) -> list[Output]:
    check_rank(given, "a", "M", "K")
    check_rank(given, "b", "K", "N")
    (rows, terms), columns = given["a"].shape, given["b"].shape[1]
    check_shape(given, "b", (terms, columns), "with one row for each column of a")
    for name in ("a_scale", "a_zero", "b_scale", "b_zero"):
        check_broadcasts(given, name, given[name[0]].shape)
    return [((rows, columns), torch.float32)]


@declare(
    "quantized_matmul",
    body=False,
    outputs=_outputs,
    slack=_slack,
    autocast="keep",
    samples={
        "SmolLM2-135M decode": lambda t: _int8(t, 1, 576, 1536),
        "BERT prefill": lambda t: _int8(t, 70, 768, 200),
        "a linear layer's weight, transposed": lambda t: dict(_int8(t, 5, 352, 70), b=t.int8(70, 352).T),
        "whole tiles": lambda t: _int8(t, 128, 256, 128),
        "no scales": lambda t: dict(a=t.int8(5, 70), b=t.int8(70, 9)),
        "-128 and 127": _extremes,
        "sums past 2**31": lambda t: dict(
            a=having(t.int8(1, 140_000), -128, 0), b=having(t.int8(140_000, 2), -128, (..., 0))
        ),
        "zero points": lambda t: dict(_int8(t, 5, 70, 9), a_zero=t.int8(5, 1), b_zero=t.int8(1, 9)),
        "floating zero points": lambda t: dict(_int8(t, 5, 70, 9), a_zero=t(5, 1, scale=9), b_zero=t(9, scale=9)),
        "one scale and zero": lambda t: dict(
            _int8(t, 5, 70, 9), a_scale=_scale(t), b_scale=_scale(t, 1), a_zero=t.integers(-9, 9, dtype=torch.int32)
        ),
        "scales along the sum": lambda t: dict(
            _int8(t, 5, 70, 9), a_scale=_scale(t, 1, 70), b_scale=_scale(t, 70, 1), b_zero=t.int8(70, 1)
        ),
        "square, scales along the sum": lambda t: dict(_int8(t, 8, 8, 8), a_scale=_scale(t, 8), b_scale=t(8, 1)),
        "a scale for each element": lambda t: dict(_int8(t, 5, 70, 9), b_scale=_scale(t, 70, 9)),
        "floating a": lambda t: dict(a=t(5, 352), b=t.int8(352, 70), b_scale=_scale(t, 1, 70)),
        "floating a with zeros": lambda t: dict(_int8(t, 5, 70, 9), a=t(5, 70), a_zero=t(5, 1), b_zero=t.int8(1, 9)),
        "strided": lambda t: dict(_int8(t, 5, 70, 9), a=t.int8(70, 5).T, b=t.int8(70, 19)[:, 1::2]),
        "zero rows": lambda t: _int8(t, 0, 8, 4),
        "zero terms": lambda t: _int8(t, 3, 0, 4),
        "zero columns": lambda t: _int8(t, 3, 8, 0),
        "NaN in a": lambda t: dict(a=having(t(3, 35), nan, (1, 34)), b=t.int8(35, 9)),
        "NaN in a scale": lambda t: dict(_int8(t, 3, 35, 9), b_scale=having(_scale(t, 1, 9), nan, (0, 4))),
        **sized("terms", lambda t, n: _int8(t, 2, n, 5), (1, 3, 4, 5, 31, 33, 63, 64, 65, 129)),
        **sized("columns", lambda t, n: _int8(t, 2, 20, n), (1, 7, 8, 15, 16, 17, 63, 65)),
        **sized("rows", lambda t, n: _int8(t, n, 20, 35), (3, 4, 5, 7, 9, 17)),
    },
)
def quantized_matmul(
    a: Annotated[A, (torch.int8, *FLOATS)],
    b: Annotated[Array | FrozenWeight, (torch.int8,)],
    *,
    a_scale: Floats | None = None,
    a_zero: _Zero | None = None,
    b_scale: Floats | None = None,
    b_zero: _Zero | None = None,
    **_: Unpack[Options],
) -> A:
    """`((a - a_zero) * a_scale) @ ((b - b_zero) * b_scale)` in float32, for an int8 or floating `a` and an int8 `b`.

    Each scale and zero broadcasts against its matrix.
    """
