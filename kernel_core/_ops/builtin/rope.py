"""Rotary position embedding."""

from math import nan
from typing import Unpack

import torch

from ..._errors import bad_argument
from ..arguments import Arguments
from ..checks import check_broadcasts, check_shape, last_dimension
from ..declaration import declare
from ..op import Output
from ..parameters import A, Floats, FloatsOf, Options
from ..samples import Inputs, having, sized
from ..tolerance import arithmetic_step


def tables(t: Inputs, *shape: int, dtype: torch.dtype | None = None) -> Arguments:
    angles = t(*shape, scale=3, dtype=torch.float64)
    return dict(cos=angles.cos().to(dtype or t.dtype), sin=angles.sin().to(dtype or t.dtype))


def _rotation_slack(arguments: Arguments, dtype: torch.dtype) -> torch.Tensor | float:
    """The two products may cancel, which leaves an error in proportion to the row's largest value."""
    x = arguments["x"]
    return 2 * arithmetic_step(dtype) * x.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True) if x.numel() else 0.0


def _outputs(given: Arguments) -> list[Output]:
    x, width, pairs = given["x"], last_dimension(given, "x"), last_dimension(given, "cos")
    if 2 * pairs > width:
        raise bad_argument("cos", f"width {pairs}", f"at most {width // 2}: one angle for each pair of x's features")
    check_shape(given, "sin", given["cos"].shape, "the shape of cos")
    check_broadcasts(given, "cos", (*x.shape[:-1], pairs))
    return [(x.shape, x.dtype)]


@declare(
    "rope",
    body=False,
    outputs=_outputs,
    slack=_rotation_slack,
    autocast="keep",
    kept_for={"x": ["cos", "sin"]},
    samples={
        "SmolLM2-135M decode": lambda t: dict(x=t(1, 9, 1, 64), **tables(t, 1, 32)),
        "Llama-3-8B prefill": lambda t: dict(x=t(1, 29, 32, 128).transpose(1, 2), **tables(t, 29, 64)),
        "other positions per sample": lambda t: dict(x=t(3, 4, 5, 64), **tables(t, 3, 1, 5, 32)),
        "heads after positions": lambda t: dict(x=t(2, 5, 4, 64), **tables(t, 5, 1, 32)),
        "32 of 128 features": lambda t: dict(x=t(2, 4, 5, 128), **tables(t, 5, 16)),
        "GPT-J interleaved": lambda t: dict(x=t(1, 4, 5, 256), **tables(t, 5, 32), interleaved=True),
        "tables of another dtype": lambda t: dict(x=t(2, 4, 5, 64), **tables(t, 5, 32, dtype=t.other)),
        "slice of a fused QKV": lambda t: dict(x=t(2, 5, 3, 4, 40)[:, :, 1].transpose(1, 2), **tables(t, 5, 20)),
        "every other column": lambda t: dict(x=t(5, 80)[:, ::2], cos=t(5, 40)[:, ::2], sin=t(20, 5).T),
        "one dimension": lambda t: dict(x=t(10), **tables(t, 5)),
        "odd width": lambda t: dict(x=t(5, 11), **tables(t, 5, 5)),
        "nothing rotates": lambda t: dict(x=t(5, 8), **tables(t, 5, 0)),
        "zero rows": lambda t: dict(x=t(2, 4, 0, 64), **tables(t, 0, 32)),
        "large values": lambda t: dict(x=t(5, 64, scale=4000), **tables(t, 5, 32)),
        "NaN": lambda t: dict(x=having(t(3, 40), nan, (0, 1), (2, 39)), **tables(t, 3, 16)),
        **sized("pairs", lambda t, n: dict(x=t(2, 3, 2 * n), **tables(t, 3, n))),
        **sized("interleaved pairs", lambda t, n: dict(x=t(3, 2 * n + 1), **tables(t, 3, n), interleaved=True)),
    },
)
def rope(x: FloatsOf[A], cos: Floats, sin: Floats, *, interleaved: bool = False, **_: Unpack[Options]) -> A:
    """Rotate the first `r` features of `x` in pairs, and pass the rest.

    `cos` and `sin` have width `r / 2` and broadcast over the other dimensions of `x`. Feature `i` pairs with
    `i + r / 2`; if `interleaved`, `2 i` pairs with `2 i + 1`.
    """
