"""What a definition may assume while torch traces or transforms it. The plugin's one use of private torch is here."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def known(condition: Any) -> bool:
    """Whether a condition on sizes surely holds. Asking ties no trace to its example's sizes."""
    if isinstance(condition, Tensor):  # jit.trace gives sizes as tensors
        return False
    if not torch.compiler.is_dynamo_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import: it loads SymPy

    return statically_known_true(condition)


def blocks(rows: int, row_elements: int, most_elements: int) -> list[tuple[int, int]]:
    """Ranges of rows. A trace with symbolic sizes cannot loop over them, and gets one range."""
    if not known(rows * row_elements > most_elements):
        return [(0, rows)]
    step = max(1, most_elements // row_elements)
    return [(start, min(start + step, rows)) for start in range(0, rows, step)]


def ordinary(*tensors: Tensor) -> bool:
    """Whether torch's fused attention can serve these: it has no forward-mode, batching or CPU sharding rule."""
    if torch._C._are_functorch_transforms_active():
        return False
    return not any(hasattr(t, "device_mesh") or forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def readable(*tensors: Tensor) -> bool:
    """Whether code may branch on these tensors' values, and no device would have to wait for that."""
    return has_values(*tensors) and all(t.is_cpu for t in tensors)


def has_values(*tensors: Tensor) -> bool:
    """Whether these tensors hold values, and nothing is recording the code that would branch on them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return False
    plain = all(type(t) in (Tensor, torch.nn.Parameter) and not t.is_meta for t in tensors)
    return plain and not torch._ops._len_torch_dispatch_stack_pre_dispatch()


def records_gradients(*tensors: Tensor) -> bool:
    """Whether eager autograd is recording, so that a gradient of a gradient may be asked for later."""
    if torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
