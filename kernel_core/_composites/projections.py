"""Linear layers with what comes just before and after them. A decoding step is bound by its number of calls."""

from math import nan
from typing import Any, Literal, Unpack

from torch.nn import functional

from .._errors import bad_argument
from .._ops.arguments import Arguments
from .._ops.builtin.activations import Activation
from .._ops.checks import check_dtype, check_eps, check_rank, check_shape, last_dimension
from .._ops.op import Output
from .._ops.parameters import A, Floats, FloatsOf, Options
from .._ops.samples import Inputs, Samples, having, sized
from .pieces import (
    Matrix,
    activated,
    check_projection,
    declare_composite,
    ops,
    plus,
    project,
    projection,
    with_quantized,
)

# A signature says what callers may give. A body gets tensors.
# mypy: disable-error-code="no-any-return, return-value"

Norm = Literal["rms", "layer"]


def _normed(x: Any, norm: Norm | None, weight: Any, bias: Any, eps: float, offset: float) -> Any:
    if norm is None:
        return x
    return ops.rms_norm(x, weight, eps, offset=offset) if norm == "rms" else ops.layer_norm(x, weight, bias, eps)


def _check_norm(given: Arguments) -> int:
    """Gives the width of `x`."""
    hidden, norm = last_dimension(given, "x"), given["norm"]
    check_eps(given)
    for name, norms in (("norm_weight", ("rms", "layer")), ("norm_bias", ("layer",))):
        check_shape(given, name, (hidden,), "to match the last dimension of x")
        if given[name] is not None and norm not in norms:
            raise bad_argument(name, "a tensor", f"None, since norm is {norm!r}")
    if given["offset"] and norm != "rms":
        raise bad_argument("offset", given["offset"], f"0, since norm is {norm!r}")
    return hidden


def _projected(given: Arguments, prefix: str, hidden: int) -> Output:
    check_rank(given, f"{prefix}weight", "outputs", "inputs")
    outputs = given[f"{prefix}weight"].shape[0]
    check_projection(given, prefix, (outputs, hidden), "to match x")
    return (*given["x"].shape[:-1], outputs), given["x"].dtype


def _norm_samples(make: Any) -> Samples:
    """`make(t, rows, hidden)` gives `x` and the weights."""

    def sample(t: Inputs, rows: int, hidden: int = 40, **others: Any) -> Arguments:
        return dict(make(t, rows, hidden), norm_weight=t(hidden, scale=0.2, mean=1)) | others

    return {
        "decode": lambda t: sample(t, 1, 576),
        "prefill": lambda t: sample(t, 1, 96, x=t(2, 35, 96)),
        "a batch decoding": lambda t: sample(t, 5),
        "Gemma's norm": lambda t: sample(t, 3, norm_weight=t(40, scale=0.2), offset=1.0, eps=0.1),
        "a layer norm": lambda t: sample(t, 3, x=t(3, 40, mean=2), norm="layer", norm_bias=t(40), eps=0.1),
        "a bare layer norm": lambda t: sample(t, 3, x=t(3, 40, mean=2), norm="layer", norm_weight=None),
        "a bare RMS norm": lambda t: sample(t, 3, norm_weight=None, offset=1.0),
        "no norm": lambda t: sample(t, 3, norm=None, norm_weight=None),
        "one dimension": lambda t: sample(t, 1, x=t(40)),
        "strided input": lambda t: sample(t, 3, x=t(40, 3).T, norm_weight=t(80)[::2]),
        "zero rows": lambda t: sample(t, 0),
        "NaN": lambda t: sample(t, 3, x=having(t(3, 40), nan, (1, 39))),
        **sized("rows", sample, (2, 7, 17, 130)),
    }


def _linear_sample(t: Inputs, rows: int, hidden: int = 40, outputs: int = 72, **others: Any) -> Arguments:
    return dict(x=t(rows, hidden), weight=projection(t, outputs, hidden)) | others


def _gated_sample(t: Inputs, rows: int, **others: Any) -> Arguments:
    return _linear_sample(t, rows, gate_weight=projection(t, 72, 40), activation="silu") | others


