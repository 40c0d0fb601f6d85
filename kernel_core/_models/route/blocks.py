"""The two block ops, the same work in ordinary ops, and the choice between them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import ops
from ..._calling.queries import explain
from ..._plugins.records import SCOPE
from ..._quantized import QuantizedWeight
from ..._selection import scope
from ..._selection.pinned import PinnedRanking
from ..._selection.policy import ops_named
from ..._selection.process import find_op, process_layer
from ..._selection.ranking import ranking
from ..mlps import Activation

Matrix = Tensor | QuantizedWeight


def attention_steps(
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
    mask: Tensor | None,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    v_bias: Tensor | None,
    o_bias: Tensor | None,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    eps: float,
    scale: float,
    window: int | None,
    quantize_input: bool,
) -> Tensor:
    (batch, seq, _), (_, _, total, dim) = x.shape, keys.shape
    normed = ops.rms_norm(x, norm_weight, eps)
    q = _project(normed, q_weight, q_bias, quantize_input).view(batch, seq, -1, dim)
    k = _project(normed, k_weight, k_bias, quantize_input).view(batch, seq, -1, dim)
    v = _project(normed, v_weight, v_bias, quantize_input).view(batch, seq, -1, dim)
    if q_norm is not None:
        q, k = ops.rms_norm(q, q_norm, eps), ops.rms_norm(k, k_norm, eps)
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    keys.narrow(2, total - seq, seq).copy_(ops.rope(k, cos, sin).transpose(1, 2))
    values.narrow(2, total - seq, seq).copy_(v.transpose(1, 2))
    q = ops.rope(q, cos, sin).transpose(1, 2)
    attended = ops.attention(q, keys, values, mask, causal=True, scale=scale, window=window)
    return _project(attended.transpose(1, 2).reshape(batch, seq, -1), o_weight, o_bias, quantize_input).add_(x)


def mlp_steps(
    x: Tensor,
    norm_weight: Tensor,
    gate_weight: Matrix,
    up_weight: Matrix,
    down_weight: Matrix,
    eps: float,
    activation: Activation,
    quantize_input: bool,
) -> Tensor:
    normed = ops.rms_norm(x, norm_weight, eps)
    gate, up = _project(normed, gate_weight, None, quantize_input), _project(normed, up_weight, None, quantize_input)
    return _project(ops.gated_activation(gate, up, activation), down_weight, None, quantize_input).add_(x)


def _project(x: Tensor, weight: Matrix, bias: Tensor | None, quantize_input: bool) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return ops.quantized_linear(x, weight, bias, quantize_input=quantize_input)
    return ops.linear(x, weight, bias)


_BLOCKS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "attention_block": (attention_steps, ("rms_norm", "rope", "attention")),
    "mlp_block": (mlp_steps, ("rms_norm", "gated_activation")),
}


def best_way(block: str, arguments: tuple[Any, ...]) -> Callable[..., Tensor]:
    """The block op if an optimized kernel takes this call, and no kernel that it would bypass has a better claim."""
    steps, inside = _BLOCKS[block]
    fused: Callable[..., Tensor] = getattr(ops, block)
    why, device = explain(block, *arguments), arguments[0].device
    if why.misfit:  # the call warns or raises
        return fused
    ranked = ranking(find_op(block), device, None)
    kernel = next((each for each in ranked.contenders if why.chosen and each.id == why.chosen.id), None)
    if kernel is None:
        return steps
    named = {op for layer in (*scope.layers_of(scope.current.get()), process_layer()) for op in ops_named(layer)}
    wanted = bool(kernel.names & ranked.asked_for)
    if kernel.backend == SCOPE or (wanted and block in named):
        return fused
    if kernel.reference and not why.profile:
        return steps
    products = {
        "quantized_linear" if isinstance(each, QuantizedWeight) else "linear"
        for each in arguments[2:6]
        if isinstance(each, Matrix)
    }
    for op in (*inside, *products):
        inner = ranking(find_op(op), device, None)
        # Only the steps call the last op, so a profile that pins it was made on them.
        pinned = isinstance(inner, PinnedRanking) and inner.lookup.pins_against(kernel.backend)
        if pinned and op == inside[-1] and not wanted:
            return steps
        first = next((each for each in inner.contenders if each.excluded_because is None), None)
        if first is None or op in named:
            return steps
        preferred = bool(first.names & inner.asked_for) and not wanted
        higher = first.priority[0] > kernel.priority[0] and not (wanted or why.profile)
        outranks = first.backend == SCOPE or preferred or higher
        if first.backend != kernel.backend and outranks:
            return steps
    return fused
