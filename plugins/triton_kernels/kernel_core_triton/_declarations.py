"""Every kernel and its rank. Declaring, explaining and choosing import no Triton."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

import kernel_core as kc

from . import _fused_attention, _limits
from ._guard import Guard
from ._samples import SAMPLES
from ._target import Target
from ._through_torch import declare_torch_routes

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# Torch's own kernels go ahead of ours, until a run on a card shows ours to be faster there.
_TORCH, _TIMED = 2, 100


class _Declared(NamedTuple):
    name: str
    launcher: str  # in `_kernels`; for a part of a composite, its name
    accepts: _limits.Limit = _limits.indexable
    priority: int = 0
    trains: bool = False


_SINGLE = {
    "rms_norm": [_Declared("triton", "norms.rms_norm", trains=True)],
    "add_rms_norm": [_Declared("triton", "norms.add_rms_norm", trains=True)],
    "layer_norm": [_Declared("triton", "norms.layer_norm", trains=True)],
    "softmax": [_Declared("triton", "softmax.softmax", trains=True)],
    "gated_activation": [_Declared("triton", "gated_activation.gated_activation", trains=True)],
    "rope": [_Declared("triton", "rope.rope", trains=True)],
    "cross_entropy": [_Declared("triton", "cross_entropy.cross_entropy", trains=True)],
    "linear_cross_entropy": [
        _Declared("triton", "linear_cross_entropy.linear_cross_entropy", _limits.rows_indexable, trains=True)
    ],
    "quantized_matmul": [_Declared("triton", "quantized_matmul.quantized_matmul")],
    "quantized_linear": [
        _Declared("decode", "projections.quantized_linear", _limits.few_rows, priority=1, trains=True),
        _Declared("tiled", "quantized_linear.tiled", _limits.rows_indexable, trains=True),
    ],
    "attention": [
        _Declared("decode", "attention.split", _limits.few_queries, priority=1),
        _Declared("tiled", "attention.tiled", _limits.heads_fit),
    ],
}
_SDPA, _SPLIT, _TILED = (
    _Declared("sdpa", "sdpa", partial(_limits.both, _fused_attention.declines, _limits.indexable), _TORCH),
    _Declared("decode", "split", _limits.few_queries, priority=1),
    _Declared("tiled", "tiled", _limits.heads_fit),
)


def _products(blas: str) -> list[_Declared]:
    return [
        _Declared("decode", "in_one_launch", partial(_limits.in_one_launch, True), priority=3),
        _Declared(blas, "step_by_step", partial(_limits.step_by_step, False), _TORCH),
        _Declared("tiled", "step_by_step", partial(_limits.step_by_step, True), priority=1),
        _Declared("dense", "in_one_launch", partial(_limits.in_one_launch, False)),
    ]


def _composite(op: str, blas: str) -> Iterator[_Declared]:
    if op == "attention_block":
        for first in _products(blas):
            for second in (_SDPA, _SPLIT._replace(name="split")):
                name, launcher = f"{first.name}_{second.name}", f"composites.{op} {first.launcher} {second.launcher}"
                accepts = partial(_limits.both, first.accepts, second.accepts)
                yield _Declared(name, launcher, accepts, 3 * first.priority + second.priority)
    elif op in ("cached_attention", "mlp_block", "norm_linear", "norm_qkv", "linear_add"):
        for each in (_SDPA, _SPLIT, _TILED) if op == "cached_attention" else _products(blas):
            yield each._replace(launcher=f"composites.{op} {each.launcher}")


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
    kernels = declare_torch_routes(op, target_of, blas, priority=_TORCH, dtypes=_FLOATS)
    for each in _SINGLE.get(op) or _composite(op, blas):
        guard = Guard(op, each.name, f"_kernels.{each.launcher}", target_of)
        options: dict[str, Any] = dict(name=each.name, priority=each.priority, accepts=each.accepts, dtypes=_FLOATS)
        options |= dict(gradient=guard.gradient() if each.trains else None, samples=SAMPLES.get(op))
        kernels.append(kernel := kc.Kernel(op, guard.run, **options, **limits))
        if timed := {arch for arch, faster in faster_on.items() if f"{op}/{each.name}" in faster}:
            accepts = partial(_limits.both, partial(_limits.only_on, timed), each.accepts)
            kernels.append(replace(kernel, name=f"{each.name}_timed", priority=_TIMED + each.priority, accepts=accepts))
    return kernels