_NORM_LINEAR: Samples = {
    **_norm_samples(_linear_sample),
    **{
        f"a bias and {each}": lambda t, each=each: _linear_sample(t, 3, bias=t(72), activation=each)
        for each in ("silu", "gelu", "gelu_tanh", "relu")
    },
    "NaN through relu": lambda t: _linear_sample(t, 3, x=having(t(3, 40), nan, (1, 39)), activation="relu"),
    "transposed weights": lambda t: _linear_sample(t, 3, weight=t(40, 72, scale=0.15).T),
    "weights of another dtype": lambda t: _linear_sample(t, 3, weight=t(72, 40, scale=0.15, dtype=t.other)),
    **sized("outputs", lambda t, n: _linear_sample(t, 2, 33, n), (0, 1, 17, 129)),
}
_GATED: Samples = {
    "a gate": lambda t: _gated_sample(t, 1, activation="gelu_tanh"),
    "a gate with relu": lambda t: _gated_sample(t, 3, activation="relu"),
    "a gate and biases": lambda t: _gated_sample(t, 35, bias=t(72), gate_bias=t(144)[::2]),
}


def _norm_linear_outputs(given: Arguments) -> list[Output]:
    output = _projected(given, "", hidden := _check_norm(given))
    check_projection(given, "gate_", (output[0][-1], hidden), "the shape of weight")
    for name, needed in (("gate_weight", "activation"), ("gate_bias", "gate_weight")):
        if given[name] is not None and given[needed] is None:
            raise bad_argument(name, "a tensor", f"None, since {needed} is")
    return [output]


@declare_composite(
    "norm_linear",
    _norm_linear_outputs,
    {
        **with_quantized(_NORM_LINEAR, ["prefill"], ["weight"]),
        **with_quantized(_GATED, ["a gate"], ["weight", "gate_weight"]),
    },
)
def norm_linear(
    x: FloatsOf[A],
    weight: Matrix,
    bias: Floats | None = None,
    norm: Norm | None = "rms",
    norm_weight: Floats | None = None,
    norm_bias: Floats | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    activation: Literal[Activation, "relu"] | None = None,
    gate_weight: Matrix | None = None,
    gate_bias: Floats | None = None,
    quantize_input: bool = False,
    **_: Unpack[Options],
) -> A:
    """`activation(linear(n))`, where `n` is `x` after `rms_norm`, `layer_norm` or no norm.

    With a `gate_weight`, it is `activation(gate(n)) * linear(n)`.
    """
    normed = _normed(x, norm, norm_weight, norm_bias, eps, offset)
    out = project(normed, weight, bias, quantize_input)
    if activation is None:
        return out
    if gate_weight is not None:
        gate = project(normed, gate_weight, gate_bias, quantize_input)
        return functional.relu(gate) * out if activation == "relu" else ops.gated_activation(gate, out, activation)
    return activated(out, activation)


def _qkv_sample(t: Inputs, rows: int, hidden: int = 40, **others: Any) -> Arguments:
    weights = {
        f"{name}_weight": projection(t, outputs, hidden) for name, outputs in zip("qkv", (72, 24, 17), strict=True)
    }
    return dict(x=t(rows, hidden), **weights) | others


_QKV: Samples = {
    **_norm_samples(_qkv_sample),
    "biases": lambda t: _qkv_sample(t, 3, q_bias=t(72), k_bias=t(48)[::2], v_bias=t(17, dtype=t.other)),
    "transposed weights": lambda t: _qkv_sample(t, 3, k_weight=t(40, 24, scale=0.15).T),
    "weights without rows": lambda t: _qkv_sample(t, 3, k_weight=t(0, 40)),
}


def _qkv_outputs(given: Arguments) -> list[Output]:
    hidden = _check_norm(given)
    return [_projected(given, f"{name}_", hidden) for name in "qkv"]


@declare_composite("norm_qkv", _qkv_outputs, with_quantized(_QKV, ["prefill"], ["q_weight", "k_weight", "v_weight"]))
def norm_qkv(
    x: FloatsOf[A],
    q_weight: Matrix,
    k_weight: Matrix,
    v_weight: Matrix,
    q_bias: Floats | None = None,
    k_bias: Floats | None = None,
    v_bias: Floats | None = None,
    norm: Norm | None = "rms",
    norm_weight: Floats | None = None,
    norm_bias: Floats | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    quantize_input: bool = False,
    **_: Unpack[Options],
) -> tuple[A, A, A]:
    """Three linear layers on `x` after `rms_norm`, `layer_norm` or no norm."""
    normed = _normed(x, norm, norm_weight, norm_bias, eps, offset)
    return (
        project(normed, q_weight, q_bias, quantize_input),
        project(normed, k_weight, k_bias, quantize_input),
        project(normed, v_weight, v_bias, quantize_input),
    )


