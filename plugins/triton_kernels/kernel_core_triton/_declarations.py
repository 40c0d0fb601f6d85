"""Every kernel's limits. Declaring, explaining and choosing import no Triton."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

import kernel_core as kc

from . import _probes
from ._first_use import GuardedLauncher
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
    probe: _probes.Probe  # its parameters are the kernel's
    trains: bool = False
    accepts: Callable[[kc.Call], str | None] = _indexable
    priority: int = 0


_KERNELS = (
    _Declared("rms_norm", "triton", "norms.rms_norm", _probes.rms_norm, trains=True),
    _Declared("add_rms_norm", "triton", "norms.add_rms_norm", _probes.add_rms_norm, trains=True),
    _Declared("layer_norm", "triton", "norms.layer_norm", _probes.layer_norm, trains=True),
    _Declared("softmax", "triton", "softmax.softmax", _probes.softmax, trains=True),
    _Declared("gated_activation", "triton", "gated_activation.gated_activation", _probes.gated, trains=True),
    _Declared("rope", "triton", "rope.rope", _probes.rope, trains=True),
    _Declared("cross_entropy", "triton", "cross_entropy.cross_entropy", _probes.cross_entropy, trains=True),
    _Declared("quantized_matmul", "triton", "quantized_matmul.quantized_matmul", _probes.quantized_matmul),
    _Declared(
        "quantized_linear", "decode", "quantized_linear.decode", _probes.quantized_linear, accepts=_few_rows, priority=2
    ),
    _Declared("quantized_linear", "tiled", "quantized_linear.tiled", _probes.quantized_linear, accepts=_rows_indexable),
    # Torch's fused attention ranks between these two.
    _Declared("attention", "decode", "attention.split", _probes.decoding_attention, accepts=_few_queries, priority=2),
    _Declared("attention", "tiled", "attention.tiled", _probes.attention, accepts=_heads_fit),
)


def declare_kernels(op: str, target_of: Callable[[torch.device], Target], blas: str, **limits: Any) -> list[kc.Kernel]:
    """A vendor's kernels for one op. `limits` are what `kc.Kernel` is told of the hardware that Triton needs."""
    kernels = [
        kc.Kernel(
            op,
            guard := GuardedLauncher(op, each.name, each.launcher, each.probe, target_of),
            name=each.name,
            priority=each.priority,
            dtypes=_FLOATS,
            gradient=guard.gradient() if each.trains else None,
            accepts=each.accepts,
            **limits,
        )
        for each in _KERNELS
        if each.op == op
    ]
    return kernels + declare_torch_routes(op, blas)
