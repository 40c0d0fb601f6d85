"""A mixture of gated MLPs."""

from collections.abc import Callable

import torch
from torch import Tensor

import kernel_core as kc

from ._dtypes import fused_dtype, result, wide_dtype
from ._matmul import linear
from ._quantized import TILE, outputs_of, quantized_linear
from ._rowwise import gated_activation
from ._tracing import has_values, known

Stack = Tensor | kc.QuantizedWeight


def experts(
    x: Tensor,
    gate_up: Stack,
    down: Stack,
    indices: Tensor,
    weights: Tensor,
    activation: str = "silu",
    *,
    quantize_input: bool = False,
) -> Tensor:
    """`quantize_input` permits a kernel to round; the definition never does."""
    count = down.shape[0] if isinstance(down, Tensor) else down.shape[0] // max(x.shape[1], 1)
    dense = [each for each in (gate_up, down) if isinstance(each, Tensor)]
    wide = wide_dtype(x, weights, *dense)
    rows = x.to(fused_dtype(x, *dense) if len(dense) == 2 and wide != torch.float64 else wide)
    way = _by_expert if has_values(indices) and indices.numel() else _without_looking
    outputs = way(rows, gate_up, down, indices.long(), count, activation)
    return result((outputs.to(wide) * weights.unsqueeze(-1)).sum(1), x)


def _by_expert(x: Tensor, gate_up: Stack, down: Stack, indices: Tensor, count: int, activation: str) -> Tensor:
    """Each chosen expert's output, `[rows, k, hidden]`. On an accelerator, the host waits once for the indices."""
    order = indices.flatten().argsort(stable=True)
    chosen, sizes = (each.tolist() for each in indices.flatten()[order].unique_consecutive(return_counts=True))
    if chosen[0] < 0 or chosen[-1] >= count:
        raise IndexError(f"experts: indices run from {chosen[0]} to {chosen[-1]}, and there are {count} experts")
    first, second = _projector(gate_up, 2 * down.shape[-1]), _projector(down, x.shape[1])
    parts = [
        second(_gated(first(rows, expert), activation), expert)
        for expert, rows in zip(chosen, x[order // indices.shape[1]].split(sizes), strict=True)
    ]
    return torch.cat(parts)[order.argsort()].view(*indices.shape, x.shape[1])


def _projector(stack: Stack, outputs: int) -> Callable[[Tensor, int], Tensor]:
    """Multiplies rows by one expert's matrix."""
    if isinstance(stack, Tensor):
        matrices = stack.unbind()  # indexing would make a gradient of the whole stack for each
        return lambda rows, expert: linear(rows, matrices[expert])

    def from_codes(rows: Tensor, expert: int) -> Tensor:
        tile, skipped = divmod(expert * outputs, TILE)
        return quantized_linear(rows, outputs_of(stack, tile, skipped + outputs))[:, skipped:]

    return from_codes


def _without_looking(x: Tensor, gate_up: Stack, down: Stack, indices: Tensor, count: int, activation: str) -> Tensor:
    """The same for a tracer: a few rows get copies of their experts, and more go through all of them."""
    (rows, k), hidden, inner = indices.shape, x.shape[1], down.shape[-1]
    first, second = (
        each.to(x.dtype) if isinstance(each, Tensor) else each.dequantize(x.dtype).view(count, *shape)
        for each, shape in ((gate_up, (2 * inner, hidden)), (down, (hidden, inner)))
    )
    if known(rows * k <= count):
        first, second = (each.index_select(0, indices.flatten()) for each in (first, second))
        repeated = x.unsqueeze(1).expand(rows, k, hidden).reshape(rows * k, 1, hidden)
        return (_gated(repeated @ first.mT, activation) @ second.mT).view(rows, k, hidden)
    every = _gated(x @ first.mT, activation) @ second.mT
    return every.transpose(0, 1).gather(1, indices.unsqueeze(-1).expand(rows, k, hidden))


def _gated(both: Tensor, activation: str) -> Tensor:
    half = both.shape[-1] // 2
    return gated_activation(both[..., :half], both[..., half:], activation)