def _check_residual(given: Arguments, output: Output) -> list[Output]:
    check_shape(given, "residual", output[0], "the shape of the product")
    check_dtype(given, "residual", "x")
    return [output]


def _sum_sample(t: Inputs, rows: int, hidden: int = 40, outputs: int = 72, **others: Any) -> Arguments:
    return _linear_sample(t, rows, hidden, outputs, residual=t(rows, outputs)) | others


_LINEAR_ADD: Samples = {
    "decode": lambda t: _sum_sample(t, 1, 1536, 576),
    "prefill": lambda t: _sum_sample(t, 1, 96, x=t(2, 35, 96), residual=t(2, 35, 72)),
    "a bias": lambda t: _sum_sample(t, 5, bias=t(144)[::2]),
    "strided inputs": lambda t: _sum_sample(t, 3, x=t(40, 3).T, residual=t(72, 3).T),
    "transposed weights": lambda t: _sum_sample(t, 3, weight=t(40, 72, scale=0.15).T),
    "a small residual": lambda t: _sum_sample(t, 3, residual=t(3, 72, scale=0.01)),
    "zero rows": lambda t: _sum_sample(t, 0),
    "zero inputs": lambda t: _sum_sample(t, 3, 0, bias=t(72)),
    "NaN": lambda t: _sum_sample(t, 3, x=having(t(3, 40), nan, (1, 39))),
    **sized("rows", _sum_sample, (2, 7, 17, 130)),
    **sized("outputs", lambda t, n: _sum_sample(t, 2, 33, n), (0, 1, 17, 129)),
}


@declare_composite(
    "linear_add",
    lambda given: _check_residual(given, _projected(given, "", last_dimension(given, "x"))),
    with_quantized(_LINEAR_ADD, ["prefill"], ["weight"]),
)
def linear_add(
    x: FloatsOf[A],
    weight: Matrix,
    residual: Floats,
    bias: Floats | None = None,
    quantize_input: bool = False,
    **_: Unpack[Options],
) -> A:
    """`residual + linear(x, weight, bias)`."""
    return plus(project(x, weight, bias, quantize_input), residual)


def _adapter_sample(t: Inputs, rows: int, hidden: int = 40, rank: int = 8, **others: Any) -> Arguments:
    weights = dict(down_weight=projection(t, rank, hidden), up_weight=projection(t, 72, rank))
    return dict(x=t(rows, hidden), **weights, residual=t(rows, 72), scale=2.0) | others


_LOW_RANK: Samples = {
    "decode": lambda t: _adapter_sample(t, 1, 576),
    "prefill": lambda t: _adapter_sample(t, 1, 96, x=t(2, 35, 96), residual=t(2, 35, 72), scale=-0.25),
    "strided inputs": lambda t: _adapter_sample(t, 3, x=t(40, 3).T, residual=t(72, 3).T),
    "transposed weights": lambda t: _adapter_sample(t, 3, up_weight=t(8, 72, scale=0.3).T),
    "weights of another dtype": lambda t: _adapter_sample(t, 3, down_weight=t(8, 40, scale=0.15, dtype=t.other)),
    "a small residual": lambda t: _adapter_sample(t, 3, residual=t(3, 72, scale=0.01)),
    "zero rows": lambda t: _adapter_sample(t, 0),
    "NaN": lambda t: _adapter_sample(t, 3, x=having(t(3, 40), nan, (1, 39))),
    **sized("rows", _adapter_sample, (2, 7, 17, 130)),
    **sized("rank", lambda t, n: _adapter_sample(t, 2, 33, n), (0, 1, 17, 64)),
}


def _low_rank_outputs(given: Arguments) -> list[Output]:
    inner, _ = _projected(given, "down_", last_dimension(given, "x"))
    check_rank(given, "up_weight", "outputs", "rank")
    outputs = given["up_weight"].shape[0]
    check_shape(given, "up_weight", (outputs, inner[-1]), "to match down_weight")
    return _check_residual(given, ((*inner[:-1], outputs), given["x"].dtype))


@declare_composite("low_rank_add", _low_rank_outputs, _LOW_RANK, kept_for={"residual": []})
def low_rank_add(
    x: FloatsOf[A], down_weight: Floats, up_weight: Floats, residual: Floats, scale: float = 1.0, **_: Unpack[Options]
) -> A:
    """`residual + linear(linear(x, down_weight), up_weight) * scale`, as LoRA adds it."""
    return plus(ops.linear(ops.linear(x, down_weight), up_weight) * scale, residual)
