"""The casts that autocast makes before an op. Dynamo traces this too."""

import torch

from .._ops.arguments import Arguments
from .._ops.op import Op
from .._torch import has_autocast_rule, run_while_tracing

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)  # autocast leaves float64 alone


@run_while_tracing
def _supports_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


@run_while_tracing
def _widens(aten_op: str | None, device_type: str) -> bool:
    return aten_op is None or has_autocast_rule(aten_op, device_type)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """Autocast's dtype on this type of device; None if it is off there."""
    enabled = _supports_autocast(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if enabled else None


def autocast_casts(op: Op, arguments: Arguments, device_type: str, lower: torch.dtype) -> dict[str, torch.dtype]:
    """The new dtype of each argument, a tensor or a spec, that must change."""
    policy = op.autocast
    if policy is None or policy.rule == "keep":
        return {}
    dtypes = {name: arguments[name].dtype for name in policy.arguments if hasattr(arguments[name], "dtype")}
    dtypes = {name: dtype for name, dtype in dtypes.items() if dtype in _CASTABLE}
    if policy.rule == "float32" and not _widens(policy.aten_op, device_type):
        return {}
    if policy.rule == "widest" and len(set(dtypes.values())) < 2:
        return {}
    target = lower if policy.rule == "lower" else torch.float32
    return {name: target for name, dtype in dtypes.items() if dtype != target}
