"""The reference backend: every op in plain torch. It is the definition, the test oracle and the fallback."""

from collections.abc import Callable
from typing import Any

import kernel_core as kc

from . import _attention, _experts, _loss, _matmul, _quantized, _rowwise

__all__: list[str] = []

_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "rms_norm": _rowwise.rms_norm,
    "add_rms_norm": _rowwise.add_rms_norm,
    "layer_norm": _rowwise.layer_norm,
    "softmax": _rowwise.softmax,
    "gated_activation": _rowwise.gated_activation,
    "rope": _rowwise.rope,
    "cross_entropy": _rowwise.cross_entropy,
    "attention": _attention.attention,
    "linear": _matmul.linear,
    "quantized_matmul": _matmul.quantized_matmul,
    "quantized_linear": _quantized.quantized_linear,
    "linear_cross_entropy": _loss.linear_cross_entropy,
    "experts": _experts.experts,
}
# Their bodies define them, in terms of the others.
_COMPOSITES = (
    "attention_block",
    "mlp_block",
    "feed_forward",
    "cached_attention",
    "norm_linear",
    "norm_qkv",
    "linear_add",
    "low_rank_add",
)


@kc.hookimpl
def provides_backend() -> kc.Backend:
    return kc.Backend("cpu_ref", "any", priority=0, reference=True)


@kc.hookimpl
def kernel_for_op(op: Any) -> list[kc.Kernel]:
    definition = op.definition if op.name in _COMPOSITES else _DEFINITIONS.get(op.name)
    return [kc.Kernel(op.name, definition, name="torch", differentiable=True)] if definition else []
