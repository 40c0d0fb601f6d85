"""The halves of a decoder layer, written with the other definitions."""

from torch import Tensor

import kernel_core as kc

from ._attention import attention
from ._dtypes import result
from ._matmul import linear, quantized_linear
from ._rowwise import gated_activation, rms_norm, rope

Matrix = Tensor | kc.QuantizedWeight


def attention_block(
    x: Tensor,
    norm_weight: Tensor,
    q_weight: Matrix,
    k_weight: Matrix,
    v_weight: Matrix,
    o_weight: Matrix,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    o_bias: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    scale: float | None = None,
    window: int | None = None,
    quantize_input: bool = False,
) -> Tensor:
    normed, past, dim = rms_norm(x, norm_weight, eps), keys.shape[2] - x.shape[1], keys.shape[3]

    def heads(weight: Matrix, bias: Tensor | None, norm: Tensor | None = None) -> Tensor:
        split = _project(normed, weight, bias).unflatten(-1, (weight.shape[0] // dim, dim)).transpose(1, 2)
        return split if norm is None else rms_norm(split, norm, eps)

    q = rope(heads(q_weight, q_bias, q_norm), cos[:, None], sin[:, None])
    keys[:, :, past:] = rope(heads(k_weight, k_bias, k_norm), cos[:, None], sin[:, None])
    values[:, :, past:] = heads(v_weight, v_bias)
    attended = attention(q, keys, values, mask, causal=True, scale=scale, window=window)
    return result(x + _project(attended.transpose(1, 2).flatten(2), o_weight, o_bias), x)


def mlp_block(
    x: Tensor,
    norm_weight: Tensor,
    gate_weight: Matrix,
    up_weight: Matrix,
    down_weight: Matrix,
    eps: float = 1e-6,
    activation: str = "silu",
    quantize_input: bool = False,
) -> Tensor:
    normed = rms_norm(x, norm_weight, eps)
    inner = gated_activation(_project(normed, gate_weight), _project(normed, up_weight), activation)
    return result(x + _project(inner, down_weight), x)


def _project(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    return quantized_linear(x, weight, bias) if isinstance(weight, kc.QuantizedWeight) else linear(x, weight, bias)
