"""A linear layer and its loss."""

import torch
from torch import Tensor

import kernel_core as kc

from ._dtypes import wide_dtype
from ._matmul import linear, quantized_linear
from ._rowwise import cross_entropy


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor | kc.QuantizedWeight,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
) -> Tensor:
    rows = torch.where((target.long() != ignore_index).unsqueeze(1), x, 0).to(wide_dtype(x))
    logits = linear(rows, weight, bias) if isinstance(weight, Tensor) else quantized_linear(rows, weight, bias)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)
