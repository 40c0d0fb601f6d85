"""Every kernel's limits. Declaring, explaining and choosing import no Triton."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import torch

import kernel_core as kc

from . import _fused_attention
from ._guard import Guard
from ._target import Target
from ._through_torch import declare_torch_routes

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# Offsets have 64 bits. An index along one dimension has 32, and attention adds up to three of them.
_LONGEST = 2**29
_LARGEST_HEAD = 256
_DECODING_ROWS = 4  # from here on, matrix units repay the idle rows of their tile
_DECODING_QUERIES = 64  # counted over the heads that share their keys


def _indexable(call: kc.Call) -> str | None:
    for name, spec in call.items():
        if isinstance(spec, (kc.TensorSpec, kc.QuantizedSpec)) and max(spec.shape, default=0) > _LONGEST:
            return f"a dimension of {name} is longer than 2**29"
    return None


def _rows_indexable(call: kc.Call) -> str | None:
    return "x has more than 2**29 rows" if prod(call["x"].shape[:-1]) > _LONGEST else _indexable(call)


def _few_rows(call: kc.Call) -> str | None:
    if prod(call["x"].shape[:-1]) > _DECODING_ROWS:
        return f"is for decoding, and x has more than {_DECODING_ROWS} rows"
    return _indexable(call)


def _projections(quantized: bool, call: kc.Call) -> str | None:
    weights = [each for name, each in call.items() if name.endswith("weight") and each and name != "norm_weight"]
    if (
        len({(each.bits, each.group_size) if _is_quantized(each) else (each.dtype, each.strides) for each in weights})
        > 1
    ):
        return "the weights differ in format"
    if _is_quantized(weights[0]) != quantized:
        return f"is for {'quantized' if quantized else 'dense'} weights"
    return _few_rows(call)


def _is_quantized(weight: object) -> bool:
    return isinstance(weight, kc.QuantizedSpec)


def _heads_fit(call: kc.Call) -> str | None:
    if max(call["q"].shape[3], call["v"].shape[3]) > _LARGEST_HEAD:
        return f"a head has more than {_LARGEST_HEAD} features"
    return "q has more than 2**29 rows in a sample" if prod(call["q"].shape[1:3]) > _LONGEST else _indexable(call)


def _few_queries(call: kc.Call) -> str | None:
    _, heads, queries, _ = call["q"].shape
    if queries > 1 and queries * heads > _DECODING_QUERIES * call["k"].shape[1]:
        return f"is for decoding, and more than {_DECODING_QUERIES} queries share a key head"
    return _heads_fit(call)


@dataclass(frozen=True)
class _Declared:
    op: str
    name: str
    launcher: str  # in `_kernels`
    accepts: Callable[[kc.Call], str | None] = _indexable
    priority: int = 0
    trains: bool = False


# Torch's own kernels go ahead of ours, until a run on a card shows ours to be faster there.
_TORCH, _TIMED = 2, 4
_KERNELS = (
    _Declared("rms_norm", "triton", "norms.rms_norm", trains=True),
    _Declared("add_rms_norm", "triton", "norms.add_rms_norm", trains=True),
    _Declared("layer_norm", "triton", "norms.layer_norm", trains=True),
    _Declared("softmax", "triton", "softmax.softmax", trains=True),
    _Declared("gated_activation", "triton", "gated_activation.gated_activation", trains=True),
    _Declared("rope", "triton", "rope.rope", trains=True),
    _Declared("cross_entropy", "triton", "cross_entropy.cross_entropy", trains=True),
    _Declared("quantized_matmul", "triton", "quantized_matmul.quantized_matmul"),
    _Declared("quantized_linear", "decode", "projections.quantized_linear", _few_rows, priority=1),
    _Declared("quantized_linear", "tiled", "quantized_linear.tiled", _rows_indexable),
    _Declared("attention", "decode", "attention.split", _few_queries, priority=1),
    _Declared("attention", "tiled", "attention.tiled", _heads_fit),
    _Declared("cached_attention", "sdpa", "cached_attention.through_torch", _fused_attention.declines, _TORCH),
    _Declared("cached_attention", "decode", "cached_attention.split", _few_queries, priority=1),
    _Declared("cached_attention", "tiled", "cached_attention.tiled", _heads_fit),
    *(
        _Declared(op, name, f"projections.{op}", partial(_projections, name == "decode"), int(name == "decode"))
        for op in ("norm_linear", "norm_qkv", "linear_add")
        for name in ("decode", "dense")
    ),
)


def declare_kernels(
    op: str,
    target_of: Callable[[torch.device], Target],
    blas: str,
    faster_on: Mapping[str, Collection[str]],
    **limits: Any,
) -> list[kc.Kernel]:
    """A vendor's kernels for one op. `limits` are what `kc.Kernel` is told of the hardware that Triton needs.

    `faster_on` has, by architecture, each "op/kernel" that a run there found faster than what goes ahead of it.
    """
    kernels = declare_torch_routes(op, blas, _TORCH, _FLOATS)
    if op == "attention":
        fused = Guard(op, "sdpa", "_fused_attention.attention", target_of).run
        options: dict[str, Any] = dict(priority=_TORCH, dtypes=_FLOATS, accepts=_fused_attention.declines)
        kernels.append(
            kc.Kernel(op, fused, name="sdpa", differentiable=True, note="torch's fused attention", **options)
        )
    for each in _KERNELS:
        if each.op != op:
            continue
        guard = Guard(op, each.name, f"_kernels.{each.launcher}", target_of)
        kernel = kc.Kernel(
            op,
            guard.run,
            name=each.name,
            priority=each.priority,
            dtypes=_FLOATS,
            gradient=guard.gradient() if each.trains else None,
            behind_parts=each.name == "dense",  # whose products are the vendor's library's
            accepts=each.accepts,
            **limits,
        )
        kernels.append(kernel)
        if timed := {arch for arch, faster in faster_on.items() if f"{op}/{each.name}" in faster}:
            rank: dict[str, Any] = dict(priority=_TIMED + each.priority, behind_parts=False)
            kernels.append(
                replace(kernel, name=f"{each.name}_timed", accepts=partial(_on, timed, each.accepts), **rank)
            )
    return kernels


def _on(architectures: Collection[str], accepts: Callable[[kc.Call], str | None], call: kc.Call) -> str | None:
    return accepts(call) if call.device.arch in architectures else "has not been found faster on this architecture"
