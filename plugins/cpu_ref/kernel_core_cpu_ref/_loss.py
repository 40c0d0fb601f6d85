"""A linear layer and its loss, a block of rows at a time."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import kernel_core as kc

from ._dtypes import wide_dtype
from ._matmul import linear
from ._quantized import quantized_linear
from ._rowwise import cross_entropy
from ._tracing import blocks, has_values, ordinary, records_gradients

_BLOCK_ELEMENTS = 2**23  # logits held at once: 32 MB in float32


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
    def of_rows(x: Tensor, weight: Tensor | kc.QuantizedWeight, bias: Tensor | None, target: Tensor) -> Tensor:
        logits = linear(x, weight, bias) if isinstance(weight, Tensor) else quantized_linear(x, weight, bias)
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        return cross_entropy(logits, target, ignore_index=ignore_index, reduction="none")

    counts = target.long() != ignore_index
    x = torch.where(counts.unsqueeze(1), x, 0).to(wide_dtype(x))
    # The blocks' gradients must not add up in half precision.
    weight, bias = (
        (_widened(weight) if isinstance(weight, Tensor) else weight),
        bias if bias is None else _widened(bias),
    )
    tensors = [each for each in (x, weight, bias) if isinstance(each, Tensor)]
    ranges, run = blocks(x.shape[0], weight.shape[0], _BLOCK_ELEMENTS), of_rows
    if len(ranges) > 1 and records_gradients(*tensors) and has_values(*tensors) and ordinary(*tensors):
        run = partial(checkpoint, of_rows, use_reentrant=False, preserve_rng_state=False)
    losses = torch.cat([run(x[start:stop], weight, bias, target[start:stop]) for start, stop in ranges])
    if reduction == "none":
        return losses
    return losses.sum() / counts.sum() if reduction == "mean" else losses.sum()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor)) if tensor.requires_grad else tensor
