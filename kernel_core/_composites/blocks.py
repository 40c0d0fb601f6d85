"""The two halves of a pre-norm decoder layer, each as one op, so that a decoding step makes few calls."""

from math import nan
from typing import Any, Unpack

import torch

from .._errors import bad_argument
from .._ops.arguments import Arguments
from .._ops.builtin.activations import Activation
from .._ops.builtin.attention import Mask
from .._ops.builtin.rope import tables
from .._ops.checks import (
    bad_shape,
    check_broadcasts,
    check_dtype,
    check_eps,
    check_rank,
    check_shape,
    check_window,
    last_dimension,
)
from .._ops.op import Output
from .._ops.parameters import A, Floats, FloatsOf, Options
from .._ops.samples import Inputs, Samples, having, sized
from .cached_attention import cache_sample, check_tables
from .pieces import Matrix, check_projection, declare_composite, ops, plus, project, projection, with_quantized

# A signature says what callers may give. A body gets tensors.
# mypy: disable-error-code="union-attr, attr-defined, index, no-any-return"


def layer_sample(
    t: Inputs, seq: int, total: int, sizes: tuple[int, int, int, int, int] = (2, 40, 4, 2, 16)
) -> Arguments:
    batch, hidden, heads, key_heads, dim = sizes
    return dict(
        x=t(batch, seq, hidden),
        norm_weight=t(hidden, scale=0.2, mean=1),
        q_weight=projection(t, heads * dim, hidden),
        k_weight=projection(t, key_heads * dim, hidden),
        v_weight=projection(t, key_heads * dim, hidden),
        o_weight=projection(t, hidden, heads * dim),
        **tables(t, 1, seq, dim // 2),
        **cache_sample(t, batch, key_heads, seq, total, dim),
    )


def _biases(t: Inputs) -> Arguments:
    return dict(q_bias=t(64), k_bias=t(32), v_bias=t(64)[::2], o_bias=t(40, dtype=t.other))


def _padded(t: Inputs) -> Arguments:
    """The first sample's first three tokens are padding, and so see no key."""
    mask = having(torch.ones(2, 1, 1, 7, dtype=torch.bool, device="cpu"), False, (0, ..., slice(3)))
    return dict(layer_sample(t, 7, 7), mask=mask, **tables(t, 2, 7, 8))


_ATTENTION: Samples = {
    "SmolLM2-135M decode": lambda t: layer_sample(t, 1, 300, (1, 576, 9, 3, 64)),
    "prefill": lambda t: layer_sample(t, 70, 70, (1, 96, 6, 2, 32)),
    "a batch decoding": lambda t: dict(layer_sample(t, 1, 9, (5, 72, 4, 2, 16)), **tables(t, 5, 1, 8)),
    "a prompt after a cache": lambda t: layer_sample(t, 5, 22),
    "left padding": _padded,
    "additive mask": lambda t: dict(layer_sample(t, 3, 9), mask=t(2, 4, 3, 9)),
    "Qwen2 biases": lambda t: dict(layer_sample(t, 3, 9), **_biases(t)),
    "Qwen3 head norms": lambda t: dict(layer_sample(t, 3, 9), q_norm=t(16, mean=1), k_norm=t(16, mean=1), eps=0.1),
    "Mistral window": lambda t: dict(layer_sample(t, 9, 30), window=5, scale=0.4),
    "partial rotation": lambda t: dict(layer_sample(t, 3, 9), **tables(t, 1, 3, 3, dtype=t.other)),
    "odd sizes": lambda t: layer_sample(t, 3, 4, (1, 37, 3, 3, 7)),
    "strided input": lambda t: dict(
        layer_sample(t, 3, 9), x=t(3, 2, 80).transpose(0, 1)[..., ::2], norm_weight=t(80)[::2]
    ),
    "a transposed cache": lambda t: dict(
        layer_sample(t, 3, 9), keys=t(2, 2, 16, 9).mT, values=t(9, 2, 2, 16).movedim(0, 2)
    ),
    "transposed weights": lambda t: dict(layer_sample(t, 3, 9), q_weight=t(40, 64, scale=0.15).T),
    "weights of another dtype": lambda t: dict(layer_sample(t, 3, 9), k_weight=t(32, 40, scale=0.15, dtype=t.other)),
    "large inputs": lambda t: dict(layer_sample(t, 3, 9), x=t(2, 3, 40, scale=3000)),
    "zero tokens": lambda t: layer_sample(t, 0, 4),
    "zero samples": lambda t: layer_sample(t, 2, 4, (0, 40, 4, 2, 16)),
    "NaN": lambda t: dict(layer_sample(t, 1, 4), x=having(t(2, 1, 40), nan, (1, 0, 39))),
    **sized("tokens", lambda t, n: layer_sample(t, n, n + 2, (1, 32, 2, 1, 16)), (1, 2, 4, 7, 17, 33)),
    # Neither the residual nor a mean over many keys hides an error in what the block adds.
    "a small residual": lambda t: dict(layer_sample(t, 40, 40), x=t(2, 40, 40, scale=0.05), window=2),
}


def _attention_outputs(given: Arguments) -> list[Output]:
    check_rank(given, "x", "batch", "seq", "hidden")
    check_rank(given, "keys", "batch", "key heads", "total", "dim")
    check_rank(given, "q_weight", "heads x dim", "hidden")
    x, keys, width = given["x"], given["keys"], given["q_weight"].shape[0]
    (batch, seq, hidden), (_, key_heads, total, dim) = x.shape, keys.shape
    if keys.shape[0] != batch or total < seq or key_heads * dim == 0:
        expected = f"[{batch}, key heads, at least {seq}, dim]: the cache, with places for the tokens of x at its end"
        raise bad_shape(given, "keys", expected)
    check_shape(given, "values", keys.shape, "the shape of keys")
    check_dtype(given, "keys", "x")
    check_dtype(given, "values", "x")
    if width == 0 or width % (key_heads * dim) != 0:
        raise bad_argument("q_weight", f"{width} rows", f"a multiple of {key_heads * dim}, the key heads times dim")
    check_eps(given)
    check_shape(given, "norm_weight", (hidden,), "to match the last dimension of x")
    check_projection(given, "q_", (width, hidden), "to match x")
    check_projection(given, "k_", (key_heads * dim, hidden), "to match keys and x")
    check_projection(given, "v_", (key_heads * dim, hidden), "to match values and x")
    check_projection(given, "o_", (hidden, width), "to match x and q_weight")
    check_shape(given, "q_norm", (dim,), "one for each feature of a head")
    check_shape(given, "k_norm", (dim,), "one for each feature of a head")
    check_tables(given, batch, seq, dim)
    check_broadcasts(given, "mask", (batch, width // dim, seq, total))
    check_window(given)
    return [(x.shape, x.dtype)]


@declare_composite(
    "attention_block",
    _attention_outputs,
    with_quantized(_ATTENTION, ["a batch decoding", "prefill"], [f"{each}_weight" for each in "qkvo"]),
    growing={"keys": -2, "values": -2, "mask": -1},
    mutates=("keys", "values"),
)
def attention_block(
    x: FloatsOf[A],
    norm_weight: Floats,
    q_weight: Matrix,
    k_weight: Matrix,
    v_weight: Matrix,
    o_weight: Matrix,
    cos: Floats,
    sin: Floats,
    keys: Floats,
    values: Floats,
    mask: Mask | None = None,
    q_bias: Floats | None = None,
    k_bias: Floats | None = None,
    v_bias: Floats | None = None,
    o_bias: Floats | None = None,
    q_norm: Floats | None = None,
    k_norm: Floats | None = None,
    eps: float = 1e-6,
    scale: float | None = None,
    window: int | None = None,
    quantize_input: bool = False,
    **_: Unpack[Options],
) -> A:
    """`x` plus a decoder layer's causal self-attention over `rms_norm(x, norm_weight, eps)`.

    `x` is `[batch, seq, hidden]`, and `cos` and `sin` are `[batch or 1, seq, pairs]`. `keys` and `values` are the
    cache, `[batch, key heads, total, dim]`: the op writes their last `seq` places. `q_norm` and `k_norm` are the
    weights of RMS norms over each head, ahead of the rotation.
    """
    past, dim = keys.shape[2] - x.shape[1], keys.shape[3]
    normed, cos, sin = ops.rms_norm(x, norm_weight, eps), cos.unsqueeze(1), sin.unsqueeze(1)

    def heads(weight: Any, bias: Any, norm: Any = None) -> Any:
        flat = project(normed, weight, bias, quantize_input)
        split = flat.unflatten(-1, (weight.shape[0] // dim, dim)).transpose(1, 2)
        return split if norm is None else ops.rms_norm(split, norm, eps)

    q = ops.rope(heads(q_weight, q_bias, q_norm), cos, sin)
    keys[:, :, past:] = ops.rope(heads(k_weight, k_bias, k_norm), cos, sin)
    values[:, :, past:] = heads(v_weight, v_bias)
    attended = ops.attention(q, keys, values, mask, causal=True, scale=scale, window=window)
    return plus(project(attended.transpose(1, 2).flatten(2), o_weight, o_bias, quantize_input), x)


def mlp_sample(t: Inputs, rows: int, hidden: int = 40, inner: int = 72, **others: Any) -> Arguments:
    weights = {f"{name}_weight": projection(t, inner, hidden) for name in ("gate", "up")}
    weights |= dict(norm_weight=t(hidden, scale=0.2, mean=1), down_weight=projection(t, hidden, inner))
    return dict(x=t(rows, hidden), **weights) | others


_MLP: Samples = {
    "SmolLM2-135M decode": lambda t: mlp_sample(t, 1, 576, 1536),
    "prefill": lambda t: mlp_sample(t, 1, 96, 352, x=t(2, 35, 96)),
    "a batch decoding": lambda t: mlp_sample(t, 5),
    "gelu": lambda t: mlp_sample(t, 3, activation="gelu", eps=0.1),
    "gelu_tanh": lambda t: mlp_sample(t, 3, activation="gelu_tanh"),
    "one dimension": lambda t: mlp_sample(t, 1, x=t(40)),
    "strided input": lambda t: mlp_sample(t, 3, x=t(40, 3).T, norm_weight=t(80)[::2]),
    "transposed weights": lambda t: mlp_sample(t, 3, up_weight=t(40, 72, scale=0.15).T),
    "weights of another dtype": lambda t: mlp_sample(t, 3, down_weight=t(40, 72, scale=0.1, dtype=t.other)),
    "an outlier feature": lambda t: mlp_sample(t, 3, x=having(t(3, 40), 2000, (..., 7))),
    "zero rows": lambda t: mlp_sample(t, 0),
    "zero inner features": lambda t: mlp_sample(t, 3, 40, 0),
    "NaN": lambda t: mlp_sample(t, 3, x=having(t(3, 40), nan, (1, 39))),
    **sized("inner features", lambda t, n: mlp_sample(t, 2, 33, n), (1, 15, 17, 33, 129)),
    **sized("rows", lambda t, n: mlp_sample(t, n), (1, 2, 4, 7, 17, 130)),
}


def _mlp_outputs(given: Arguments) -> list[Output]:
    check_rank(given, "gate_weight", "inner", "hidden")
    hidden, inner = last_dimension(given, "x"), given["gate_weight"].shape[0]
    check_eps(given)
    check_shape(given, "norm_weight", (hidden,), "to match the last dimension of x")
    check_shape(given, "gate_weight", (inner, hidden), "to match x")
    check_shape(given, "up_weight", (inner, hidden), "the shape of gate_weight")
    check_shape(given, "down_weight", (hidden, inner), "to match x and gate_weight")
    return [(given["x"].shape, given["x"].dtype)]


@declare_composite(
    "mlp_block",
    _mlp_outputs,
    with_quantized(_MLP, ["a batch decoding", "prefill"], ["gate_weight", "up_weight", "down_weight"]),
)
def mlp_block(
    x: FloatsOf[A],
    norm_weight: Floats,
    gate_weight: Matrix,
    up_weight: Matrix,
    down_weight: Matrix,
    eps: float = 1e-6,
    activation: Activation = "silu",
    quantize_input: bool = False,
    **_: Unpack[Options],
) -> A:
    """`x + down(activation(gate(n)) * up(n))`, where `n` is `rms_norm(x, norm_weight, eps)`."""
    normed = ops.rms_norm(x, norm_weight, eps)
    gate, up = project(normed, gate_weight, None, quantize_input), project(normed, up_weight, None, quantize_input)
    return plus(project(ops.gated_activation(gate, up, activation), down_weight, None, quantize_input), x)
