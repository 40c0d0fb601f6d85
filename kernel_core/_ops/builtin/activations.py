"""Softmax and the gated activations."""

from math import inf, nan
from typing import Literal, Unpack

import torch

from ..._errors import bad_argument
from ..arguments import Arguments
from ..checks import check_shape
from ..declaration import declare
from ..op import Output
from ..parameters import A, Floats, FloatsOf, Options
from ..samples import Inputs, Samples, having, sized
from ..tolerance import ROUNDING, arithmetic_step

Activation = Literal["silu", "gelu", "gelu_tanh"]

# Probabilities over a vocabulary lie below the usual atol, which would pass a row of zeros.
_PROBABILITIES = {
    torch.float16: ROUNDING[torch.float16]._replace(atol=2.0**-24),
    torch.bfloat16: ROUNDING[torch.bfloat16]._replace(atol=1e-9),
    torch.float32: (1e-5, 1e-9),  # exp turns the rounding of an argument of up to 20 into relative error
}


def _softmax_outputs(given: Arguments) -> list[Output]:
    x, dim = given["x"], given["dim"]
    rank = max(len(x.shape), 1)
    if not -rank <= dim < rank:
        raise bad_argument("dim", dim, f"a dimension of x, from {-rank} to {rank - 1}")
    return [(x.shape, x.dtype)]


@declare(
    "softmax",
    body=False,
    outputs=_softmax_outputs,
    tolerance=_PROBABILITIES,
    autocast=("float32", ["x"], "softmax.int"),
    samples={
        "SmolLM2 vocabulary": lambda t: dict(x=t(2, 49_152, scale=3)),
        "BERT attention scores": lambda t: dict(x=t(2, 12, 19, 19)),
        "Mixtral router": lambda t: dict(x=t(300, 8)),
        "first dimension": lambda t: dict(x=t(33, 70), dim=0),
        "middle dimension": lambda t: dict(x=t(3, 17, 5), dim=-2),
        "scalar": lambda t: dict(x=t()),
        "transposed": lambda t: dict(x=t(96, 7).T),
        "every other column": lambda t: dict(x=t(7, 193)[:, 1::2]),
        "zero rows": lambda t: dict(x=t(0, 8)),
        "zero width": lambda t: dict(x=t(3, 0)),
        "large values": lambda t: dict(x=t(4, 100, scale=3000)),
        "all far below zero": lambda t: dict(x=t(4, 37, mean=-2000)),
        "masked with -inf": lambda t: dict(x=having(t(3, 5000), -inf, (0, slice(4500)), (1, 3))),
        "a row of -inf": lambda t: dict(x=having(t(3, 20), -inf, 1)),
        "infinity": lambda t: dict(x=having(t(3, 20), inf, (1, 3))),
        "NaN": lambda t: dict(x=having(t(4, 67), nan, (0, 0), (2, 66))),
        **sized("width", lambda t, n: dict(x=t(3, n))),
        **sized("width", lambda t, n: dict(x=t(2, n)), (352, 65_537)),
    },
)
def softmax(x: FloatsOf[A], dim: int = -1, **_: Unpack[Options]) -> A:
    """As `torch.softmax`."""


def _gated_samples(activation: str) -> Samples:
    def limits(t: Inputs) -> Arguments:
        gate = t.values(-6e4, -1e3, -104, -89, -20, -5, -1e-4, -0.0, 0, 1e-4, 5, 20, 89, 104, 1e3, 6e4)
        return dict(gate=gate, up=t(16, scale=0.2), activation=activation)

    return {
        activation: lambda t: dict(gate=t(5, 352, scale=3), up=t(5, 352), activation=activation),
        f"{activation} at its limits": limits,
        f"{activation} of NaN": lambda t: dict(
            gate=having(t(2, 35), nan, (0, 34)), up=having(t(2, 35), nan, (1, 0)), activation=activation
        ),
    }


def _gate_slack(arguments: Arguments, dtype: torch.dtype) -> torch.Tensor:
    """GELU's `1 + erf` cancels for a negative gate, which leaves an error in proportion to `gate * up`."""
    slack: torch.Tensor = 2 * arithmetic_step(dtype) * (arguments["gate"] * arguments["up"]).abs()
    return slack


def _gated_outputs(given: Arguments) -> list[Output]:
    gate = given["gate"]
    check_shape(given, "up", gate.shape, "the shape of gate")
    return [(gate.shape, gate.dtype)]


@declare(
    "gated_activation",
    body=False,
    outputs=_gated_outputs,
    slack=_gate_slack,
    autocast="widest",
    samples={
        "SmolLM2-135M decode": lambda t: dict(gate=t(1, 1, 1536), up=t(1, 1, 1536)),
        "Llama-2-7B prefill": lambda t: dict(gate=t(1, 13, 11_008), up=t(1, 13, 11_008)),
        "Phi-3 fused projection": lambda t: dict(zip(("gate", "up"), t(2, 3, 2 * 8192).chunk(2, -1), strict=True)),
        "up of another dtype": lambda t: dict(gate=t(5, 72), up=t(5, 72, dtype=t.other)),
        "scalars": lambda t: dict(gate=t(), up=t()),
        "transposed": lambda t: dict(gate=t(40, 7).T, up=t(7, 40)),
        "interleaved columns": lambda t: dict(gate=(both := t(7, 80))[:, ::2], up=both[:, 1::2]),
        "expanded": lambda t: dict(gate=t(7, 1).expand(7, 40), up=t(40).expand(7, 40)),
        "zero rows": lambda t: dict(gate=t(0, 8), up=t(0, 8)),
        **_gated_samples("silu"),
        **_gated_samples("gelu"),
        **_gated_samples("gelu_tanh"),
        **sized("width", lambda t, n: dict(gate=t(3, n), up=t(3, n))),
        **sized("width", lambda t, n: dict(gate=t(1, n), up=t(1, n)), (65_537,)),
    },
)
def gated_activation(gate: FloatsOf[A], up: Floats, activation: Activation = "silu", **_: Unpack[Options]) -> A:
    """`activation(gate) * up`, for tensors of one shape."""
