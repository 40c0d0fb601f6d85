"""Normalisation over the last dimension."""

from math import inf, nan
from typing import Unpack

import torch

from ..arguments import Arguments
from ..checks import check_eps, check_shape, last_dimension
from ..declaration import declare
from ..op import Output
from ..parameters import A, Floats, FloatsOf, Options
from ..samples import Samples, changed, having, sized
from ..tolerance import arithmetic_step

_ROWS: Samples = {
    "SmolLM2-135M decode": lambda t: dict(x=t(1, 1, 576), weight=t(576)),
    "Llama-3-8B prefill": lambda t: dict(x=t(1, 37, 4096), weight=t(4096), eps=1e-5),
    "Qwen3 per-head norm": lambda t: dict(x=t(2, 5, 8, 128).transpose(1, 2), weight=t(128)),
    "no weight": lambda t: dict(x=t(5, 352)),
    "one dimension": lambda t: dict(x=t(352), weight=t(352)),
    "weight of another dtype": lambda t: dict(x=t(5, 352), weight=t(352, dtype=t.other)),
    "large eps": lambda t: dict(x=t(5, 64), weight=t(64), eps=0.5),
    "transposed": lambda t: dict(x=t(96, 7).T, weight=t(96)),
    "every other column": lambda t: dict(x=t(7, 192)[:, ::2], weight=t(192)[::2]),
    "slice of a fused QKV": lambda t: dict(x=t(2, 7, 3 * 65)[..., 65:130], weight=t(66)[1:]),
    "expanded rows": lambda t: dict(x=t(1, 40).expand(6, 40), weight=t(1).expand(40)),
    "zero rows": lambda t: dict(x=t(0, 64), weight=t(64)),
    "zero width": lambda t: dict(x=t(3, 0), weight=t(0)),
    "many short rows": lambda t: dict(x=t(4099, 24), weight=t(24)),
    "values near 8000": lambda t: dict(x=t(4, 1024, scale=500, mean=8000), weight=t(1024)),
    "tiny values": lambda t: dict(x=t(4, 96, scale=1e-3), weight=t(96)),
    "a row of zeros": lambda t: dict(x=having(t(3, 40), 0, 1), weight=t(40)),
    "NaN": lambda t: dict(x=having(t(4, 67), nan, (0, 0), (2, 66)), weight=t(67)),
    "infinity": lambda t: dict(x=having(t(3, 67), inf, (1, 5)), weight=t(67)),
    **sized("width", lambda t, n: dict(x=t(3, n), weight=t(n))),
    **sized("width", lambda t, n: dict(x=t(2, n), weight=t(n)), (65_537,)),
}
_RMS: Samples = {
    **_ROWS,
    "Gemma-2B offset": lambda t: dict(x=t(3, 2048), weight=t(2048, scale=0.3), offset=1.0),
    "offset without a weight": lambda t: dict(x=t(3, 40), offset=1.0),
}


def _outputs(given: Arguments) -> list[Output]:
    width = last_dimension(given, "x")
    check_shape(given, "weight", (width,), "the last dimension of x")
    check_shape(given, "bias", (width,), "the last dimension of x")
    check_eps(given)
    return [(given["x"].shape, given["x"].dtype)]


@declare("rms_norm", body=False, outputs=_outputs, samples=_RMS, autocast=("float32", ["x"], "rms_norm"))
def rms_norm(
    x: FloatsOf[A], weight: Floats | None = None, eps: float = 1e-6, *, offset: float = 0.0, **_: Unpack[Options]
) -> A:
    """`x / sqrt(mean(x ** 2) + eps)` over the last dimension, times `offset + weight` if there is a weight."""


def _round_the_sum(arguments: Arguments) -> Arguments:
    x = arguments["x"]
    return arguments | {"x": (x + arguments["residual"]).to(x.dtype), "residual": torch.zeros_like(x)}


def _sum_outputs(given: Arguments) -> list[Output]:
    check_shape(given, "residual", given["x"].shape, "the shape of x")
    return _outputs(given) * 2


@declare(
    "add_rms_norm",
    body=False,
    outputs=_sum_outputs,
    round_inputs=_round_the_sum,
    autocast=("widest", ["x", "residual"]),
    samples={
        **changed(_RMS, lambda t, given: dict(residual=t(*given["x"].shape, scale=0.5))),
        "residual of another dtype": lambda t: dict(x=t(5, 72), residual=t(5, 72, dtype=t.other), weight=t(72)),
        "transposed residual": lambda t: dict(x=t(5, 72), residual=t(72, 5).T, weight=t(72)),
        "x as its own residual": lambda t: dict(x=(x := t(5, 72)), residual=x),
    },
)
def add_rms_norm(
    x: FloatsOf[A],
    residual: Floats,
    weight: Floats | None = None,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    **_: Unpack[Options],
) -> tuple[A, A]:
    """`(rms_norm(s), s)`, where `s` is `x + residual` rounded to the dtype of `x`."""


def _centring_slack(arguments: Arguments, dtype: torch.dtype) -> torch.Tensor | float:
    """The mean is known to a few steps of the values' size; dividing by a small deviation magnifies that."""
    x, weight = arguments["x"], arguments["weight"]
    if not x.numel():
        return 0.0
    deviation = (x.var(-1, correction=0, keepdim=True) + arguments["eps"]).sqrt()
    slack: torch.Tensor = 4 * arithmetic_step(dtype) * x.abs().mean(-1, keepdim=True) / deviation
    return slack if weight is None else slack * weight.abs()


@declare(
    "layer_norm",
    body=False,
    outputs=_outputs,
    slack=_centring_slack,
    autocast=("float32", ["x"], "layer_norm"),
    samples={
        **changed(_ROWS, lambda t, given: dict(bias=t(given["x"].shape[-1]))),
        "GPT-2": lambda t: dict(x=t(2, 9, 768), weight=t(768), bias=t(768)),
        "BERT eps": lambda t: dict(x=t(2, 9, 384), weight=t(384), bias=t(384), eps=1e-12),
        "no weight and no bias": lambda t: dict(x=t(5, 72)),
        "no bias": lambda t: dict(x=t(5, 72), weight=t(72)),
        "bias of another dtype": lambda t: dict(x=t(5, 72), weight=t(72), bias=t(144, dtype=t.other)[::2]),
        "mean far above the deviation": lambda t: dict(x=t(4, 768, mean=1000)),
    },
)
def layer_norm(
    x: FloatsOf[A], weight: Floats | None = None, bias: Floats | None = None, eps: float = 1e-5, **_: Unpack[Options]
) -> A:
    """Layer normalisation over the last dimension."""
