"""The dtype that a definition computes in, and the form of its result."""

import torch
from torch import Tensor


def wide_dtype(*tensors: Tensor | None) -> torch.dtype:
    """float64 if any tensor is, else float32."""
    return torch.float64 if torch.float64 in [t.dtype for t in tensors if t is not None] else torch.float32


def fused_dtype(first: Tensor, *others: Tensor | None) -> torch.dtype:
    """The dtype to give a fused torch op. It accumulates in float32 itself, so only a mix of dtypes is widened."""
    return first.dtype if all(t is None or t.dtype == first.dtype for t in others) else wide_dtype(first, *others)


def cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def result(value: Tensor, like: Tensor) -> Tensor:
    """Round once to the first argument's dtype. Torch's ops inherit their input's strides; ours are contiguous."""
    return value.to(like.dtype).contiguous()
