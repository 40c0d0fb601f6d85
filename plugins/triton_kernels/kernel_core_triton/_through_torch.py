"""The ops for which torch has a tuned kernel of its own. These need no Triton."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import kernel_core as kc

from . import _blas, _fused_attention
from ._guard import Guard
from ._reference import definition
from ._samples import SAMPLES
from ._target import Target


def _one_kernel(call: kc.Call) -> str | None:
    if len({each.dtype for each in call.values() if isinstance(each, kc.TensorSpec)}) > 1:
        return "torch's kernel takes one dtype"
    return "torch's kernel has no offset" if call.get("offset") and call["weight"] is not None else None


_LIMITS: dict[str, dict[str, Any]] = {
    "rms_norm": dict(accepts=_one_kernel),
    "layer_norm": dict(accepts=_one_kernel),
    "softmax": {},
    "cross_entropy": dict(dtypes=[torch.float32]),  # it would need a copy of narrower logits
}


def declare_torch_routes(
    op: str, target_of: Callable[[torch.device], Target], blas: str, **rank: Any
) -> list[kc.Kernel]:
    route: Any = partial(kc.Kernel, op, differentiable=True, wraps_torch=True, note="through torch")
    if op == "linear":
        return [route(_blas.linear, name=blas)]
    if op == "attention":
        guard = Guard(op, "sdpa", "_fused_attention.attention", target_of)
        return [route(guard.run, name="sdpa", accepts=_fused_attention.declines, samples=SAMPLES[op], **rank)]
    # Within these limits the definition is that one kernel, so there is nothing to add but the rank.
    return [route(definition(op), name="torch", **rank | _LIMITS[op])] if op in _LIMITS else []
