"""The reference backend: every op in plain torch. It is the definition, the test oracle and the fallback."""

from collections.abc import Callable
from typing import Any

import kernel_core as kc

from . import _attention, _blocks, _matmul, _rowwise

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
    "quantized_linear": _matmul.quantized_linear,
    "attention_block": _blocks.attention_block,
    "mlp_block": _blocks.mlp_block,
}


@kc.hookimpl
def provides_backend() -> kc.Backend:
    return kc.Backend("cpu_ref", "any", priority=0, reference=True)


@kc.hookimpl
def kernel_for_op(op: Any) -> list[kc.Kernel]:
    if op.name not in _DEFINITIONS:
        return []
    return [kc.Kernel(op.name, _DEFINITIONS[op.name], name="torch", differentiable=True)]
