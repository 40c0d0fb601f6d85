"""The two halves of a pre-norm decoder layer, each as one op, so that a decoding step makes few calls."""

from math import nan
from types import SimpleNamespace
from typing import Any, Unpack

import torch

from .._calling.dispatch import entry_point
from .._errors import bad_argument
from .._ops import builtin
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
from .._ops.declaration import declare
from .._ops.op import OPS, Output
from .._ops.parameters import A, Floats, FloatsOf, Options
from .._ops.samples import Inputs, Samples, having, quantized, sized
from .._quantized import QuantizedWeight

# A signature says what callers may give. A body gets tensors.
# mypy: disable-error-code="union-attr, attr-defined, index, no-any-return"

ops = SimpleNamespace(**{name: entry_point(OPS[name]) for name in builtin.__all__})
Matrix = Floats | QuantizedWeight


def _projection(t: Inputs, outputs: int, inputs: int) -> torch.Tensor:
    return t(outputs, inputs, scale=max(inputs, 1) ** -0.5)


def _with_quantized(dense: Samples, few: list[str], projections: list[str]) -> Samples:
    """The samples; each again with int8 or int4 weights and rounded inputs; and a `few` in the other formats."""
    samples = dict(dense)
    for index, name in enumerate(dense):
        if "weight" not in name:
            samples |= quantized({name: dense[name]}, projections, (8, 4)[index % 2], 32, True)
    for name in few:
        for form in ((8, 32, False), (4, 32, False), (8, 32, True), (4, 24, True)):
            samples |= quantized({name: dense[name]}, projections, *form)
        samples |= quantized({name: dense[name]}, projections[1:2], 8, 32, True, " in part")
    return samples


def layer_sample(
    t: Inputs, seq: int, total: int, sizes: tuple[int, int, int, int, int] = (2, 40, 4, 2, 16)
) -> Arguments:
    """The cache is a view of a longer buffer, and the places to be written hold NaN."""
    batch, hidden, heads, key_heads, dim = sizes
    keys, values = (t(batch, key_heads, total + 3, dim) for _ in "kv")
    keys[:, :, total - seq :] = values[:, :, total - seq :] = nan
    return dict(
        x=t(batch, seq, hidden),
        norm_weight=t(hidden, scale=0.2, mean=1),
        q_weight=_projection(t, heads * dim, hidden),
        k_weight=_projection(t, key_heads * dim, hidden),
        v_weight=_projection(t, key_heads * dim, hidden),
        o_weight=_projection(t, hidden, heads * dim),
        **tables(t, 1, seq, dim // 2),
        keys=keys[:, :, :total],
        values=values[:, :, :total],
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


def _check_projection(given: Arguments, name: str, shape: tuple[int, int], because: str) -> None:
    check_shape(given, f"{name}_weight", shape, because)
    check_shape(given, f"{name}_bias", shape[:1], f"one for each row of {name}_weight")


def _attention_outputs(given: Arguments) -> list[Output]:
    check_rank(given, "x", "batch", "seq", "hidden")
    check_rank(given, "keys", "batch", "key heads", "total", "dim")
    check_rank(given, "q_weight", "heads x dim", "hidden")
    check_rank(given, "cos", "batch or 1", "seq", "pairs")
    x, keys, cos, width = given["x"], given["keys"], given["cos"], given["q_weight"].shape[0]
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
    _check_projection(given, "q", (width, hidden), "to match x")
    _check_projection(given, "k", (key_heads * dim, hidden), "to match keys and x")
    _check_projection(given, "v", (key_heads * dim, hidden), "to match values and x")
    _check_projection(given, "o", (hidden, width), "to match x and q_weight")
    check_shape(given, "q_norm", (dim,), "one for each feature of a head")
    check_shape(given, "k_norm", (dim,), "one for each feature of a head")
    if (cos.shape[0] != 1 and cos.shape[0] != batch) or cos.shape[1] != seq or 2 * cos.shape[2] > dim:
        raise bad_shape(given, "cos", f"[{batch} or 1, {seq}, at most {dim // 2}]")
    check_shape(given, "sin", cos.shape, "the shape of cos")
    check_broadcasts(given, "mask", (batch, width // dim, seq, total))
    check_window(given)
    return [(x.shape, x.dtype)]


@declare(
    "attention_block",
    composite=True,
    outputs=_attention_outputs,
    growing={"keys": -2, "values": -2, "mask": -1},
    mutates=("keys", "values"),
    autocast="keep",
    samples=_with_quantized(_ATTENTION, ["a batch decoding", "prefill"], [f"{each}_weight" for each in "qkvo"]),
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
    normed, cos, sin = ops.rms_norm(x, norm_weight, eps), cos.unsqueeze(2), sin.unsqueeze(2)

    def heads(weight: Any, bias: Any, norm: Any = None) -> Any:
        split = _project(normed, weight, bias, quantize_input).unflatten(-1, (weight.shape[0] // dim, dim))
        return split if norm is None else ops.rms_norm(split, norm, eps)

    q = ops.rope(heads(q_weight, q_bias, q_norm), cos, sin).transpose(1, 2)
    keys[:, :, past:] = ops.rope(heads(k_weight, k_bias, k_norm), cos, sin).transpose(1, 2)
    values[:, :, past:] = heads(v_weight, v_bias).transpose(1, 2)
    attended = ops.attention(q, keys, values, mask, causal=True, scale=scale, window=window)
    return _plus(_project(attended.transpose(1, 2).flatten(2), o_weight, o_bias, quantize_input), x)


def mlp_sample(t: Inputs, rows: int, hidden: int = 40, inner: int = 72, **others: Any) -> Arguments:
    weights = {f"{name}_weight": _projection(t, inner, hidden) for name in ("gate", "up")}
    weights |= dict(norm_weight=t(hidden, scale=0.2, mean=1), down_weight=_projection(t, hidden, inner))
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


@declare(
    "mlp_block",
    composite=True,
    outputs=_mlp_outputs,
    autocast="keep",
    samples=_with_quantized(_MLP, ["a batch decoding", "prefill"], ["gate_weight", "up_weight", "down_weight"]),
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
    gate, up = _project(normed, gate_weight, None, quantize_input), _project(normed, up_weight, None, quantize_input)
    return _plus(_project(ops.gated_activation(gate, up, activation), down_weight, None, quantize_input), x)


def _project(x: Any, weight: Any, bias: Any, quantize_input: bool) -> Any:
    if isinstance(weight, QuantizedWeight):
        return ops.quantized_linear(x, weight, bias, quantize_input=quantize_input)
    return ops.linear(x, weight, bias)


def _plus(change: Any, x: Any) -> Any:
    """In place, unless a kernel may have saved `change` for its backward pass."""
    return (change + x).contiguous() if change.requires_grad else change.add_(x)
