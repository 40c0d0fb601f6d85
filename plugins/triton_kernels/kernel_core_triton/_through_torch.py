"""The ops for which torch has a tuned kernel of its own. These need no Triton."""

import torch

import kernel_core as kc

from . import _blas
from ._reference import definition


def _one_kernel(call: kc.Call) -> str | None:
    if len({each.dtype for each in call.values() if isinstance(each, kc.TensorSpec)}) > 1:
        return "torch's kernel takes one dtype"
    return "torch's kernel has no offset" if call.get("offset") and call["weight"] is not None else None


def _in_float32(call: kc.Call) -> str | None:
    return None if call["logits"].dtype == torch.float32 else "torch would need a float32 copy of the logits"


_LIMITS = {"rms_norm": _one_kernel, "layer_norm": _one_kernel, "softmax": None, "cross_entropy": _in_float32}


def declare_torch_routes(op: str, blas: str, priority: int, dtypes: tuple[torch.dtype, ...]) -> list[kc.Kernel]:
    if op == "linear":
        return [kc.Kernel(op, _blas.linear, name=blas, differentiable=True, note="through torch")]
    if op not in _LIMITS:
        return []
    # Within these limits the definition is that one kernel, so there is nothing to add but the rank.
    limits = dict(priority=priority, dtypes=dtypes, accepts=_LIMITS[op], differentiable=True, note="through torch")
    return [kc.Kernel(op, definition(op), name="torch", **limits)]  # type: ignore[arg-type]
