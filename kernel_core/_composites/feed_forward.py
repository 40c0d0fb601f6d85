"""The second half of a layer with layer norms and no gate, as BERT, GPT-2, ViT and Whisper have it."""

from math import nan
from typing import Any, Literal, Unpack

from .._errors import bad_argument
from .._ops.arguments import Arguments
from .._ops.builtin.activations import Activation
from .._ops.checks import check_eps, check_rank, check_shape, last_dimension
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
# mypy: disable-error-code="no-any-return"


def _sample(t: Inputs, rows: int, hidden: int = 40, inner: int = 72, **others: Any) -> Arguments:
    weights = dict(up_weight=projection(t, inner, hidden), down_weight=projection(t, hidden, inner))
    vectors = dict(up_bias=t(inner), down_bias=t(hidden), norm_weight=t(hidden, scale=0.2, mean=1), norm_bias=t(hidden))
    return dict(x=t(rows, hidden, mean=0.5), **weights, **vectors) | others


def _post_sample(t: Inputs, rows: int, hidden: int = 40, inner: int = 72, **others: Any) -> Arguments:
    last = dict(post_norm=True, last_norm_weight=t(hidden, scale=0.2, mean=1), last_norm_bias=t(hidden))
    return _sample(t, rows, hidden, inner, **last) | others


_SAMPLES: Samples = {
    "all-MiniLM-L6-v2, a query": lambda t: _post_sample(t, 13, 384, 1536, eps=1e-12),
    "prefill": lambda t: _sample(t, 1, 96, 352, x=t(2, 35, 96), activation="gelu_tanh"),
    "silu": lambda t: _post_sample(t, 3, activation="silu", eps=0.1),
    "relu": lambda t: _sample(t, 3, activation="relu", up_bias=t(144)[::2]),
    "bare": lambda t: dict(x=t(3, 40), up_weight=projection(t, 72, 40), down_weight=projection(t, 40, 72)),
    "a bare last norm": lambda t: _sample(t, 3, post_norm=True),
    "one dimension": lambda t: _post_sample(t, 1, x=t(40)),
    "strided inputs": lambda t: _post_sample(t, 3, x=t(40, 3).T, last_norm_weight=t(80)[::2]),
    "transposed weights": lambda t: _sample(t, 3, up_weight=t(40, 72, scale=0.15).T),
    "weights of another dtype": lambda t: _sample(t, 3, down_weight=t(40, 72, scale=0.1, dtype=t.other)),
    "zero rows": lambda t: _post_sample(t, 0),
    "zero inner features": lambda t: _post_sample(t, 3, 40, 0),
    "NaN": lambda t: _sample(t, 3, x=having(t(3, 40), nan, (1, 39)), activation="relu"),
    **sized("inner features", lambda t, n: _sample(t, 2, 33, n), (1, 17, 33, 129)),
    **sized("rows", _post_sample, (1, 7, 17, 130)),
}


def _outputs(given: Arguments) -> list[Output]:
    check_rank(given, "up_weight", "inner", "hidden")
    hidden, inner = last_dimension(given, "x"), given["up_weight"].shape[0]
    check_eps(given)
    check_projection(given, "up_", (inner, hidden), "to match x")
    check_projection(given, "down_", (hidden, inner), "to match x and up_weight")
    for name in ("norm_weight", "norm_bias", "last_norm_weight", "last_norm_bias"):
        check_shape(given, name, (hidden,), "to match the last dimension of x")
        if name.startswith("last") and given[name] is not None and not given["post_norm"]:
            raise bad_argument(name, "a tensor", "None, since post_norm is False")
    return [(given["x"].shape, given["x"].dtype)]


@declare_composite("feed_forward", _outputs, with_quantized(_SAMPLES, ["prefill"], ["up_weight", "down_weight"]))
def feed_forward(
    x: FloatsOf[A],
    up_weight: Matrix,
    down_weight: Matrix,
    up_bias: Floats | None = None,
    down_bias: Floats | None = None,
    activation: Literal[Activation, "relu"] = "gelu",
    norm_weight: Floats | None = None,
    norm_bias: Floats | None = None,
    eps: float = 1e-5,
    post_norm: bool = False,
    last_norm_weight: Floats | None = None,
    last_norm_bias: Floats | None = None,
    quantize_input: bool = False,
    **_: Unpack[Options],
) -> A:
    """`x + down(activation(up(n)))`, where `n` is `layer_norm(x, norm_weight, norm_bias, eps)`.

    With `post_norm`, as in BERT, `n` takes the place of `x` in that sum, which then goes through the last layer norm.
    """
    normed = ops.layer_norm(x, norm_weight, norm_bias, eps)
    inner = activated(project(normed, up_weight, up_bias, quantize_input), activation)
    change = project(inner, down_weight, down_bias, quantize_input)
    return ops.layer_norm(plus(change, normed), last_norm_weight, last_norm_bias, eps) if post_norm else plus(change, x)
