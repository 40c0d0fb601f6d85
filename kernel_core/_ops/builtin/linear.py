"""Linear layers, with dense and with quantized weights."""

from math import inf, nan
from typing import Unpack

import torch

from ..._frozen import FrozenWeight
from ..._quantized import QuantizedWeight
from ..arguments import Arguments
from ..checks import bad_shape, check_rank, check_shape, last_dimension
from ..declaration import declare
from ..op import Output
from ..parameters import A, Floats, FloatsOf, Options
from ..samples import Inputs, Samples, having, quantized, sized
from ..tolerance import dot_product_slack, rounding_variance


def _layer(t: Inputs, rows: int, inputs: int, outputs: int) -> Arguments:
    return dict(x=t(rows, inputs), weight=t(outputs, inputs, scale=max(inputs, 1) ** -0.5))


_DENSE: Samples = {
    "SmolLM2-135M decode": lambda t: _layer(t, 1, 576, 1536),
    "SmolLM2-135M prefill": lambda t: _layer(t, 70, 1536, 576),
    "Llama-2-7B down projection": lambda t: _layer(t, 2, 11_008, 48),
    "BERT with a bias": lambda t: dict(_layer(t, 1, 384, 384), x=t(2, 9, 384), bias=t(384)),
    "whole tiles": lambda t: _layer(t, 128, 256, 128),
    "one dimension": lambda t: dict(_layer(t, 1, 40, 9), x=t(40), bias=t(9)),
    "bias of another dtype": lambda t: dict(_layer(t, 3, 64, 20), bias=t(40, dtype=t.other)[::2]),
    "weight of another dtype": lambda t: dict(x=t(3, 64), weight=t(20, 64, dtype=t.other)),
    "GPT-2 transposed weight": lambda t: dict(x=t(3, 96), weight=t(96, 40).T, bias=t(40)),
    "transposed input": lambda t: dict(_layer(t, 5, 64, 20), x=t(64, 5).T),
    "slice of a fused QKV": lambda t: dict(_layer(t, 1, 65, 20), x=t(2, 4, 3 * 65)[:, 1:, 65:130]),
    "an outlier feature": lambda t: dict(_layer(t, 3, 96, 20), x=having(t(3, 96), 2000, (..., 7))),
    "terms of one sign": lambda t: dict(x=t(2, 4096, mean=3), weight=t(17, 4096, scale=0.01, mean=0.05)),
    "a row of zeros": lambda t: dict(_layer(t, 3, 64, 20), x=having(t(3, 64), 0, 1)),
    "zero rows": lambda t: _layer(t, 0, 64, 8),
    "zero inputs": lambda t: dict(_layer(t, 3, 0, 8), bias=t(8)),
    "zero outputs": lambda t: _layer(t, 3, 64, 0),
    "NaN": lambda t: dict(_layer(t, 4, 67, 20), x=having(t(4, 67), nan, (0, 0), (2, 66))),
    **sized("inputs", lambda t, n: _layer(t, 2, n, 5), (1, 7, 16, 31, 32, 33, 65, 129, 352)),
    **sized("outputs", lambda t, n: dict(_layer(t, 1, 64, n), bias=t(n)), (1, 15, 16, 17, 63, 65, 129)),
    **sized("rows", lambda t, n: dict(_layer(t, n, 72, 67), bias=t(67)), (2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 130)),
}


def _outputs(given: Arguments) -> list[Output]:
    check_rank(given, "weight", "outputs", "inputs")
    x, (outputs, inputs), width = given["x"], given["weight"].shape, last_dimension(given, "x")
    if inputs != width:
        raise bad_shape(given, "weight", f"[outputs, {width}], to match the last dimension of x")
    check_shape(given, "bias", (outputs,), "one for each row of weight")
    return [((*x.shape[:-1], outputs), x.dtype)]


@declare(
    "linear",
    body=False,
    outputs=_outputs,
    slack=lambda arguments, dtype: dot_product_slack(arguments["x"], arguments["weight"].T, dtype),
    autocast="lower",
    kept_for={"x": ["weight"], "weight": ["x"], "bias": []},
    samples={**_DENSE, "infinity": lambda t: dict(_layer(t, 3, 67, 20), x=having(t(3, 67), inf, (1, 66)))},
)
def linear(x: FloatsOf[A], weight: Floats, bias: Floats | None = None, **_: Unpack[Options]) -> A:
    """`x @ weight.T + bias`."""


def _slack(arguments: Arguments, dtype: torch.dtype) -> torch.Tensor:
    x, codes = arguments["x"], arguments["weight"]
    weight = codes.dequantize(torch.float64).T
    slack = dot_product_slack(x, weight, dtype)
    if dtype.itemsize == 2:
        # Matrix units take the dequantized weight in the input's dtype: one independent rounding for each term.
        slack = slack + torch.finfo(dtype).eps * (x.square() @ weight.square()).sqrt()
    if arguments["quantize_input"] and x.numel():
        # Six deviations of the sum of the inputs' errors.
        slack = slack + 6 * (rounding_variance(x, codes.group_size) @ weight.square()).sqrt()
    return slack


_ALL = {name: each for name, each in _DENSE.items() if "weight" not in name}
_FEW = {name: _DENSE[name] for name in ("SmolLM2-135M decode", "inputs 352", "rows 17")}
_QUANTIZED = {
    **quantized(_ALL, ["weight"], 8, 32, False),
    **quantized(_ALL, ["weight"], 4, 32, False),
    **quantized(_ALL, ["weight"], 8, 32, True),
    **quantized(_ALL, ["weight"], 4, 32, True),
    **quantized(_FEW, ["weight"], 4, 128, False),
    **quantized(_FEW, ["weight"], 8, 64, True),
    **quantized(_FEW, ["weight"], 4, 24, True),
}


@declare(
    "quantized_linear",
    body=False,
    outputs=_outputs,
    slack=_slack,
    autocast=("lower", ["x"]),
    kept_for={"x": [], "bias": []},
    samples=_QUANTIZED,
)
def quantized_linear(
    x: FloatsOf[A],
    weight: QuantizedWeight | FrozenWeight,
    bias: Floats | None = None,
    *,
    quantize_input: bool = False,
    **_: Unpack[Options],
) -> A:
    """`linear` with a weight from `quantize`. `quantize_input` lets the kernel round `x` to int8 in each group."""
